"""``tideover exec``, with the official SDKs and with plain commands."""

import asyncio
import contextlib
import os
import pty
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.support import sdk_client
from tests.support.clock import LEASE
from tests.support.lab import CHAT, KEY, MESSAGES, RESPONSES, V1_WIRES
from tests.support.machine import BIN, COUNT, alive, until
from tests.support.marks import slow
from tests.support.overnight import WAIT
from tideover.faults.model import ANSWER, runs

CURL = """curl -sf -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model":"m"}' $ANTHROPIC_BASE_URL/v1/messages >/dev/null"""
DAEMON = "setsid sleep 300 >/dev/null 2>&1 & echo $! > daemon"


@pytest.mark.parametrize(
    "client", [[CHAT], slow([CHAT, "helper"]), [RESPONSES], slow([RESPONSES, "helper"]), [MESSAGES]], ids=str
)
async def test_an_sdk_gets_one_whole_answer_through_16_straight_faults(machine, client):
    faults = ["6xreset", "6xeof", "4xoverload", "silence:500ms", "cut-after-tool"]
    async with machine.provider(*faults, model=runs(COUNT)):
        done = await machine.tideover("exec", "--", sys.executable, sdk_client.__file__, *client)
    assert (done.status, done.out, machine.ran()) == (0, ANSWER + "\n", 1)
    start, *lines = done.err.splitlines()
    retries, line = lines[:17], lines[17]
    assert ("lab" in start, ["; retry in" in each for each in retries]) == (True, [True] * 17)
    assert "2 turns, 17 retries (7 disconnected, 6 truncated, 4 overloaded)" in line


@pytest.mark.parametrize("wire", V1_WIRES)
async def test_an_sdk_gets_an_exception_and_never_a_truncated_success(machine, wire):
    cuts = ["eof", "torn", "bare-done", "reset", "error", "hang", "overflow:1s"]
    script = (
        "import sys; from tests.support import sdk_client\n"
        f"for _ in range({2 * len(cuts)}):\n"
        f"    try: print(getattr(sdk_client, {wire.partition('-')[2]!r})(False))\n"
        "    except Exception as error: print(type(error).__name__)"
    )
    # After a live cut, calls are held until one is whole. So a whole answer follows each cut.
    faults = [fault for cut in cuts for fault in (cut, "ok")]
    async with machine.provider(*faults, upstream_idle="3s", keepalive="20ms"):
        root = str(Path(__file__).parents[2])
        done = await machine.tideover(
            "exec", "--delivery", "live", sys.executable, "-c", script, env={"PYTHONPATH": root}
        )
    assert done.out.splitlines() == ["APIStatusError" if wire == MESSAGES else "APIError", ANSWER] * len(cuts)


async def test_an_sdks_own_retries_do_not_multiply_ours(machine):
    async with machine.provider("99xeof", max_discards=3, keepalive="1m") as lab:
        done = await machine.tideover("exec", "--", sys.executable, sdk_client.__file__, CHAT)
    assert (done.status, len(lab.requests)) == (1, 3)
    assert "max_discards" in done.err


async def test_the_commands_streams_and_status_are_its_own(machine):
    async with machine.provider():
        done = await machine.tideover("exec", "--", "sh", "-c", f"{CURL}; {DAEMON}; cat; env; exit 7", stdin=b"given\n")
    assert (done.status, done.out.splitlines()[0], (await machine.latest())["outcome"]) == (7, "given", "failed")
    assert KEY not in done.out
    assert "not routed" not in done.err
    assert not alive(await machine.pid_in("daemon"))


async def test_a_command_that_made_no_call_gets_a_warning(machine):
    machine.configure(1)
    done = await machine.tideover("exec", "true")
    assert (done.status, "probably not routed" in done.err) == (0, True)


async def test_a_call_that_we_refuse_is_explained_though_the_command_hides_the_reason(machine):
    machine.configure(1)
    done = await machine.tideover("exec", "--max-cost", "1", "--", "sh", "-c", CURL.replace('"m"', '"unheard-of"'))
    assert "Its last call ended as rejected: a cost cap needs a price for lab/unheard-of" in done.err
    assert "not routed" not in done.err
    assert "cost cap needs a price" in " ".join((await machine.tideover("show")).out.split())


