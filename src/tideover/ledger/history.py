"""Reads runs back, for records and reports. ``listing`` has the filtered list, in pages."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, Select, func, select

from tideover.budgets import PRESUMED_LOST
from tideover.ledger import bookings, leases, losses, owners, summaries, work
from tideover.ledger.leases import Lease
from tideover.ledger.schema import attempts, runs
from tideover.records import Mark, RunDetails, RunSummary
from tideover.verdicts import Outcome


def latest(connection: Connection, now: float, limit: int | None) -> list[RunSummary]:
    return _summaries(connection, select(runs).order_by(runs.c.started_at.desc()).limit(limit), now)


def in_force(connection: Connection, now: float) -> list[RunSummary]:
    """The leases whose tokens still work."""
    return _where(connection, _in_force(now), now)


def summary(connection: Connection, lease_id: str, now: float) -> RunSummary:
    [run] = _where(connection, runs.c.id == lease_id, now)
    return run


def latest_running(connection: Connection, now: float, directory: Path | None = None) -> str | None:
    """The id of the latest run that the user started and that is still at work. Those of ``directory`` come first."""
    query = select(runs).where(_in_force(now), ~runs.c.carved, runs.c.owner.is_not(None))
    query = query.order_by(runs.c.started_at.desc())
    found = (
        Lease.of(row) for place in leases.places(directory) for row in connection.execute(query.where(place)).all()
    )
    return next((lease.id for lease in found if lease.outcome(now) is Outcome.RUNNING), None)


def resumable(connection: Connection, now: float) -> list[RunSummary]:
    """The lost runs that a user started on this host and whose deadline is still ahead, oldest first."""
    lost = [lease for lease in _started_here(connection, now) if lease.outcome(now) is Outcome.LOST]
    return [each.run for each in summaries.summarise(connection, lost, now)]


def undecided_for(connection: Connection, now: float) -> float:
    """The seconds until ``resumable`` is sure of runs from another PID namespace, whose processes cannot be seen."""
    unseen = (lease for lease in _started_here(connection, now) if not owners.is_here(lease.owner or ""))
    ends = (lease.seen_at + PRESUMED_LOST for lease in unseen if lease.outcome(now) is Outcome.RUNNING)
    return max(ends, default=now) - now


def others_in_folder(connection: Connection, lease: Lease) -> list[str]:
    """The runs that are at work in the same folder of the same machine, but for those that this one is inside."""
    if lease.directory is None or lease.owner is None:
        return []
    now = lease.started_at
    ours, member = {lease.id}, lease
    while member.carved and (parent := leases.by_id(connection, member.parent_id)):
        ours.add((member := parent).id)
    query = select(runs).where(_in_force(now), runs.c.directory == lease.directory).order_by(runs.c.started_at)
    return [
        other.id
        for other in map(Lease.of, connection.execute(query))
        if other.id not in ours
        and owners.same_machine(other.owner or "", lease.owner)
        and other.outcome(now) is Outcome.RUNNING
    ]


def details(
    connection: Connection, prefix: str | None, now: float, since: float = 0, directory: Path | None = None
) -> RunDetails:
    """With ``since``, there is no diff, and attempts and marks that were over before that instant may be left out."""
    lease = leases.by_prefix(connection, prefix, directory)
    run = summaries.summarise(connection, [lease], now)[0].run
    running, until = run.outcome is Outcome.RUNNING, lease.standing(now)[1]
    clip = partial(lease.clip, until=until)
    recent = bookings.of_run(connection, lease.id, _first_turn_since(connection, lease.id, since))
    booked = summaries.sort_out(recent, lease, running, now)

    def as_spent(mark: Mark) -> Mark:
        """A lease's mark shows its terms. No other mark outlasts its lease, though it may still be going on."""
        if mark.kind == "lease" or (running and mark.started_at >= lease.started_at):
            return mark
        return replace(mark, ended_at=clip(mark.started_at, math.inf if mark.ended_at is None else mark.ended_at))

    return RunDetails(
        run=run,
        directory=lease.directory,
        # An attempt in flight has no cause yet, and would read as whole among the others.
        bookings=[each for each in booked if not each.open],
        in_flight=[replace(each, elapsed_seconds=max(now - each.started_at, 0)) for each in booked if each.open],
        waited=losses.waited(booked, clip),
        marks=list(map(as_spent, bookings.marks_of(connection, lease.id, since))),
        children=_where(connection, runs.c.parent_id == lease.id, now),
        as_of=now,
        diff=None if since else work.diff_of(connection, lease.id),
    )


def _started_here(connection: Connection, now: float) -> list[Lease]:
    ahead = runs.c.started_at + runs.c.lease_seconds > now
    query = select(runs).where(ahead, ~runs.c.carved, runs.c.kind.in_(["run", "batch"])).order_by(runs.c.started_at)
    return [lease for lease in map(Lease.of, connection.execute(query)) if owners.is_on_this_host(lease.owner or "")]


def _first_turn_since(connection: Connection, lease_id: str, since: float) -> int:
    if not since:
        return 0
    seen_at = attempts.c.started_at + attempts.c.elapsed_seconds
    recent = (seen_at >= since) | (attempts.c.open & (seen_at >= since - PRESUMED_LOST))
    first, last = func.min(attempts.c.turn).filter(recent), func.max(attempts.c.turn)
    return connection.scalar(select(func.coalesce(first, last, 0)).where(attempts.c.run_id == lease_id)) or 0


def _in_force(now: float) -> ColumnElement[bool]:
    return runs.c.ended_at.is_(None) & (runs.c.started_at + runs.c.lease_seconds > now)


def _where(connection: Connection, condition: ColumnElement[bool], now: float) -> list[RunSummary]:
    return _summaries(connection, select(runs).where(condition).order_by(runs.c.started_at), now)


def _summaries(connection: Connection, query: Select[Any], now: float) -> list[RunSummary]:
    found = [Lease.of(row) for row in connection.execute(query)]
    return [each.run for each in summaries.summarise(connection, found, now)]
