"""What there is to say about each task of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

from tideover.budgets import format_duration
from tideover.records import RunSummary, Task
from tideover.report import calls, facts, next_steps, words
from tideover.verdicts import Outcome

_LONGEST_NEED = 400


class TaskReport(NamedTuple):
    title: str
    outcome: str
    run: RunSummary | None = None
    figures: str = ""
    """Its check, changes, time and cost, with no outside text."""
    needs: str | None = None
    """Why it did not complete."""
    step: next_steps.Step | None = None


def of_batch(batch: RunSummary, children: Sequence[RunSummary]) -> list[TaskReport]:
    runs: dict[str | None, RunSummary] = {child.id: child for child in children}
    return [_of_task(task, runs.get(task.run), batch.branch) for task in batch.tasks]


def _of_task(task: Task, run: RunSummary | None, joined: str | None) -> TaskReport:
    if run is None:
        return TaskReport(task.title, task.outcome or "not started")
    cost = calls.total_cost(run)
    figures = [
        facts.waiting(run),
        run.check and f"check {facts.check_mark(run)}",
        None if run.changes is None else f"changed {facts.amount(run.changes)}",
        format_duration(run.elapsed_seconds),
        words.dollars(cost) if cost is not None else "cost unknown" if run.turns else None,
    ]
    needs = words.brief(run.error.message, _LONGEST_NEED) if run.error else None
    if task.branch not in (None, joined) and run.changes and (joined or run.outcome is not Outcome.COMPLETED):
        needs = f"{needs or ''} Its work is on {task.branch}.".lstrip()
    text = ", ".join(figure for figure in figures if isinstance(figure, str))
    return TaskReport(task.title, run.outcome, run, text, needs, next_steps.resume(run))
