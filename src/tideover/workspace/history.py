"""Reads from a run's snapshots who changed what. Only ``History.of`` does I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Generic, TypeVar

from tideover.workspace.git import Entry, TreeDiff, is_among
from tideover.workspace.repository import path_in
from tideover.workspace.store import By, Snapshot, Store

V = TypeVar("V")


@dataclass(frozen=True)
class Step(Generic[V]):
    """What happened between two snapshots: by key, the old value and the new."""

    by: By
    changes: Mapping[str, tuple[V | None, V | None]]


@dataclass(frozen=True)
class History:
    snapshots: Sequence[Snapshot]
    files: Sequence[Step[Entry]]
    """``files[n]`` leads away from ``snapshots[n]``."""

    @classmethod
    async def of(cls, store: Store, snapshots: Sequence[Snapshot]) -> "History":
        known = store.tree_diffs
        if unknown := list({(old.tree, new.tree) for old, new in pairwise(snapshots)} - known.keys()):
            known.update(zip(unknown, await store.git().diff_trees(unknown), strict=True))
        return cls(
            snapshots, [_file_step(old, new, dict(known[old.tree, new.tree])) for old, new in pairwise(snapshots)]
        )

    @property
    def latest(self) -> Snapshot:
        return self.snapshots[-1]

    @property
    def lease_start(self) -> int:
        """The latest snapshot at which the user had the folder."""
        return max(number for number, each in enumerate(self.snapshots) if each.by == "user")

    @cached_property
    def touched(self) -> TreeDiff:
        """The files that the agent changed, ignored ones too: each as it was before the run, and as it is now."""
        before: dict[str, Entry | None] = {}
        now: dict[str, Entry | None] = {}
        agents: set[str] = set()
        for step in self.files:
            for path, (old, new) in step.changes.items():
                now[path] = new
                if step.by == "user" and path not in agents:
                    before[path] = new
                elif new == before.setdefault(path, old):
                    agents.discard(path)
                elif step.by in ("agent", "undo"):
                    agents.add(path)
        return {path: (before[path], now[path]) for path in sorted(agents)}

    @cached_property
    def work(self) -> TreeDiff:
        """What the agent changed, without ignored files."""
        ignored = self.latest.extras.ignored_paths()
        ever = ignored.union(*(each.extras.ignored_paths() for each in self.snapshots))
        return {
            path: (old, new)
            for path, (old, new) in self.touched.items()
            if not path.endswith("/") and path not in (ignored if new else ever)
        }

    @cached_property
    def byproducts(self) -> set[str]:
        """The files that the check or the set-up wrote last, and the agent did not change."""
        writers = {path: step.by for step in self.files for path in step.changes}
        return {path for path, by in writers.items() if by in ("check", "setup") and path not in self.touched}

    def edits_of_user(self, path: str) -> list[tuple[Entry | None, Entry | None]]:
        """What the user did to a file after the run had begun to change it."""
        steps = [step for step in self.files if path in step.changes]
        first = next(number for number, step in enumerate(steps) if step.by != "user")
        return [step.changes[path] for step in steps[first:] if step.by == "user"]

    def ignored_changes(self) -> TreeDiff:
        """What the agent did to ignored files and folders."""
        ever = set().union(*(each.extras.ignored_paths() for each in self.snapshots))
        return {path: change for path, change in self.touched.items() if is_among(path, ever) and path not in self.work}

    def steps(self, values: Callable[[Snapshot], Mapping[str, V]]) -> list[Step[V]]:
        return [Step(new.by, _differences(values(old), values(new))) for old, new in pairwise(self.snapshots)]

    def index_steps(self, first: set[str]) -> list[Step[tuple[str, ...]]]:
        """By path, the lines of the user's index. ``first`` has those of the first snapshot."""
        steps = []
        for old, new in pairwise(self.snapshots):
            # A repository that is gone lacks every line.
            was, is_now = (set(each.git.index) if each.git else first for each in (old, new))
            lines = was ^ is_now
            added = {line for line in lines if (line in first) != (line in is_now)}
            steps.append(Step(new.by, _differences(_by_path(lines - added), _by_path(added))))
        return steps


def to_put_back(steps: Sequence[Step[V]], since: int) -> tuple[dict[str, V | None], set[str]]:
    """The values that take back all that the run did after snapshot ``since``, and the keys that the user has changed.

    A key that the user changed last is left alone. One that the run changed again goes back to the user's value.
    """
    goal: dict[str, V | None] = {}
    first: dict[str, V | None] = {}
    now: dict[str, V | None] = {}
    seen: dict[str, list[V | None]] = defaultdict(lambda: [None])
    for number, step in enumerate(steps):
        for key, (old, new) in step.changes.items():
            # An undo writes only earlier values. Any other is an edit that the user made after it was killed.
            by_user = step.by == "user" or (step.by == "undo" and new not in seen[key])
            seen[key] += old, new
            if number >= since:
                now[key] = new
                if by_user:
                    goal.pop(key, None)
                else:
                    goal.setdefault(key, old)
                    first.setdefault(key, old)
    edited = {key for key in first if key not in goal and now[key] != first[key]}
    return {key: value for key, value in goal.items() if value != now[key]}, edited


def _file_step(old: Snapshot, new: Snapshot, diff: TreeDiff) -> Step[Entry]:
    before, after = old.extras, new.extras
    # A file leaves the tree only if it is deleted, or is named as unsaved.
    changes = {
        path: (was or before.entry(path), is_now or after.entry(path, in_folders=False))
        for path, (was, is_now) in diff.items()
    }
    if before is not after:
        for path in {*before.ignored, *before.unsaved, *after.ignored, *after.unsaved} - changes.keys():
            changes[path] = before.entry(path), after.entry(path)
    return Step(new.by, {path: (was, is_now) for path, (was, is_now) in changes.items() if was != is_now})


def _differences(old: Mapping[str, V], new: Mapping[str, V]) -> dict[str, tuple[V | None, V | None]]:
    keys = () if old is new else {*old, *new}
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


def _by_path(lines: Iterable[str]) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for line in sorted(lines):
        found[path_in(line)] = (*found.get(path_in(line), ()), line)
    return found
