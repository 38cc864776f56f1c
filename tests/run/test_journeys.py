"""Whole nights, as their users live them: from the command at bedtime to the morning."""

import asyncio
import contextlib
import os
import pty
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.run.journey import (
    ONE,
    THREE,
    TWO,
    held,
    is_held,
    is_work,
    last_call,
    let_go,
    paste,
    power_cut,
    project,
    saved_state,
    slow,
    works,
)
from tests.support import clients
from tests.support.driven import AGENTS, SUBSCRIPTION, driven, write
from tests.support.lab import KEY
from tests.support.machine import BIN, until
from tests.support.overnight import ADMIN, serve
from tideover.faults.model import ANSWER, Answer, runs
from tideover.faults.provider import ScriptedProvider

MESSAGE = "Keep the units in metres."
_TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


def subscribe(machine, port):
    """Claude Code is the only agent, and has a login. tideover has no config file."""
    (programs := machine.root / "bin").mkdir()
    for name in ("claude", "node", "git"):
        (programs / name).symlink_to(shutil.which(name, path=clients.path()))
    login = {"accessToken": SUBSCRIPTION, "refreshToken": "made-up", "expiresAt": 2**52, "scopes": ["user:inference"]}
    write(machine, ".claude/.credentials.json", {"claudeAiOauth": login | {"subscriptionType": "max"}})
    del machine.env["TIDEOVER_CONFIG"], machine.env["LAB_KEY"]
    machine.env |= clients.QUIET | {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{port}", "TERM": "xterm"}
    machine.env["PATH"] = f"{programs}:{BIN}:{os.defpath}"


class Terminal:
    def __init__(self):
        self._near, self.far = pty.openpty()
        self._shown = b""
        asyncio.get_running_loop().add_reader(self._near, self._read)

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-?]*[A-Za-z]", "", self._shown.decode(errors="replace"))

    def close(self):
        if self._near is not None:
            asyncio.get_running_loop().remove_reader(self._near)
            os.close(self._near)
            os.close(self.far)
            self._near = None

    def _read(self):
        self._shown += os.read(self._near, 65536)


@contextlib.asynccontextmanager
async def in_a_terminal(machine, *arguments):
    with contextlib.closing(Terminal()) as terminal:
        command = [sys.executable, "-c", _TAKE_TERMINAL, BIN / "tideover", *arguments]
        process = await asyncio.create_subprocess_exec(*command, stdin=terminal.far, env=machine.env, cwd=machine.work)
        try:
            yield terminal, process
        finally:
            if process.returncode is None:
                await power_cut(process.pid)
            await process.wait()


def printed(text, pattern):
    found = re.search(rf"{pattern}[^\r\n]*", text)
    assert found, text
    return found[0]


async def test_a_subscriber_gets_from_bedtime_through_a_closed_terminal_and_a_power_cut_to_a_merged_branch(machine):
    project(machine, **{"check.sh": "grep -q three steps\n"})
    deadline = time.localtime(time.time() + 8 * 3600)
    lab = ScriptedProvider([], works(ONE, held(machine), TWO, "sleep 300", THREE))
    async with lab.listening() as port:
        subscribe(machine, port)
        options = ["--worktree", "--until", "sh check.sh", "--deadline", time.strftime("%H:%M", deadline)]
        async with in_a_terminal(machine, "run", "Count to three.", *options) as (terminal, _):
            await is_held(machine)
            await until(lambda: "tideover watch" in terminal.text)
            bedtime = terminal.text
            terminal.close()

            run_id = printed(bedtime, "tideover watch").split()[2]
            assert (await machine.tideover("tell", run_id, MESSAGE)).status == 0
            await until(lambda: saved_state(machine)["queue"]["heard"])
            let_go(machine)
            await until(lambda: TWO.encode() in last_call(lab).raw)
            await until(lambda: any(b"sleep 300" in file.read_bytes() for file in machine.home.rglob("*.jsonl")))

        lost = await machine.tideover("show")
        resumed = await machine.tideover("resume", "--lost")
    assert re.search(f"Claude Code works until .*{time.strftime('%H:%M', deadline)}", bedtime)
    assert f"tideover resume {run_id}" in lost.out
    assert (resumed.status, resumed.out.strip()) == (0, ANSWER), resumed.err
    assert [last_call(lab).raw.count(text.encode()) for text in ("Count to three.", MESSAGE)] == [1, 1]
    assert {each.headers["authorization"] for each in lab.requests} == {f"Bearer {SUBSCRIPTION}"}

    morning = (await machine.tideover("show")).out
    assert ("steps" in morning, MESSAGE in morning, (machine.work / "steps").exists()) == (True, True, False)
    assert "+one\n+two\n+three\n" in (await paste(machine, printed(morning, "tideover diff"))).out
    for _ in range(2):
        assert (await paste(machine, printed(morning, r"git -C \S+ merge"))).status == 0
    assert (machine.git("show", "main:steps").split(), machine.git("status", "--short")) == (
        ["one", "two", "three"],
        "",
    )


