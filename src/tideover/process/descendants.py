"""Finds and ends the processes that an agent left behind."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

import psutil

from tideover.budgets import KILL_WAIT, REAP_POLL, TERM_GRACE
from tideover.process.reaper import MARK


def end_descendants(first: int, collect: Callable[[], object], mark: str | None) -> None:
    """End this process's descendants, and any process with the ``mark``. ``collect`` clears away dead children."""

    def find() -> list[psutil.Process]:
        collect()
        return list({*psutil.Process().children(recursive=True), *(_marked(mark) if mark else ())})

    _reap(find, first, TERM_GRACE)


def kill_marked(mark: str) -> None:
    _reap(lambda: _marked(mark), signal.SIGKILL, 0)


def _marked(mark: str) -> list[psutil.Process]:
    """The processes that inherited one keeper's mark."""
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
