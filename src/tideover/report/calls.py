"""What there is to say about a run's model calls: their attempts, retries and cost."""

from collections.abc import Sequence

from tideover.budgets import SECOND, format_duration
from tideover.ledger.losses import retry_causes
from tideover.records import Attempt, Booking, RunDetails, RunSummary
from tideover.report.words import clock_time, counted, dollars
from tideover.verdicts import Cause, Outcome

EVERY_CALL_FAILED = "every call failed"
_LONG_CALL = 30 * SECOND


def is_direct(run: RunSummary) -> bool:
    return any(route.mode == "direct" for route in run.routes)


def all_failed(run: RunSummary) -> bool:
    """Whether the run reads as completed though no call of it was answered. Some agents exit 0 after any error."""
    return run.outcome is Outcome.COMPLETED and run.failed_turns == run.turns > 0


def all_attempts(details: RunDetails) -> list[Booking]:
    """The attempts that are over and those in flight, in the order in which they began."""
    return sorted([*details.bookings, *details.in_flight], key=lambda attempt: attempt.started_at)


def why_no_attempts(details: RunDetails) -> str | None:
    """``None`` where the proxy expects none."""
    if is_direct(details.run) or details.children or details.run.kind == "batch":
        return None
    return "No call has been made yet." if details.run.outcome is Outcome.RUNNING else "No call reached the proxy."


def remark(attempt: Attempt) -> str:
    """Our description of a failure, then the provider's own words."""
    return " ".join(filter(None, [attempt.detail, attempt.message and f"“{attempt.message}”"]))


def results(attempts: Sequence[Attempt]) -> list[str]:
    """A word for each attempt. One that was superseded ``hung`` if a later one overtook it, and else was ``spare``."""
    last_start = {each.turn: each.started_at for each in sorted(attempts, key=lambda each: each.started_at)}

    def result(attempt: Attempt) -> str:
        if attempt.cause is Cause.SUPERSEDED:
            return "hung" if attempt.started_at < last_start[attempt.turn] else "spare"
        return "in flight" if isinstance(attempt, Booking) and attempt.open else attempt.cause or "whole"

    return list(map(result, attempts))


def tone(result: str) -> str:
    return {"in flight": "open", "whole": "whole", "spare": "spare"}.get(result, "failed")


def under_way(details: RunDetails) -> list[str]:
    """The calls that a running run waits for."""
    doing, turns = [], set()
    for attempt in details.in_flight:
        call = (
            "a second attempt beside it" if attempt.turn in turns else f"a call to {attempt.provider}/{attempt.model}"
        )
        doing.append(f"turn {attempt.turn}: {call} has been in flight for {format_duration(attempt.elapsed_seconds)}")
        turns.add(attempt.turn)
    if details.bookings and not details.in_flight:
        last = details.bookings[-1]
        retry_at = last.ended_at + (last.wait_seconds or 0)
        if last.started_at >= details.run.started_at and retry_at > details.as_of:
            doing.append(f"turn {last.turn}: waiting to retry at {clock_time(retry_at)}, after {remark(last)}")
    return doing


def last_failure(run: RunSummary, attempts: Sequence[Attempt]) -> Attempt | None:
    """The provider's failure that an unfinished run ended on, unless the run's error quotes it already."""
    if run.outcome in (Outcome.RUNNING, Outcome.COMPLETED) and not all_failed(run):
        return None
    # An attempt that we cut short ourselves says nothing about the provider.
    ours = (Cause.SUPERSEDED, Cause.CLIENT_GONE, Cause.LEASE_SPENT, Cause.LIMIT_REACHED)
    last = next((attempt for attempt in reversed(attempts) if attempt.cause not in ours), None)
    if last is None or last.cause is None:
        return None
    if run.outcome is Outcome.STOPPED and last is not attempts[-1]:  # The stop came during a later attempt.
        return None
    return None if run.error and (last.message or last.detail or "") in run.error.message else last