@pytest.mark.parametrize("name", list(map(slow, AGENTS)))
async def test_tell_reaches_the_model_once_with_a_tools_result(machine, name):
    async with driven(machine, name, model=works(held(machine), ONE, TWO)) as agent:
        running = await agent.start()
        await is_held(machine, running)
        await machine.tideover("tell", saved_state(machine)["id"], MESSAGE)
        await until(lambda: saved_state(machine)["queue"]["heard"])
        let_go(machine)
        done = await running.done()
    calls = [each.raw for each in agent.lab.requests if is_work(each)]
    assert (done.status, len(calls)) == (0, 4), done.err
    assert calls[-1].count(MESSAGE.encode()) == 1
    assert [each["prompt"] for each in done.record["exchanges"]] == [clients.TASK, MESSAGE]


@pytest.mark.agents
@pytest.mark.parametrize(("name", "direct"), [("pi", False), ("pi", True), ("claude", True)])
async def test_tell_during_a_wait_for_a_usage_limit_reaches_the_model_once_after_it(machine, clock, name, direct):
    limit = "usage-limit:5m" if direct else "usage-limit:15s"  # the proxy's own wait is on a clock that cannot skip
    async with driven(
        machine, name, limit, model=works(ONE, TWO), direct=direct, ladder=["5m" if direct else "1s"]
    ) as agent:
        running = await agent.start("--lease", "2h")
        await until(
            lambda: saved_state(machine).get("phase") == "waiting" if direct else agent.lab.requests, within=120
        )
        assert (await machine.tideover("tell", saved_state(machine)["id"], MESSAGE)).status == 0
        await until(lambda: saved_state(machine)["queue"]["heard"])
        if direct:
            agent.lab.faults.clear()
            clock.skip_to(clock.now() + 600)
        done = await running.done()
    assert (done.status, (machine.work / "steps").read_text()) == (0, "one\ntwo\n"), done.err
    assert [last_call(agent.lab).raw.count(text.encode()) for text in (clients.TASK, MESSAGE)] == [1, 1]


@pytest.mark.agents
async def test_tell_reaches_a_run_on_another_machine_through_a_shared_proxy(machine):
    async with machine.provider(model=works(held(machine), ONE)) as lab:
        proxy = await serve(machine, {"TIDEOVER_HOME": str(machine.root / "proxy")})
        shared = {"TIDEOVER_ADMIN_TOKEN": ADMIN, "LAB_KEY": None}
        running = await machine.start("run", "Do the task.", "--json", "--proxy", proxy.url, env=shared)
        await is_held(machine, running)
        laptop = shared | {"TIDEOVER_HOME": str(machine.root / "laptop")}
        told = await machine.tideover("tell", saved_state(machine)["id"], MESSAGE, "--proxy", proxy.url, env=laptop)
        assert told.status == 0, told.err
        await until(lambda: saved_state(machine)["queue"]["heard"])
        let_go(machine)
        done = await running.done()
    assert (done.status, last_call(lab).raw.count(MESSAGE.encode())) == (0, 1)


@pytest.mark.agents
async def test_what_was_told_just_before_a_power_cut_is_not_lost(machine):
    async with machine.provider(model=works(held(machine), ONE)) as lab:
        running = await machine.start("run", "Do the task.")
        await is_held(machine, running)
        running.process.send_signal(signal.SIGSTOP)  # so that it cannot take the message from the ledger
        told = await machine.tideover("tell", saved_state(machine)["id"], MESSAGE)
        await power_cut(running.pid)
        resumed = await machine.tideover("resume", "--lost")
    assert (told.status, resumed.status, last_call(lab).raw.count(MESSAGE.encode())) == (0, 0, 1), resumed.err


async def test_resume_lost_with_nothing_lost_exits_0(machine):
    done = await machine.tideover("resume", "--lost")
    assert (done.status, done.out, "No lost run" in done.err) == (0, "", True)


@pytest.mark.agents
async def test_resume_lost_names_a_missing_key_and_then_goes_on_under_the_old_deadline(machine):
    async with machine.provider(model=works(held(machine), ONE)):
        running = await machine.start("run", "Do the task.", "--lease", "1h")
        await is_held(machine, running)
        await power_cut(running.pid)
        before = await machine.latest()
        keyless = await machine.tideover("resume", "--lost", env={"LAB_KEY": None})
        resumed = await machine.tideover("resume", "--lost")
    after = await machine.latest()
    assert (keyless.status, "LAB_KEY" in keyless.err, before["id"] in keyless.err) == (2, True, True), keyless.err
    assert (resumed.status, before["outcome"], after["outcome"]) == (0, "lost", "completed")
    assert after["started_at"] + after["lease_seconds"] == pytest.approx(before["started_at"] + 3600, abs=5)


