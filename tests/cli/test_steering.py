"""``watch``, ``extend`` and ``stop`` as a user types them, on this machine and through a shared proxy."""

import asyncio
import signal
import subprocess

import pytest

from tests.support.books import books
from tests.support.machine import BIN, until
from tests.support.marks import slow
from tests.support.overnight import ADMIN, CALL, WAIT, listed, serve


async def watching(machine, *arguments, env):
    """Start a watch, and return it with its lines so far once it has shown the first turn."""
    process = await asyncio.create_subprocess_exec(
        *(BIN / "tideover", "watch", *arguments),
        env=machine.env | env,
        stderr=asyncio.subprocess.PIPE,
        # A test suite that a script starts in the background has SIGINT ignored, and passes that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    return process, (await process.stderr.readuntil(b"answered")).decode()


@pytest.mark.parametrize("shared", [False, slow(True)], ids=["here", "shared"])
async def test_a_run_is_watched_extended_and_stopped_from_another_terminal(machine, shared):
    async with machine.provider("overload"):
        flags, env = [], {}
        if shared:
            flags = ["--proxy", (await serve(machine)).url]
            env = {"TIDEOVER_ADMIN_TOKEN": ADMIN, "TIDEOVER_HOME": str(machine.root / "laptop")}
        running = await machine.start("exec", "--lease", "10m", *flags, "--", "sh", "-c", f"{CALL}; {WAIT}", env=env)
        await until((machine.work / "waiting").exists)
        (impatient, _), (patient, seen), [run] = await asyncio.gather(
            watching(machine, *flags, env=env), watching(machine, *flags, env=env), listed(machine)
        )
        impatient.send_signal(signal.SIGINT)
        assert (b"left alone" in await impatient.stderr.read(), await impatient.wait()) == (True, 130)

        extended = await machine.tideover("extend", run["id"][:5], "1h", *flags, env=env)
        assert extended.out.startswith(f"Run {run['id']} now has 1h")
        stopped = await machine.tideover("stop", run["id"], *flags, env=env)
        assert stopped.out == f"Run {run['id']} has ended (stopped).\n"
        seen += (await patient.stderr.read()).decode()
        assert await patient.wait() == (await running.done()).status != 0

        late, unknown = await asyncio.gather(
            machine.tideover("extend", run["id"], "1h", *flags, env=env),
            machine.tideover("watch", "x", *flags, env=env),
        )
    for done, words in ((late, "has ended (stopped)"), (unknown, "no run's id begins with 'x'")):
        assert (done.status, done.err.count("\n"), words in done.err) == (2, 1, True)
    expected = ["overloaded:", "answered", "extended by 1h", "asked to stop", "stopped after"]
    assert [words for line in seen.splitlines() for words in expected if words in line] == expected


async def test_watching_an_ended_run_replays_it_and_exits_with_its_status(machine):
    async with machine.provider("eof"):
        await machine.tideover("exec", "--", "sh", "-c", f"{CALL}; exit 7")
    done = await machine.tideover("watch", "--json")
    assert (done.status, done.causes, "turn 1  truncated" in done.err) == (7, ["truncated", None], True)

    async def printing_to(where):
        command = ["bash", "-o", "pipefail", "-c", f"tideover watch --json {where}"]
        return await asyncio.to_thread(subprocess.run, command, env=machine.env, capture_output=True, text=True)

    unread, full = await asyncio.gather(printing_to("| true"), printing_to("> /dev/full"))
    assert (unread.returncode, unread.stderr) == (7, done.err)
    complaint = "tideover: cannot write to standard output: No space left on device\n"
    assert (full.returncode, full.stderr) == (1, done.err + complaint)


async def test_tell_reads_standard_input_as_users_save_it_and_refuses_what_is_too_long(machine):
    async with books() as it:
        grant = await it.open()
        inputs = [b"\xef\xbb\xbf- one\r\n- two\r\n", b"x" * 20_000, "潮".encode("utf-16")]
        told, long, odd = await asyncio.gather(
            *(machine.tideover("tell", grant.id[:6], "-", stdin=each) for each in inputs)
        )
        assert (told.status, (await it.report(grant, heard=0)).messages) == (0, ["- one\n- two"])
    assert (long.status, "at most 8 KiB" in long.err, odd.status, "not UTF-8" in odd.err) == (2, True, 2, True)


async def test_a_command_that_makes_no_call_starts_no_http_server(machine):
    machine.configure(9)
    done = await machine.tideover("exec", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.status, "tideover.leases.service" in done.err, "aiohttp" in done.err) == (0, True, False)
