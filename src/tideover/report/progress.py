"""A run's progress on standard error: a line for each event, and on a terminal a status line below them."""

import contextlib
import os
import sys
import time
from collections.abc import Sequence
from typing import Self

import typer

from tideover.budgets import MINUTE, PROGRESS_REFRESH, format_duration
from tideover.lease_messages import Grant
from tideover.records import Booking, Mark, RunRecord, RunSummary
from tideover.report import calls, ending, facts, next_steps, stderr, words
from tideover.run.listener import ProgressListener
from tideover.verdicts import Cause

_LONG_WAIT = MINUTE
_SPINNER = "-\\|/"


class Progress(ProgressListener):
    """For ``run`` and ``watch``: every turn, tool and retry."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._coloured = self._on_terminal and not os.environ.get("NO_COLOR")
        # Instants are on the ledger's clock, which may be on another machine.
        self._skew = 0.0
        self._deadline: float | None = None
        self._wait_ends_at = 0.0
        self._last_line_at = 0.0
        self._turn = 0  # It stays 0 on a direct route, where the proxy sees no turns.
        self._tools: list[Mark] = []
        self._last_words: str | None = None
        self._children: Sequence[RunSummary] = ()
        self._next_steps: list[next_steps.Step] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The commands to type come last, after the answer."""
        stderr.writer().show_status(None)
        for step in self._next_steps:
            self.say(f"To {step.purpose}: {step.command}")

    def say(self, text: str, style: str = "") -> None:
        """``style`` is a colour, ``bold`` or ``dim``."""
        print(self._styled(words.safe(text), style), file=sys.stderr)

    def warn(self, text: str) -> None:
        self.say(text, "yellow")

    def heading(self, text: str) -> None:
        self.say(f"\n{text}", "bold")

    def flush(self) -> None:
        stderr.writer().drain()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Hold back every line, log lines too, while a command draws on the terminal."""
        self.flush()
        return stderr.writer().paused()

    def began(self, grant: Grant, about: str = "") -> None:
        self.say(f"run {grant.id}: {about}")
        self.count_down(grant.expires_at, grant.lease_seconds)

    def count_down(self, deadline: float, seconds_left: float) -> None:
        self._deadline, self._skew = deadline, deadline - seconds_left - time.time()
        if self._on_terminal:
            stderr.writer().show_status(self._status)

    def deadline_moved(self, seconds_left: float) -> None:
        self._deadline = self._now() + seconds_left

    def attempt(self, booking: Booking) -> None:
        subject, at, took = f"turn {booking.turn}", booking.ended_at, format_duration(booking.elapsed_seconds)
        self._turn = max(self._turn, booking.turn + (booking.cause is None))
        by = f" by fallback {booking.provider}/{booking.model}" if booking.target else ""
        if booking.cause is None:
            self._wait_ends_at, self._last_words = 0, None
            kept = f", kept alive {words.counted(booking.keepalives, 'time')}" if booking.keepalives else ""
            self._line(at, subject, f"answered{by} in {took}{kept}")
        elif booking.cause is Cause.SUPERSEDED:
            self._line(at, subject, f"the slower of two attempts was closed after {took}", "dim")
        else:
            # The provider's words are shown at once, and then only when they change.
            said = booking.detail if booking.message == self._last_words else calls.remark(booking)
            self._last_words = booking.message
            retry = "" if booking.wait_seconds is None else self._retry(at, booking.wait_seconds)
            self._line(at, subject, f"{booking.cause}{by}: {said}{retry}", "yellow")

    def mark(self, mark: Mark) -> None:
        at = mark.started_at
        if mark.kind in ("tool", "check"):
            self.note_tools([*self._tools, mark])
            self._line(at, mark.kind, words.brief(mark.label), "dim")
        elif mark.kind == "wait" and mark.ended_at is not None:
            self._line(at, self._subject(), mark.label + self._retry(at, mark.ended_at - at), "yellow")
        elif mark.kind != "lease":
            self._line(at, "write-up" if mark.kind == "finale" else mark.kind, mark.label, "magenta")

    def note_tools(self, marks: Sequence[Mark]) -> None:
        """Keep what the status line needs: the tools that are at work, and the latest, whose end begins a turn."""
        tools = [mark for mark in marks if mark.kind in ("tool", "check")]
        self._tools = [tool for tool in tools[:-1] if tool.ended_at is None] + tools[-1:]

    def note_children(self, children: Sequence[RunSummary]) -> None:
        """The runs of a batch's tasks, for its ending."""
        self._children = children

    def ended(self, record: RunRecord) -> None:
        stderr.writer().show_status(None)
        colour = "yellow" if calls.all_failed(record) else words.colour_of(record.outcome)
        self.say(facts.summary(record, self._children), colour)
        for line in ending.lines(record, self._children):
            self.say(line)
        self._next_steps = next_steps.of_run(record, self._children)

    def drop_next_steps(self) -> None:
        """For a run whose folder is gone, so that its commands would fail."""
        self._next_steps = []

    def answer(self, record: RunRecord) -> None:
        """Print the run's answer on standard output."""
        if record.answer:
            stderr.print_result(words.safe(record.answer) if os.isatty(1) else record.answer)

    def _subject(self) -> str:
        return f"turn {self._turn}" if self._turn else "agent"

    def _retry(self, at: float, wait: float) -> str:
        self._wait_ends_at = at + wait
        return f"; retry in {format_duration(wait)}" + (f", at {self._wait_end()}" if wait >= _LONG_WAIT else "")

    def _wait_end(self) -> str:
        return words.clock_time(self._wait_ends_at - self._skew)

    def _now(self) -> float:
        return time.time() + self._skew

    def _left(self, at: float) -> str:
        return format_duration(round(max((self._deadline or 0) - at, 0)))

    def _line(self, at: float, subject: str, text: str, style: str = "") -> None:
        self._last_line_at = max(self._last_line_at, at)
        self.say(f"{self._left(at):>6} left  {subject:<7} {words.one_line(text)}", style)

    def _status(self) -> str:
        now = self._now()
        if running := [tool.label for tool in self._tools if tool.ended_at is None]:
            doing = words.brief(running[-1])
        elif now < self._wait_ends_at:
            doing = f"{self._subject()}, waiting until {self._wait_end()}"
        else:
            since = max(self._last_line_at, self._wait_ends_at, *(tool.ended_at or 0 for tool in self._tools))
            doing = self._subject() + (f", for {format_duration(round(now - since))}" if since else "")
        spinner = _SPINNER[int(now / PROGRESS_REFRESH) % len(_SPINNER)]
        return self._styled(f"{spinner} {self._left(now)} left: {doing}", "dim")

    def _styled(self, text: str, style: str) -> str:
        if not (style and self._coloured):
            return text
        if style in ("bold", "dim"):
            return typer.style(text, bold=style == "bold" or None, dim=style == "dim" or None)
        return typer.style(text, fg=style)


class ExecProgress(Progress):
    """For ``exec``, whose command shares the terminal: only failures and notes, each marked as ours."""

    def say(self, text: str, style: str = "") -> None:
        super().say(f"tideover: {text}", style)

    def began(self, grant: Grant, about: str = "") -> None:
        self._skew = grant.expires_at - grant.lease_seconds - time.time()

    def attempt(self, booking: Booking) -> None:
        if booking.cause not in (None, Cause.SUPERSEDED):
            super().attempt(booking)

    def _line(self, at: float, subject: str, text: str, style: str = "") -> None:
        self.say(words.one_line(text if subject == "note" else f"{subject} {text}"), style)
