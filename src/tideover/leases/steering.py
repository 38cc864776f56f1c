"""Watching, extending, telling and stopping a run from outside it.

Each change is a write to the ledger. The run's harness reads that every second, and does the rest.
"""

import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, ClassVar, Protocol

from msgspec import Meta, Struct
from sqlalchemy import Connection

from tideover.budgets import KIB, MAX_LEASE, format_duration
from tideover.errors import TideoverError
from tideover.ledger import bookings, history, leases, listing, secrets, work
from tideover.ledger.database import Database, open_ledger
from tideover.ledger.leases import Lease
from tideover.ledger.schema import marks
from tideover.records import Ending, RunDetails, RunSummary
from tideover.verdicts import Outcome

FROM_INSIDE = "a lease token cannot extend a lease or tell a run anything; do it from outside the run"
MAX_MESSAGE = 8 * KIB


class Extension(Struct, forbid_unknown_fields=True):
    verb: ClassVar[str] = "extend"
    seconds: float


class StopRequest(Struct, forbid_unknown_fields=True):
    """With a write-up, unless ``now``."""

    verb: ClassVar[str] = "stop"
    now: bool = False


class Message(Struct, forbid_unknown_fields=True):
    verb: ClassVar[str] = "tell"
    text: str


class PageRequest(Struct):
    chosen: listing.Filter
    limit: Annotated[int, Meta(ge=1)]
    before: str | None


Order = Extension | StopRequest | Message
"""The body of ``POST /admin/runs/ID/VERB``."""


class Steering(Protocol):
    """``prefix`` is a run's id or its start. Each method raises ``TideoverError`` with one line for the user."""

    async def details(self, prefix: str | None, since: float = 0, directory: str | None = None) -> RunDetails:
        """With no ``prefix``, the latest run, and that of ``directory``'s repository first.

        With neither, the folder is the current one, and a run that is running comes before all others.
        """

    async def page(self, chosen: listing.Filter, limit: int, before: str | None = None) -> listing.Page: ...
    async def totals(self, chosen: listing.Filter) -> listing.Totals: ...

    async def order(self, prefix: str, order: Order) -> RunSummary:
        """A run that is asked to stop may still be running when this returns."""


class LedgerSteering:
    """``Steering`` on the ledger itself, for a user in ``here``. One ``inside_a_run`` may only watch and stop."""

    def __init__(self, database: Database, inside_a_run: bool = False, here: Path | None = None) -> None:
        self._database = database
        self._inside_a_run = inside_a_run
        self._here = here

    async def details(self, prefix: str | None, since: float = 0, directory: str | None = None) -> RunDetails:
        await self._database.book_deferred()  # a run may be killed while it is watched
        if prefix is None and directory is None:
            prefix = await self._database.read(history.latest_running, time.time(), self._here)
        folder = self._here if directory is None else Path(directory)
        return await self._database.read_at_length(history.details, prefix, time.time(), since, folder)

    async def page(self, chosen: listing.Filter, limit: int, before: str | None = None) -> listing.Page:
        return await self._database.read_at_length(listing.page, time.time(), chosen, limit, before)

    async def totals(self, chosen: listing.Filter) -> listing.Totals:
        return await self._database.read_at_length(listing.totals, time.time(), chosen)

    async def order(self, prefix: str, order: Order) -> RunSummary:
        if self._inside_a_run and not isinstance(order, StopRequest):
            raise TideoverError(FROM_INSIDE)
        run_id = await self._database.write(obey, prefix, order, time.time())
        return await self._database.read_at_length(history.summary, run_id, time.time())


@asynccontextmanager
async def connect(proxy_url: str | None) -> AsyncIterator[Steering]:
    """The runs of the shared proxy at ``proxy_url``, or else those in the ledger that the environment names."""
    lease_token = os.environ.get("TIDEOVER_TOKEN", "").strip()
    if proxy_url is None:
        async with open_ledger() as database:
            yield LedgerSteering(database, inside_a_run=bool(lease_token), here=Path())
        return
    from tideover.leases import remote

    # With only a lease token, the proxy's refusal says what that token cannot do.
    credential = os.environ.get("TIDEOVER_ADMIN_TOKEN", "").strip() or lease_token
    if not credential or not credential.isprintable():
        raise TideoverError("--proxy needs TIDEOVER_ADMIN_TOKEN")
    async with remote.connect(remote.address(proxy_url, "--proxy"), credential) as proxy:
        yield proxy


def obey(connection: Connection, prefix: str, order: Order, now: float) -> str:
    """Return the run's id."""
    match order:
        case Extension(seconds):
            return _extend(connection, prefix, seconds, now)
        case StopRequest(at_once):
            return _stop(connection, prefix, at_once, now)
        case Message(text):
            return _tell(connection, prefix, text, now)


