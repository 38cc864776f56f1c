"""A stop that comes from outside a run and cannot wait: a signal, a cancelled caller, a revoked lease."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Iterator

from tideover.deadline import Deadline
from tideover.records import Stop
from tideover.verdicts import Cause, Outcome

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StoppedError(Exception):
    """The stop came before the run had begun."""


class StopSignal:
    """Holds the first reason that was given for stopping. Later ones are dropped."""

    def __init__(self) -> None:
        self.reason: Stop | None = None
        self.signal: int | None = None
        """The signal that was the reason, if one was."""
        self.at: Deadline | None = None
        self.ignored: set[int] = set()
        """Signals that are left to the command, such as Ctrl-C while it has the terminal."""
        self._requested = asyncio.Event()
        self._signalled = asyncio.Event()
        self._cancel: Callable[[], object] | None = None
        self._parts: list[StopSignal] = []

    def for_one_run(self) -> "StopSignal":
        """Where a process has several runs. It hears our signals, but what stops that run stops no other."""
        self._parts.append(part := StopSignal())
        if self.signal is not None:
            part.on_signal(self.signal)
        return part

    def request(self, stop: Stop) -> None:
        if self.reason is None:
            self.reason, self.at = stop, Deadline(0)
            self._requested.set()
            if self._cancel is not None:
                self._cancel()

    def on_signal(self, number: int) -> None:
        if number in self.ignored:
            return
        self._signalled.set()
        for part in self._parts:
            part.on_signal(number)
        if self.reason is None:
            self.signal = number
            self.request(Stop(Outcome.STOPPED, Cause.STOPPED, f"Stopped by {signal.Signals(number).name}."))

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        # Under nohup, and in a run that outlives its terminal, a hang-up is already taken care of.
        taken = [each for each in SIGNALS if each != signal.SIGHUP or signal.getsignal(each) == signal.SIG_DFL]
        for number in taken:
            loop.add_signal_handler(number, self.on_signal, number)
        try:
            yield
        finally:
            for number in taken:
                loop.remove_signal_handler(number)

    async def wait(self) -> None:
        await self._requested.wait()

    async def next_signal(self) -> None:
        """Wait for a signal from now on, even if the run has been stopped already."""
        self._signalled.clear()
        await self._signalled.wait()

    @contextlib.contextmanager
    def cancelling(self) -> Iterator[None]:
        """For work that leaves nothing to save. A stop cancels the block, which then raises ``StoppedError``."""
        task = asyncio.current_task()
        assert task is not None
        if self.reason is not None:
            raise StoppedError
        self._cancel = task.cancel
        try:
            yield
        except asyncio.CancelledError:
            if self.reason is None or task.uncancel():
                raise
            raise StoppedError from None
        finally:
            self._cancel = None
