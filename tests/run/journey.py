"""What the tests of whole nights share: a project, a model that works through steps, and ways to lose a machine."""

import asyncio
import contextlib
import json
import signal
import subprocess

import psutil

from tests.support.driven import AGENTS, writes_up
from tests.support.machine import Done, alive, until
from tests.support.marks import slow
from tideover.faults.model import ANSWER, Answer

ONE, TWO, THREE = (f"echo {word} >> steps" for word in ("one", "two", "three"))


EACH_AGENT = ["pi", *map(slow, AGENTS[1:])]


def project(machine, **files):
    """Make the machine's folder a repository with one commit, and give its user a name."""
    (machine.home / ".gitconfig").write_text("[user]\nname = User\nemail = user@example.com\n")
    machine.git("init", "--initial-branch", "main")
    for name, text in ({"README.md": "Tides\n"} | files).items():
        (file := machine.work / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    machine.git("add", ".")
    machine.git("commit", "--message", "Begin")


def is_work(prompt):
    """Whether a request is of the agent's own loop, and not for a title. Codex lists its tools among its messages."""
    return bool(prompt.body.get("tools")) or prompt.headers["user-agent"].startswith("codex")


def works(*commands):
    """A model that runs the first command which the request does not mention, as a call or in a hand-off."""

    def model(prompt):
        left = [each for each in commands if each.encode() not in prompt.raw]
        return prompt.shell(left[0]) if left and is_work(prompt) else Answer(ANSWER)

    return writes_up(model)


def held(machine):
    """A command that lasts until ``let_go``. It makes the file ``held`` in the agent's folder while it does."""
    return f"touch held; until test -e {machine.root}/go; do sleep 0.1; done; rm held"


async def is_held(machine, running=None):
    def found():
        with contextlib.suppress(FileNotFoundError):  # a folder can go while it is searched
            return any(machine.root.rglob("held"))

    await until(lambda: found() or (running and running.output.done()), within=120)
    assert found() or not running.output.done(), running.err.decode()


def let_go(machine):
    (machine.root / "go").touch()


def last_call(lab):
    return next(filter(is_work, reversed(lab.requests)))


def saved_state(machine):
    """That of the machine's only run."""
    return next((json.loads(file.read_bytes()) for file in machine.root.glob("state/runs/*/state.json")), {})


async def power_cut(pid):
    """Kill a process and all that descend from it. They are frozen first, so that none sees another die."""
    frozen, top = set(), psutil.Process(pid)
    while new := {top, *top.children(recursive=True)} - frozen:
        _send(signal.SIGSTOP, new)
        frozen |= new
    _send(signal.SIGKILL, frozen)
    await until(lambda: not any(alive(each.pid) for each in frozen))


async def kill_tideover(running):
    """Kill only tideover, and wait until the processes that clean up after it have ended."""
    others = running.descendants()
    running.process.kill()
    await until(lambda: not any(alive(each.pid) for each in others), within=120)


async def paste(machine, command):
    """Run a line in the user's shell."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    shell = await asyncio.create_subprocess_shell(command, env=machine.env, cwd=machine.work, **streams)
    out, err = await shell.communicate()
    return Done(shell.returncode, out.decode(), err.decode(), 0)


def _send(number, processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
