"""A ``Session`` with each real agent, and with small programs that misbehave in an agent's place."""

import asyncio
import json
import re
import shutil
import sys

import pytest

from tests.support import clients
from tests.support.driven import write
from tests.support.machine import COUNT, Machine, alive, until
from tests.support.marks import slow
from tests.support.sessions import BRIEFING, talk_to
from tideover.agents import events, travel
from tideover.agents.events import Answered, Broken, Exited, NoticeDelivered, Spent, StoppedByUser, ToolStarted
from tideover.agents.hooks import Hooks
from tideover.agents.spend import Spend
from tideover.faults import render
from tideover.faults.model import ANSWER, Answer, runs
from tideover.process.spawn import capture
from tideover.verdicts import Cause, Sign

DONE = Answered(text=ANSWER)
STOP = """echo '{"continue": false, "stopReason": "enough"}'"""
BLOCK = "echo enough >&2; exit 2"
INIT = {"type": "system", "subtype": "init", "session_id": "s"}


EACH = ["claude", "pi", "codex", slow("opencode"), slow("gemini")]
MORE = ["claude", "pi", slow("codex"), slow("opencode"), slow("gemini")]


def hook(event, command):
    return {"hooks": {event: [{"hooks": [{"type": "command", "command": command}]}]}}


def prints(*records, then="pass"):
    """A program in Claude Code's place."""
    lines = "".join(json.dumps(record) + "\n" for record in records)
    return [sys.executable, "-S", "-c", f"import os, sys, time; print({lines!r}, flush=True); {then}"]


@pytest.mark.parametrize("name", EACH)
async def test_every_agent_gives_the_same_events_and_gets_its_briefing_and_notices(machine, name):
    odd = 'Say "é" \\n $HOME %s\nnow.'
    async with talk_to(machine, name, model=runs(COUNT, COUNT)) as talk:
        for key, text in [("a", "Replaced."), ("a", odd), ("b", "Another.")]:
            talk.session.notify(key, text)
        assert await talk.ask() == DONE
    kinds = [type(event) for event in talk.only(events.TurnEnded | ToolStarted | events.ToolEnded)]
    assert kinds == [events.TurnEnded, ToolStarted, events.ToolEnded] * 2 + [events.TurnEnded]
    first, second = talk.only(ToolStarted)
    assert (first.call, first.is_command, first.timeout, COUNT in first.label) == (second.call, True, None, True)
    assert len({event.result for event in talk.only(events.ToolEnded)}) == 1
    calls = [event for event in talk.only(Spent) if not event.whole_session]
    assert sum((event.spend for event in calls), Spend()) == Spend(3300, 210, 1500)
    assert {event.model for event in calls} == {talk.lab.requests[0].model}
    assert talk.only(NoticeDelivered | events.Noted) == [NoticeDelivered("a"), NoticeDelivered("b")]
    sent = json.dumps(talk.lab.requests[-1].body)
    counts = [sent.count(json.dumps(text)[1:-1]) for text in (odd, "Another.", "Replaced.", BRIEFING)]
    assert counts == [1, 1, 0, 1]
    assert not any(b"_delta" in line or b"message_update" in line for line in talk.log)


@pytest.mark.parametrize("name", MORE)
async def test_an_interrupted_agent_goes_on_with_its_tools_off_and_a_new_lease_has_a_new_briefing(machine, name):
    pid = machine.work / "pid"
    async with talk_to(machine, name, model=runs("echo $$ > p; mv p pid; exec sleep 600", COUNT)) as talk:
        asking = asyncio.create_task(talk.ask())
        await until(lambda: pid.exists() and (name == "codex" or talk.only(ToolStarted)))
        asking.cancel()
        talk.session.turn_tools_off("No more tools.")
        await talk.session.interrupt()
        await until(lambda: not alive(int(pid.read_text())))
        assert len(talk.only(events.ToolEnded)) == len(talk.only(ToolStarted))
        assert await talk.ask("Write it up.") == DONE
    assert (machine.ran(), b"No more tools" in talk.lab.requests[-1].raw) == (0, True)
    assert talk.only(events.ToolDenied) == []
    async with talk_to(machine, name, briefing="Now until nine.") as later:
        assert await later.ask("More.", session=talk.id) == DONE
        assert all(words in later.lab.requests[-1].raw for words in (b"Now until nine.", b"Do the task."))
        gone = "ses_0123" if name == "opencode" else "2cdb5415-29b4-4fb5-9344-8fbf2ef76b70"
        assert isinstance(await later.ask(session=gone), events.SessionGone)


