"""Where a run's work is, and the commands that go on from there.

Every command can be pasted as it stands, and none of them overwrites a file that the user has changed.
"""

import math
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from tideover.records import RunSummary
from tideover.report import facts
from tideover.report.words import clock_time
from tideover.verdicts import Cause, Outcome

_FILES_ACCEPTED = 10


class Step(NamedTuple):
    purpose: str
    """The words that follow "To" in a sentence."""
    command: str


def files(run: RunSummary) -> str | None:
    """Where the run's work is, unless it is simply done and in the user's folder."""
    if run.directory is None or run.kind == "batch" or (run.changes == [] and run.outcome is not Outcome.LOST):
        return None
    if _is_committed(run):
        return f"The run's work is committed on the branch {run.branch}."
    if run.branch is None and run.outcome in (Outcome.COMPLETED, Outcome.RUNNING):
        return None
    return None if run.changes is None and not _left_work(run) else f"The run's files are in place in {run.directory}."


def of_run(run: RunSummary, children: Sequence[RunSummary] = ()) -> list[Step]:
    if run.kind == "batch":
        return _of_batch(run, children)
    steps = [_review(run), resume(run)]
    if run.outcome is Outcome.COMPLETED and run.branch and run.changes != []:
        steps.append(Step("merge it", f"{_git(run)} merge {shlex.quote(run.branch)}"))
    if run.salvage is not None and run.branch is None:
        # After a later lease the folder is there already. A checkout then keeps any edit in it.
        folder, ref = f"~/tideover-{shlex.quote(run.id)}", shlex.quote(run.salvage)
        update = f"git -C {folder} checkout -q --detach {ref} 2>/dev/null"
        create = f"{_git(run)} worktree add --detach {folder} {ref} --force"
        steps.append(Step("copy its files to a folder of their own", f"{update} || {create}"))
    if run.outcome is not Outcome.RUNNING and run.branch is None and _may_have_changes(run):
        steps.append(Step("put the files back as they were before the run", f"tideover undo {shlex.quote(run.id)}"))
    return [step for step in steps if step]


def resume(run: RunSummary) -> Step | None:
    if run.kind not in ("run", "batch") or run.outcome in (Outcome.COMPLETED, Outcome.RUNNING):
        return None
    command = shlex.join(["tideover", "resume", run.id, *_higher_caps(run)])
    cause = run.error.cause if run.error and run.kind == "run" else None
    if cause is Cause.BLOCKED:
        return Step("answer it", f'{command} "your answer"')
    if cause is Cause.TOOLS_DENIED:
        return Step("resume, once the agent's settings allow those tools", command)
    if cause is Cause.CHECK_CHANGED and run.check and 0 < len(run.check.changed_files) <= _FILES_ACCEPTED:
        allowed = shlex.join(f"--may-change={path}" for path in run.check.changed_files)
        return Step("accept its changes to the check", f"{command} {allowed}")
    if run.error and run.error.resets_at:
        return Step(f"resume (the usage limit resets at {clock_time(run.error.resets_at, seconds=False)})", command)
    return Step("resume", command)


def branches_to_merge(batch: RunSummary, children: Sequence[RunSummary]) -> list[str]:
    """Those with the work of the tasks that completed: the batch's own, or one for each task."""
    if batch.outcome is Outcome.RUNNING or _is_unsaved(batch):
        return []
    tasks = zip(batch.tasks, facts.task_outcomes(batch, children), strict=True)
    done = dict.fromkeys(task.branch for task, outcome in tasks if task.branch and outcome is Outcome.COMPLETED)
    # A task that could not join the batch's branch would conflict with it.
    return [branch for branch in done if batch.branch in (None, branch)]


def merge(branches: Sequence[str], git: str = "git") -> str:
    """One at a time, so that a conflict stops the command, and the same command goes on after it."""
    return " && ".join(f"{git} merge --no-edit {shlex.quote(branch)}" for branch in branches)


def _of_batch(batch: RunSummary, children: Sequence[RunSummary]) -> list[Step]:
    unfinished = {None, Outcome.RUNNING, Outcome.LEASE_SPENT, Outcome.LIMIT_REACHED, Outcome.STOPPED, Outcome.LOST}
    steps = [resume(batch)] if unfinished & set(facts.task_outcomes(batch, children)) else []
    if branches := branches_to_merge(batch, children):
        steps.append(Step("merge the completed tasks", merge(branches, _git(batch))))
    return [step for step in steps if step]


def _review(run: RunSummary) -> Step | None:
    if _may_have_changes(run):
        return Step("see the changes", f"tideover diff {shlex.quote(run.id)}")
    if run.changes is not None or run.outcome is Outcome.RUNNING:
        return None
    # A run with no checkpoints has only what git knows.
    if _is_committed(run):
        return Step("see the branch", f"{_git(run)} diff {shlex.quote(f'HEAD...{run.branch}')}")
    return Step("see the saved files", f"{_git(run)} show {shlex.quote(run.salvage)}") if run.salvage else None


def _may_have_changes(run: RunSummary) -> bool:
    """A running or lost run may have changed more since its last checkpoint."""
    return bool(run.checkpoints) and (bool(run.changes) or run.outcome in (Outcome.RUNNING, Outcome.LOST))


def _left_work(run: RunSummary) -> bool:
    return bool(run.salvage or run.branch) or run.outcome is Outcome.LOST


def _is_committed(run: RunSummary) -> bool:
    saved = run.outcome is Outcome.COMPLETED or run.salvage is not None
    return run.branch is not None and saved and run.changes != [] and not _is_unsaved(run)


def _is_unsaved(run: RunSummary) -> bool:
    return run.error is not None and run.error.cause is Cause.NOT_SAVED


def _git(run: RunSummary) -> str:
    repository = run.origin or run.directory
    return f"git -C {shlex.quote(repository)}" if repository else "git"


def _higher_caps(run: RunSummary) -> list[str]:
    """The flags that double the cap that was reached. A cap counts the whole run, resumes included."""
    if run.outcome is not Outcome.LIMIT_REACHED:
        return []
    flags = []
    spent = run.total_cost_usd or 0
    if run.max_turns is not None and (run.turns >= run.max_turns or run.max_cost is None):
        flags += ["--max-turns", str(2 * max(run.max_turns, run.turns))]
    if run.max_cost is not None and (spent >= run.max_cost or not flags):
        flags += ["--max-cost", f"{math.ceil(round(200 * max(run.max_cost, spent), 6)) / 100:.2f}"]
    return flags
