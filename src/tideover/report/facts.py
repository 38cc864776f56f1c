"""What there is to say about a run. The ending lines, ``show``, the pages and Markdown take their wording from here.

They all answer in one order: is it done, what changed, did the check pass, what did it say, what do I type now.
"""

from collections.abc import Sequence
from itertools import groupby
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from tideover.budgets import format_duration
from tideover.records import Attempt, Change, Mark, RunDetails, RunRecord, RunSummary
from tideover.report import calls
from tideover.report.words import clock_time, counted, dollars, moment, tokens
from tideover.verdicts import Cause, Outcome

if TYPE_CHECKING:
    from tideover.ledger.listing import Totals

_VERDICTS = {
    Outcome.RUNNING: "Still at work.",
    Outcome.COMPLETED: "Done.",
    Outcome.NEEDS_REVIEW: "It needs you.",
    Outcome.LOST: "Cut off before it could end.",
}
_GUARDS = {"landlock": "on (Landlock)", "seatbelt": "on (sandbox-exec)", "agent": "the agent's own sandbox"}


class Fact(NamedTuple):
    name: str
    text: str


class Said(NamedTuple):
    """An answer, with the prompts that led to it. A `tell` during a task shares the task's answer."""

    prompts: list[str]
    answer: str | None


def summary(record: RunRecord, children: Sequence[RunSummary] = ()) -> str:
    """One line: how the run ended, and what it came through."""
    parts = [_tasks_done(record, children) if record.kind == "batch" else calls.turns(record, record.attempts)]
    if record.lost_seconds:
        parts.append(f"{format_duration(record.lost_seconds)} lost")
    if keepalives := sum(attempt.keepalives for attempt in record.attempts):
        parts.append(counted(keepalives, "keepalive"))
    if calls.total_cost(record) is not None:
        parts.append(calls.whole_cost(record, record.attempts, children))
    return f"{record.outcome} after {format_duration(record.elapsed_seconds)}: {', '.join(parts)}"


def verdict(details: RunDetails) -> str:
    """Is it done?"""
    run = details.run
    if run.kind == "batch":
        return f"{_tasks_done(run, details.children)}."
    if run.kind == "lease":
        return "The lease is open." if run.outcome is Outcome.RUNNING else "The lease has ended."
    if calls.all_failed(run):
        return f"It completed, but {calls.EVERY_CALL_FAILED}."
    return _VERDICTS.get(run.outcome, "Not done.")


def reasons(run: RunSummary, attempts: Sequence[Attempt]) -> list[str]:
    """Why it is not done."""
    failure = calls.last_failure(run, attempts)
    return _given(
        run.error and run.error.message,
        failure and f"Its last call ended as {failure.cause}: {calls.remark(failure)}",
        calls.long_call(run, attempts),
    )


def status(details: RunDetails) -> list[str]:
    """The sentences that follow the verdict."""
    run = details.run
    # A `run` has this in its error. The error of an `exec` is only its command's exit status.
    gave_up = details.bookings[-1].gave_up if details.bookings and run.kind != "run" else None
    why = _given(run.error and run.error.message, gave_up.message) if gave_up else reasons(run, details.bookings)
    return [*why, *(text[0].upper() + text[1:] for text in under_way(details))]


def under_way(details: RunDetails) -> list[str]:
    """What a running run is doing."""
    if details.run.outcome is not Outcome.RUNNING:
        return []
    doing = calls.under_way(details)
    if not doing and (wait := waiting(details.run)):
        doing = [": ".join([wait, *[mark.label for mark in details.marks if mark.kind == "wait"][-1:]])]
    return doing + [
        f"`{mark.label}` has been running for {format_duration(details.as_of - mark.started_at)}"
        for mark in commands(details)
        if mark.ended_at is None
    ]


def waiting(run: RunSummary) -> str | None:
    return None if run.waiting_until is None else f"waiting until {clock_time(run.waiting_until, seconds=False)}"


def changed(run: RunSummary) -> str | None:
    """How much changed, as a sentence with no full stop. A run that has not ended is known by its last checkpoint."""
    if run.changes is None:
        unknown = run.kind in ("run", "exec") and run.outcome is not Outcome.RUNNING
        return "The changed files were not recorded" if unknown else None
    text = f"Changed {amount(run.changes)}"
    if not run.checkpoints or (run.checkpoints[-1].reason == "end" and run.outcome is not Outcome.RUNNING):
        return text
    at = clock_time(run.checkpoints[-1].at, seconds=False)
    if run.changes:
        return f"{text}, as of the checkpoint at {at}"
    return f"The last checkpoint, at {at}, has no change, but the folder may have later work"


def amount(changes: Sequence[Change]) -> str:
    added, removed = sum(each.added or 0 for each in changes), sum(each.removed or 0 for each in changes)
    return f"{counted(len(changes), 'file')} (+{added:,} -{removed:,})" if changes else "nothing"


def lines_of(change: Change) -> str:
    return "binary" if change.added is None else f"+{change.added:,} -{change.removed or 0:,}"


def check_mark(run: RunSummary) -> str | None:
    """How the check stands, in a word or two."""
    if run.check is None:
        return None
    if run.error and run.error.cause is Cause.CHECK_CHANGED and run.check.changed_files:
        return "changed"
    return "passed" if run.check.passed else "failing" if run.check.rounds else "not run"


def check_result(run: RunSummary) -> str | None:
    """The words that follow the check's command."""
    if run.check is None:
        return None
    rounds = counted(run.check.rounds, "round")
    results = {
        "changed": "passes only with the agent's changes to its own files.",
        "passed": f"passed after {rounds}.",
        "failing": f"has not passed on the latest work, after {rounds}.",
        "not run": "has not run on the agent's work.",
    }
    before = {True: " It passed before the run began.", False: " It failed before the run began.", None: ""}
    return results[check_mark(run) or ""] + before[run.check.passed_before]