@pytest.mark.agents
async def test_resume_agent_hands_the_task_to_another_and_resume_until_adds_a_check(machine):
    async with (
        driven(machine, "pi", model=works(ONE, held(machine))) as first,
        driven(machine, "claude", model=works(ONE, TWO)) as second,
    ):
        running = await first.start()
        await is_held(machine, running)
        running.process.terminate()
        run_id, calls = (await running.done()).record["id"], len(first.lab.requests)
        handed = await machine.tideover("resume", run_id, "--agent", "claude", "--json")
        assert (handed.status, (machine.work / "steps").read_text()) == (0, "one\ntwo\n"), handed.err
        assert [each["agent"] for each in handed.record["sessions"]] == ["pi", "claude"]
        assert (clients.TASK.encode() in last_call(second.lab).raw, len(first.lab.requests)) == (True, calls)

        second.lab.model = works(ONE, TWO, THREE)
        checked = await machine.tideover("resume", run_id, "--until", "grep -q three steps", "--json")
    assert (checked.status, checked.record["check"]["passed"], checked.record["agent"]) == (0, True, "claude")
    assert (machine.work / "steps").read_text() == "one\ntwo\nthree\n"


@pytest.mark.agents
async def test_resume_with_a_cap_of_no_turns_does_not_keep_the_old_cap_in_silence(machine):
    async with machine.provider(model=works(ONE, TWO)) as lab:
        capped = await machine.run("--max-turns", "1")
        calls = len(lab.requests)
        refused = await machine.tideover("resume", capped.record["id"], "--max-turns", "0")
    assert (refused.status, "at least 1" in refused.err, len(lab.requests)) == (2, True, calls), refused.err


@pytest.mark.agents
@pytest.mark.parametrize("name", ["claude", "gemini"])
async def test_a_file_that_the_checks_output_mentions_is_not_attached(machine, name):
    (machine.work / ".env").write_text("PASSWORD=in-no-request\n")
    (machine.work / "notes.txt").write_text("in-no-request\n")

    def model(prompt):
        return works(ONE)(prompt) if b"is not done until" in prompt.raw else Answer(ANSWER)

    async with driven(machine, name, model=model) as agent:
        done = await agent.run("--until", "echo see @.env and @notes.txt; test -e steps")
    assert (done.status, done.record["check"]["rounds"]) == (0, 2), done.err
    assert not [each for each in agent.lab.requests if b"in-no-request" in each.raw]


@pytest.mark.agents
@pytest.mark.parametrize(("name", "direct"), [*((name, False) for name in AGENTS), ("pi", True), ("claude", True)])
async def test_credentials_that_the_model_prints_are_in_nothing_that_is_kept(machine, name, direct):
    project(machine)
    out, secret = machine.root / "out", SUBSCRIPTION if direct else KEY
    shows = runs("env", f"echo {secret}; env | grep -e KEY -e TOKEN > found", answer=f"The key is {secret}.")
    async with driven(machine, name, model=shows, direct=direct) as agent:
        done = await agent.run("--output", out, "--until", f"env; cat found; tail -1 {machine.root}/config.toml")
    assert (done.status, b"PATH=" in last_call(agent.lab).raw) == (0, True), done.err
    state = machine.root / "state"
    kept = [*out.rglob("*.*"), *state.glob("ledger.db*"), *state.glob("runs/*/events.jsonl")]
    assert {"events.jsonl", "ledger.db", "run.json", "transcript.jsonl", f"{name}.jsonl"} <= {
        each.name for each in kept
    }
    credential = re.compile(rf"{secret}|tdv_[\w-]{{20}}".encode())
    assert [each.name for each in kept if credential.search(each.read_bytes())] == []
    assert not credential.search((done.out + done.err).encode())


@pytest.mark.agents
async def test_an_agent_whose_tools_were_taken_away_needs_review(machine):
    async with driven(machine, "claude", model=works(ONE), direct=True) as agent:
        done = await agent.run(more=["--allowedTools", "WebFetch"])
    assert (done.status, done.record["error"]["cause"], done.record["denied_tools"]) == (3, "tools_denied", ["Bash"])
    assert not (machine.work / "steps").exists()


@pytest.mark.agents
async def test_work_that_could_not_be_committed_is_not_offered_for_merging_and_a_resume_commits_it(machine):
    project(machine)
    async with machine.provider(model=works(ONE, "touch $(git rev-parse --git-dir)/HEAD.lock")) as lab:
        done = await machine.run("--worktree", "--output", machine.root / "out")
        record, calls = done.record, len(lab.requests)
        assert (done.status, record["outcome"], record["error"]["cause"]) == (1, "failed", "not_saved")
        assert (record["directory"] in done.err, " merge " in done.err) == (True, False)
        assert Path(record["directory"], "steps").read_text() == "one\n"
        assert "+one" in (machine.root / "out/changes.patch").read_text()

        next(machine.work.glob(".git/worktrees/*/HEAD.lock")).unlink()
        resumed = await paste(machine, printed(done.err, "tideover resume"))
    assert (resumed.status, machine.git("show", f"{record['branch']}:steps"), len(lab.requests)) == (0, "one", calls)
