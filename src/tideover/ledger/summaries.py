"""Adds up what runs have done. A few queries serve a whole batch of runs, however many attempts they made."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import msgspec
from sqlalchemy import ColumnElement, Connection, Executable, case, func, select, tuple_

from tideover.budgets import PRESUMED_LOST
from tideover.ledger import bookings, leases, losses, work
from tideover.ledger.leases import Lease
from tideover.ledger.schema import attempts, marks, runs
from tideover.records import Booking, RunSummary, Usage, Work
from tideover.verdicts import Outcome

N = TypeVar("N", int, float)
R = TypeVar("R", bound=RunSummary)
BATCH = 1000


class Summed(msgspec.Struct, frozen=True):
    run: RunSummary
    estimated_usd: float | None
    """The estimates of the run's own attempts."""
    unpriced: bool
    """Whether it had a whole turn whose cost is neither known nor estimated."""


@dataclass(slots=True)
class _Facts:
    """What the tables of attempts and marks say of one run."""

    attempts: int = 0
    turns: int = 0
    usage: Usage | None = None
    cost_usd: float | None = None
    estimated_usd: float | None = None
    progressed_at: float = -math.inf
    unpriced: bool = False
    troubled: list[Booking] = field(default_factory=list)
    waits: list[losses.Span] = field(default_factory=list)


def summarise(connection: Connection, found: Sequence[Lease], now: float) -> list[Summed]:
    summed = []
    for start in range(0, len(found), BATCH):
        batch = found[start : start + BATCH]
        ids = [lease.id for lease in batch]
        facts, of_children = _facts(connection, ids, now), _cost_of_descendants(connection, ids, now)
        done = work.of_runs(connection, ids)
        for lease in batch:
            each = _summed(lease, facts[lease.id], of_children[lease.id], now)
            summed.append(msgspec.structs.replace(each, run=with_work(each.run, done.get(lease.id))))
    return summed


def with_work(run: R, done: Work | None) -> R:
    if done is None:
        return run
    fields = {name: value for name, value in msgspec.structs.asdict(done).items() if value is not None}
    fields.pop("diff", None)
    if not fields.pop("changes_known", True):
        fields["changes"] = None
    return msgspec.structs.replace(run, **fields, agent=done.sessions[-1].agent if done.sessions else run.agent)


def sort_out(booked: Sequence[Booking], lease: Lease, running: bool, now: float) -> list[Booking]:
    """Close the open attempts that no proxy will close. Those that stay open are in flight."""
    latest_call = {booking.turn: booking.call for booking in booked}

    def may_be_in_flight(booking: Booking) -> bool:
        is_fresh = booking.ended_at >= now - PRESUMED_LOST and booking.turn >= lease.first_turn
        return running and is_fresh and booking.call == latest_call[booking.turn]

    return [each if may_be_in_flight(each) else bookings.abandoned(each) for each in booked]


def known_sum(values: Iterable[N | None]) -> N | None:
    """The sum of what is known, or ``None`` if nothing is."""
    known = [value for value in values if value is not None]
    return round(sum(known), 10) if known else None


def _summed(lease: Lease, facts: _Facts, of_children: list[float | None], now: float) -> Summed:
    ending, until = lease.standing(now)
    lost = losses.losses(
        sort_out(facts.troubled, lease, ending.outcome is Outcome.RUNNING, now),
        facts.waits,
        until if ending.outcome is Outcome.COMPLETED and facts.waits else facts.progressed_at,
        partial(lease.clip, until=until),
    )
    reports = lease.reports
    cost = known_sum([facts.cost_usd, *(each.cost_usd for each in reports)])
    run = RunSummary(
        id=lease.id,
        parent=lease.parent_id,
        kind=lease.kind,
        title=lease.title,
        provider=lease.provider or next((route.name for route in lease.routes), ""),
        model=lease.model,
        outcome=ending.outcome,
        answer=ending.answer,
        error=ending.error,
        notes=leases.each_once(lease.notes, ending.notes),
        unsent_follow_ups=ending.unsent_follow_ups,
        started_at=lease.started_at,
        lease_seconds=lease.lease_seconds,
        elapsed_seconds=round(until - lease.started_at, 3),
        turns=facts.turns + sum(each.turns for each in reports),
        retries=facts.attempts - facts.turns + sum(each.retries for each in reports),
        usage=_total_usage([facts.usage, *(each.usage for each in reports)]),
        cost_usd=cost,
        salvage=ending.salvage,
        agent=lease.agent,
        directory=lease.directory,
        routes=lease.routes,
        branch=lease.branch,
        check=ending.check,
        denied_tools=ending.denied_tools,
        lost_seconds=round(lost.seconds + sum(each.lost_seconds for each in reports), 3),
        total_cost_usd=known_sum([cost, facts.estimated_usd, *of_children]),
        faults_survived=lost.faults_survived,
        failed_turns=lost.failed_turns,
        max_turns=lease.max_turns,
        max_cost=lease.max_cost,
        origin=lease.origin,
        exit_status=ending.exit_status,
        waiting_until=_waiting_until(lease, facts, now) if ending.outcome is Outcome.RUNNING else None,
    )
    return Summed(run, facts.estimated_usd, facts.unpriced or any(r.turns and r.cost_usd is None for r in reports))


