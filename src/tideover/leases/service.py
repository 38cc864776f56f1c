"""How a harness opens and ends its lease. ``LeaseService`` does it on the ledger; ``remote`` does it over HTTP."""

import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec.structs import replace
from sqlalchemy import Connection

from tideover.budgets import HEARTBEAT
from tideover.config import CATALOGUED, Config, Model
from tideover.errors import TideoverError
from tideover.lease_messages import Grant, LeaseRequest, LeaseStatus, Report
from tideover.leases import caps, steering, terms
from tideover.ledger import bookings, history, leases, secrets, work
from tideover.ledger.database import Database
from tideover.ledger.leases import Lease
from tideover.records import DEFAULT_AGENT, Ending, Route, RunRecord, RunSummary, new_run_id, shortened

_TITLE_LENGTH = 200


class Control(Protocol):
    """Each method raises ``UnavailableError`` when it may work later, and ``TideoverError`` when it will not."""

    async def vet(self, ask: LeaseRequest) -> None:
        """Raise now what ``open`` would, as far as that can be told without opening a lease."""

    async def open(self, ask: LeaseRequest) -> Grant: ...
    async def report(self, key: str, report: Report) -> LeaseStatus: ...
    async def finish(self, key: str, ending: Ending) -> RunRecord: ...

    async def steer(self, key: str, child_id: str, order: steering.Order) -> None:
        """Extend, stop or tell one task of the batch that has this harness key."""


class LeaseService:
    """``settle`` writes the attempts that this process still holds, and ``observe`` sees each run end.

    A service that only makes leases for a server elsewhere need not hold the providers' keys. ``own_proxy`` says
    that it serves one run and its children, and is not shared.
    """

    def __init__(
        self,
        config: Config,
        database: Database,
        settle: Callable[[str], Awaitable[None]] | None = None,
        observe: Callable[[RunSummary], None] = lambda run: None,
        *,
        holds_keys: bool = True,
        own_proxy: bool = False,
    ) -> None:
        self._own_proxy = own_proxy
        self._holds_keys = holds_keys
        self._config = config
        self._database = database
        self._settle = settle
        self._observe = observe

    async def vet(self, ask: LeaseRequest) -> None:
        ask, parent = await self._terms(ask, None)
        if ask.resume is not None:
            old = await self._database.read(leases.by_prefix, ask.resume)
            leases.require_resumable(old, ask, parent.id if parent else None, time.time())

    async def open(self, ask: LeaseRequest, parent: Lease | None = None) -> Grant:
        """``parent`` is the lease whose token asks."""
        (ask, parent), now = await self._terms(ask, parent), time.time()
        assert ask.provider is not None and ask.lease_seconds and ask.delivery
        seconds = min(ask.lease_seconds, parent.loop_ends_at - now) if parent else ask.lease_seconds
        token, key, budgets = secrets.mint(), secrets.mint(), self._config.budgets
        write_up = budgets.write_up_for(seconds) if ask.kind == "run" else 0
        lease = Lease(
            id=ask.resume or ask.id or new_run_id(),
            parent_id=parent.id if parent else None,
            carved=parent is not None,
            kind=ask.kind,
            title=shortened(self._storable(ask.title), _TITLE_LENGTH),
            agent=ask.agent or (DEFAULT_AGENT if ask.kind == "run" else None),
            directory=ask.directory and self._storable(ask.directory),
            origin=ask.origin and self._storable(ask.origin),
            branch=ask.branch and self._storable(ask.branch),
            provider=ask.provider,
            model=ask.model,
            routes=terms.routes_of(ask, self._config),
            fallbacks=ask.fallbacks,
            delivery=ask.delivery,
            token_hash=secrets.digest(token),
            key_hash=secrets.digest(key),
            owner=ask.owner,
            started_at=now,
            lease_seconds=seconds,
            loop_ends_at=now + seconds - write_up,
            seen_at=now,
            max_turns=ask.max_turns,
            max_cost=ask.max_cost,
        )
        others = await self._database.write(_open, lease, ask)
        provider = self._config.provider(lease.provider) if lease.provider else None
        return Grant(
            id=lease.id,
            token=token,
            harness_key=key,
            provider=lease.provider,
            model=lease.model,
            wire=provider.wire if provider else "",
            delivery=lease.delivery,
            catalogued=lease.provider in CATALOGUED,
            finish_reason=provider.finish_reason if provider else True,
            context_window=provider.models.get(lease.model or "", Model()).context_window if provider else None,
            lease_seconds=lease.lease_seconds,
            write_up=write_up,
            expires_at=lease.expires_at,
            ladder=budgets.ladder,
            max_discards=budgets.max_discards,
            others=others,
            routes=lease.routes,
        )

    async def add_route(self, lease_id: str, route: Route) -> None:
        """Name a route in the record. Raises if it would pass by a cap, or use a key that the lease's parent lacks."""
        await self._database.write(_add_route, lease_id, route, self._own_proxy)

    async def report(self, key: str, report: Report) -> LeaseStatus:
        now, key_hash = time.time(), secrets.digest(key)
        lease, status = await self._database.read(_status, key_hash, report, now)
        has_news = report != Report(since_turn=report.since_turn, heard=report.heard)
        if has_news or abs(now - lease.seen_at) >= HEARTBEAT:
            marks = [replace(mark, label=self._storable(mark.label)) for mark in report.marks]
            done = report.work and secrets.storable_struct(report.work, self._config.secrets())
            report = replace(report, marks=marks, notes=list(map(self._storable, report.notes)), work=done)
            finale_ends_at = now + self._config.budgets.write_up_for(lease.lease_seconds)
            await self._database.write(_apply, lease, report, finale_ends_at, now)
        return status

    async def finish(self, key: str, ending: Ending) -> RunRecord:
        ending = secrets.storable_struct(ending, self._config.secrets())
        return await self._ended(await self._database.write(leases.finish, secrets.digest(key), ending, time.time()))

    async def steer(self, key: str, child_id: str, order: steering.Order) -> None:
        await self._database.write(_steer, secrets.digest(key), child_id, order, time.time())

    async def revoke(self, prefix: str) -> RunRecord:
        return await self._ended(await self._database.write(leases.revoke, prefix, time.time()))

    async def _terms(self, ask: LeaseRequest, parent: Lease | None) -> tuple[LeaseRequest, Lease | None]:
        """The request with nothing left out, and the lease that it is carved from."""
        config = self._config
        line = await self._database.read(_line_of, secrets.digest(ask.parent_key)) if ask.parent_key else []
        if ask.resume is not None:
            if parent is not None and not line:
                raise TideoverError("a lease token cannot resume a run; do it from outside the run")
            ask = terms.as_before(ask, await self._database.read(leases.by_prefix, ask.resume))
        if line:
            ask, parent = terms.task_of(ask, line, config, time.time(), self._own_proxy), line[0]
        elif parent is None:
            ask = terms.with_defaults(ask, config)
        else:
            ask = terms.carved(ask, parent, config, time.time(), self._own_proxy)
        await terms.check(ask, config, self._holds_keys)
        return ask, parent

    async def _ended(self, run_id: str) -> RunRecord:
        if self._settle is not None:
            await self._settle(run_id)
        details = await self._database.read_at_length(history.details, run_id, time.time())
        self._observe(details.run)
        return details.record()

    def _storable(self, text: str) -> str:
        return secrets.storable(text, self._config.secrets())


