"""Waiting for an instant that can move, on a machine whose clock can jump."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any, TypeVar

from tideover.budgets import SECOND

T = TypeVar("T")
CLOCK_CHECK = SECOND
"""Timers stand still while the machine sleeps, so a long wait looks at the clocks this often."""


class Deadline:
    """An instant that has come as soon as either of two clocks says so.

    The wall clock counts the time that the machine slept, and it is the clock by which a lease's token expires.
    The monotonic clock cannot be set back.
    """

    def __init__(self, seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._wall = time.time() + seconds
        self._monotonic = self._loop.time() + seconds

    def left(self) -> float:
        """The seconds to go. They are negative once the instant has passed."""
        return round(min(self._wall - time.time(), self._monotonic - self._loop.time()), 3)

    def move(self, seconds: float) -> None:
        self._wall += seconds
        self._monotonic += seconds

    async def wait(self, offset: float = 0) -> None:
        """Return ``offset`` seconds after the instant, or before it if ``offset`` is negative."""
        while (left := round(self.left() + offset, 3)) > 0:
            await asyncio.sleep(min(left, CLOCK_CHECK))


async def race(work: Awaitable[T], *interruptions: Awaitable[object]) -> T | None:
    """The result of ``work``, or ``None`` if one of the interruptions ended first and so cancelled it."""
    task = asyncio.ensure_future(work)
    others = [asyncio.ensure_future(each) for each in interruptions]
    tasks: list[asyncio.Future[Any]] = [task, *others]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in tasks:
            each.cancel()
        await asyncio.wait(tasks)
    for each in others:
        if not each.cancelled():
            each.result()  # an interruption that failed must not pass for one that came
    return None if task.cancelled() else task.result()
