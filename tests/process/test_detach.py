"""Going into the background, and losing the terminal."""

import os
import signal
import sys

import pytest

from tests.support.machine import alive, until
from tideover.process.spawn import PIPE, capture, spawn

START = """
import os, signal, subprocess, sys, time
from pathlib import Path
from tideover.process.detach import detach, outlive_terminal

def wait_for(name):
    give_up = time.monotonic() + 120
    while not os.path.exists(name) and time.monotonic() < give_up:
        time.sleep(0.01)
"""


def program(body):
    return [sys.executable, "-c", START + body]


async def test_a_command_substitution_gets_only_the_id_while_the_child_goes_on(tmp_path):
    body = """
started = detach()
print("not for the caller", flush=True)
print("early " * 30000, file=sys.stderr)
started("run-1")
started("run-2")
print("late", file=sys.stderr)
wait_for("go")
Path("draft").write_text(f"{os.getsid(0) == os.getpid()} {sys.stdin.read()!r}")
os.rename("draft", "done")
"""
    script = 'id=$("$@" 7>&1); echo "$? <$id>"'
    done = await capture(["sh", "-c", script, "sh", *program(body)], directory=tmp_path, stdin=b"typed")

    assert done == (0, b"0 <run-1>\n", b"early " * 30000 + b"\n")
    assert not (tmp_path / "done").exists()
    (tmp_path / "go").touch()
    await until((tmp_path / "done").exists)
    assert (tmp_path / "done").read_text() == "True ''"


@pytest.mark.parametrize(("end", "status"), [("sys.exit(2)", 2), ("os.kill(os.getpid(), 9)", 137)])
async def test_a_refusal_shows_with_its_status(end, status):
    assert await capture(program(f"detach(); print('no', file=sys.stderr); {end}")) == (status, b"", b"no\n")


async def test_ctrl_c_before_the_start_stops_the_child(tmp_path):
    body = """
detach()
try:
    print(os.getpid(), file=sys.stderr)
    wait_for("never")
except KeyboardInterrupt:
    print("stopped", file=sys.stderr)
    sys.exit(130)
"""
    async with spawn(program(body), directory=tmp_path, stdout=PIPE, stderr=PIPE) as parent:
        child = int(await parent.stderr.readline())
        os.killpg(parent.pid, signal.SIGINT)

        assert await parent.communicate() == (b"", b"stopped\n")
        assert (parent.returncode, alive(child)) == (130, False)


@pytest.mark.parametrize("controlling", [True, False], ids=["with SIGHUP", "disowned"])
async def test_a_closed_terminal_does_not_stop_us(tmp_path, controlling):
    body = f"""
import fcntl, termios
if {controlling}:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, signal.SIG_DFL if {controlling} else signal.SIG_IGN)
outlive_terminal()
Path("ready").touch()
wait_for("closed")
print("out")
print("err", file=sys.stderr)
sys.exit(-subprocess.run(["sh", "-c", "kill -HUP $$"]).returncode + 40)
"""
    ours, theirs = os.openpty()
    async with spawn(program(body), directory=tmp_path, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        await until((tmp_path / "ready").exists)
        os.close(ours)
        (tmp_path / "closed").touch()

        assert await process.wait() == 40 + signal.SIGHUP