async def test_at_the_deadline_comes_sigterm_and_then_sigkill(machine, clock):
    machine.configure(1)
    machine.git("init")
    stubborn = f"trap 'echo told > told' TERM; {DAEMON}; while :; do sleep 0.1; done"
    running = await machine.start("exec", "--lease", f"{LEASE}s", "--", "sh", "-c", stubborn)
    await machine.pid_in("daemon")
    await clock.approach(LEASE)
    done, record = await running.done(), await machine.latest()
    assert (done.status, record["outcome"]) == (124, "lease_spent")
    assert LEASE < record["elapsed_seconds"] < LEASE + 5
    assert machine.git("show", f"{record['salvage']}:told") == "told"
    assert not alive(await machine.pid_in("daemon"))


async def test_a_command_that_fails_on_a_cap_exits_124(machine):
    async with machine.provider():
        done = await machine.tideover("exec", "--max-turns", "1", "--", "sh", "-c", f"{CURL} && {CURL}")
    assert (done.status, (await machine.latest())["outcome"]) == (124, "limit_reached")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_is_passed_on(machine, number):
    machine.configure(1)
    trapping = f"trap 'echo INT; exit' INT; trap 'echo TERM; exit' TERM; {DAEMON}; while :; do sleep 0.1; done"
    running = await machine.start("exec", "--", "sh", "-c", trapping)
    daemon = await machine.pid_in("daemon")
    running.process.send_signal(number)
    done = await running.done()
    assert (done.status, done.out, alive(daemon)) == (128 + number, number.name[3:] + "\n", False)


async def test_processes_end_even_if_the_keeper_is_killed(machine):
    machine.configure(1)
    running = await machine.start("exec", "--", "sh", "-c", f"{DAEMON}; echo $PPID > keeper; sleep 300")
    os.kill(await machine.pid_in("keeper"), signal.SIGKILL)
    assert (await running.done()).status == 137
    assert not alive(await machine.pid_in("daemon"))


async def test_an_interactive_command_keeps_the_terminal_and_its_ctrl_c(machine):
    machine.configure(1)
    near, far = pty.openpty()
    interactive = (
        "trap 'echo > interrupted' INT; [ -t 0 ] && echo $$ > shell; until read x; do :; done; echo $x > typed"
    )
    take_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", take_terminal, BIN / "tideover", "exec", "--", "sh", "-c", interactive]
    process = await asyncio.create_subprocess_exec(*command, stdin=far, env=machine.env, cwd=machine.work)
    try:
        await machine.pid_in("shell")
        os.write(near, b"\x03")
        await until((machine.work / "interrupted").exists)
        await asyncio.sleep(0.5)
        os.write(near, b"hello\n")
        assert await process.wait() == 0
    finally:
        os.close(near)
        os.close(far)
    assert (machine.work / "typed").read_text() == "hello\n"


async def test_several_first_runs_share_one_new_ledger(machine):
    async with machine.provider():
        everyone = await asyncio.gather(*(machine.tideover("exec", "sh", "-c", f"{CURL}; {CURL}") for _ in range(4)))
    assert [done.status for done in everyone] == [0] * 4
    assert [run["turns"] for run in (await machine.tideover("runs", "--json")).record] == [2] * 4


async def test_a_cap_is_booked_though_the_command_exits_0(machine):
    async with machine.provider():
        done = await machine.tideover("exec", "--max-turns", "1", "--", "sh", "-c", f"{CURL}; {CURL}; true")
    assert (done.status, "cap of 1 turn is reached" in done.err) == (0, True)


async def test_the_lease_holds_while_tideover_is_suspended(machine, clock):
    machine.configure(1)
    machine.git("init")
    running = await machine.start("exec", "--lease", f"{LEASE}s", "--", "sh", "-c", f"{DAEMON}; sleep 300")
    daemon = await machine.pid_in("daemon")
    deadline = (await machine.latest())["started_at"] + LEASE
    running.process.send_signal(signal.SIGSTOP)
    clock.skip_to(deadline)
    await until(lambda: not alive(daemon), within=5)
    clock.skip_to(deadline + 60)
    running.process.send_signal(signal.SIGCONT)
    assert ((await running.done()).status, bool((await machine.latest())["salvage"])) == (124, True)


async def test_closed_standard_streams_and_a_placeholder_key_in_the_path_do_no_harm(machine):
    machine.configure(1)
    env = machine.env | {"LAB_KEY": "lm-studio", "PATH": f"/opt/lm-studio/bin:{machine.env['PATH']}"}
    command = "tideover exec -- sh -c 'echo $PATH > path' <&- >&- 2>&-"
    assert await (await asyncio.create_subprocess_shell(command, env=env, cwd=machine.work)).wait() == 0
    assert (machine.work / "path").read_text().strip() == env["PATH"]


