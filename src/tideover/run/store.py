"""A run's folder on disk: its spec, its state, and the two logs that grow."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from tideover import config
from tideover.errors import TideoverError
from tideover.files import take_lock, write_atomic
from tideover.ledger import owners
from tideover.records import new_run_id
from tideover.run import folders, migration
from tideover.run.dialogue import Dialogue, Entry, Queue
from tideover.run.spec import RunSpec, make_folder
from tideover.run.state import Phase, RunState
from tideover.workspace.workspace import Place

T = TypeVar("T")
OUTPUT_FILES = ("run.json", "answer.md", "changes.patch", "transcript.jsonl", "tideover-resume")
_SPEC, _STATE, _PROMPTS = "spec.json", "state.json", "prompts.jsonl"


class Store:
    """Nothing is written before the first ``save``."""

    def __init__(self, spec: RunSpec, state: RunState, log: Iterable[Entry] = ()) -> None:
        self.spec, self.state = spec, state
        self.dialogue = Dialogue(state.queue, spec.prompts, log)
        self.folder = folders.folder_of(state.id)
        self.transcript = self.folder / "events.jsonl"
        self.set_aside = self.folder / "verification"
        """Holds the agent's files while a pass is verified."""
        self._saved_spec: RunSpec | None = None

    @classmethod
    def new(cls, spec: RunSpec, run_id: str | None = None) -> "Store":
        state = RunState(id=run_id or new_run_id(), queue=Queue(waiting=list(range(len(spec.prompts)))))
        return cls(spec, state)

    @classmethod
    def load(cls, run_id: str) -> "Store":
        folder = folders.folder_of(run_id)
        try:
            if not (folder / _STATE).exists():
                spec, state, log = migration.read(folder)
                store = cls(spec, state, log)
                store.dialogue.unsaved += log
                return store
            spec, state = parse((folder / _SPEC).read_bytes(), RunSpec), parse((folder / _STATE).read_bytes(), RunState)
            store = cls(spec, state, _entries(folder / _PROMPTS))
        except (OSError, ValueError) as error:
            raise TideoverError(f"cannot read the saved state of run {run_id} in {folder}: {error}") from None
        store._saved_spec = spec
        return store

    @property
    def place(self) -> Place:
        """Where the run works. A worktree stays where it was first made."""
        spec, run_id = self.spec, self.state.id
        assert spec.directory is not None
        own = self.state.place.worktree if self.state.place else str(folders.worktree_of(run_id))
        return Place(
            run_id=run_id,
            origin=spec.directory,
            store=str(self.folder / "checkpoints"),
            worktree=own if spec.in_worktree else None,
            base=spec.base,
            branch=spec.branch,
            ours=[str(config.home()), *(str(Path(spec.output, name)) for name in OUTPUT_FILES if spec.output)],
        )

    def agents_folder(self, agent: str) -> Path:
        """The one part of the run's folder that this agent may write to."""
        return self.folder / "agents" / agent

    def save(self) -> None:
        """The state goes last, so it never names what is not on disk. Raises ``OSError``."""
        if self._saved_spec is None:
            migration.move_session(self.folder, self.agents_folder("pi"))
        if self.spec is not self._saved_spec:
            write_atomic(self.folder / _SPEC, dump(self.spec))
            self._saved_spec = self.spec
        if self.dialogue.unsaved:
            with (self.folder / _PROMPTS).open("ab") as log:
                log.write(b"".join(b"\n" + dump(entry) for entry in self.dialogue.unsaved))  # after any torn line
                log.flush()
                os.fsync(log.fileno())
            self.dialogue.unsaved.clear()
        write_atomic(self.folder / _STATE, dump(self.state))

    def append_to_transcript(self, line: bytes) -> None:
        with contextlib.suppress(OSError), self.transcript.open("ab") as file:  # a full disk need not end the work
            file.write(line + b"\n")

    async def lock(self, say: Callable[[str], None]) -> int:
        """Take the run, and return the descriptor that holds it. The clean-up after a crash inherits that."""
        fix = "set TIDEOVER_HOME to a writable folder"
        for folder in (config.home(), self.folder):
            make_folder(folder, fix, mode=0o700)
        file, run_id = self.folder / "lock", self.state.id
        say_once = functools.cache(lambda: say("Waiting until the run's last processes end, and its files are saved."))

        def while_busy() -> None:
            if (owner := file.read_text()) and owners.is_here(owner) and owners.is_gone(owner, 0, 0):
                say_once()
            elif Store.load(run_id).state.phase not in (Phase.FINISHING, Phase.DONE):
                raise TideoverError(f"run {run_id} is still running; `tideover stop {run_id}` stops it")

        descriptor = await take_lock(file, while_busy)
        with contextlib.suppress(OSError):
            file.write_text(owners.this_process())
        return descriptor


def dump(value: object) -> bytes:
    """Unlike msgspec, json can write a path that is not UTF-8."""
    return json.dumps(msgspec.to_builtins(value)).encode()


def parse(data: bytes, kind: type[T]) -> T:
    """Raises ``ValueError``."""
    return msgspec.convert(json.loads(data), kind, str_keys=True)


def _entries(file: Path) -> Iterator[Entry]:
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with contextlib.suppress(ValueError):  # a kill can tear a line
            yield parse(line, Entry)
