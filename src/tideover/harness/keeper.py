"""A small program that stands between tideover and an agent, so that nothing the agent starts can outlive it.

On Linux it is a subreaper: a process that loses its parent, as daemons and background jobs do, becomes its
child. Elsewhere such processes are found by a mark in their environment. It ends them all when the agent exits,
when tideover writes a signal's number to its lifeline, when that pipe closes because tideover was killed,
or when its seconds are up because tideover is suspended.

    python -m tideover.harness.keeper LIFELINE SECONDS COMMAND...
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

from tideover.budgets import KILL_WAIT, REAP_POLL, TERM_GRACE

MARK = "TIDEOVER_KEEPER"
_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_RUN = 126
_BY_SIGNAL = 128


def shell_status(code: int) -> int:
    """A process's return code as a shell gives it. Python's is negative after a signal."""
    return code if code >= 0 else _BY_SIGNAL - code


def marked(mark: str) -> list[psutil.Process]:
    """The processes that inherited one keeper's mark."""
    everyone = psutil.process_iter(["environ"])
    return [each for each in everyone if (each.info["environ"] or {}).get(MARK) == mark and each.pid != os.getpid()]


def reap(find: Callable[[], list[psutil.Process]], first: int, grace: float) -> None:
    """Signal what ``find`` finds, then kill it, until it finds nothing. psutil guards against reused pids."""
    kill_at = time.monotonic() + grace
    told: set[psutil.Process] = set()
    while (alive := find()) and time.monotonic() < kill_at + KILL_WAIT:
        for process in alive:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() >= kill_at:
                    process.kill()
                elif process not in told:
                    told.add(process)
                    process.send_signal(first)
                    process.resume()  # a stopped process would not hear it
        time.sleep(REAP_POLL)


class _Keeper:
    def __init__(self, agent: int, adopts: bool) -> None:
        self._agent = agent
        self._adopts = adopts
        self.status: int | None = None

    def collect(self) -> None:
        """Collect every child that has exited."""
        with contextlib.suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] == self._agent:
                    self.status = shell_status(os.waitstatus_to_exitcode(exited[1]))

    def descendants(self) -> list[psutil.Process]:
        self.collect()
        found = psutil.Process().children(recursive=True)
        return found if self._adopts else list({*found, *marked(os.environ[MARK])})


def main(lifeline: int, seconds: float, command: list[str]) -> int:
    adopts = sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    # These reach the whole process group, and are the agent's or tideover's to act on. One that is ignored,
    # as under nohup, stays ignored, and the agent inherits that.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    os.set_inheritable(lifeline, False)
    try:
        agent = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        print(f"tideover: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _CANNOT_RUN

    keeper, first = _Keeper(agent.pid, adopts), int(signal.SIGTERM)
    ends_at = time.monotonic() + seconds
    while keeper.status is None:
        ready, _, _ = select.select([lifeline, woken], [], [], max(ends_at - time.monotonic(), 0))
        if lifeline in ready:
            first = next(iter(os.read(lifeline, 1)), first)
        if ready != [woken]:
            break
        os.read(woken, 512)
        keeper.collect()
    reap(keeper.descendants, first, TERM_GRACE)
    return _BY_SIGNAL + signal.SIGKILL if keeper.status is None else keeper.status


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