async def test_a_command_whose_only_call_was_refused_is_flagged_though_it_exits_0(machine):
    async with machine.provider("2xunauthorized"):
        done = await machine.tideover("exec", "sh", "-c", f"{CURL}; true")
        refused = await machine.latest()
        await machine.tideover("exec", "sh", "-c", f"{CURL}; {CURL}")
    assert (done.status, refused["outcome"], refused["error"]["cause"]) == (0, "failed", "unauthorized")
    assert (await machine.latest())["outcome"] == "completed"


@pytest.mark.agents
async def test_a_loop_that_keeps_calling_after_a_cap_is_ended_and_other_work_is_not(machine):
    async with machine.provider():
        capped = ["exec", "--max-turns", "1", "--lease", "2m", "sh", "-c"]
        working = await machine.start(*capped, f"{CURL}; {CURL}; {WAIT}; echo finished")
        await until((machine.work / "waiting").exists)
        loop = await machine.tideover(*capped, f"while :; do {CURL}; sleep 0.2; done")
        (machine.work / "go").touch()
        other = await working.done()
    assert (loop.status, other.status, other.out) == (124, 0, "finished\n")
    records = (await machine.tideover("runs", "--json")).record
    assert [(run["outcome"], run["elapsed_seconds"] < 120) for run in records] == [("limit_reached", True)] * 2


async def test_a_lease_that_ends_in_an_outage_names_the_cause(machine, clock):
    async with machine.provider("overload", "silence:1h"):
        running = await machine.start("exec", "--lease", f"{LEASE}s", "sh", "-c", f"{CURL}; sleep 300")
        await running.says("retry in")
        await clock.approach(LEASE)
        done = await running.done()
    assert (done.status, (await machine.latest())["error"]["cause"]) == (124, "overloaded")
    assert "provider lab was failing" in done.err


async def on_a_terminal(machine, *arguments):
    near, far = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), far)
    try:
        process = await asyncio.create_subprocess_exec(
            BIN / "tideover", *arguments, **streams, env=machine.env, cwd=machine.work
        )
        await process.wait()
    finally:
        os.close(far)
    screen = b""
    with os.fdopen(near, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # Linux ends it with an error
        while chunk := terminal.read(65536):
            screen += chunk
    return screen.decode()


def program_named(machine, name, script):
    (program := machine.root / name).write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return program


async def test_nothing_of_ours_is_printed_while_a_command_draws_the_screen(machine):
    draws = f"stty raw; echo BEGIN; sleep 1; {CURL}; sleep 1.5; echo END; stty sane"
    async with machine.provider("overload"):
        screen = await on_a_terminal(machine, "exec", "sh", "-c", draws)
    assert screen.partition("BEGIN")[2].split()[0] == "END"
    assert "1 retry" in screen


async def test_an_interactive_agent_streams_live_and_is_told_the_deadline_and_left_the_screen(machine):
    call = """curl -sN -H "x-api-key: $TIDEOVER_TOKEN" -d '{"model":"m","stream":true}' $TIDEOVER_URL/v1/messages"""
    told = 'until [ "$1" = --append-system-prompt-file ]; do shift; done; cat "$2" > told'
    agent = program_named(machine, "claude", f"echo BEGIN; {told}; {call} > stream; sleep 1.5; echo END")
    async with machine.provider("eof", wire=MESSAGES) as lab:
        screen = await on_a_terminal(machine, "exec", "--lease", "2h", agent)
    before, _, after = screen.partition("BEGIN")
    [deadline] = re.findall(r"The lease ends at (.*), in 2h", before)
    assert (deadline in (machine.work / "told").read_text(), after.split()[0]) == (True, "END")
    assert (len(lab.requests), "text_delta" in (machine.work / "stream").read_text()) == (1, True)


async def test_a_known_agent_that_is_ended_at_the_deadline_is_pointed_to_run(machine):
    machine.configure(1, MESSAGES)
    done = await machine.tideover("exec", "--lease", "1s", program_named(machine, "claude", "sleep 300"), "-p", "Go.")
    assert (done.status, "tideover run --agent claude" in done.err) == (124, True)
