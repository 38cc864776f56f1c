"""Deadlines: reading one as the user typed it, and waiting for one on a machine whose clock can jump."""

import asyncio
import re
import time
from collections.abc import Awaitable, Iterator
from datetime import date, datetime
from typing import Any, TypeVar

from tideover.budgets import MAX_LEASE, SECOND
from tideover.errors import TideoverError

T = TypeVar("T")
_CLOCK_TIME = re.compile(r"(\d{1,2})(?:[:.](\d\d)(?::(\d\d))?)?\s*(?:([ap])\.?m\.?)?", re.IGNORECASE)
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


def parse_deadline(written: str, now: float) -> float:
    """The Unix time of the next ``07:00`` or ``7am`` in local time, or of an ISO date and time."""
    text = written.strip()
    try:
        if clock := _CLOCK_TIME.fullmatch(text):
            at = min(each for each in _instants_of(clock, date.fromtimestamp(now)) if each > now)
        elif re.search(r"\d[Tt ]\d", text):
            at = datetime.fromisoformat(text.upper()).timestamp()
        else:
            raise ValueError
    except (ValueError, OverflowError):
        fix = "write one like 07:00, 7am or 2027-01-31T07:00, or give a duration with --lease"
        raise TideoverError(f"--deadline: {written!r} is not a time; {fix}") from None
    if not now < at <= now + MAX_LEASE:
        raise TideoverError(f"--deadline: {text} is {'past' if at <= now else 'over 7 days away'}; give another time")
    return at


def _instants_of(clock: re.Match[str], today: date) -> Iterator[float]:
    """Each day is worked out by its own offset, so a change of clocks in the night does not move the time."""
    hour, minute, second = (int(part or 0) for part in clock.groups()[:3])
    half = (clock[4] or "").lower()
    if (half and not 1 <= hour <= 12) or not (half or clock[2]):
        raise ValueError
    hour = hour % 12 + 12 * (half == "p") if half else hour
    hour = 0 if (hour, minute, second) == (24, 0, 0) else hour
    for day in (today, date.fromordinal(today.toordinal() + 1)):
        first = datetime(day.year, day.month, day.day, hour, minute, second)
        yield first.timestamp()
        yield max(first.timestamp(), first.replace(fold=1).timestamp())  # an hour that comes twice
