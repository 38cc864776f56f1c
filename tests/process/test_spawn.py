"""Starting and ending a process, on both event loops."""

import asyncio
import os

import psutil
import pytest
import uvloop

from tideover.process.spawn import PIPE, capture, spawn

DEAF_WITH_A_CHILD = "trap '' TERM; sleep 600 & echo $$ $!"


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


async def gone(pid):
    def alive():
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    async with asyncio.timeout(30):
        while alive():
            await asyncio.sleep(0.01)
    return True


def test_capture_gives_the_status_and_both_streams(run, tmp_path):
    command = ["sh", "-c", 'cat; pwd -P; echo "$WORD" >&2; exit 3']
    given = {"env": {"PATH": os.defpath, "WORD": "neap"}, "directory": tmp_path, "stdin": b"x" * 200_000}
    out = b"x" * 200_000 + f"{tmp_path.resolve()}\n".encode()

    assert run(capture(command, **given)) == (3, out, b"neap\n")
    assert run(capture(command, **given, merge_stderr=True)) == (3, out + b"neap\n", b"")


def test_a_missing_program_is_an_oserror(run, tmp_path):
    async def start():
        async with spawn([tmp_path / "missing"]):
            pass

    for attempt in (start(), capture([tmp_path / "missing"])):
        with pytest.raises(FileNotFoundError):
            run(attempt)


def test_cancelling_capture_kills_a_group_that_ignores_sigterm(run, tmp_path):
    async def scenario():
        task = asyncio.create_task(
            capture(["sh", "-c", f"{DEAF_WITH_A_CHILD} >a; mv a pids; wait"], directory=tmp_path)
        )
        while not (tmp_path / "pids").exists():
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return [await gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()]

    assert run(scenario()) == [True, True]


@pytest.mark.parametrize("rest", ["exit", "wait", "yes"])
def test_leaving_the_block_ends_the_group_and_closes_its_pipes(run, rest):
    async def once():
        async with spawn(["sh", "-c", f"{DEAF_WITH_A_CHILD}; {rest}"], stdin=PIPE, stdout=PIPE) as child:
            pids = (await child.stdout.readline()).split()
        await child.wait()
        assert [await gone(int(pid)) for pid in pids] == [True, True]
        await asyncio.sleep(0.01)
        return psutil.Process().num_fds()

    async def twice():
        return await once() >= await once()

    assert run(twice())


def test_a_child_may_tidy_up_on_sigterm(run, tmp_path):
    async def scenario():
        script = "trap 'echo >tidied; exit 7' TERM; echo; while :; do sleep 0.05; done"
        async with spawn(["sh", "-c", script], directory=tmp_path, stdout=PIPE, grace=30) as child:
            await child.stdout.readline()
        return child.returncode

    assert run(scenario()) == 7
    assert (tmp_path / "tidied").exists()
