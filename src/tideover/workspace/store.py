"""The folder that holds a run's checkpoints.

``git/`` is a repository that converts nothing, with hard links to the user's objects, so that it outlives them and
costs only what changed. ``state.json`` lists the checkpoints, and ``parts/`` has what a git tree cannot say of each,
named by its hash. Git works on drafts in ``scratch/``, so a kill leaves neither a lock nor half an index.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from tideover.errors import TideoverError
from tideover.files import locked, write_atomic
from tideover.workspace.git import OUR_IDENTITY, Entry, Git, TreeDiff, is_among
from tideover.workspace.left_out import IGNORED, LARGE
from tideover.workspace.repository import Head, Repository

T = TypeVar("T")
By = Literal["agent", "user", "check", "setup", "undo"]

_FORMAT = 1
_PAGE = 10
_ATTRIBUTES = "* -text -filter -ident !working-tree-encoding\n"
_SETTINGS = (
    "core.autocrlf=false",
    "core.fileMode=true",
    "core.symlinks=true",
    "core.precomposeUnicode=true",
    "core.sparseCheckout=false",
    "core.untrackedCache=false",
    "core.trustctime=true",
    "core.checkStat=default",
    "core.fsync=loose-object,pack,pack-metadata",
    "index.skipHash=true",
    "core.fsyncMethod=batch",
    "core.looseCompression=1",
    f"core.bigFileThreshold={LARGE}",
    "pack.compression=0",  # only files over the threshold go into packs, and deflating those is slow
    "index.sparse=false",
)


class Place(Struct, frozen=True, kw_only=True):
    """Where a run works, and where its checkpoints go."""

    run_id: str
    origin: str
    """The user's folder."""
    store: str
    worktree: str | None = None
    """The folder to make a worktree in."""
    base: str | None = None
    branch: str | None = None
    ours: list[str] = []
    """Paths that tideover writes to, which are not the run's work."""


class Unsaved(Struct, frozen=True, array_like=True):
    reason: str
    stamp: str = ""
    """A file's size and time, by which a change is still seen."""


class Extras(Struct, frozen=True):
    """What a tree cannot say of a folder. A file is in one of the tree, ``ignored`` and ``unsaved``."""

    ignored: dict[str, Entry] = {}
    unsaved: dict[str, Unsaved] = {}
    """Files and whole folders."""
    hidden: list[str] = []
    """The files of the tree that git has come to ignore since they were first saved."""
    permissions: dict[str, int] = {}
    """Of the files and folders that have other permissions than new ones get, and of every empty folder."""

    def ignored_paths(self) -> set[str]:
        return {*self.ignored, *self.hidden, *(path for path, why in self.unsaved.items() if why.reason == IGNORED)}

    def entry(self, path: str, *, in_folders: bool = True) -> Entry | None:
        """Of a file that is not in the tree. One that is unsaved, or may be in an unsaved folder, has no mode."""
        if path in self.unsaved:
            return Entry("", self.unsaved[path].stamp)
        return self.ignored.get(path) or (Entry("", "") if in_folders and is_among(path, self.unsaved) else None)


class GitState(Struct, frozen=True):
    head: Head
    refs: dict[str, str]
    operation: str | None
    index: list[str]
    """The lines by which ``git ls-files -s -v`` differs from ``State.first_index``."""


class Snapshot(Struct, frozen=True):
    """A folder and its repository at one moment. ``by`` made the changes since the snapshot before."""

    by: By
    at: float
    tree: str
    extras: Extras
    git: GitState | None

    def fingerprint(self) -> str:
        stamps = sorted((path, why.stamp) for path, why in self.extras.unsaved.items() if why.reason != IGNORED)
        return hashlib.sha256(json.dumps([self.tree, stamps]).encode()).hexdigest()


class Stored(Struct, frozen=True):
    """A checkpoint. ``extras`` and ``git`` name parts."""

    reason: str
    by: By
    at: float
    tree: str
    extras: str
    git: str | None