def check(run: RunSummary) -> list[str]:
    if run.check is None:
        return []
    files = run.check.changed_files
    return _given(
        f"The check `{run.check.command}` {check_result(run)}",
        files and f"The agent changed these files of the check: {_some(files)}",
    )


def check_output(run: RunSummary) -> str:
    """What a check printed is of interest only if it has run on the agent's work, and does not pass."""
    return run.check.output.strip("\n") if run.check and check_mark(run) in ("failing", "changed") else ""


def said(run: RunSummary) -> list[Said]:
    """Every prompt and answer. The record's own answer is whole, where an exchange has only the start of it."""
    if not run.exchanges:
        return [Said(_given(run.title), run.answer)] if run.kind != "batch" and (run.title or run.answer) else []
    groups = groupby(run.exchanges, lambda exchange: exchange.answer)
    found = [Said([each.prompt for each in same], answer) for answer, same in groups]
    for index, (prompts, answer) in reversed(list(enumerate(found))):
        if run.answer and answer and run.answer.startswith(answer.removesuffix("…")):
            return [*found[:index], Said(prompts, run.answer), *found[index + 1 :]]
    return found + [Said([], run.answer)] * bool(run.answer)


def heading_of_prompt(run: RunSummary, index: int) -> str:
    """``index`` is its place among the prompts that share an answer."""
    return "command" if run.kind != "run" else "you added" if index else "you asked"


def notes(run: RunSummary) -> list[str]:
    return _given(
        run.denied_tools and f"The agent's permissions refused these tools: {', '.join(run.denied_tools)}.",
        *run.notes,
        *(f"This follow-up never got its turn: {text}" for text in run.unsent_follow_ups),
    )


def of_run(details: RunDetails) -> list[Fact]:
    """The rows that come after the morning's questions."""
    run = details.run
    used = f"{format_duration(run.elapsed_seconds)} of its {format_duration(run.lease_seconds)} lease"
    began = "resumed at" if was_resumed(run, details.bookings) else "from"
    has_total = (calls.total_cost(run) or 0) > (run.cost_usd or 0)
    cause = run.error.cause if run.error and run.kind != "batch" else None
    rows = [
        ("cause", cause not in (Cause.STOPPED, run.outcome.value) and cause),
        ("agent", run.sessions[0].agent if run.sessions else run.agent),
        *(("then", f"{session.agent}: {session.reason}") for session in run.sessions[1:]),
        ("model" if run.model else "provider", model_of(run)),
        ("folder", run.directory),
        ("branch", run.branch),
        ("guard", run.kind == "run" and run.checkpoints and _GUARDS.get(run.guard or "", "off")),
        ("parent", run.parent),
        ("time", f"{used}, {began} {moment(run.started_at)}"),
        ("turns", run.kind != "batch" and calls.turns(run, calls.all_attempts(details))),
        ("time lost", run.lost_seconds and f"{format_duration(run.lost_seconds)}, on failures and waits"),
        ("tokens", run.turns and tokens(run.usage)),
        ("cost", run.turns and calls.own_cost(run, details.bookings)),
        ("total", has_total and calls.whole_cost(run, details.bookings, details.children)),
        *(("route", f"{each.name} at {each.host} ({each.mode})") for each in run.routes if each.mode != "direct"),
    ]
    return [Fact(name, text) for name, text in rows if isinstance(text, str) and text]


def events(details: RunDetails) -> list[Mark]:
    """The marks that are worth a line each."""
    return [mark for mark in details.marks if mark.kind not in ("lease", "tool", "check")]


def commands(details: RunDetails) -> list[Mark]:
    return [mark for mark in details.marks if mark.kind in ("tool", "check")]


def totals(found: "Totals", *, partial: bool = False) -> str:
    """The last line of a list of runs. With ``partial``, there are other runs that it does not count."""
    known = [part for part in (found.cost_usd, found.estimated_usd) if part is not None]
    cost = dollars(sum(known)) if known else "cost unknown"
    if remarks := _given(
        found.estimated_usd and f"{dollars(found.estimated_usd)} estimated",
        known and found.unpriced and f"without the unknown costs of {counted(found.unpriced, 'run')}",
    ):
        cost += f" ({', '.join(remarks)})"
    survived, lost = counted(found.faults_survived, "fault"), format_duration(found.lost_seconds)
    return f"{counted(found.runs, 'run')}{' listed here' if partial else ''}: {cost}, {survived} survived, {lost} lost"


def model_of(run: RunSummary) -> str:
    return "/".join(filter(None, [run.provider, run.model]))


def project_of(run: RunSummary) -> str:
    """The name of the folder that the user started the run in."""
    return PurePath(run.origin or run.directory or "").name


def was_resumed(run: RunSummary, attempts: Sequence[Attempt]) -> bool:
    """Whether some of the attempts were made under an earlier lease. ``started_at`` is that of the latest."""
    return any(attempt.started_at < run.started_at for attempt in attempts)


def task_outcomes(batch: RunSummary, children: Sequence[RunSummary]) -> list[Outcome | None]:
    """A task's own run knows best, since it can be lost or resumed without its batch."""
    outcomes: dict[str | None, Outcome] = {child.id: child.outcome for child in children}
    return [outcomes.get(task.run, task.outcome) for task in batch.tasks]


def _tasks_done(batch: RunSummary, children: Sequence[RunSummary]) -> str:
    done = task_outcomes(batch, children).count(Outcome.COMPLETED)
    return f"{done:,} of {counted(len(batch.tasks), 'task')} completed"


def _some(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _given(*texts: object) -> list[str]:
    return [text for text in texts if isinstance(text, str) and text]
