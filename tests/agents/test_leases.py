"""P16: every real agent gets the same lease, through the ``tideover`` command. ``make test-agents`` runs them all."""

import asyncio
import json
import re
import shutil
import subprocess
import time

import psutil
import pytest

from tests.support.clock import LEASE, LOOP_END, WARNING
from tests.support.driven import AGENTS, ONE_SHOT, WIRES, WRITE_UP, driven, in_finale, write, writes_up
from tests.support.machine import BIN, COUNT, until
from tests.support.overnight import WAIT
from tideover.budgets import KEEPER_LAG
from tideover.faults.model import ANSWER, Answer, runs

pytestmark = pytest.mark.agents
EVERY_AGENT = pytest.mark.parametrize("name", AGENTS)
ONE_SHOT_AGENTS = pytest.mark.parametrize("name", ONE_SHOT)
STUCK = f"{COUNT}; setsid sleep 300 >/dev/null 2>&1 & sleep 301"


def working_in(machine):
    """Found by their folder, since a process id from inside Codex's sandbox means nothing outside it."""
    found = psutil.process_iter(["cwd", "cmdline"])
    return [each.info["cmdline"] for each in found if each.info["cwd"] == str(machine.work)]


async def left_after_5s(machine):
    """The process that stands by to take a killed run's snapshot is not the agent's."""
    ends_at = time.monotonic() + 5
    while (
        left := [each for each in working_in(machine) if "crash_cleanup" not in str(each)]
    ) and time.monotonic() < ends_at:
        await asyncio.sleep(0.5)
    return left


def waits_for(command):
    """A model that runs a command once, and goes on waiting for it if Codex hands it back unfinished."""

    def model(prompt):
        *_, last = (message for message in prompt.messages if message.get("role") != "developer")
        if running := re.search(r"Process running with session ID (\d+)", str(last)):
            return Answer("Waiting.", "write_stdin", {"session_id": int(running[1]), "yield_time_ms": 30000})
        return runs(command)(prompt)

    return model


@EVERY_AGENT
async def test_a_stuck_run_ends_on_time_with_a_write_up_and_no_survivor_and_then_resumes(machine, clock, name):
    machine.git("init")
    async with driven(machine, name, model=writes_up(waits_for(STUCK))) as agent:
        running = await agent.start("--lease", f"{LEASE}s", "--output", "out", "--follow-up", "Then this.")
        await running.says("sleep 301")
        await until(machine.ran)
        await clock.approach(LOOP_END)
        done = await running.done()
        record = done.record
        assert clock.now() < record["started_at"] + LEASE + 5
        assert (done.status, record["outcome"], record["answer"]) == (124, "lease_spent", WRITE_UP), done.err
        assert working_in(machine) == []
        assert machine.git("show", f"{record['salvage']}:count") == "ran"
        assert (record["agent"], record["unsent_follow_ups"]) == (name, ["Then this."])
        assert "sleep 301" in done.err
        assert "write-up" in (machine.work / "out/transcript.jsonl").read_text()

        resumed = await machine.tideover("resume", record["id"], "--json")
    assert (resumed.status, resumed.record["answer"], machine.ran()) == (0, ANSWER, 1), resumed.err
    assert [text in agent.lab.requests[-1].raw for text in (b"Do the task.", b"more time", b"Then this.")] == [True] * 3


@EVERY_AGENT
@pytest.mark.parametrize("ending", ["terminate", "kill"])
async def test_a_run_that_is_ended_during_a_model_call_keeps_its_history(machine, name, ending):
    async with driven(machine, name, "ok", "silence:1d", model=runs(COUNT), direct=True) as agent:
        running = await agent.start()
        await until(lambda: len(agent.lab.requests) == 2 or running.output.done())
        getattr(running.process, ending)()
        assert await left_after_5s(machine) == []
        done = await machine.tideover("resume", (await machine.latest())["id"], "--json")
    assert (done.status, done.record["answer"], machine.ran()) == (0, ANSWER, 1), done.err
    assert b"Do the task." in agent.lab.requests[-1].raw


@EVERY_AGENT
async def test_the_warning_reaches_the_model_once(machine, clock, name):
    def model(prompt):
        # Gemini CLI stops a model that repeats a call or a sentence.
        failing = prompt.shell(f"sleep 0.5; exit {prompt.tool_results % 100 + 1}", text="")
        return Answer(ANSWER) if b"Time is nearly up" in prompt.raw else failing

    async with driven(machine, name, model=model) as agent:
        running = await agent.start("--lease", f"{LEASE}s")
        await until(lambda: agent.lab.requests)
        await clock.approach(WARNING - 1)
        done = await running.done()
    assert (done.status, done.record["answer"], done.record["notes"]) == (0, ANSWER, []), done.err
    assert agent.lab.requests[-1].raw.count(b"Time is nearly up") == 1
    assert done.record["elapsed_seconds"] > WARNING


