"""What a batch keeps in its run's folder. Each task has a file of its own, so a save does not grow with the batch."""

from pathlib import Path

from msgspec import Struct

from tideover.batch.task_file import Assignment
from tideover.errors import TideoverError
from tideover.files import write_atomic
from tideover.records import Delivery, Task
from tideover.run import folders
from tideover.run.spec import RunSpec
from tideover.run.store import dump, parse
from tideover.verdicts import Outcome

UNFINISHED = (None, Outcome.RUNNING, Outcome.LOST, Outcome.STOPPED, Outcome.LEASE_SPENT, Outcome.LIMIT_REACHED)
_PLAN, _SHARED, _PARENT = "batch.json", "shared.json", "task-of"


class Plan(Struct, kw_only=True):
    spec: RunSpec
    """The options for every task. Its prompts are the follow-ups."""
    preamble: str
    tasks: dict[int, Assignment]
    """By their number in the file."""
    base: str
    """The commit that the batch starts from."""
    branch: str | None
    """``None`` if the tasks are kept apart."""
    jobs: int = 1
    only: bool = False
    delivery: Delivery | None = None
    fallbacks: list[str] = []


class Shared(Struct):
    told: list[str] = []
    """What the user has said to the batch since it began."""
    spare: dict[str, bool] = {}
    """The worktrees that no task needs, and whether each is set up."""


class Standing(Struct):
    """One task's. It stays ``RUNNING`` until all that follows from its ending is done."""

    run: str | None = None
    outcome: Outcome | None = None
    start: str | None = None
    """The commit on top of which its work goes."""
    branch: str | None = None
    did: str = ""
    """A line for the tasks that follow."""
    heard: int = 0
    """How much of ``Shared.told`` it has been given."""


class BatchState:
    """The methods that save raise ``OSError``."""

    def __init__(self, run_id: str, plan: Plan) -> None:
        self.id, self.plan, self.shared = run_id, plan, Shared()
        self.tasks = {number: Standing() for number in plan.tasks}
        self._folder = folders.folder_of(run_id)

    @classmethod
    def load(cls, run_id: str) -> "BatchState":
        folder = folders.folder_of(run_id)
        try:
            state = cls(run_id, parse((folder / _PLAN).read_bytes(), Plan))
            if (folder / _SHARED).exists():
                state.shared = parse((folder / _SHARED).read_bytes(), Shared)
            for number in state.tasks:
                if (file := state._file_of(number)).exists():
                    state.tasks[number] = parse(file.read_bytes(), Standing)
        except (OSError, ValueError) as error:
            raise TideoverError(f"cannot read the saved state of run {run_id} in {folder}: {error}") from None
        return state

    def save_plan(self) -> None:
        write_atomic(self._folder / _PLAN, dump(self.plan))

    def save_shared(self) -> None:
        write_atomic(self._folder / _SHARED, dump(self.shared))

    def save_task(self, number: int) -> None:
        task = self.tasks[number]
        if task.run is not None and not (link := folders.folder_of(task.run) / _PARENT).exists():
            write_atomic(link, self.id.encode())
        write_atomic(self._file_of(number), dump(task))

    def for_the_record(self) -> list[Task]:
        return [Task(self.plan.tasks[n].title, task.run, task.outcome, task.branch) for n, task in self.tasks.items()]

    def _file_of(self, number: int) -> Path:
        return self._folder / f"task-{number}.json"


def batch_of(run_id: str) -> str | None:
    """The id of the batch that this run is, or is a task of."""
    folder = folders.folder_of(run_id)
    if (folder / _PLAN).exists():
        return run_id
    return (folder / _PARENT).read_text() if (folder / _PARENT).exists() else None