def check_message(text: str) -> None:
    if not text.strip():
        raise TideoverError("the message is empty")
    if len(text.encode(errors="replace")) > MAX_MESSAGE:
        raise TideoverError(f"a message is at most {MAX_MESSAGE // KIB} KiB; put the rest in a file, and name that")


def _tell(connection: Connection, prefix: str, text: str, now: float) -> str:
    check_message(text)
    lease = leases.locked(connection, leases.by_prefix(connection, prefix).id)
    if lease is not None and lease.kind not in ("run", "batch"):
        raise TideoverError(f"only what `tideover run` or `batch` started can be told anything, and {lease.id} is not")
    if lease is not None and (outcome := lease.outcome(now)) is not Outcome.RUNNING:
        raise TideoverError(f"run {lease.id} has ended ({outcome}); `tideover resume {lease.id} TEXT` goes on with it")
    lease = _running(lease, now)
    if lease.finale_turns is not None or lease.stop_asked is not None or lease.refusal(now) is not None:
        step = "is ending" if lease.finale_turns is None else "has begun its write-up"
        raise TideoverError(f"run {lease.id} {step}; when it has ended, `tideover resume {lease.id} TEXT` goes on")
    work.add_message(connection, lease.id, secrets.storable(text, []))
    bookings.add_steering_mark(connection, lease.id, "a message came from `tideover tell`", now)
    return lease.id


def _extend(connection: Connection, prefix: str, seconds: float, now: float) -> str:
    if not seconds > 0:
        raise TideoverError("an extension must be longer than zero")
    lease = _running(leases.locked(connection, leases.by_prefix(connection, prefix).id), now)
    if lease.stop_asked is not None:
        raise TideoverError(f"run {lease.id} was asked to stop, so it cannot be extended")
    if lease.stop is not None and lease.stop.outcome is Outcome.LIMIT_REACHED:
        raise TideoverError(f"run {lease.id} has reached its cap, so more time would not help")
    if lease.finale_turns is not None or lease.refusal(now) is not None:
        step = "has begun its write-up" if lease.kind == "run" else "is ending"
        then = f"; when it has ended, `tideover resume {lease.id}` goes on" if lease.kind == "run" else ""
        raise TideoverError(f"run {lease.id} {step}, so it is too late to extend it{then}")
    if (total := lease.lease_seconds + seconds) > MAX_LEASE:
        most = format_duration(MAX_LEASE - lease.lease_seconds)
        raise TideoverError(f"a lease is at most 7 days, so run {lease.id} can have at most {most} more")
    parent = leases.by_id(connection, lease.parent_id) if lease.carved else None
    if parent is not None and lease.expires_at + seconds > parent.loop_ends_at:
        raise TideoverError(
            f"run {lease.id} was started inside run {parent.id}, which leaves it at most "
            f"{format_duration(parent.loop_ends_at - lease.expires_at)} more; extend that run first"
        )
    leases.update(connection, lease.id, lease_seconds=total, loop_ends_at=lease.loop_ends_at + seconds)
    its_mark = (marks.c.run_id == lease.id) & (marks.c.kind == "lease") & (marks.c.started_at >= lease.started_at)
    connection.execute(marks.update().where(its_mark).values(ended_at=marks.c.ended_at + seconds))
    label = f"the lease is extended by {format_duration(seconds)}, to {format_duration(total)}"
    bookings.add_steering_mark(connection, lease.id, label, now)
    return lease.id


def _stop(connection: Connection, prefix: str, at_once: bool, now: float) -> str:
    lease = _running(leases.by_prefix(connection, prefix), now)
    if lease.owner is None:  # no harness will book the ending
        return leases.finish(connection, lease.key_hash, Ending.of(leases.STOP_ASKED), now)
    lease = _running(leases.locked(connection, lease.id), now)
    mode = "now" if at_once or lease.kind not in ("run", "batch") else "write_up"
    if lease.stop_asked not in (mode, "now"):
        leases.update(connection, lease.id, stop_asked=mode)
        label = "asked to stop now" if mode == "now" else "asked to stop, with a write-up"
        bookings.add_steering_mark(connection, lease.id, label, now)
    return lease.id


def _running(lease: Lease | None, now: float) -> Lease:
    if lease is None:
        raise TideoverError("that run was just deleted")
    if (outcome := lease.outcome(now)) is not Outcome.RUNNING:
        raise TideoverError(f"run {lease.id} has ended ({outcome}); `tideover show {lease.id}` says how")
    return lease