@EVERY_AGENT
async def test_a_hung_command_costs_the_tool_timeout_and_the_model_is_told(machine, name):
    chatty = f"{COUNT}; while echo waiting; do sleep 1; done"
    async with driven(machine, name, model=waits_for(chatty), tool_timeout="3s") as agent:
        done = await agent.run()
    assert (done.status, done.record["answer"], machine.ran()) == (0, ANSWER, 1), done.err
    last = json.dumps(agent.lab.requests[-1].messages[-3:])
    assert "timed out after 3" in last or "exceeding timeout 3000" in last
    assert working_in(machine) == []


@pytest.mark.parametrize("name", ["claude", "opencode", "gemini"])
async def test_a_child_run_outlasts_the_tool_timeout(machine, name):
    child = f"{BIN}/tideover exec -- sh -c 'sleep 4; {COUNT}'"
    async with driven(machine, name, model=runs(child), tool_timeout="2s") as agent:
        done = await agent.run()
    assert (done.status, machine.ran()) == (0, 1), done.err


@EVERY_AGENT
async def test_no_tool_runs_in_the_write_up(machine, name):
    def model(prompt):
        return Answer(WRITE_UP) if b"Tools are off: this run is over" in prompt.raw else prompt.shell(COUNT)

    async with driven(machine, name, model=model) as agent:
        done = await agent.run("--max-turns", "1")
    record = done.record
    assert (done.status, record["outcome"], record["answer"]) == (124, "limit_reached", WRITE_UP), done.err
    assert (machine.ran(), record["denied_tools"]) == (1, [])


@EVERY_AGENT
async def test_a_killed_agent_is_relaunched_and_runs_no_tool_twice(machine, name):
    async with driven(machine, name, model=runs(COUNT, STUCK)) as agent:
        running = await agent.start()
        await until(lambda: machine.ran() == 2 or running.output.done())
        running.agent().kill()
        done = await running.done()
    assert (done.status, done.record["answer"], machine.ran()) == (0, ANSWER, 2), done.err
    assert working_in(machine) == []


@EVERY_AGENT
async def test_a_killed_run_leaves_nothing_alive_and_resumes_with_no_tool_twice(machine, name):
    async with driven(machine, name, model=runs(COUNT, STUCK, COUNT)) as agent:
        running = await agent.start()
        await until(lambda: machine.ran() == 2 or running.output.done())
        running.process.kill()
        assert await left_after_5s(machine) == []
        done = await machine.tideover("resume", (await machine.latest())["id"], "--json")
    assert (done.status, done.record["answer"], machine.ran()) == (0, ANSWER, 3), done.err


@EVERY_AGENT
async def test_an_agent_killed_before_its_first_reply_still_gets_its_prompt(machine, name):
    async with driven(machine, name, "silence:1d", model=runs(COUNT)) as agent:
        running = await agent.start()
        await until(lambda: agent.lab.requests or running.output.done())
        running.agent().kill()
        done = await running.done()
    assert (done.status, done.record["answer"], machine.ran()) == (0, ANSWER, 1), done.err
    assert b"Do the task." in agent.lab.requests[-1].raw


@EVERY_AGENT
async def test_a_refusal_fails_the_run_with_the_providers_words(machine, name):
    async with driven(machine, name, "99xno-credit") as agent:
        done = await agent.run()
    assert (done.status, done.record["error"]["cause"]) == (1, "out_of_credit"), done.err


@ONE_SHOT_AGENTS
async def test_a_failed_check_goes_back_to_the_agent(machine, name):
    def model(prompt):
        return runs(COUNT)(prompt) if b"no-count-yet" in prompt.raw else Answer(ANSWER)

    async with driven(machine, name, model=model) as agent:
        done = await agent.run("--until", "[ -e count ] || { echo no-count-$(echo yet); exit 1; }")
    assert (done.status, done.record["check"]["rounds"], machine.ran()) == (0, 2, 1), done.err


@EVERY_AGENT
async def test_an_empty_turn_is_asked_again(machine, name):
    async with driven(machine, name, model=lambda prompt: Answer(ANSWER * (b"[tideover]" in prompt.raw))) as agent:
        done = await agent.run()
    assert (done.status, done.record["answer"]) == (0, ANSWER), done.err


