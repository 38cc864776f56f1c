"""Admission: a call gets its turn, or is refused by a cap.

A lease and its ancestors are locked for the decision, so it is exact across processes and replicas.
Turns are counted. Cost is known only afterwards, so an open attempt reserves the most that it can cost,
and another starts beside it only if the cap would still not be reached. No more attempts start than if they
had come one at a time.

What agents report of their direct routes counts too. Those calls cannot be refused here, so a run's harness reads
what is ``left`` and stops its agent.

A write-up may pass a cap. A lease and all its descendants share ``FINALE_TURNS`` such turns, of which the last is
kept for the lease's own write-up.
"""

from collections.abc import Iterable, Sequence

import msgspec
from sqlalchemy import Connection, case, false, func, literal, select

from tideover.budgets import FINALE_TURNS, PRESUMED_LOST
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest
from tideover.ledger import bookings, leases
from tideover.ledger.leases import Lease
from tideover.ledger.schema import attempts, runs
from tideover.records import Booking, Reported, Route, Stop
from tideover.verdicts import Cause, Outcome

_FINALE_OVER = Stop(Outcome.LIMIT_REACHED, Cause.LIMIT_REACHED, "The write-up has had all its turns.")
_ROUNDING = 1e-12
_TALLIED_AT_ONCE = 2000  # a run that gains a cap as it is resumed may have any number waiting
_COST = func.coalesce(attempts.c.cost_usd, attempts.c.estimated_cost_usd)
_UNTALLIED = attempts.c.tallied == false()


class Admission(msgspec.Struct, frozen=True):
    lease: Lease
    turn: int
    history: list[Booking]
    """The turn's earlier attempts, when it is a re-issue."""
    cost_capped: bool


def admit(connection: Connection, token_hash: str, from_harness: bool, now: float) -> Admission | Stop | None:
    """Reserve a turn. ``None`` means that the token is unknown."""
    lease = leases.by_token(connection, token_hash, lock=True)
    if lease is None:
        return None
    if refusal := lease.refusal(now):
        return _refuse(connection, lease, refusal) if refusal.outcome is Outcome.LIMIT_REACHED else refusal
    line = leases.lineage(connection, lease)
    cost_capped = any(each.max_cost is not None for each in line)

    if from_harness and lease.reissue is not None:
        leases.update(connection, lease.id, reissue=None)
        recent = bookings.of_run(connection, lease.id, lease.reissue)
        history = [bookings.abandoned(each) for each in recent if each.turn == lease.reissue]
        return Admission(lease, lease.reissue, history, cost_capped)

    if lease.finale_turns is not None:
        if not lease.finale_turns or not _pass_caps(connection, lease, list(filter(_out_of_turns, line))):
            return _refuse(connection, lease, _FINALE_OVER)
        leases.update(connection, lease.id, finale_turns=lease.finale_turns - 1)
    elif reached := _turn_cap(line):
        return _refuse(connection, lease, reached)
    for each in line:
        leases.update(connection, each.id, turns=each.turns + (each is lease), turns_spent=each.turns_spent + 1)
    return Admission(lease, lease.turns + 1, [], cost_capped)


def reserve(connection: Connection, booking: Booking, now: float, optional: bool = False) -> bool | Stop:
    """Open an attempt under a cost cap. ``False`` means that attempts in flight must end first.

    An ``optional`` attempt, such as a hedge, gets ``False`` from a cap that is reached too, and stops nothing.
    """
    lease = leases.locked(connection, booking.run_id)
    if lease is None:
        return False if optional else leases.ENDED
    _prefer_indexes(connection)
    _tally(connection, lease.id)
    reached, room = _cost_caps(connection, leases.lineage(connection, lease), now, booking.id)
    if reached and optional:
        return False
    if reached and lease.finale_turns is None:
        return _refuse(connection, lease, _cost_cap(reached[0]))
    # A turn that passed a turn cap was counted as it was admitted, and a retry is not a new turn.
    uncounted = [each for each in reached if each.max_turns is None or _turns(each) <= each.max_turns]
    if room and booking.number == 1 and not _pass_caps(connection, lease, uncounted):
        return _refuse(connection, lease, _FINALE_OVER)
    if room:
        bookings.save(connection, [bookings.to_row(booking)])
    return room


def refund(connection: Connection, lease_id: str) -> None:
    """Give back a turn that never went to a provider."""
    if lease := leases.locked(connection, lease_id):
        for each in leases.lineage(connection, lease):
            leases.update(connection, each.id, turns_spent=each.turns_spent - 1)


def left(connection: Connection, lease: Lease, now: float) -> tuple[int | None, float | None]:
    """The turns and dollars that the tightest caps leave, before what the agent has reported under this lease."""
    own, line = lease.reported or Reported(), leases.lineage(connection, lease, lock=False)
    turns = [each.max_turns - _turns(each) + own.turns for each in line if each.max_turns is not None]
    costs = [
        each.max_cost - _spending(connection, each, now, "")[0] + (own.cost_usd or 0)
        for each in line
        if each.max_cost is not None
    ]
    return max(min(turns), 0) if turns else None, max(round(min(costs), 10), 0) if costs else None


