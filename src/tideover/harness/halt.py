"""A stop that comes from outside a run: a signal, a cancelled caller, a revoked lease."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from tideover.records import Stop
from tideover.verdicts import Cause, Outcome

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class HaltedError(Exception):
    """The stop came before the run had begun."""


class Halt:
    """The first reason stands."""

    def __init__(self) -> None:
        self.stop: Stop | None = None
        self.signal: int | None = None
        self.at: float | None = None
        self.ignores: Callable[[int], bool] = lambda number: False
        self._event = asyncio.Event()

    def request(self, stop: Stop) -> None:
        if self.stop is None:
            self.stop, self.at = stop, time.time()
            self._event.set()

    def on_signal(self, number: int) -> None:
        if self.stop is None and not self.ignores(number):
            self.signal = number
            self.request(Stop(Outcome.STOPPED, Cause.STOPPED, f"Stopped by {signal.Signals(number).name}."))

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        # Under nohup, a hang-up is to be ignored.
        taken = [each for each in SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
        for number in taken:
            loop.add_signal_handler(number, self.on_signal, number)
        try:
            yield
        finally:
            for number in taken:
                loop.remove_signal_handler(number)

    async def wait(self) -> None:
        await self._event.wait()

    async def race(self, work: Coroutine[Any, Any, T], until: float | None = None) -> T | None:
        """The result of ``work``, or ``None`` if a halt or the instant ``until`` came first and cancelled it."""
        task, halted = asyncio.create_task(work), asyncio.create_task(self.wait())
        both: list[asyncio.Task[Any]] = [task, halted]
        try:
            timeout = None if until is None else until - time.time()
            await asyncio.wait(both, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in both:
                each.cancel()
            await asyncio.wait(both)
        return None if task.cancelled() else task.result()

    async def before_the_run(self, work: Coroutine[Any, Any, T]) -> T:
        result = await self.race(work)
        if result is None:
            raise HaltedError
        return result
