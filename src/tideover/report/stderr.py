"""The one writer for standard error. It never blocks its caller.

A write to a terminal that was stopped with Ctrl-S, or to a pipe that nobody reads, does not return. On the event
loop that would freeze the proxy and the deadline. So text is queued, and a thread writes it. When the queue is full
the oldest text is dropped, and at exit we wait only while the reader is taking text.
"""

import atexit
import contextlib
import io
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from tideover.budgets import MIB, MILLISECOND, PROGRESS_REFRESH
from tideover.report import terminal

MAX_QUEUED = MIB
_STUCK_AFTER = 400 * MILLISECOND
_ERASE_LINE = b"\r\x1b[K"
_WRAP_OFF, _WRAP_ON = b"\x1b[?7l", b"\x1b[?7h"


class BackgroundWriter(io.RawIOBase):
    """Writes to a file descriptor from a thread, and can keep a status line below the text."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._queue: deque[bytes] = deque()
        self._queued = 0
        self._dropped = 0
        self._paused = False
        self._status: Callable[[], str] | None = None
        self._status_shown = False
        self._writing_since: float | None = None
        threading.Thread(target=self._pump, name="stderr", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        with self._changed:
            self._queue.append(bytes(data))
            self._queued += len(data)
            while self._queued > MAX_QUEUED and len(self._queue) > 1:
                oldest = self._queue.popleft()
                self._queued -= len(oldest)
                self._dropped += oldest.count(b"\n")
            self._changed.notify_all()
        return len(data)

    def show_status(self, status: Callable[[], str] | None) -> None:
        """Redraw ``status()`` below the text a few times a second. It is called on the writer's thread."""
        with self._changed:
            self._status = status
            self._changed.notify_all()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep all text in the queue, while another program draws on the terminal."""
        self._paused = True
        try:
            yield
        finally:
            with self._changed:
                self._paused = False
                self._changed.notify_all()

    def drain(self) -> None:
        """Wait until everything is written, or until the reader has stopped taking it."""
        with self._changed:
            while (self._has_work() or self._writing_since is not None) and not self._is_stuck():
                self._changed.wait(_STUCK_AFTER / 4)

    def _has_work(self) -> bool:
        return (bool(self._queue) and not self._paused) or (self._status_shown and self._status is None)

    def _is_stuck(self) -> bool:
        # On a busy machine the thread may only be late, so the descriptor is asked too.
        overdue = self._writing_since is not None and time.monotonic() - self._writing_since > _STUCK_AFTER
        return overdue and not select.select([], [self._descriptor], [], 0)[1]

    def _pump(self) -> None:
        while True:
            with self._changed:
                self._writing_since = None
                self._changed.notify_all()
                if not self._has_work():
                    self._changed.wait(PROGRESS_REFRESH if self._status else None)
                if not (data := self._take()):
                    continue
                self._writing_since = time.monotonic()
            # A closed terminal or a dead `tee` must not end the run.
            with contextlib.suppress(OSError):
                self._write_all(data)

    def _take(self) -> bytes:
        if self._paused:
            return b""
        parts = [_ERASE_LINE] if self._status_shown else []
        if self._dropped:
            parts.append(f"tideover: {self._dropped:,} lines were dropped, as nothing was reading them\n".encode())
        parts += self._queue
        if self._status is not None:
            parts += [_WRAP_OFF, self._status().encode(), _WRAP_ON]
        self._queue.clear()
        self._queued, self._dropped, self._status_shown = 0, 0, self._status is not None
        return b"".join(parts)

    def _write_all(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # Node makes a descriptor that it shares with us non-blocking.
                select.select([], [self._descriptor], [])


@cache
def writer() -> BackgroundWriter:
    """The writer of this process."""
    made = BackgroundWriter(2)
    atexit.register(made.drain)
    return made


def install() -> None:
    """Send ``sys.stderr``, and so ``print`` and ``logging``, through the writer."""
    sys.stderr = io.TextIOWrapper(writer(), encoding="utf-8", errors="backslashreplace", line_buffering=True)


def print_result(text: str) -> None:
    """Print a run's answer or record on standard output, after the progress.

    A stopped terminal does not hold up the exit. A pipe or file always gets the whole text.
    """
    if os.isatty(1) and os.path.sameopenfile(1, 2):
        print(text, file=sys.stderr)
    else:
        writer().drain()
        terminal.print_line(text)


def install_anew() -> None:
    """After a fork, which the writer's thread does not survive."""
    atexit.unregister(writer().drain)
    writer.cache_clear()
    install()