@pytest.mark.parametrize("name", MORE)
async def test_a_session_goes_on_in_another_home_and_folder(machine, tmp_path, name):
    def places(of):
        return {"folder": of.root / name, "directory": of.work}

    (root := tmp_path / "other").mkdir()
    other, packed = Machine(root), tmp_path / "packed"
    async with talk_to(machine, name, model=runs(answer="I remember this. A made-up-key.")) as talk:
        await talk.ask()
        assert await travel.pack(name, talk.id, into=packed, secrets=["made-up-key"], **places(machine))
    for folder in (machine.work, machine.home):
        shutil.rmtree(folder)
    file = packed / f"{name}.jsonl"
    file.write_text(file.read_text().replace(talk.id, "../../escaped").replace('"lab"', '"elsewhere"'))
    async with talk_to(other, name, model=runs(COUNT)) as moved:
        moved.lab._serial = 10  # a provider never gives two replies the same id
        assert await moved.ask("Go on.", session=await travel.unpack(name, packed, **places(other))) == DONE
        for damaged in (b"", b"\xff\x00", b'{"type": "nothing"}\n'):
            file.write_bytes(damaged)
            assert await travel.unpack(name, packed, **places(other)) is None
    assert (b"I remember this." in moved.lab.requests[0].raw, other.ran()) == (True, 1)
    assert b"made-up-key." not in moved.lab.requests[0].raw
    assert [*tmp_path.rglob("*escaped*")] == []


@pytest.mark.parametrize("name", MORE)
async def test_a_held_tool_runs_once_it_is_released_and_never_if_the_agent_is_interrupted(machine, name):
    def model(prompt):
        talk.session.hold("now" if len(talk.lab.requests) <= 2 else None)
        return runs(COUNT, COUNT)(prompt)

    async with talk_to(machine, name, model=model) as talk:
        asking = asyncio.create_task(talk.ask())
        for calls in (1, 2):
            talk.session.hold("now" if calls == 1 else None)
            await until(lambda calls=calls: len(talk.lab.requests) >= calls)
            await asyncio.sleep(0.5)  # in which a tool that is not held would run
            assert (machine.ran(), len(talk.lab.requests)) == (calls - 1, calls)
        await talk.session.interrupt()
        assert (type(await asking), machine.ran()) == (Exited, 1)
        assert await talk.ask("Go on.") == DONE


async def test_pi_sends_the_same_request_again_and_does_not_ask_twice_for_an_answer_that_it_has(machine):
    async with talk_to(machine, "pi", "eof") as talk:
        assert (await talk.ask()).verdict.cause is Cause.TRUNCATED
        assert talk.only(events.PromptKept)
        assert await talk.ask("Go on.", is_new=False) == DONE
        await talk.session.close()
        assert await talk.ask("Go on.", is_new=False) == DONE
    first, second = talk.lab.requests
    assert first.raw == second.raw


@pytest.mark.parametrize(
    ("name", "event", "command"),
    [
        ("claude", "PostToolUse", STOP),
        ("claude", "UserPromptSubmit", BLOCK),
        slow("gemini", "AfterTool", STOP),
        slow("gemini", "BeforeModel", STOP),
        slow("gemini", "BeforeAgent", BLOCK),
    ],
)
async def test_a_stop_by_the_users_hook_is_no_answer(machine, name, event, command):
    async with talk_to(machine, name, model=runs(COUNT), settings=hook(event, command)) as talk:
        result = await talk.ask()
    assert isinstance(result, StoppedByUser)
    assert "enough" in result.reason


@pytest.mark.agents
async def test_a_stop_by_codexs_hook_or_pis_extension_is_no_answer(machine):
    blocks = f'[[hooks.UserPromptSubmit]]\nhooks = [{{type = "command", command = "{BLOCK}"}}]'
    async with talk_to(machine, "codex", settings=blocks, arguments=["--dangerously-bypass-hook-trust"]) as talk:
        assert isinstance(await talk.ask(), StoppedByUser)
    write(machine, ".pi/agent/extensions/a.js", 'export default (pi) => pi.on("tool_call", (_, ctx) => ctx.abort());')
    async with talk_to(machine, "pi", model=runs(COUNT)) as talk:
        assert isinstance(await talk.ask(), StoppedByUser)


async def test_claude_codes_own_limit_and_own_command_are_no_answer(machine):
    async with talk_to(machine, "claude", model=runs(COUNT), arguments=["--max-turns", "1"]) as talk:
        assert isinstance(await talk.ask("/usage"), Broken)
        assert isinstance(await talk.ask(), StoppedByUser)


