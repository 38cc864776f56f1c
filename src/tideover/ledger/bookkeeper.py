"""Writes attempts in the background, in batches, so that no stream ever waits for the ledger."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

import msgspec

from tideover.budgets import BOOKING_DELAY, LAST_BOOKING, LEDGER_RETRY
from tideover.errors import UnavailableError
from tideover.ledger import bookings
from tideover.ledger.database import Database
from tideover.providers import prices
from tideover.providers.prices import Bill
from tideover.records import Booking
from tideover.verdicts import Sign

log = logging.getLogger("tideover")


class Bookkeeper:
    """Keeps each attempt until it is written. ``observe`` sees it once, when it is closed and priced."""

    def __init__(self, database: Database, observe: Callable[[Booking], None]) -> None:
        self._database = database
        self._observe = observe
        self._unpriced: list[tuple[Booking, Bill, bool]] = []
        self._unwritten: dict[str, Booking] = {}
        self._withdrawn: set[str] = set()
        self._writing = asyncio.Lock()
        self._work = asyncio.Event()
        self._urgent = asyncio.Event()
        self._behind = False

    def note(self, booking: Booking, bill: Bill | None = None) -> None:
        """Write an attempt that is still open. ``bill`` gives the estimate that counts if this proxy dies."""
        if bill is None:
            self._unwritten[booking.id] = booking
        else:
            self._unpriced.append((booking, bill, True))
        self._wake(urgent=booking.call is not None)

    def close(self, booking: Booking, bill: Bill) -> None:
        """Price and write an attempt that is over. A harness or a cost cap may be waiting for it."""
        self._unpriced.append((booking, bill, False))
        awaited = booking.call is not None or booking.reserved_usd is not None or booking.sign is Sign.USAGE_LIMIT
        self._wake(urgent=awaited)

    def withdraw(self, booking_id: str) -> None:
        """Remove a reservation that came to no attempt."""
        self._withdrawn.add(booking_id)
        self._wake(urgent=False)

    async def run(self) -> None:
        """Write until cancelled."""
        while True:
            await self._work.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BOOKING_DELAY):
                    await self._urgent.wait()
            self._work.clear()
            self._urgent.clear()
            if not await self.flush():
                self._wake(urgent=True)
                await asyncio.sleep(LEDGER_RETRY)

    async def flush(self) -> bool:
        """Write everything now. Return whether the ledger took it."""
        async with self._writing:
            await self._price()
            batch, self._unwritten, withdrawn = self._unwritten, {}, set(self._withdrawn)
            try:
                if batch or withdrawn:
                    await self._database.write(bookings.save, list(map(bookings.to_row, batch.values())), withdrawn)
                    batch = {}
                    self._withdrawn -= withdrawn
            except UnavailableError as error:
                if not self._behind:
                    log.warning("%s. Calls in flight go on, and are booked when it is back.", error)
                self._behind = True
                return False
            finally:
                self._unwritten = batch | self._unwritten
            if self._behind:
                log.warning("The ledger is back, and up to date.")
            self._behind = False
            return True

    async def finish(self) -> None:
        """One last try. What cannot be written is named, since it is about to be lost."""
        await self._price()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_BOOKING):
                await self.flush()
        for booking in self._unwritten.values():
            log.error(
                "The ledger never took this attempt: run %s, turn %s, %s, cost %s.",
                *(booking.run_id, booking.turn, booking.cause or "whole", booking.cost_usd),
            )

    async def _price(self) -> None:
        if unpriced := list(self._unpriced):
            priced = await asyncio.to_thread(lambda: [_priced(*each) for each in unpriced])
            del self._unpriced[: len(unpriced)]
            for booking in priced:
                self._unwritten[booking.id] = booking
                if not booking.open:
                    with _never_fatal("report"):
                        self._observe(booking)

    def _wake(self, urgent: bool) -> None:
        self._work.set()
        if urgent:
            self._urgent.set()


def _priced(booking: Booking, bill: Bill, still_open: bool) -> Booking:
    """An attempt is closed only once it is priced, so that a cost cap always sees its reservation or its cost."""
    with _never_fatal("price"):
        booking = prices.settle(booking, bill)
    return msgspec.structs.replace(booking, open=still_open)


@contextlib.contextmanager
def _never_fatal(verb: str) -> Iterator[None]:
    """A fault in the price table or in telemetry must not end all booking."""
    try:
        yield
    except Exception as error:
        log.warning("Could not %s an attempt (%s). It is booked all the same.", verb, type(error).__name__)