def long_call(run: RunSummary, attempts: Sequence[Attempt]) -> str | None:
    """A hang that outlasts the lease is booked as no failure, though it may be why the time ran out."""
    cut = [each for each in attempts if each.cause is Cause.LEASE_SPENT and each.started_at >= run.started_at]
    longest = max(cut, key=lambda attempt: attempt.elapsed_seconds, default=None)
    if run.outcome is not Outcome.LEASE_SPENT or longest is None or longest.elapsed_seconds < _LONG_CALL:
        return None
    return f"Turn {longest.turn} had been in flight for {format_duration(longest.elapsed_seconds)} when time ran out."


def turns(run: RunSummary, attempts: Sequence[Attempt]) -> str:
    counts = {str(cause): count for cause, count in retry_causes(attempts).most_common()}
    if counts.pop(Cause.SUPERSEDED, 0):
        counts |= {word: results(attempts).count(word) for word in ("hung", "spare")}
    causes = ", ".join(f"{count:,} {cause}" for cause, count in counts.items() if count)
    retries = counted(run.retries, "retry", "retries")
    return f"{counted(run.turns, 'turn')}, {retries}" + (f" ({causes})" if causes else "")


def total_cost(run: RunSummary) -> float | None:
    return run.cost_usd if run.total_cost_usd is None else run.total_cost_usd


def attempt_cost(attempt: Attempt) -> str:
    if attempt.cost_usd is None and attempt.estimated_cost_usd:
        return f"≈{dollars(attempt.estimated_cost_usd)}"
    return dollars(attempt.cost_usd)


def own_cost(run: RunSummary, bookings: Sequence[Booking]) -> str:
    """The known cost of the run's own calls, and what went on attempts that were thrown away."""
    discarded = [each for each in bookings if each.cause is not None and (each.had_output or each.estimated_cost_usd)]
    known = sum(each.cost_usd or 0 for each in discarded)
    estimated = sum(each.estimated_cost_usd or 0 for each in discarded)
    unpriced = sum(each.cause is None and each.cost_usd is None for each in bookings)
    text = "unknown" if run.cost_usd is None else dollars(run.cost_usd) + _not_a_bill([run])
    if unpriced and run.cost_usd is not None:
        text += f", without {counted(unpriced, 'unpriced attempt')}"
    if discarded:
        amounts = []
        if known:
            amounts.append(f"{dollars(known)} of that")
        if estimated:
            amounts.append(f"about {dollars(estimated)}" + ("" if run.cost_usd is None else " more"))
        text += f"; {counted(len(discarded), 'discarded attempt')} wasted {' and '.join(amounts) or 'an unknown sum'}"
    return text


def whole_cost(run: RunSummary, attempts: Sequence[Attempt], children: Sequence[RunSummary]) -> str:
    """The total, with the parts of it that are not the known cost of the run's own calls, and what it leaves out."""
    total = total_cost(run) or 0
    unknown = [each for each in attempts if each.cost_usd is None]
    estimated = sum(each.estimated_cost_usd or 0 for each in unknown)
    of_children = 0 if run.kind == "batch" else total - (run.cost_usd or 0) - estimated
    parts = {"estimated": estimated, "by its children": of_children}
    named = [f"{dollars(amount)} {name}" for name, amount in parts.items() if round(amount, 6) > 0]
    unpriced = sum(each.cause is None and each.estimated_cost_usd is None for each in unknown)
    if unpriced := unpriced + sum(child.turns for child in children if total_cost(child) is None):
        named.append(f"without {counted(unpriced, 'turn')} of unknown cost")
    return dollars(total) + _not_a_bill([run, *children]) + (f" ({', '.join(named)})" if named else "")


def _not_a_bill(runs: Sequence[RunSummary]) -> str:
    """An agent on a subscription reports what its calls would have cost with a key."""
    return " at API prices" if any(map(is_direct, runs)) else ""
