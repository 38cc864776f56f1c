"""A small program that stands between tideover and an agent, so that nothing the agent starts can outlive it.

On Linux it is a subreaper: a process that loses its parent, as daemons and background jobs do, becomes its
child. Elsewhere such processes are found by a mark in their environment. It ends them all when the agent exits,
when tideover tells it to, when tideover was killed, or when the deadline has passed because tideover is suspended.

    python -P keeper.py LIFELINE HELD SECONDS LAG COMMAND...

LIFELINE is a pipe from tideover, which closes if tideover is killed. Each line on it is ``signal NUMBER``, to end
everything, or ``deadline SECONDS``, to move the deadline. HELD is a descriptor that the keeper holds open until it
exits, or -1. It acts by itself LAG seconds after the deadline.

Every run waits for this program to start, so it imports little.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

MARK = "TIDEOVER_KEEPER"
_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_RUN = 126
_BY_SIGNAL = 128
_READ_SIZE = 65536


def shell_status(code: int) -> int:
    """A process's return code as a shell gives it. Python's is negative after a signal."""
    return code if code >= 0 else _BY_SIGNAL - code


class _Keeper:
    def __init__(self, agent: int, seconds: float, lag: float) -> None:
        self.status: int | None = None
        self._agent = agent
        self._lag = lag
        self._set_deadline(seconds)

    def watch(self, lifeline: int, woken: int) -> int:
        """Wait until it is time to end every process, and return the signal to send first."""
        while self.status is None and (left := self._left()) > 0:
            # A timer stands still while the machine sleeps, so look at the clocks now and then.
            ready, _, _ = select.select([lifeline, woken], [], [], min(left, self._lag))
            if woken in ready:
                os.read(woken, _READ_SIZE)
                self.collect()
            if lifeline in ready:
                lines = os.read(lifeline, _READ_SIZE).splitlines()
                if not lines:
                    break
                for word, value in map(bytes.split, lines):
                    if word == b"signal":
                        return int(value)
                    self._set_deadline(float(value))
        return signal.SIGTERM

    def collect(self) -> bool:
        """Collect every child that has exited, and return whether any is left."""
        with contextlib.suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] == self._agent:
                    self.status = shell_status(os.waitstatus_to_exitcode(exited[1]))
            return True
        return False

    def _set_deadline(self, seconds: float) -> None:
        self._wall, self._monotonic = time.time() + seconds, time.monotonic() + seconds

    def _left(self) -> float:
        return min(self._wall - time.time(), self._monotonic - time.monotonic()) + self._lag


def main(lifeline: int, held: int, seconds: float, lag: float, command: list[str]) -> int:
    adopts = sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    # These reach the whole process group, and are the agent's or tideover's to act on. One that is ignored,
    # as under nohup, stays ignored, and the agent inherits that.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    for descriptor in {lifeline, held} - {-1}:
        os.set_inheritable(descriptor, False)
    try:
        agent = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        print(f"tideover: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _CANNOT_RUN

    keeper = _Keeper(agent.pid, seconds, lag)
    first = keeper.watch(lifeline, woken)
    if keeper.collect() or not adopts:
        from tideover.process import descendants

        descendants.end_descendants(first, keeper.collect, None if adopts else os.environ[MARK])
    return _BY_SIGNAL + signal.SIGKILL if keeper.status is None else keeper.status


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]), sys.argv[5:]))
