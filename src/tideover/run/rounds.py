"""What a run of the check means. A round is the agent's work, and then one run of the check. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from tideover.records import Stop
from tideover.run import notices
from tideover.run.check import CheckResult
from tideover.run.commands import Command, Save, Show
from tideover.run.diagnosis import Diagnosis
from tideover.run.remedies import Trouble
from tideover.run.state import RunState
from tideover.run.verification import Verification
from tideover.verdicts import Cause, Outcome

MAX_IDLE_ROUNDS = 3
_NAMES_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Passed:
    verified: bool


@dataclass(frozen=True, slots=True)
class GoesBack:
    """The agent is to work on, and is told why."""

    notice: str
    trouble: Diagnosis | None = None


Verdict = Passed | GoesBack | Stop


def before_the_work(result: CheckResult) -> str:
    if result.passed:
        return "the check passes already, so a pass will not show that the task is done"
    return f"the check fails before the work: it {_summary(result)}"


def ended(state: RunState, result: CheckResult, changed: bool, do: Callable[[Command], None]) -> Verdict:
    """``changed``: the agent changed a file in this round."""
    assert state.check is not None
    state.check = replace(state.check, passed=False, rounds=state.check.rounds + 1, output=result.output)
    do(Save())
    if result.passed:
        return Passed(verified=False)
    do(Show("note", f"the check {_summary(result)}"))
    notice = notices.check_failed(state.check.command, result.problem, result.output)
    idle = state.tried.idle_rounds = 0 if changed else state.tried.idle_rounds + 1
    if idle < MAX_IDLE_ROUNDS:
        return GoesBack(notice)
    words = f"no file changed in {idle} rounds in a row, and the check {_summary(result)}"
    stuck = Diagnosis(
        trouble=Trouble.CHECK_FAILS,
        cause=Cause.STUCK,
        message=f"The agent is stuck: {words}",
        words=words,
        notice=notices.NO_CHANGE,
    )
    return GoesBack(notice, stuck)


def verified(state: RunState, found: Verification | str, do: Callable[[Command], None]) -> Verdict:
    assert state.check is not None
    if isinstance(found, str):
        message = f"The check passes, but whether the agent changed its files could not be told: {found}."
        return Stop(Outcome.NEEDS_REVIEW, Cause.CHECK_CHANGED, message)
    result = found.result
    passed = result is None or result.passed
    state.check = replace(state.check, passed=passed, changed_files=found.changed_files)
    do(Save())
    if result is None or passed:
        also = ", also with its own files as they were at the start" if found.changed_files else ""
        do(Show("note", f"the check passed in round {state.check.rounds}{also}"))
        return Passed(verified=True)
    state.check = replace(state.check, output=result.output)
    how = [f"the agent's changes to {_names(found.changed_files)}"] if found.changed_files else []
    how += [f"{_names(found.needs_ignored)}, which git ignores"] if found.needs_ignored else []
    problem = f"check passes only with {' or with '.join(how)}"
    if not state.tried.told_of_check_files:
        state.tried.told_of_check_files = True
        do(Show("remedy", f"the {problem}; the model is told", keep=True))
        return GoesBack(notices.check_changed(found.changed_files, found.needs_ignored, result.problem, result.output))
    if not found.changed_files:
        return Stop(Outcome.FAILED, Cause.NOT_SAVED, f"The {problem}, so it would fail after a merge.")
    fix = "If the task was meant to change them, resume the run with --may-change."
    return Stop(Outcome.NEEDS_REVIEW, Cause.CHECK_CHANGED, f"The {problem}. {fix}")


def _summary(result: CheckResult) -> str:
    last_line = result.output.rpartition("\n")[2].strip()
    return f"{result.problem}: {last_line}" if last_line else result.problem


def _names(paths: list[str]) -> str:
    more = f" and {len(paths) - _NAMES_SHOWN} more" if len(paths) > _NAMES_SHOWN else ""
    return ", ".join(paths[:_NAMES_SHOWN]) + more
