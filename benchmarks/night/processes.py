"""The processes that cells start. Only this process's own descendants are ever looked at or signalled."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

MARK = "NIGHT_CELL"
"""The variable that names a process's cell."""
_PR_SET_CHILD_SUBREAPER = 36
_started = {}


def start(command, root, env, **options):
    """Orphans come to this process, so that a daemon is still found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    process = subprocess.Popen(command, env=env | {MARK: str(root)}, start_new_session=True, **options)
    _started[process.pid] = process
    return process


def reap():
    """As init would."""
    while _started:
        try:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        if ended is None:
            return
        if ended.si_pid in _started and _started[ended.si_pid].returncode is None:
            _started[ended.si_pid].wait()
        else:
            os.waitpid(ended.si_pid, 0)


def of(root):
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == str(root) or Path(process.cwd()).is_relative_to(root):
                found.append(process)
    return found


def is_agent(process, name):
    """The agent's own program, or the Node that runs it."""
    with contextlib.suppress(psutil.Error):
        return Path(process.exe()).stem in (name, "node")
    return False


def kill(processes):
    """All are frozen first, so that none sees another die."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


async def end_all(root):
    while left := of(root):
        kill(left)
        await asyncio.sleep(0.1)
    reap()


@contextlib.contextmanager
def drained(terminal, log):
    """Copy what a pseudo-terminal shows to the log."""
    loop = asyncio.get_running_loop()
    loop.add_reader(terminal, lambda: log.write(os.read(terminal, 65536)))
    try:
        yield
    finally:
        loop.remove_reader(terminal)
