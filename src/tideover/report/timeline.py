"""Lays a run out in time. There is no markup here.

A run has one *stretch* for each of its leases. A long stretch wraps into several *strips*, as text wraps into lines.
A strip has *lanes*, and a lane has a row of *bars*, or more rows where things overlap, as the two attempts of a
hedged turn do. A bar is the part of a *span* that falls in its strip, placed in percent of the strip's width.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tideover.budgets import MILLISECOND, TIMELINE_STEPS, format_duration
from tideover.records import Booking, Mark, RunDetails
from tideover.report import calls, words

LANES = ("Turn", "Model", "Retries", "Tools", "Lease")
_ATTEMPTS_PER_STRIP = 50
_MAX_STRIPS = 12
_MAX_ROWS = 6
_TICKS = 10
_DIGIT_WIDTH = {"wide": 0.9, "narrow": 2.7}  # In percent of a strip.
_ROUNDING = 5 * MILLISECOND  # Spans that overlap by less than this only touch.
_MARK_LANES = {
    "tool": "Tools",
    "check": "Tools",
    "wait": "Retries",
    "warning": "Lease",
    "finale": "Lease",
    "note": "Lease",
    "remedy": "Lease",
}
_MEANINGS = {
    "output": "model output",
    "silence": "silence, a tick per keepalive",
    "open": "in flight",
    "failed": "failed attempt",
    "spare": "second attempt, not needed",
    "wait": "wait before a retry",
    "tool": "tool",
    "warning": "time warning",
    "finale": "write-up",
    "note": "event",
    "remedy": "remedy",
}


@dataclass(frozen=True, slots=True)
class Span:
    lane: str
    kind: str
    start: float
    end: float
    title: str
    label: str = ""
    link: str | None = None
    """The id of its attempt. The spans of one attempt share a row."""
    beats: int = 0
    """Keepalives, drawn as ticks along a silence."""


@dataclass(frozen=True, slots=True)
class Bar:
    span: Span
    left: float
    width: float
    row: int


@dataclass(frozen=True, slots=True)
class Strip:
    ticks: list[str]
    """The labels of equal steps along the axis."""
    lanes: dict[str, list[Bar]]

    def numbered_turns(self, screen: str) -> list[Bar]:
        """Turns that are far enough apart for their numbers to be read on that screen. Longer ones are preferred."""
        numbered: list[Bar] = []
        for bar in sorted(self.lanes["Turn"], key=lambda bar: -bar.width):
            room = _DIGIT_WIDTH[screen] * (len(bar.span.label) + 1)
            if all(abs(bar.left - taken) >= room for taken in [100, *(each.left for each in numbered)]):
                numbered.append(bar)
        return numbered


@dataclass(frozen=True, slots=True)
class Stretch:
    started_at: float
    lease: float
    used: float
    strips: list[Strip]


def stretches(details: RunDetails, attempts: Sequence[Booking]) -> list[Stretch]:
    """``attempts`` are those to draw: the latest, if there are too many."""
    run = details.run
    earlier = [mark for mark in details.marks if mark.kind == "lease" and mark.ended_at is not None][:-1]
    leases = [(mark.started_at, (mark.ended_at or 0) - mark.started_at) for mark in earlier]
    leases.append((run.started_at, run.lease_seconds))
    finish = run.started_at + run.elapsed_seconds
    drawn_from = attempts[0].started_at if len(attempts) < len(details.bookings) else -math.inf
    spans = [
        span
        for each, result in zip(attempts, calls.results(attempts), strict=True)
        for span in _of_attempt(each, result, details.waited.get(each.id, 0))
    ]
    spans += [_of_mark(m, finish) for m in details.marks if m.kind in _MARK_LANES and m.started_at >= drawn_from]

    result = []
    for (start, lease), following in zip(leases, [*(start for start, _ in leases[1:]), math.inf], strict=True):
        inside = [span for span in spans if start <= span.start < following]
        own = [attempt for attempt in attempts if start <= attempt.started_at < following]
        end = finish if following == math.inf else min(max((span.end for span in inside), default=start), following)
        count = min(max(math.ceil(len(own) / _ATTEMPTS_PER_STRIP), 1), _MAX_STRIPS)
        strips = _strips([*_of_turns(own), *inside], start, max(start, drawn_from), end, count) if inside else []
        result.append(Stretch(start, lease, end - start, strips))
    return result


def legend(drawn: Sequence[Stretch]) -> list[tuple[str, str]]:
    """The kinds of bar that are drawn, each with its meaning."""
    lanes = [lane for stretch in drawn for strip in stretch.strips for lane in strip.lanes.values()]
    kinds = {bar.span.kind for lane in lanes for bar in lane}
    return [(kind, meaning) for kind, meaning in _MEANINGS.items() if kind in kinds]


def _strips(spans: Sequence[Span], zero: float, start: float, end: float, count: int) -> list[Strip]:
    wanted = max(end - start, TIMELINE_STEPS[0]) / count
    step = next((step for step in TIMELINE_STEPS if step * _TICKS >= wanted), TIMELINE_STEPS[-1])
    steps = math.ceil(wanted / step)
    length, first = steps * step, (start - zero) // step * step
    strips = []
    for index in range(max(math.ceil((end - zero - first) / length), 1)):
        offset = first + index * length
        since = zero + offset
        inside = [span for span in spans if span.start < since + length and (span.end > since or span.start == since)]
        lanes = {lane: _bars([span for span in inside if span.lane == lane], since, length) for lane in LANES}
        ticks = [format_duration(at) if at else "0" for at in (offset + tick * step for tick in range(steps))]
        strips.append(Strip(ticks, lanes))
    return strips


def _bars(spans: Sequence[Span], since: float, length: float) -> list[Bar]:
    """Place the spans of one lane, each attempt or mark in the first row that is free at its start."""
    groups: dict[object, list[Span]] = {}
    for span in spans:
        groups.setdefault(span.link or id(span), []).append(span)
    free_at = [-math.inf] * _MAX_ROWS
    bars = []
    for group in sorted(groups.values(), key=lambda group: min(span.start for span in group)):
        start = min(span.start for span in group)
        row = next((row for row, at in enumerate(free_at) if at <= start + _ROUNDING), _MAX_ROWS - 1)
        free_at[row] = max(free_at[row], *(span.end for span in group))
        for span in group:
            left, right = max((span.start - since) / length, 0), min((span.end - since) / length, 1)
            bars.append(Bar(span, round(100 * left, 3), round(100 * (right - left), 3), row))
    return bars


def _of_turns(attempts: Sequence[Booking]) -> list[Span]:
    turns: dict[int, Span] = {}
    for each in attempts:
        span = Span("Turn", "turn", each.started_at, each.ended_at, f"turn {each.turn}", str(each.turn), each.id)
        first = turns.get(each.turn, span)
        turns[each.turn] = replace(first, end=max(first.end, span.end))
    return list(turns.values())


def _of_attempt(attempt: Booking, result: str, waited: float) -> Iterator[Span]:
    start, end, name, link = attempt.started_at, attempt.ended_at, f"turn {attempt.turn}", attempt.id
    if attempt.open:
        # The ledger does not yet know which part of it is output and which is silence.
        yield Span(
            "Model", "open", start, end, f"{name}: in flight for {format_duration(end - start)}", "in flight", link
        )
        return
    first = attempt.elapsed_seconds if attempt.ttft_seconds is None else attempt.ttft_seconds
    if attempt.had_output:
        title = f"{name}: output for {format_duration(end - start - first)}"
        yield Span("Model", "output", start + first, end, title, link=link)
    silences = [(0, first), *(gap for gap in attempt.silences if gap[0] >= first)]
    quiet = sum(until - since for since, until in silences) or 1
    for since, until in silences:
        beats = round(attempt.keepalives * (until - since) / quiet)
        kept = f"; {words.counted(attempt.keepalives, 'keepalive')} in this attempt" if attempt.keepalives else ""
        title = f"{name}: silence for {format_duration(until - since)}{kept}"
        yield Span("Model", "silence", start + since, start + until, title, link=link, beats=beats)
    if (tone := calls.tone(result)) != "whole":
        title = f"{name} {result}: {calls.remark(attempt) or format_duration(end - start)}"
        yield Span("Retries", tone, start, end, title, result, link)
    if waited:
        wait = format_duration(waited)
        yield Span("Retries", "wait", end, end + waited, f"{name}: waited {wait}", wait, link)


def _of_mark(mark: Mark, finish: float) -> Span:
    end = max(finish, mark.started_at) if mark.ended_at is None else mark.ended_at
    took = format_duration(end - mark.started_at)
    title = f"{mark.label} ({took})" if end > mark.started_at else mark.label
    label = {"tool": mark.label, "check": mark.label, "wait": took, "finale": "write-up"}.get(mark.kind, "")
    kind = "tool" if mark.kind == "check" else mark.kind
    return Span(_MARK_LANES[mark.kind], kind, mark.started_at, end, title, label)
