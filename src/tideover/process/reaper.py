"""A small program that stands between tideover and an agent, so that nothing the agent starts can outlive it.

On Linux it is a subreaper: a process that loses its parent, as daemons and background jobs do, becomes its
child. Elsewhere it keeps track of such processes while they live. It ends them all when the agent exits,
when tideover tells it to, when tideover was killed, or when the deadline has passed because tideover is suspended.

    python -P reaper.py LIFELINE HELD RULESET SECONDS LAG COMMAND...

LIFELINE is a pipe from tideover, which closes if tideover is killed. Each line on it is ``signal NUMBER``, to end
everything, or ``deadline SECONDS``, to move the deadline. HELD is a descriptor that the reaper holds open until it
exits, and RULESET one of a Landlock ruleset that binds the command; either may be -1. The reaper acts by itself LAG
seconds after the deadline.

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
from collections.abc import Callable

MARK = "TIDEOVER_REAPER"
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_LANDLOCK_RESTRICT_SELF = 446
_CANNOT_RUN = 126
_BY_SIGNAL = 128
_READ_SIZE = 65536


def shell_status(code: int) -> int:
    """A process's return code as a shell gives it. Python's is negative after a signal."""
    return code if code >= 0 else _BY_SIGNAL - code


def syscall(number: int, *arguments: int) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (number, *arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def restrict(ruleset: int) -> None:
    """Bind this thread, and all that it starts, by a Landlock ruleset."""
    _turn_on(_PR_SET_NO_NEW_PRIVS)
    syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0)


def _turn_on(option: int) -> bool:
    return bool(ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0)


class _Reaper:
    def __init__(self, agent: subprocess.Popen[bytes], seconds: float, lag: float) -> None:
        self._agent = agent
        self._lag = lag
        self._set_deadline(seconds)

    def watch(self, lifeline: int, woken: int, every: float, look: Callable[[], None]) -> int:
        """Wait until it is time to end every process, and return the signal to send first."""
        while self._agent.returncode is None and (left := self._left()) > 0:
            # A timer stands still while the machine sleeps, so look at the clocks now and then.
            ready, _, _ = select.select([lifeline, woken], [], [], min(left, every))
            look()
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
                if exited[0] == self._agent.pid:
                    self._agent.returncode = os.waitstatus_to_exitcode(exited[1])
            return True
        return False

    def _set_deadline(self, seconds: float) -> None:
        self._wall, self._monotonic = time.time() + seconds, time.monotonic() + seconds

    def _left(self) -> float:
        return min(self._wall - time.time(), self._monotonic - time.monotonic()) + self._lag


def main(lifeline: int, held: int, ruleset: int, seconds: float, lag: float, command: list[str]) -> int:
    adopts = sys.platform == "linux" and _turn_on(_PR_SET_CHILD_SUBREAPER)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    # These reach the whole process group, and are the agent's or tideover's to act on. One that is ignored,
    # as under nohup, stays ignored, and the agent inherits that.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    for descriptor in {lifeline, held, ruleset} - {-1}:
        os.set_inheritable(descriptor, False)
    try:
        agent = subprocess.Popen(
            command, close_fds=False, preexec_fn=None if ruleset < 0 else lambda: restrict(ruleset)
        )
    except (OSError, subprocess.SubprocessError) as error:
        reason = error.strerror if isinstance(error, OSError) else "the system refused the write guard"
        print(f"tideover: cannot run {command[0]}: {reason}", file=sys.stderr)
        return _CANNOT_RUN

    reaper = _Reaper(agent, seconds, lag)
    if adopts:
        tracker, first = None, reaper.watch(lifeline, woken, lag, lambda: None)
    else:
        from tideover.process.descendants import TRACK_EVERY, Tracker

        tracker = Tracker(os.environ[MARK])
        first = reaper.watch(lifeline, woken, TRACK_EVERY, tracker.look)
    if reaper.collect() or tracker:
        from tideover.process.descendants import end_descendants

        end_descendants(first, reaper.collect, tracker)
    return shell_status(-signal.SIGKILL if agent.returncode is None else agent.returncode)


if __name__ == "__main__":
    _, lifeline, held, ruleset, seconds, lag, *command = sys.argv
    sys.exit(main(int(lifeline), int(held), int(ruleset), float(seconds), float(lag), command))