def require_room(connection: Connection, child: Lease) -> None:
    """Raise unless a child lease may open. Past a cap none may, or its finale would be a way round the cap."""
    parent = leases.locked(connection, child.parent_id)
    if parent is None or parent.refusal(child.started_at):
        raise TideoverError(leases.PARENT_OVER)
    line = leases.lineage(connection, parent)
    reached, _ = _cost_caps(connection, line, child.started_at, "")
    if stop := _turn_cap(line) or next(map(_cost_cap, reached), None):
        raise TideoverError(f"no run can start inside this one. {stop.message}")
    refuse_direct(child.routes, [child, *line])


def refuse_direct(routes: Iterable[Route], line: Sequence[Lease | LeaseRequest]) -> None:
    """Raise if the first of these leases would pass by a cap of any of them, with no harness to count its calls."""
    direct = next((route for route in routes if route.mode == "direct"), None)
    capped = any(each.max_turns is not None or each.max_cost is not None for each in line)
    if direct and capped and line[0].kind not in ("run", "batch"):
        raise TideoverError(
            f"the calls to {direct.name} do not pass through tideover, so a cap cannot be enforced; "
            "use `tideover run`, leave out --max-turns and --max-cost, or choose a provider with a key"
        )


def _turns(lease: Lease) -> int:
    return lease.turns_spent + lease.reported_turns


def _out_of_turns(lease: Lease) -> bool:
    return lease.max_turns is not None and _turns(lease) >= lease.max_turns


def _turn_cap(line: list[Lease]) -> Stop | None:
    caps = (each.max_turns for each in line if _out_of_turns(each))
    return next((_reached(f"{cap} turn{'s' * (cap != 1)}") for cap in caps), None)


def _cost_cap(lease: Lease) -> Stop:
    return _reached(f"${lease.max_cost:g}")


def _pass_caps(connection: Connection, asking: Lease, reached: list[Lease]) -> bool:
    """Count a turn of a write-up against each lease whose cap it passes, if all of them have such a turn left."""
    for each in reached:
        kept_back = each.kind == "run" and each.id != asking.id
        if each.turns_past_cap >= FINALE_TURNS - kept_back:
            return False
    for each in reached:
        leases.update(connection, each.id, turns_past_cap=each.turns_past_cap + 1)
    return True


def _cost_caps(connection: Connection, line: list[Lease], now: float, asking: str) -> tuple[list[Lease], bool]:
    """The leases whose cost cap is reached, and whether the others have room for one more attempt."""
    reached, room = [], True
    for each in line:
        if each.max_cost is not None:
            spent, reserved = _spending(connection, each, now, asking)
            if spent + _ROUNDING >= each.max_cost:
                reached.append(each)
            else:
                room &= spent + reserved + _ROUNDING < each.max_cost
    return reached, room


def _prefer_indexes(connection: Connection) -> None:
    """PostgreSQL cannot know that a run with many attempts has few untallied ones, and would read them all."""
    if connection.dialect.name == "postgresql":
        for setting in ("enable_seqscan", "enable_bitmapscan", "jit"):
            connection.exec_driver_sql(f"SET LOCAL {setting} = off")


def _tally(connection: Connection, lease_id: str) -> None:
    """Add the cost of newly closed attempts to their run's row, so that no later check has to read them."""
    closed = select(attempts.c.id).where(attempts.c.run_id == lease_id, _UNTALLIED, ~attempts.c.open)
    batch = attempts.update().where(attempts.c.id.in_(closed.limit(_TALLIED_AT_ONCE))).values(tallied=True)
    if cost := sum(filter(None, connection.scalars(batch.returning(_COST)))):
        connection.execute(runs.update().where(runs.c.id == lease_id).values(tallied_usd=runs.c.tallied_usd + cost))


def _spending(connection: Connection, lease: Lease, now: float, asking: str) -> tuple[float, float]:
    """What a lease and its descendants have spent, and what their open attempts have reserved.

    An open attempt that no proxy has refreshed, or that is from before a resume, was abandoned: it counts its estimate.
    """
    refreshed_at = attempts.c.started_at + attempts.c.elapsed_seconds
    first_turn = select(runs.c.first_turn).where(runs.c.id == attempts.c.run_id).scalar_subquery()
    alive = attempts.c.open & (refreshed_at > now - PRESUMED_LOST) & (attempts.c.turn >= first_turn)
    family = leases.family(lease.id)
    tallied = select(runs.c.tallied_usd.label("spent"), literal(0.0).label("reserved")).where(
        runs.c.id.in_(select(family))
    )
    untallied = select(case((~alive, _COST)), case((alive, attempts.c.reserved_usd))).where(
        attempts.c.run_id.in_(select(family)), _UNTALLIED, attempts.c.id != asking
    )
    # One statement, so that a tally by another replica cannot come between the two parts.
    both = tallied.union_all(untallied).subquery()
    spent, reserved = connection.execute(select(func.sum(both.c.spent), func.sum(both.c.reserved))).one()
    return (spent or 0) + lease.reported_usd, reserved or 0


def _reached(cap: str) -> Stop:
    return Stop(Outcome.LIMIT_REACHED, Cause.LIMIT_REACHED, f"The lease's cap of {cap} is reached.")


def _refuse(connection: Connection, lease: Lease, stop: Stop) -> Stop:
    """Book the reason before the agent hears of it, for its harness to read."""
    leases.update(connection, lease.id, stop=stop, refused_calls=lease.refused_calls + 1)
    return stop