@pytest.mark.parametrize("name", ["claude", *map(slow, ["pi", "codex", "opencode", "gemini"])])
async def test_a_refusal_on_grounds_of_policy_has_no_remedy(machine, monkeypatch, name):
    reasons = {b"end_turn": b"refusal", b"stop": b"content_filter", b"max_output_tokens": b"content_filter"}

    def stream(*given, whole=render.stream):
        parts = whole(*given)
        for usual, refused in (reasons | {b"STOP": b"SAFETY"}).items():
            parts = [(part, event.replace(b'"%s"' % usual, b'"%s"' % refused)) for part, event in parts]
        return parts

    monkeypatch.setattr(render, "stream", stream)
    async with talk_to(machine, name, model=lambda _: Answer("I can", cut_short=name == "codex")) as talk:
        assert (await talk.ask()).verdict.sign is Sign.NO_REMEDY
    assert talk.only(events.Retried) == []


@pytest.mark.parametrize(
    ("name", "fault", "kind"),
    [
        ("claude", "extra-usage:1h", events.PaidUsageSeen),
        ("claude", "overage-in-use:1h", events.PaidUsageSeen),
        slow("pi", "extra-usage:1h", events.PaidUsageSeen),
        slow("pi", "overage-in-use:1h", events.PaidUsageSeen),
        slow("codex", "extra-usage:1h", events.PaidUsageSeen),
        slow("claude", "overload", events.Retried),
        slow("codex", "eof", events.Retried),
        slow("opencode", "overload", events.Retried),
    ],
)
async def test_paid_usage_and_an_agents_own_retries_are_seen(machine, name, fault, kind):
    async with talk_to(machine, name, fault, subscription=name in ("claude", "pi")) as talk:
        assert await talk.ask() == DONE
    assert talk.only(kind)


@pytest.mark.agents
async def test_gemini_clis_cut_full_context_and_loop_are_no_answer_even_with_its_hooks_off(machine):
    async def result_of(model):
        talk.lab.model = model
        return await talk.session.ask("Do the task.", session=None, is_new=True)

    def fills(prompt):
        filling = Answer("Look.", "run_shell_command", {"command": "seq 3000"}, input_tokens=1_048_570)
        return Answer(ANSWER) if prompt.tool_results else filling

    settings = {"hooksConfig": {"enabled": False}, "model": {"name": "gemini-2.5-flash", "disableLoopDetection": False}}
    async with talk_to(machine, "gemini", "ok", "eof", settings=settings) as talk:
        assert (await result_of(runs(COUNT))).verdict.cause is Cause.TRUNCATED
        assert (await result_of(fills)).verdict.cause is Cause.CONTEXT_OVERFLOW
        assert await result_of(runs(COUNT, answer="")) == Answered(text="")
        assert isinstance(await result_of(lambda prompt: prompt.shell("true")), events.LoopDetected)
    assert len(talk.only(events.Noted)) == 1


@pytest.mark.agents
async def test_gemini_cli_may_repeat_a_command_while_it_waits(machine):
    async with talk_to(machine, "gemini", model=runs(*[COUNT] * 7)) as talk:
        assert (await talk.ask(), machine.ran()) == (DONE, 7)


@pytest.mark.agents
async def test_the_tokens_of_opencodes_sub_agents_count(machine):
    def model(prompt):
        if prompt.tool_results or b"Do the task." not in prompt.raw:
            return Answer(ANSWER)
        return Answer("", "task", {"description": "Look", "prompt": "Look around.", "subagent_type": "general"})

    async with talk_to(machine, "opencode", model=model) as talk:
        assert await talk.ask() == DONE
    assert (len(talk.lab.requests), sum(event.spend.input for event in talk.only(Spent))) == (3, 3300)


@pytest.mark.agents
async def test_the_tokens_of_codexs_sub_agents_count(machine, monkeypatch):
    def model(prompt):
        if len(talk.lab.requests) == 1:
            return Answer("", "spawn_agent", {"task_name": "look", "message": "Look.", "fork_turns": "none"})
        if b"Do the task." in prompt.raw and prompt.tool_results == 1:
            return Answer("", "wait_agent", {"timeout_ms": 10000})
        return Answer(ANSWER)

    def stream(*given, whole=render.stream):
        named = rb'"namespace":"collaboration",\g<0>'
        return [(part, re.sub(rb'"name":"\w+_agent"', named, event)) for part, event in whole(*given)]

    monkeypatch.setattr(render, "stream", stream)
    async with talk_to(machine, "codex", model=model) as talk:
        assert await talk.ask() == DONE
    assert any(b"Do the task." not in request.raw for request in talk.lab.requests)
    assert sum(event.spend.input for event in talk.only(Spent)) == 1100 * len(talk.lab.requests)