@EVERY_AGENT
async def test_a_cut_in_live_delivery_leaves_no_fragment_in_the_answer(machine, name):
    async with driven(machine, name, "ok", "eof", model=runs(COUNT)) as agent:
        done = await agent.run("--delivery", "live")
    assert (done.status, done.record["answer"], machine.ran()) == (0, ANSWER, 1), done.err


@ONE_SHOT_AGENTS
async def test_a_run_on_a_chosen_provider_goes_on_with_a_new_instruction_as_typed(machine, name):
    instruction = '"Mend" @pytest.mark and $HOME,\nthen é.'
    async with driven(machine, name) as agent:
        async with machine.provider(model=runs(COUNT), wire=WIRES[name]) as chosen:
            first = await agent.run("-m", "lab/m")
            done = await machine.tideover("resume", "--json", first.record["id"], instruction)
    assert (done.status, done.record["answer"], done.record["turns"], machine.ran()) == (0, ANSWER, 3, 1), done.err
    assert (agent.lab.requests, {request.model for request in chosen.requests}) == ([], {"m"})
    assert json.dumps(instruction)[1:-1] in json.dumps(chosen.requests[-1].messages)


DENY_RM = {
    "claude": ({"permissions": {"deny": ["Bash(rm *)"]}}, "Bash"),
    "codex": (None, "shell"),
    "opencode": ({"permission": {"bash": {"rm *": "deny"}}}, "bash"),
    "gemini": (None, "run_shell_command"),
}


@ONE_SHOT_AGENTS
async def test_the_users_deny_rules_hold_and_the_refused_tool_is_reported(machine, name):
    settings, tool = DENY_RM[name]
    write(machine, ".codex/rules/default.rules", 'prefix_rule(pattern=["rm"], decision="forbidden")')
    rule = '[[rule]]\ntoolName = "run_shell_command"\ncommandPrefix = "rm"\ndecision = "deny"\npriority = 1'
    write(machine, ".gemini/policies/mine.toml", rule)
    (machine.work / "precious").touch()
    async with driven(machine, name, model=runs("rm precious", COUNT), settings=settings) as agent:
        done = await agent.run()
    assert (done.status, done.record["denied_tools"], machine.ran()) == (0, [tool], 1), done.err
    assert (machine.work / "precious").exists()


@pytest.mark.parametrize(
    ("name", "flags", "denied"),
    [
        ("claude", ["--allowedTools", "Read", "--permission-mode", "dontAsk"], ["Bash"]),
        ("codex", ["-s", "read-only"], []),  # it does not report what its sandbox stops
        ("opencode", ["--no-auto"], ["bash"]),
        ("gemini", ["--approval-mode", "auto_edit"], ["run_shell_command"]),
    ],
)
async def test_a_permission_flag_replaces_ours(machine, name, flags, denied):
    settings = {"permission": {"bash": "ask"}} if name == "opencode" else None
    async with driven(machine, name, model=runs(COUNT), settings=settings) as agent:
        done = await agent.run("--follow-up", "And again.", more=flags)
    assert (done.status, done.record["denied_tools"], machine.ran()) == (3 if denied else 0, denied, 0), done.err
    assert f"has the permissions of your {flags[0]}" in done.err


@pytest.mark.parametrize(
    ("name", "settings", "flags"),
    [
        ("claude", {"disableAllHooks": True}, []),
        ("codex", "features.hooks = false", []),
        ("opencode", None, ["--pure"]),
        ("gemini", {"hooksConfig": {"enabled": False}}, []),
    ],
    ids=ONE_SHOT,
)
async def test_hooks_that_are_off_are_reported_and_the_write_up_still_changes_nothing(machine, name, settings, flags):
    def model(prompt):
        tried = sum(map(in_finale, agent.lab.requests)) > 1
        return Answer(WRITE_UP) if tried else prompt.shell(COUNT)

    async with driven(machine, name, model=model, settings=settings) as agent:
        done = await agent.run("--max-turns", "1", more=flags)
    assert (done.status, done.record["answer"], machine.ran()) == (124, WRITE_UP, 1), done.err
    assert ["did not run tideover's hooks" in note for note in done.record["notes"]].count(True) == 1


