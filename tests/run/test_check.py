"""Running the user's check, and refusing one that could never pass."""

import asyncio
import os
import socket
import sys
import time

import pytest

from tests.support.machine import alive
from tideover.errors import TideoverError
from tideover.process.supervised import SupervisedProcess
from tideover.run.check import OUTPUT_KEPT, CheckResult, run_command, vet


def run(machine, command, timeout=300):
    def start(words):
        return SupervisedProcess.start(words, machine.env, machine.work, time.time() + 300, piped=True)

    return run_command(command, start, timeout)


async def test_the_end_of_the_output_is_kept_as_plain_text(machine):
    coloured = b"\x1b[31mred\x1b(B \x1b]8;;file:///x\x07link\x1b]8;;\x1b\\\xff\x00\r\n"
    (machine.work / "output").write_bytes(b"first\n" + b"filler\n" * 10**5 + coloured)
    result = await run(machine, "cat - output >&2; exit 3")
    assert (result.passed, result.problem) == (False, "exited with status 3")
    assert result.output.endswith("filler\nred link\ufffd")
    assert OUTPUT_KEPT - 100 < len(result.output) <= OUTPUT_KEPT


async def test_a_check_that_hangs_costs_the_tool_timeout(machine):
    result = await run(machine, "trap 'exit 0' TERM; sleep 300 & wait", timeout=0.5)
    assert (result.passed, result.problem) == (False, "did not finish within tool_timeout (500ms)")


async def test_a_background_process_is_ended_with_the_check(machine):
    assert await run(machine, "sleep 300 & echo $! > pid; echo fine") == CheckResult(True, "", "fine")
    assert not alive(await machine.pid_in("pid"))


async def test_a_pipe_that_is_held_by_a_process_out_of_reach_does_not_hang_the_check(machine):
    """As when the check hands its output to a build server that was already running."""
    send = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('server'); socket.send_fds(s, [b'x'], [1])"
    with socket.socket(socket.AF_UNIX) as server, pytest.MonkeyPatch.context() as patch:
        patch.chdir(machine.work)
        server.bind("server")
        server.listen()
        assert (await run(machine, f'{sys.executable} -c "{send}"')).passed
        with server.accept()[0] as client:
            os.close(socket.recv_fds(client, 1, 1)[1][0])


async def test_a_cancelled_check_has_no_process_left(machine):
    running = asyncio.ensure_future(run(machine, "echo $$ > pid; sleep 300"))
    pid = await machine.pid_in("pid")
    running.cancel()
    await asyncio.wait([running])
    assert (running.cancelled(), alive(pid)) == (True, False)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("pytset -q", "cannot find 'pytset'"),
        ("CI=1 A='b c' pytset", "cannot find 'pytset'"),
        ("cd sub && pytset", "cannot find 'pytset'"),
        ("(cd sub; 'pytset' 2>&1) | tee log", "cannot find 'pytset'"),
        ("all tests pass", "cannot find 'all'"),
        ("check.sh", "write ./check.sh"),
        ("8h", "--lease 8h"),
        *((time, "--deadline") for time in ("07:00", "7am", "7:30 AM", "2030-01-02T07:00", "tomorrow")),
    ],
)
async def test_a_check_that_could_never_pass_is_refused(machine, command, words):
    (machine.work / "check.sh").touch()
    with pytest.raises(TideoverError, match=words):
        await vet(command, machine.work, machine.env)


@pytest.mark.parametrize(
    "command",
    [
        "touch ran",
        "./not-written-yet.sh",
        "[ -e done ]",
        "exit 0",
        ". venv/bin/activate && pytset",
        "PATH=bin:$PATH pytset",
        "export A=1; pytset",
        "touch ran && installed-by-that",
        "pytset || true",
        "$RUNNER tests",
        "f() { touch ran; }; f",
        "if pytset; then :; fi",
        "! pytset",
        "X=$(touch ran) true",
        "echo 'unclosed",
    ],
)
async def test_a_check_that_may_pass_is_let_through_without_being_run(machine, command):
    await vet(command, machine.work, machine.env)
    assert list(machine.work.iterdir()) == []