def _open(connection: Connection, lease: Lease, ask: LeaseRequest) -> list[str]:
    if ask.resume:
        leases.renew(connection, lease, ask)
    if lease.carved:  # after a resume has locked the child, which is the order in which a call locks these rows
        caps.require_room(connection, lease)
    if not ask.resume:
        leases.add(connection, lease)
    return history.others_in_folder(connection, lease)


def _line_of(connection: Connection, key_hash: str) -> list[Lease]:
    return leases.lineage(connection, leases.by_key(connection, key_hash), lock=False)


def _steer(connection: Connection, key_hash: str, child_id: str, order: steering.Order, now: float) -> None:
    batch, child = leases.by_key(connection, key_hash), leases.by_prefix(connection, child_id)
    if batch.kind != "batch" or not child.carved or child.parent_id != batch.id:
        raise TideoverError(f"run {child.id} is not a task of run {batch.id}")
    steering.obey(connection, child.id, order, now)


def _add_route(connection: Connection, lease_id: str, route: Route, own_proxy: bool) -> None:
    lease = leases.locked(connection, lease_id)
    if lease is None:
        raise TideoverError(f"run {lease_id} was deleted")
    # A lease has one kept route to a provider, however its host is written.
    if any(each == route or (each.name == route.name and each.mode == route.mode == "kept") for each in lease.routes):
        return
    line = leases.lineage(connection, lease)
    caps.refuse_direct([route], line)
    if route.mode == "kept" and lease.carved:
        terms.require_parents({route.name}, line[1:], own_proxy)
    leases.update(connection, lease.id, routes=[*lease.routes, route])


def _status(connection: Connection, key_hash: str, report: Report, now: float) -> tuple[Lease, LeaseStatus]:
    lease, since_turn = leases.by_key(connection, key_hash), report.since_turn
    turns_left, cost_left = caps.left(connection, lease, now)
    first_turn = max(since_turn or 0, lease.first_turn)  # a harness hears nothing from before its resume
    return lease, LeaseStatus(
        attempts=[] if since_turn is None else bookings.of_run(connection, lease.id, first_turn),
        refusal=lease.refusal(now),
        ended=lease.ended(),
        expires_at=lease.expires_at,
        loop_ends_at=lease.loop_ends_at,
        calls=lease.turns_spent,
        refused_calls=lease.refused_calls,
        marks=[mark for mark in bookings.steering_marks(connection, lease.id) if mark.started_at >= lease.started_at],
        stop_asked=lease.stop_asked,
        notes=lease.notes,
        messages=[] if report.heard is None else work.messages_after(connection, lease.id, report.heard),
        turns_left=turns_left,
        cost_left=cost_left,
    )


def _apply(connection: Connection, seen: Lease, report: Report, finale_ends_at: float, now: float) -> None:
    bookings.save_marks(connection, seen.id, report.marks)
    lease = leases.by_key(connection, seen.key_hash, lock=True)
    work.save(connection, lease.id, report.work)
    leases.take_report(connection, lease, report.reported)
    changes = {
        "reissue": report.reissue,
        "stop": report.stop,
        "notes": leases.each_once(lease.notes, report.notes) if report.notes else None,
        "seen_at": now,
    }
    leases.update(connection, lease.id, **{name: value for name, value in changes.items() if value is not None})
    if report.finale:
        leases.open_finale(connection, lease, finale_ends_at)
