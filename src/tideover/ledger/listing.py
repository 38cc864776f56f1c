"""The list of runs, newest first: filtered, in pages, and with totals."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec
from sqlalchemy import Connection, select

from tideover.errors import TideoverError
from tideover.ledger import summaries
from tideover.ledger.leases import Lease
from tideover.ledger.schema import runs
from tideover.ledger.summaries import BATCH, Summed, known_sum
from tideover.records import RunSummary
from tideover.verdicts import Outcome


class Filter(msgspec.Struct, frozen=True):
    since: float | None = None
    """Only the runs whose latest lease began at this instant or later."""
    outcome: Outcome | None = None


class Totals(msgspec.Struct, frozen=True):
    """Each run adds only its own figures, so no child counts twice. A cost is ``None`` when nothing is known."""

    runs: int = 0
    cost_usd: float | None = None
    estimated_usd: float | None = None
    faults_survived: int = 0
    lost_seconds: float = 0
    unpriced: int = 0
    """How many of the runs have a turn whose cost is unknown, and so is left out."""

    def plus(self, summed: Iterable[Summed]) -> "Totals":
        more = list(summed)
        return Totals(
            self.runs + len(more),
            known_sum([self.cost_usd, *(each.run.cost_usd for each in more)]),
            known_sum([self.estimated_usd, *(each.estimated_usd for each in more)]),
            self.faults_survived + sum(each.run.faults_survived for each in more),
            round(self.lost_seconds + sum(each.run.lost_seconds for each in more), 3),
            self.unpriced + sum(each.unpriced for each in more),
        )


class Page(msgspec.Struct, frozen=True):
    runs: list[RunSummary]
    totals: Totals
    """Of this page alone."""
    next: str | None
    """The ``before`` of the next page, if there is one. It can stand in a URL as it is."""


def page(connection: Connection, now: float, chosen: Filter, limit: int, before: str | None = None) -> Page:
    after = None if before is None else _parse_cursor(before)
    found = list(islice(_matching(connection, now, chosen, after, min(limit + 1, BATCH)), limit + 1))
    summed = summaries.summarise(connection, found[:limit], now)
    last = found[limit - 1] if len(found) > limit else None
    cursor = None if last is None else f"{last.started_at!r}-{last.id}"
    return Page([each.run for each in summed], Totals().plus(summed), cursor)


def totals(connection: Connection, now: float, chosen: Filter) -> Totals:
    """Over every run that matches. Memory does not grow with their number."""
    total, matching = Totals(), _matching(connection, now, chosen, None, BATCH)
    while batch := list(islice(matching, BATCH)):
        total = total.plus(summaries.summarise(connection, batch, now))
    return total


def _matching(
    connection: Connection, now: float, chosen: Filter, after: tuple[float, str] | None, batch: int
) -> Iterator[Lease]:
    query = select(runs).order_by(runs.c.started_at.desc(), runs.c.id.desc())
    if chosen.since is not None:
        query = query.where(runs.c.started_at >= chosen.since)
    if chosen.outcome is not None:
        # With no outcome booked, it depends on the time and on whether the harness is alive.
        query = query.where(runs.c.outcome.is_(None) | (runs.c.outcome == chosen.outcome.value))
    while True:
        rest = query
        if after is not None:
            rest = query.where(runs.c.started_at <= after[0], (runs.c.started_at < after[0]) | (runs.c.id < after[1]))
        found = [Lease.of(row) for row in connection.execute(rest.limit(batch))]
        yield from (lease for lease in found if chosen.outcome in (None, lease.outcome(now)))
        if len(found) < batch:
            return
        after, batch = (found[-1].started_at, found[-1].id), BATCH


def _parse_cursor(cursor: str) -> tuple[float, str]:
    instant, _, run_id = cursor.rpartition("-")
    try:
        if math.isfinite(float(instant)) and run_id.isprintable():
            return float(instant), run_id
    except ValueError:
        pass
    raise TideoverError("that is not a place in the list of runs; start from its first page")