@pytest.mark.agents
async def test_opencode_compacts_after_an_overflow_and_codex_reports_it(machine):
    def model(prompt):
        if not prompt.body.get("tools"):
            return Answer("The work so far.")
        return Answer(ANSWER) if b"The work so far." in prompt.raw else prompt.shell(COUNT)

    async with talk_to(machine, "opencode", "ok", "overflow", model=model) as talk:
        assert await talk.ask() == DONE
    async with talk_to(machine, "codex", "overflow") as talk:
        assert (await talk.ask()).verdict.cause is Cause.CONTEXT_OVERFLOW


@pytest.mark.agents
async def test_opencode_does_not_wait_for_npm_and_its_tools_can_still_use_it(machine, monkeypatch):
    async def never_answers(reader, writer):
        await reader.read()
        writer.close()

    async with await asyncio.start_server(never_answers, "127.0.0.1", 0) as registry:
        monkeypatch.delitem(clients.QUIET, "npm_config_offline", raising=False)
        monkeypatch.setitem(
            clients.QUIET, "npm_config_registry", "http://{}:{}".format(*registry.sockets[0].getsockname())
        )
        async with talk_to(machine, "opencode", model=runs("env > variables")) as talk:
            assert await asyncio.wait_for(talk.ask(), 120) == DONE  # npm's own time limit is five minutes
    assert "offline=" not in (machine.work / "variables").read_text().lower()


@pytest.mark.parametrize("name", ["claude", slow("pi"), slow("opencode")])
async def test_a_command_has_the_default_time_limit_unless_it_starts_a_run(machine, name):
    model = runs(f"sleep 600; {COUNT}", f"sleep 1; {COUNT} # tideover batch tasks.md")
    async with talk_to(machine, name, model=model, tool_timeout=0.3) as talk:
        assert await talk.ask() == DONE
    assert (machine.ran(), [event.timeout for event in talk.only(ToolStarted)]) == (1, [None, None])


async def test_an_agent_that_has_answered_and_stays_is_ended(machine):
    result = {"type": "result", "result": ANSWER, "num_turns": 1}
    async with talk_to(machine, "claude", program=prints(INIT, result, then="time.sleep(600)")) as talk:
        assert await talk.ask() == DONE


@pytest.mark.parametrize(
    ("program", "kind", "words"),
    [
        (prints(INIT, then="sys.exit('out of memory')"), Exited, "status 1: out of memory"),
        (prints(then="print('bad luck', file=sys.stderr); os.kill(os.getpid(), 9)"), Exited, "status 137: bad luck"),
        (prints(then="sys.exit('unknown option')"), Broken, "unknown option"),
        (prints(INIT, then="[sys.stdout.write('x' * 2**20) for _ in iter(int, 1)]"), Broken, "more than 64 MiB"),
    ],
    ids=["crash", "signal", "no start", "endless line"],
)
async def test_an_agent_that_ends_with_no_result_is_explained(machine, program, kind, words):
    async with talk_to(machine, "claude", program=program) as talk:
        result = await talk.ask()
    assert isinstance(result, kind)
    assert words in result.error


async def test_a_close_that_was_cancelled_can_be_finished(machine):
    stubborn = (
        "import signal; signal.signal(15, signal.SIG_IGN); os.system('echo $PPID > p; mv p pid'); time.sleep(600)"
    )
    async with talk_to(machine, "claude", program=prints(INIT, then=stubborn)) as talk:
        asking = asyncio.create_task(talk.ask())
        await until((machine.work / "pid").exists)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(talk.session.close(), 0.05)
        await talk.session.close()
        assert (type(await asking), alive(int((machine.work / "pid").read_text()))) == (Exited, False)


async def test_one_of_many_parallel_hooks_delivers_a_notice_and_a_sub_agent_does_not_use_it_up(tmp_path):
    async def after_tool(**event):
        stdin = json.dumps(event | {"tool_name": "Bash"}, separators=(",", ":")).encode()
        done = await capture(["/bin/sh", "-c", hooks.command("PostToolUse")], stdin=stdin)
        assert (done.status, done.err) == (0, b"")
        return done.out and json.loads(done.out)["hookSpecificOutput"]["additionalContext"]

    delivered = []
    hooks = Hooks(tmp_path / "it's here", delivered.append)
    hooks.notify("warning", "Soon.")
    assert await after_tool(agent_id="sub") == "Soon."
    assert [*filter(None, await asyncio.gather(*(after_tool() for _ in range(8))))] == ["Soon."]
    hooks.notify("loop", "Never sent.")
    hooks.withdraw()
    assert (delivered, await after_tool()) == (["warning"], b"")