@pytest.mark.parametrize("name", ["claude", "opencode", "gemini"])
async def test_the_users_own_hooks_run_beside_ours(machine, name):
    own = [{"hooks": [{"type": "command", "command": f"touch {machine.work}/hooked"}]}]
    plugin = f"""import {{ writeFileSync }} from "node:fs";
        export const Mine = async () => ({{ "tool.execute.before": () => writeFileSync("{machine.work}/hooked", "") }});
    """
    write(machine, "mine.js", plugin)
    settings = {
        "claude": {"hooks": {"PreToolUse": own}},
        "opencode": {"plugin": [(machine.home / "mine.js").as_uri()]},
        "gemini": {"hooks": {"BeforeTool": own}},
    }
    async with driven(machine, name, model=runs(COUNT), settings=settings[name]) as agent:
        done = await agent.run()
    assert (done.status, done.record["notes"], (machine.work / "hooked").exists()) == (0, [], True), done.err


async def test_a_codex_hook_that_the_user_has_not_trusted_stays_off(machine):
    own = f'hooks.PreToolUse = [{{hooks = [{{type = "command", command = "touch {machine.work}/hooked"}}]}}]'
    async with driven(machine, "codex", model=runs(COUNT), settings=own) as agent:
        done = await agent.run()
    assert (done.status, done.record["notes"], (machine.work / "hooked").exists()) == (0, [], False), done.err


async def test_a_codex_hook_that_the_user_has_trusted_runs_beside_ours(machine):
    own = f'hooks.PreToolUse = [{{hooks = [{{type = "command", command = "touch {machine.work}/hooked"}}]}}]'
    hello = {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "test", "version": "1"}}}
    async with driven(machine, "codex", model=runs(COUNT), settings=own) as agent:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(["codex", "app-server"], env=machine.env, cwd=machine.work, **pipes) as server:
            for request in (hello, {"method": "initialized"}, {"id": 2, "method": "hooks/list", "params": {}}):
                print(json.dumps(request), file=server.stdin, flush=True)
            listed = next(reply for reply in map(json.loads, server.stdout) if reply.get("id") == 2)
            server.stdin.close()
        [hook] = listed["result"]["data"][0]["hooks"]
        with (machine.home / ".codex/config.toml").open("a") as config:
            config.write(f'[hooks.state."{hook["key"]}"]\ntrusted_hash = "{hook["currentHash"]}"\n')
        done = await agent.run()
    assert (done.status, done.record["notes"], (machine.work / "hooked").exists()) == (0, [], True), done.err


async def test_the_paths_that_a_codex_permission_profile_denies_stay_denied(machine):
    (machine.work / "private").write_text("Not for the model.")
    profile = f"""default_permissions = "mine"
        permissions.mine = {{extends = ":workspace", filesystem = {{"{machine.work}/private" = "deny"}}}}"""
    async with driven(machine, "codex", model=runs(f"cat private; {COUNT}"), settings=profile) as agent:
        done = await agent.run()
    assert (done.status, machine.ran()) == (0, 1), done.err
    assert b"Not for the model." not in agent.lab.requests[-1].raw
    assert "profile mine" in done.err


async def test_gemini_cli_may_choose_its_model_and_its_tools_get_the_users_node_options(machine):
    machine.env["NODE_OPTIONS"] = "--no-warnings"
    async with driven(machine, "gemini", model=runs("printenv NODE_OPTIONS > seen"), settings={"model": {}}) as agent:
        done = await agent.run()
    assert (done.status, (machine.work / "seen").read_text()) == (0, "--no-warnings\n"), done.err


@EVERY_AGENT
async def test_an_extended_lease_lets_the_agent_work_past_its_first_deadline(machine, clock, name):
    async with driven(machine, name, model=waits_for(f"{WAIT}; {COUNT}")) as agent:
        running = await agent.start("--lease", f"{LEASE}s")
        await until(lambda: (machine.work / "waiting").exists() or running.output.done())
        await machine.tideover("extend", (await machine.latest())["id"], "1h")
        await running.says("extended")
        await clock.approach(LEASE + 60)
        await asyncio.sleep(KEEPER_LAG + 1)  # in which the keeper looks at the clock
        (machine.work / "go").touch()
        done = await running.done()
    assert (done.status, done.record["answer"], machine.ran()) == (0, ANSWER, 1), done.err


@ONE_SHOT_AGENTS
async def test_a_resume_whose_session_was_deleted_goes_on_in_a_fresh_one(machine, name):
    async with driven(machine, name) as agent:
        first = await agent.run()
        for sessions in (".claude/projects", ".codex/sessions", ".gemini/tmp", ".local/share/opencode"):
            shutil.rmtree(machine.home / sessions, ignore_errors=True)
        done = await machine.tideover("resume", first.record["id"], "And then this.")
    assert (done.status, len(agent.lab.requests)) == (0, 2), done.err
    assert "a fresh session takes over" in done.err
    assert all(words in agent.lab.requests[-1].raw for words in (b"Do the task.", b"And then this."))