class State(Struct, kw_only=True):
    format: int = _FORMAT
    place: Place
    top: str
    directory: str
    repository: Repository | None = None
    excludes_file: str | None = None
    filters: list[str] = []
    """The git filters that were set up at first."""
    base_commit: str | None = None
    has_history: bool = False
    """Whether the store has the repository's objects. From another file system, it takes only so many."""
    first_index: str | None = None
    private: list[str] = []
    """The user's ignored files and folders, and their settings in a worktree. No change of the rules releases them."""
    watched: str | None = None
    """The part with the stamps of the files in ignored folders, as they were when the latest lease began."""
    checkpoints: list[Stored] = []
    pages: list[str] = []
    """On disk, the parts that hold all but the latest checkpoints, so that each one does not write all again."""
    at_work: By | None = None
    """Who has the folder, until the work is saved or the undo is done. Otherwise it is the user."""
    is_new: bool = False
    """Nothing says that the run has begun, so all that was made for it may be discarded."""
    taken_from: tuple[str, str] | None = None
    """The branch and the store that had the worktree before."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.resolve()
        self.git_dir, self.copy_of_repository = folder / "git", folder / "repository"
        self.objects, self.index = self.git_dir / "objects", self.git_dir / "index"
        self.tree_diffs: dict[tuple[str, str], TreeDiff] = {}
        """Those that were worked out, so that each checkpoint does not ask git again for all before it."""
        self._state: State | None = None
        self._parts: dict[str, Any] = {}
        self._turn = asyncio.Lock()
        self._read()

    @property
    def exists(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> State:
        if self._state is None:
            raise FileNotFoundError(f"there are no checkpoints in {self.folder}")
        return self._state

    @property
    def top(self) -> Path:
        return Path(self.state.top)

    @contextlib.asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        async with self._turn, locked(self.folder / "lock"):
            self._read()
            (self.folder / "scratch").mkdir(exist_ok=True)
            try:
                yield
            finally:
                shutil.rmtree(self.folder / "scratch", ignore_errors=True)

    def scratch(self) -> Path:
        """An empty folder, which lasts while the store is locked."""
        return Path(tempfile.mkdtemp(dir=self.folder / "scratch"))

    def write(self, state: State | None = None) -> None:
        self._state = state = state or self.state
        *earlier, latest = (state.checkpoints[n : n + _PAGE] for n in range(0, len(state.checkpoints) + 1, _PAGE))
        on_disk = msgspec.structs.replace(state, pages=list(map(self.put, earlier)), checkpoints=latest)
        write_atomic(self.folder / "state.json", _encode(on_disk))

    def clear(self) -> None:
        (self.folder / "state.json").unlink(missing_ok=True)
        self._state = None
        for folder in (self.git_dir, self.copy_of_repository, self.folder / "parts"):
            shutil.rmtree(folder, ignore_errors=True)

    def create_repository(self) -> None:
        shutil.rmtree(self.git_dir, ignore_errors=True)
        for name in ("git/objects", "git/refs", "git/info", "parts"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        config = "[core]\nrepositoryFormatVersion = 0\n"
        if self.state.repository and (name := self.state.repository.object_format) != "sha1":
            config = f"[core]\nrepositoryFormatVersion = 1\n[extensions]\nobjectFormat = {name}\n"
        for name, text in {"config": config, "info/attributes": _ATTRIBUTES, "HEAD": "ref: refs/heads/first\n"}.items():
            write_atomic(self.git_dir / name, text.encode())

    def git(self, index: Path | None = None) -> Git:
        """Git on the store and the run's folder, by default with an empty index."""
        top = self.top if self.top.is_dir() else self.scratch()
        other_case = Path(str(top).swapcase())
        ignores_case = other_case != top and os.path.lexists(other_case) and other_case.samefile(top)
        excludes = [f"core.excludesFile={self.state.excludes_file}"] if self.state.excludes_file else []
        return Git(top, OUR_IDENTITY, (*_SETTINGS, *excludes, f"core.ignoreCase={ignores_case}")).using(
            GIT_DIR=self.git_dir,
            GIT_COMMON_DIR=self.git_dir,
            GIT_OBJECT_DIRECTORY=self.objects,
            GIT_ALTERNATE_OBJECT_DIRECTORIES="",
            GIT_WORK_TREE=top,
            GIT_INDEX_FILE=index or self.scratch() / "index",
        )

    async def tree_of(self, entries: Mapping[str, Entry | None]) -> str:
        git = self.git()
        await git.set_entries({path: entry for path, entry in entries.items() if entry and entry.mode})
        return await git.text("write-tree")

    def record(self, snapshot: Snapshot, reason: str, *, amend: bool = False) -> None:
        """Add a checkpoint, or replace the latest."""
        git = self.put(snapshot.git) if snapshot.git else None
        new = Stored(reason, snapshot.by, snapshot.at, snapshot.tree, self.put(snapshot.extras), git)
        checkpoints = self.state.checkpoints
        if snapshot.by == "user":
            known = self.snapshot(-1).extras.ignored_paths() if checkpoints else set()
            self.state.private = sorted({*self.state.private, *(snapshot.extras.ignored_paths() - known)})
        if amend:
            checkpoints[-1] = new
        elif not checkpoints or msgspec.structs.replace(checkpoints[-1], at=new.at) != new:
            checkpoints.append(new)
        self.write()

    def snapshot(self, number: int) -> Snapshot:
        stored = self.state.checkpoints[number]
        git = self._get(stored.git, GitState) if stored.git else None
        return Snapshot(stored.by, stored.at, stored.tree, self._get(stored.extras, Extras), git)

    def snapshots(self) -> list[Snapshot]:
        return [self.snapshot(number) for number in range(len(self.state.checkpoints))]

    def index_lines(self, git: GitState | None = None) -> set[str]:
        """The user's index in that state, or as it was at first."""
        first = self._get(self.state.first_index, list[str]) if self.state.first_index else []
        return set(first).symmetric_difference(git.index if git else ())

    def watched(self) -> dict[str, str]:
        return self._get(self.state.watched, dict[str, str]) if self.state.watched else {}

    def put(self, part: object) -> str:
        data = _encode(part)
        name = hashlib.sha256(data).hexdigest()
        if not (file := self.folder / "parts" / name).exists():
            write_atomic(file, zlib.compress(data, 1))
        self._parts[name] = part
        return name

    def _get(self, name: str, kind: type[T]) -> T:
        if name not in self._parts:
            data = zlib.decompress((self.folder / "parts" / name).read_bytes())
            self._parts[name] = msgspec.convert(json.loads(data), kind)
        part: T = self._parts[name]
        return part

    def _read(self) -> None:
        file = self.folder / "state.json"
        try:
            self._state = msgspec.convert(json.loads(file.read_bytes()), State) if file.exists() else None
            if state := self._state:
                state.checkpoints[:0] = [each for page in state.pages for each in self._get(page, list[Stored])]
        except (OSError, ValueError, zlib.error) as error:
            raise TideoverError(f"cannot read {file}: {error}") from None
        if self._state and self._state.format > _FORMAT:
            raise TideoverError(f"{file} was written by a later tideover; upgrade this one")


def _encode(value: object) -> bytes:
    """Unlike msgspec, json can write a path that is not UTF-8."""
    return json.dumps(msgspec.to_builtins(value), sort_keys=True).encode()
