"""The end of every run: end every process, save the work, book the ending. Each step has its share of 5 s."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from tideover.budgets import CONTROL_WAIT, FINISH_BY, SALVAGE_BY, SALVAGE_FIRST_BY, STOP_BOOKING
from tideover.deadline import race
from tideover.errors import TideoverError
from tideover.leases import unbooked
from tideover.ledger import deferred
from tideover.records import Ending, Grant, LeaseRequest, Report, RunRecord
from tideover.run.files import RunFiles
from tideover.run.lease_client import LeaseClient, unexpected
from tideover.run.stop_signal import StopSignal

log = logging.getLogger("tideover")

T = TypeVar("T")


class Closing:
    """The shares count from the deadline or from a halt, whichever is first. A halt can come while we close."""

    def __init__(
        self,
        lease: LeaseClient,
        halt: StopSignal,
        request: LeaseRequest,
        files: RunFiles | None,
        secrets: Sequence[str] = (),
    ) -> None:
        self._lease = lease
        self._halt = halt
        self._request = request
        self._files = files
        self._secrets = secrets
        self._grace = 0.0

    async def close(self, ending: Ending, end_processes: Callable[[], Awaitable[object]]) -> RunRecord:
        late = -self._left(0)
        if late > SALVAGE_FIRST_BY:  # we were suspended or asleep, and the work is worth a few seconds more
            self._grace = late
        if self._halt.signal is not None:
            # SIGKILL may be on its way. What the agent's processes write as they go is saved below.
            await self._save(ending, SALVAGE_FIRST_BY)
        await end_processes()
        self._lease.marks.end_all()
        ending.notes += await self._save(ending, SALVAGE_BY)
        ending.elapsed_seconds = self._lease.elapsed()
        record = await self._within(FINISH_BY, partial(self._book, ending))
        # The attempts that were booked last have not been shown yet.
        await self._lease.tell(Report(), min(STOP_BOOKING, self._left(FINISH_BY)))
        return record

    async def _save(self, ending: Ending, share: float) -> list[str]:
        if self._files is None:
            return []
        try:
            return await self._within(share, partial(self._files.save, ending, self._request.title))
        except Exception as error:
            log.exception("This is a fault in tideover.")  # the processes must be ended and the run booked all the same
            return [f"The snapshot may be missing: {unexpected(error).message}. The files are as the agent left them."]

    async def _book(self, ending: Ending, seconds: float) -> RunRecord:
        lease = self._lease
        try:
            async with asyncio.timeout(min(seconds, CONTROL_WAIT)):
                return await lease.finish(ending)
        except TimeoutError:
            return book_later(self._request, lease.grant, ending, self._secrets)
        except TideoverError as error:
            ending.notes.append(f"This ending is not booked, and its totals are unknown: {error}.")
            return unbooked.record(self._request, lease.grant, ending)

    def _left(self, share: float) -> float:
        starts = [self._lease.deadline, *filter(None, [self._halt.at])]
        return min(start.left() for start in starts) + self._grace + share

    async def _within(self, share: float, step: Callable[[float], Awaitable[T]]) -> T:
        """Give a step the seconds that are left of its share. If a halt shortens them, the step begins again."""
        if self._halt.stop is None and (result := await race(step(self._left(share)), self._halt.wait())) is not None:
            return result
        return await step(self._left(share))


def book_later(request: LeaseRequest, grant: Grant, ending: Ending, secrets: Sequence[str]) -> RunRecord:
    """Leave the ending for the next command that reaches the ledger, and return what we know of the run."""
    try:
        deferred.defer(grant.id, grant.harness_key, ending, list(secrets))
        then = "The ending is booked later"
    except OSError as error:
        then = f"The ending could not be kept for later: {error.strerror}"
    ending.notes.append(f"The ledger was out of reach, so the totals are unknown. {then}.")
    return unbooked.record(request, grant, ending)