def _waiting_until(lease: Lease, facts: _Facts, now: float) -> float | None:
    """A wait's mark bears its planned end until it is over. The proxy's wait is over when another attempt begins."""
    ends = [end for start, end in facts.waits if start >= lease.started_at]
    if facts.troubled and (last := facts.troubled[-1]).turn >= lease.first_turn and last.wait_seconds:
        ends.append(last.ended_at + last.wait_seconds)
    return max((end for end in ends if now < end < math.inf), default=None)


def _total_usage(parts: Iterable[Usage | None]) -> Usage | None:
    known = [part for part in parts if part is not None]
    counts: list[Any] = [known_sum(getattr(part, name) for part in known) for name in Usage.__struct_fields__]
    return Usage(*counts) if known else None


def _facts(connection: Connection, ids: list[str], now: float) -> dict[str, _Facts]:
    facts: dict[str, _Facts] = defaultdict(_Facts)
    troubled = []
    for row in connection.execute(_totals(ids, now)):
        usage = bookings.usage_in(row._asdict())
        facts[row.run_id] = _Facts(
            row.attempts, row.turns, usage, row.cost_usd, row.estimated_usd, row.whole_at or -math.inf, row.unpriced > 0
        )
        if row.troubled:
            troubled.append(row.run_id)
    if troubled:
        for booking in bookings.from_rows(connection.execute(_troubled_turns(troubled))):
            facts[booking.run_id].troubled.append(booking)
    for row in connection.execute(select(marks).where(marks.c.run_id.in_(ids), marks.c.kind == "wait")):
        facts[row.run_id].waits.append((row.started_at, row.ended_at or math.inf))
    # On a direct route no attempt is seen, so a tool call is the sign of progress after a wait.
    if waited := [run_id for run_id, each in facts.items() if each.waits]:
        tools = select(marks.c.run_id, func.max(marks.c.started_at)).group_by(marks.c.run_id)
        for run_id, last in connection.execute(tools.where(marks.c.run_id.in_(waited), marks.c.kind == "tool")):
            facts[run_id].progressed_at = max(facts[run_id].progressed_at, last)
    return facts


def _totals(ids: list[str], now: float) -> Executable:
    a = attempts.c
    query = select(
        a.run_id,
        func.count().label("attempts"),
        func.count(a.turn.distinct()).label("turns"),
        func.count().filter(_is_trouble()).label("troubled"),
        *(func.sum(a[name]).label(name) for name in (*Usage.__struct_fields__, "cost_usd")),
        func.sum(a.estimated_cost_usd).filter(a.cost_usd.is_(None), _is_spent(now)).label("estimated_usd"),
        func.count()
        .filter(a.cause.is_(None), ~a.open, a.cost_usd.is_(None), a.estimated_cost_usd.is_(None))
        .label("unpriced"),
        func.max(a.started_at + a.elapsed_seconds).filter(a.cause.is_(None), ~a.open).label("whole_at"),
    )
    return query.join_from(attempts, runs).where(a.run_id.in_(ids)).group_by(a.run_id)


def _is_spent(now: float) -> ColumnElement[bool]:
    """An open attempt's estimate is only set aside. It counts once the run has gone on, or ended, without it."""
    alive_at = case((runs.c.owner.is_(None), now), else_=runs.c.seen_at)
    stale = attempts.c.started_at + attempts.c.elapsed_seconds < alive_at - PRESUMED_LOST
    ended = runs.c.outcome.is_not(None) & (runs.c.outcome != Outcome.LOST.value)
    return ~attempts.c.open | (attempts.c.turn < runs.c.first_turn) | ended | stale


def _troubled_turns(ids: list[str]) -> Executable:
    """The attempts of each turn that had trouble, and of the turn after it."""
    a = attempts.c
    trouble = a.run_id.in_(ids) & _is_trouble()
    turns = select(a.run_id, a.turn).where(trouble).union(select(a.run_id, a.turn + 1).where(trouble)).subquery()
    return select(attempts).join(turns, tuple_(a.run_id, a.turn) == tuple_(*turns.c)).order_by(a.started_at, a.number)


def _is_trouble() -> ColumnElement[bool]:
    """An attempt that failed, is a retry, or may have been abandoned."""
    return attempts.c.cause.is_not(None) | (attempts.c.number > 1) | attempts.c.open


def _cost_of_descendants(connection: Connection, ids: list[str], now: float) -> dict[str, list[float | None]]:
    """For each run, the sums that the runs carved from it have spent, at any depth."""
    costs: dict[str, list[float | None]] = defaultdict(list)
    children = select(runs.c.parent_id.label("root"), runs.c.id).where(runs.c.parent_id.in_(ids), runs.c.carved)
    if connection.execute(children.limit(1)).first() is None:
        return costs
    tree = children.cte("tree", recursive=True)
    tree = tree.union_all(select(tree.c.root, runs.c.id).where(runs.c.parent_id == tree.c.id, runs.c.carved))
    cost = func.sum(func.coalesce(attempts.c.cost_usd, attempts.c.estimated_cost_usd))
    counted = select(cost).where(attempts.c.run_id == runs.c.id, _is_spent(now)).scalar_subquery().label("counted_usd")
    for row in connection.execute(select(runs, tree.c.root, counted).join(tree, runs.c.id == tree.c.id)):
        costs[row.root] += [row.counted_usd, *(each.cost_usd for each in Lease.of(row).reports)]
    return costs
