"""``tideover watch``: follows a run through the ledger, and shows it as its own terminal would."""

import asyncio
import math

from tideover.budgets import MILLISECOND, MINUTE, SECOND, format_duration
from tideover.errors import UnavailableError
from tideover.leases.steering import Steering
from tideover.records import Booking, Mark, RunDetails, RunRecord
from tideover.report import facts, words
from tideover.report.progress import Progress
from tideover.verdicts import Outcome

_POLL = 500 * MILLISECOND
_BOOKING_LAG = SECOND
_OVERLAP = MINUTE  # An event reaches the ledger after it happens, so each read goes back this far.


async def follow(runs: Steering, prefix: str | None, progress: Progress) -> RunRecord:
    """Show the run's latest lease from its start, and return the record when it has ended."""
    details = await runs.details(prefix)
    _introduce(details, progress)
    shown: set[str] = set()
    _show_news(details, shown, progress)
    for doing in facts.under_way(details):
        progress.say(f"now: {words.one_line(doing)}", "dim")
    if details.run.outcome is Outcome.RUNNING:
        while details.run.outcome is Outcome.RUNNING:
            await asyncio.sleep(_POLL)
            details = await _read(runs, details.run.id, details.as_of - _OVERLAP, progress)
            _show_news(details, shown, progress)
        details = await _read(runs, details.run.id, 0, progress)
        _show_news(details, shown, progress)
    progress.note_children(details.children)
    return details.record()


async def _read(runs: Steering, run_id: str, since: float, progress: Progress) -> RunDetails:
    """The run goes on while its ledger or proxy is away, so the watch does too."""
    warned = False
    while True:
        try:
            return await runs.details(run_id, since)
        except UnavailableError as error:
            if not warned:
                progress.warn(f"Still trying: {error}")
            warned = True
            await asyncio.sleep(_POLL)


def _introduce(details: RunDetails, progress: Progress) -> None:
    run = details.run
    lease, started = format_duration(run.lease_seconds), words.clock_time(run.started_at)
    terms = filter(None, [run.agent, facts.model_of(run), f"lease {lease} from {started}"])
    progress.say(f"run {run.id}: {', '.join(terms)}")
    if run.title:
        progress.say(words.brief(run.title), "dim")
    if facts.was_resumed(run, details.bookings):
        progress.say(f"It was resumed. `tideover show {run.id}` has what came before.", "dim")


def _show_news(details: RunDetails, shown: set[str], progress: Progress) -> None:
    run = details.run
    deadline = run.started_at + run.lease_seconds
    progress.count_down(deadline, deadline - details.as_of)
    # A turn is booked just after the tool that it asked for has begun. So that it is shown first, it is sorted a
    # little early, and marks are held back as long.
    news: list[tuple[float, Booking | Mark]] = [
        (max(attempt.started_at, attempt.ended_at - _BOOKING_LAG), attempt) for attempt in details.bookings
    ]
    settled = details.as_of - _BOOKING_LAG if run.outcome is Outcome.RUNNING else math.inf
    news += [(mark.started_at, mark) for mark in details.marks if mark.started_at <= settled]
    for _, item in sorted(news, key=lambda pair: pair[0]):
        if item.started_at >= run.started_at and item.id not in shown:
            shown.add(item.id)
            progress.mark(item) if isinstance(item, Mark) else progress.attempt(item)
    progress.note_tools(details.marks)
