"""What must outlive a killed tideover, and what must not."""

import contextlib
import fcntl
import json
import os
import sys

import psutil
import pytest

from tests.support.machine import alive, until
from tideover.process.awake import stay_awake
from tideover.process.spawn import PIPE, spawn

EVERY_BYTE = b" s3cret %s \\n \\c" + bytes(range(256)) * 300 + b"7\n"
CLEANER = """
import json, os, sys
root = os.environ["ROOT"]
seen = {"details": sys.stdin.buffer.read().hex(), "env": dict(os.environ), "cwd": os.getcwd()}
open(f"{root}/began", "w").close()
open(f"{root}/gate").read()
json.dump(seen, open(f"{root}/cleaned", "w"))
"""
OWNER = """
import asyncio, fcntl, os, sys, time, uvloop
from pathlib import Path
from tideover.process.awake import stay_awake
from tideover.process.crash_cleanup import CrashCleanup
from tideover.process.supervised import SupervisedProcess

lock = os.open("lock", os.O_CREAT | os.O_RDWR)
fcntl.flock(lock, fcntl.LOCK_EX)

def pause():
    print(flush=True)
    sys.stdin.readline()

async def main():
{}

uvloop.run(main())
"""
INODES = "import os; print(*(os.fstat(n).st_ino for n in range(256) if os.path.exists(f'/dev/fd/{n}')))"
HOLDS = f'"$PYTHON" -Sc "{INODES}"'
START = 'cleanup = await CrashCleanup.start("cleaner", b"first", lock=lock)'


@contextlib.asynccontextmanager
async def owner(site, *lines):
    """A process that has run these lines up to ``pause()``."""
    (site.root / "cleaner.py").write_text(CLEANER)
    os.mkfifo(site.root / "gate")
    (program := site.root / "owner.py").write_text(OWNER.format("\n".join(f"    {line}" for line in lines)))
    env = site.env | {"PYTHONPATH": str(site.root), "TIDEOVER_HOME": "state", "details": "exported"}
    streams = {"stdin": PIPE, "stdout": PIPE, "stderr": None}
    async with spawn([sys.executable, program], env=env, directory=site.work, **streams) as process:
        assert await process.stdout.readline() == b"\n"
        yield process


def is_locked(site):
    with (site.work / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


async def cleaned(site):
    """What the module saw. The lock is held while it works, and is free afterwards."""
    await until((site.root / "began").exists)
    assert is_locked(site)
    (site.root / "gate").write_text("")
    await until(lambda: not is_locked(site))
    return json.loads((site.root / "cleaned").read_text())


async def test_after_a_kill_the_module_gets_the_latest_whole_details(site):
    lines = [START, f"cleanup.update({EVERY_BYTE!r})", 'os.write(cleanup.pipe, b"cut short")', "pause()"]
    async with owner(site, *lines) as process:
        process.kill()
        seen = await cleaned(site)

    assert bytes.fromhex(seen["details"]) == EVERY_BYTE
    assert "s3cret" not in str(seen["env"])
    assert (seen["cwd"], seen["env"]["TIDEOVER_HOME"]) == ("/", str(site.work / "state"))


async def test_the_module_waits_until_the_agent_is_dead_and_the_agent_holds_neither_descriptor(site):
    agent = f"trap 'sleep 0.3; exit' TERM; {HOLDS} > held; echo $$; while :; do sleep 0.05; done"
    lines = [
        START,
        f"agent = await SupervisedProcess.start(['sh', '-c', {agent!r}], dict(os.environ), Path.cwd(), "
        "time.time() + 300, piped=True, held=cleanup.pipe)",
        "Path('ours').write_text(f'{os.fstat(lock).st_ino} {os.fstat(cleanup.pipe).st_ino}')",
        "Path('agent').write_bytes(await agent.process.stdout.readline())",
        "pause()",
    ]
    async with owner(site, *lines) as process:
        pid = int((site.work / "agent").read_text())
        held, ours = ({*(site.work / name).read_text().split()} for name in ("held", "ours"))
        assert held and len(ours) == 2 and not held & ours
        process.kill()
        await until((site.root / "began").exists)
        assert not alive(pid)
        await cleaned(site)


async def test_a_dismissed_cleanup_never_runs_and_frees_the_lock(site):
    async with owner(
        site, START, "await cleanup.dismiss()", "await cleanup.dismiss()", "os.close(lock)", "pause()"
    ) as it:
        assert psutil.Process(it.pid).children() == []
        assert not is_locked(site)
    assert not (site.root / "began").exists()


async def test_a_cleanup_that_was_handed_over_runs_after_an_ordinary_exit(site):
    async with owner(site, START, "cleanup.hand_over()", "await cleanup.dismiss()", "pause()") as process:
        assert not (site.root / "began").exists()
        process.stdin.write(b"\n")
        assert await process.wait() == 0

    assert bytes.fromhex((await cleaned(site))["details"]) == b"first"


def inhibitor(site, script):
    """Put a stand-in first on ``PATH``, since a test must not keep a real machine awake."""
    (folder := site.root / "bin").mkdir()
    for name in ("systemd-inhibit", "caffeinate"):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    site.env["PATH"] = f"{folder}{os.pathsep}{site.env['PATH']}"


@pytest.mark.parametrize("ending", ["killed", "left"])
async def test_the_inhibitor_ends_with_us(site, ending):
    inhibitor(
        site,
        'for last; do :; done; [ "$last" = cat ] || exit 0; echo $$ "$@" > $ROOT/a; mv $ROOT/a $ROOT/held; exec cat',
    )
    async with owner(site, "async with stay_awake(): pause()", "pause()") as process:
        await until((site.root / "held").exists)
        pid, *arguments = (site.root / "held").read_text().split()
        assert alive(int(pid))
        assert arguments[0] == ("-i" if sys.platform == "darwin" else "--no-ask-password")
        process.kill() if ending == "killed" else process.stdin.write(b"\n")
        await until(lambda: not alive(int(pid)))


@pytest.mark.parametrize("script", [None, "echo denied; echo denied >&2; exit 1", "exec /bin/sleep 600"])
async def test_a_missing_refusing_or_hanging_inhibitor_goes_unnoticed(site, monkeypatch, capfd, script):
    if script:
        inhibitor(site, f": > {site.root}/asked; {script}")
    monkeypatch.setenv("PATH", str(site.root / "bin"))
    before = set(psutil.Process().children())

    async with stay_awake():
        await until(lambda: not script or (site.root / "asked").exists())
        if "sleep" not in (script or ""):
            await until(lambda: set(psutil.Process().children()) <= before)  # it does not stay as a zombie

    assert capfd.readouterr() == ("", "")
    assert set(psutil.Process().children()) <= before
