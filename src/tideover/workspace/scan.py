"""Takes a snapshot of a run's folder into its store.

The store has an index of its own, by which ``git status`` finds what changed. Files go in by batches, small ones
first, so a file that is large or unreadable costs only itself. The files of a submodule or a nested repository are
saved like any others.
"""

import asyncio
import bisect
import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tideover.budgets import MIB
from tideover.workspace import left_out, survey
from tideover.workspace.git import Entry, Git, GitError, is_among, split
from tideover.workspace.repository import Repository, path_in
from tideover.workspace.store import By, Extras, GitState, Snapshot, Store, Unsaved

UNDO_FOLDER = ".tideover-undo/"

_BATCH_FILES = 5000
_MOST_NEW_FILES = 200_000
_MOST_NEW_BYTES = 2048 * MIB
_PLACEHOLDER = ".tideover-placeholder"
_IGNORED_WITH_NO_REPOSITORY = b"node_modules/\n__pycache__/\n.venv/\n"


class TooLargeError(GitError):
    pass


@dataclass
class _Found:
    changed: set[str] = field(default_factory=set)
    deleted: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)
    unsaved: dict[str, Unsaved] = field(default_factory=dict)


class Scanner:
    """It remembers what it saw last, to spare work. Use it while the store is locked."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._draft = Path()
        self._index_stamp: tuple[int, ...] | None = None
        self._index_listing: bytes | None = None
        self._index_delta: list[str] = []
        self._tracked: list[str] = []
        """Sorted."""
        self._hashed: dict[str, tuple[tuple[int, ...], Entry]] = {}
        self._rules: object = None
        """What decided which files are ignored, when ``Extras.hidden`` was last recorded."""
        self._draft_rules: object = None

    async def scan(self, by: By, *, thorough: bool = False, until: float | None = None, keep: bool = True) -> Snapshot:
        """Only a thorough scan sees empty folders, and a mere ``chmod``. Without ``keep``, no content is stored."""
        store, at = self._store, time.time()
        if not store.top.is_dir():
            raise GitError("the folder is gone")
        last = store.snapshot(-1).extras if store.state.checkpoints else None
        self._draft = store.scratch() / "index"
        _draft_of(store.index, self._draft)
        git, excludes = store.git(self._draft), self._write_excludes()
        git_state = await self.git_state()
        try:
            found = await self._find(git)
        except GitError:
            if last is None:
                raise
            self._draft.unlink(missing_ok=True)  # the index is not synced, so a power cut may have torn it
            await git.run("read-tree", store.state.checkpoints[-1].tree)
            found = await self._find(git)
        files = await survey.statuses(store.top, found.changed)
        await self._add(git, files, found, last, until, keep)
        await git.set_entries(dict.fromkeys([*found.deleted, *(path for path in files if path in found.unsaved)]))
        tree = await git.text("write-tree", "--missing-ok")
        if not keep:
            return Snapshot(by, at, tree, Extras(unsaved=found.unsaved), git_state)

        last = last or Extras()
        others = await survey.statuses(store.top, found.ignored)
        ignored = await self._add_ignored(others, found, last)
        self._draft_rules = (excludes, self._index_listing, sorted(p for p in found.ignored if p.endswith("/")))
        hidden = last.hidden
        if store.state.checkpoints and (
            self._draft_rules != self._rules or any(path.endswith(".gitignore") for path in (*files, *found.deleted))
        ):
            matching = await git.fields("ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
            hidden = [path for path in matching if not self._is_tracked(path)]
        if thorough:
            permissions = await survey.own_permissions(
                survey.walk(store.top, "", {*found.unsaved, *our_paths(self._store)})
            )
        else:
            seen = files | {path: others[path] for path in ignored}
            gone = {*seen, *found.deleted, *last.ignored}
            permissions = {path: mode for path, mode in last.permissions.items() if path not in gone}
            permissions |= await survey.own_permissions((path, status, False) for path, status in seen.items())
        return Snapshot(by, at, tree, Extras(ignored, found.unsaved, hidden, permissions), git_state)

    async def record(self, snapshot: Snapshot, reason: str, *, amend: bool = False) -> None:
        """Make the latest scan a checkpoint."""
        store = self._store
        if not store.state.checkpoints:
            # With no HEAD, `git status` would list every file as new, each time.
            git = store.git()
            commit = await git.text("commit-tree", "--no-gpg-sign", "-m", reason, snapshot.tree)
            await git.using("core.fsync=reference").run("update-ref", "HEAD", commit)
        store.record(snapshot, reason, amend=amend)
        with contextlib.suppress(FileNotFoundError):
            self._draft.replace(store.index)
        self._rules = self._draft_rules

    async def git_state(self) -> GitState | None:
        """``None`` also if the repository is gone or damaged, since the files must be saved all the same."""
        if (repository := self._store.state.repository) and repository.exists():
            with contextlib.suppress(GitError):
                await self._read_index(repository)
                return GitState(*await repository.refs(), repository.operation(), self._index_delta)
        self._tracked = self._tracked or sorted(map(path_in, self._store.index_lines()))
        return None

    async def _read_index(self, repository: Repository) -> None:
        store = self._store
        stamp = _exact_stamp(repository.index.stat()) if repository.index.exists() else ()
        if stamp != self._index_stamp:
            listing = (await repository.git.run("ls-files", "-svz")).out
            if listing != self._index_listing:
                lines = await repository.mark_intents(split(listing))
                if not store.state.checkpoints:
                    store.state.first_index = store.put(lines)
                self._index_delta = sorted(store.index_lines().symmetric_difference(lines))
                self._tracked, self._index_listing = sorted(map(path_in, lines)), listing
            self._index_stamp = stamp

    async def _find(self, git: Git) -> _Found:
        top, private, ours = self._store.top, set(self._store.state.private), our_paths(self._store)
        offered: set[str] = set()
        while True:
            found, closed = _Found(), []
            done = await git.run("status", "--porcelain", "-z", "-uall", "--ignored=matching", "--no-renames")
            for folder in re.findall("could not open directory '(.*)'", os.fsdecode(done.err)):
                found.unsaved[folder] = Unsaved(left_out.UNREADABLE)
            for line in split(done.out):
                sign, path = line[1], line[3:]
                if sign == " " or is_among(path, ours):
                    continue
                if sign == "D":
                    found.deleted.add(path)
                elif sign not in "?!" or (self._is_tracked(path) and path not in private):
                    found.changed.add(path)
                elif sign == "!" or is_among(path, private):
                    found.ignored.add(path)
                    if path.endswith("/") and any(os.path.lexists(top / each) for each in self._tracked_in(path)):
                        closed.append(path)
                elif not path.endswith("/"):
                    found.changed.add(path)
                elif _is_linked_worktree(top / path):
                    found.unsaved[path] = Unsaved(left_out.OTHER_REPOSITORY)
                else:
                    closed.append(path)
            if not (closed := [folder for folder in closed if folder not in offered]):
                found.ignored = survey.as_whole_folders(top, found.ignored)
                return found
            # Git looks into an ignored folder, or another repository's, only if the index has an entry there. This
            # entry has no file, so it is then found to be deleted.
            entry = Entry("100644", await git.text("hash-object", "--stdin"))
            await git.set_entries({folder + _PLACEHOLDER: entry for folder in closed})
            offered.update(closed)

    async def _add(
        self,
        git: Git,
        files: Mapping[str, os.stat_result],
        found: _Found,
        last: Extras | None,
        until: float | None,
        keep: bool,
    ) -> None:
        def leave(reasons: Mapping[str, str]) -> None:
            found.unsaved |= {path: Unsaved(why, survey.stamp(files[path])) for path, why in reasons.items()}

        chosen, room, new_bytes = [], left_out.LARGE_IN_ALL, 0
        for path in sorted(files, key=lambda path: (files[path].st_size, path)):
            size = files[path].st_size
            if size <= left_out.LARGE and (last or not self._is_tracked(path)):
                new_bytes += size
            else:
                room -= size
            refused = last and last.unsaved.get(path) == Unsaved(left_out.OVER_BUDGET, survey.stamp(files[path]))
            if refused or (room < 0 and (size > left_out.LARGE or self._is_tracked(path))):
                room += size * bool(refused and size > left_out.LARGE)
                leave({path: left_out.OVER_BUDGET})
            else:
                chosen.append(path)
        if last is None and (
            new_bytes > _MOST_NEW_BYTES or sum(not self._is_tracked(p) for p in files) > _MOST_NEW_FILES
        ):
            raise TooLargeError(
                f"it has over {_MOST_NEW_FILES:,} untracked files or {_MOST_NEW_BYTES // MIB:,} MiB of them"
            )
        chosen.sort(
            key=lambda path: (files[path].st_size > left_out.LARGE, not self._is_tracked(path), path.count("/"))
        )
        pending = list(_batches(chosen, files))
        try:
            async with asyncio.timeout_at(until):
                while pending:
                    leave(await git.add(pending[0], *["--info-only"] * (not keep)))
                    del pending[0]
        except TimeoutError:
            self._draft.with_suffix(".lock").unlink(missing_ok=True)
            leave({path: left_out.NO_TIME for batch in pending for path in batch})

    async def _add_ignored(self, others: Mapping[str, os.stat_result], found: _Found, last: Extras) -> dict[str, Entry]:
        files = {path: status for path, status in others.items() if not path.endswith("/")}
        stamps = {path: _exact_stamp(files[path]) for path in survey.small_ones(files, first=last.ignored)}
        hashed = {path: known for path, known in self._hashed.items() if stamps.get(path) == known[0]}
        if stale := [path for path in stamps if path not in hashed]:
            git = self._store.git()
            await git.add(stale)
            for line in await git.fields("ls-files", "-sz"):
                if (path := path_in(line)) in stamps:
                    hashed[path] = stamps[path], Entry(*line.split(maxsplit=2)[:2])
        self._hashed = hashed
        for path in others.keys() - hashed.keys():
            found.unsaved[path] = Unsaved(left_out.IGNORED, survey.stamp(files[path]) if path in files else "")
        return {path: entry for path, (_, entry) in hashed.items()}

    def _write_excludes(self) -> bytes:
        state, file = self._store.state, self._store.git_dir / "info/exclude"
        rules = _IGNORED_WITH_NO_REPOSITORY
        if state.repository:
            folders = (Path(state.repository.common_dir), self._store.copy_of_repository)
            rules = next((each.read_bytes() for at in folders if (each := at / "info/exclude").is_file()), b"")
        for folder in (*sorted(our_paths(self._store)), *state.private):
            if folder.endswith("/") and "\n" not in folder:
                rules += os.fsencode("\n/" + re.sub(r"[\\*?\[]", r"\\\g<0>", folder))
        if not file.exists() or file.read_bytes() != rules:
            file.write_bytes(rules)
        return rules

    def _is_tracked(self, path: str) -> bool:
        at = bisect.bisect_left(self._tracked, path)
        return self._tracked[at : at + 1] == [path]

    def _tracked_in(self, folder: str) -> list[str]:
        after = folder[:-1] + chr(ord("/") + 1)
        return self._tracked[bisect.bisect_left(self._tracked, folder) : bisect.bisect_left(self._tracked, after)]


def our_paths(store: Store) -> set[str]:
    """What tideover writes inside the run's folder, both as a file and as a folder."""
    paths = [store.folder, *(Path(path).resolve() for path in store.state.place.ours)]
    inside = [str(path.relative_to(store.top)) for path in paths if store.top in path.parents]
    return {UNDO_FOLDER, *inside, *(f"{path}/" for path in inside)}


def _draft_of(index: Path, draft: Path) -> None:
    """Git replaces an index and never writes into it, so a link is as good as a copy."""
    if index.exists():
        try:
            draft.hardlink_to(index)
        except OSError:
            shutil.copy2(index, draft)


def _batches(paths: list[str], files: Mapping[str, os.stat_result]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for path in paths:
        if batch and (len(batch) == _BATCH_FILES or size + files[path].st_size > left_out.LARGE):
            yield batch
            batch, size = [], 0
        batch.append(path)
        size += files[path].st_size
    if batch:
        yield batch


def _is_linked_worktree(folder: Path) -> bool:
    """Somebody else works there."""
    with contextlib.suppress(OSError):
        return (
            folder / os.fsdecode((folder / ".git").read_bytes().removeprefix(b"gitdir:").strip()) / "commondir"
        ).exists()
    return False


def _exact_stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mode, status.st_mtime_ns, status.st_ctime_ns
