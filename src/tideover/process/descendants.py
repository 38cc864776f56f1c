"""Finds and ends the processes that an agent left behind."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import PurePath

import psutil

from tideover.budgets import KILL_WAIT, MILLISECOND, REAP_POLL, TERM_GRACE
from tideover.process.reaper import MARK

TRACK_EVERY = 100 * MILLISECOND

_PYTHON = re.compile(r"python|pypy", re.IGNORECASE)
_PYTHON_OPTIONS_WITH_A_VALUE = ("-W", "-X")
_STARTS_A_RUN = ("run", "exec", "resume", "batch")


class Tracker:
    """Remembers this process's descendants, for a system that does not hand it their orphans.

    A new process is one of them if its parent is, or if it is in a session that one of them began. Since an orphan
    that began a session between two looks is neither, a mark in the environment counts too. macOS hides the
    environment of its own programs, so the mark alone is not enough.
    """

    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._seen: set[int] = set()
        self._sessions: dict[psutil.Process, int] = {psutil.Process(): os.getsid(0)}
        self._outer = None if os.getsid(0) == os.getpid() else os.getsid(0)  # the terminal's, under exec

    def look(self) -> None:
        pids = set(psutil.pids())
        new: dict[psutil.Process, tuple[int, int]] = {}
        for pid in pids - self._seen:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                new[process] = (process.ppid(), os.getsid(pid))
        self._seen = pids
        while True:
            ours = {process.pid for process in self._sessions}
            sessions = {*ours, *self._sessions.values()} - {self._outer}
            joined = [each for each, (parent, session) in new.items() if parent in ours or session in sessions]
            if not joined:
                break
            self._sessions |= {each: new.pop(each)[1] for each in joined}
        self._sessions = {each: session for each, session in self._sessions.items() if each.is_running()}

    def alive(self) -> list[psutil.Process]:
        self.look()
        found = []
        for process in {*self._sessions, *_marked(self._mark)}:
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def end_descendants(first: int, collect: Callable[[], object], tracker: Tracker | None) -> None:
    """End this process's descendants. ``collect`` clears away dead children."""

    def find() -> list[psutil.Process]:
        collect()
        return list({*psutil.Process().children(recursive=True), *(tracker.alive() if tracker else ())})

    _reap(find, first, TERM_GRACE)


def kill_marked(mark: str) -> None:
    _reap(lambda: _marked(mark), signal.SIGKILL, 0)


def has_run_below(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if is_a_run(process.cmdline()):
                    return True
    return False


def is_a_run(argv: Sequence[str]) -> bool:
    """Whether these are the arguments of a Python that runs tideover, with a command that opens a lease."""
    words = iter(argv)
    if not _PYTHON.match(PurePath(next(words, "")).name):
        return False
    while (word := next(words, "")).startswith("-") and word[1:2] not in ("c", "m"):
        if word in _PYTHON_OPTIONS_WITH_A_VALUE:
            next(words, "")
    program = (word[2:] or next(words, "")) if word.startswith("-m") else PurePath(word).name
    while (word := next(words, "")).startswith("--config"):
        if word == "--config":
            next(words, "")
    return program == "tideover" and word in _STARTS_A_RUN


def _marked(mark: str) -> list[psutil.Process]:
    """The processes that inherited one reaper's mark."""
    everyone = psutil.process_iter(["environ"])
    return [each for each in everyone if (each.info["environ"] or {}).get(MARK) == mark and each.pid != os.getpid()]


def _reap(find: Callable[[], list[psutil.Process]], first: int, grace: float) -> None:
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
