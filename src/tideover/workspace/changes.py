"""Finds what has changed in a working tree, and sorts it into the order in which a snapshot takes it."""

import asyncio
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from tideover.budgets import MIB
from tideover.workspace.git import Git

LARGE = 10 * MIB
_BATCH_FILES = 500
_NAMES_SHOWN = 20
_GITLINK = "160000"
_NO_FILTER = ("unspecified", "unset")
_PLACEHOLDER = ".tideover-placeholder"

TOO_LARGE = f"untracked and over {LARGE // MIB} MiB"
UNREADABLE = "could not be read"
NO_TIME = "there was no time"
SLOW_FILTER = "a git filter was too slow"
SUBMODULE = "changes inside a submodule"
OTHER_REPOSITORY = "a clone or worktree of its own"
IGNORED_FOLDER = "git ignores the folder that the run works in"
HISTORY = "the history of a repository in a subfolder, whose files are saved"


class LeftOut:
    """The paths that were not saved, by reason."""

    def __init__(self) -> None:
        self._paths: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, reason: str, paths: Iterable[str]) -> None:
        for path in paths:
            self._paths[reason][path] = None

    def paths(self) -> list[str]:
        return [path for paths in self._paths.values() for path in paths]

    def notes(self, of: str) -> list[str]:
        return [f"Left out of {of} ({reason}): {_listed(list(paths))}." for reason, paths in self._paths.items()]


class Change(msgspec.Struct, frozen=True):
    path: str
    size: int
    tracked: bool
    filtered: bool


class Changes(msgspec.Struct, frozen=True):
    deleted: list[str]
    written: list[Change]

    def batches(self) -> Iterator[list[Change]]:
        """What is quick and most likely to be the agent's work comes first, in case the time runs out."""

        def stage(change: Change) -> tuple[bool, bool]:
            return change.filtered, change.size > LARGE

        batch: list[Change] = []
        size = 0
        for change in sorted(self.written, key=lambda c: (stage(c), not c.tracked, c.path.count("/"), c.size)):
            if batch and (len(batch) == _BATCH_FILES or size + change.size > LARGE or stage(change) != stage(batch[0])):
                yield batch
                batch, size = [], 0
            batch.append(change)
            size += change.size
        if batch:
            yield batch


async def find(git: Git, paths: Sequence[str], left_out: LeftOut) -> Changes:
    """Compare the files with the index, by their sizes and times alone. ``git`` must have a scratch index."""
    untracked = await _untracked(git, paths, left_out)
    fields = split(await git.text("diff-files", "-z", "--ignore-submodules=none", "--", *paths))
    deleted, modified = [], {}
    for header, path in zip(fields[::2], fields[1::2], strict=True):
        _, mode, _, _, status = header.split()
        if status == "D":
            deleted.append(path)
        else:
            modified[path] = True
            left_out.add(SUBMODULE, [path] * (mode == _GITLINK))
    tracked = modified | dict.fromkeys(untracked, False)
    filters = split(await git.text("check-attr", "-z", "--stdin", "filter", stdin=joined(tracked)))
    filtered = {path for path, name in zip(filters[::3], filters[2::3], strict=True) if name not in _NO_FILTER}
    sizes = await asyncio.to_thread(lambda: {path: _size(git.folder / path) for path in tracked})
    left_out.add(TOO_LARGE, (path for path in untracked if sizes[path] > LARGE))
    kept = (path for path in tracked if tracked[path] or sizes[path] <= LARGE)
    return Changes(deleted, [Change(path, sizes[path], tracked[path], path in filtered) for path in kept])


def split(output: str) -> list[str]:
    """The fields of git's ``-z`` output."""
    return output.split("\0")[:-1]


def joined(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


async def _untracked(git: Git, paths: Sequence[str], left_out: LeftOut) -> list[str]:
    """The files that are neither tracked nor ignored, with those in any subfolder where ``git init`` was run."""
    entered: set[str] = set()
    while True:
        output, warnings = await git.run("ls-files", "-z", "--others", "--exclude-standard", "--", *paths)
        left_out.add(UNREADABLE, re.findall("could not open directory '(.*)'", os.fsdecode(warnings)))
        found = split(os.fsdecode(output))
        repositories = [path for path in found if path.endswith("/")]
        new = [path for path in repositories if path not in entered and _was_begun_here(git.folder / path)]
        if not new:
            left_out.add(OTHER_REPOSITORY, repositories)
            return [path for path in found if not path.endswith("/")]
        # Git looks inside another repository's folder only if the index has an entry there. This entry has no file,
        # so it is then found to be deleted.
        empty = await git.text("hash-object", "--stdin")
        entries = joined(f"100644 {empty}\t{path}{_PLACEHOLDER}" for path in new)
        await git.run("update-index", "-z", "--index-info", stdin=entries)
        left_out.add(HISTORY, (f"{path}.git" for path in new))
        entered.update(new)


def _was_begun_here(repository: Path) -> bool:
    """A clone has a remote, and a worktree's ``.git`` is a file. Their files are mostly not the agent's work."""
    try:
        return b'[remote "' not in (repository / ".git/config").read_bytes()
    except OSError:
        return False


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except OSError:
        return 0


def _listed(paths: list[str]) -> str:
    """Each path by name. A long list is told by its top folders."""
    if len(paths) > _NAMES_SHOWN:
        tops = Counter("".join(path.partition("/")[:2]) for path in paths)
        single = {"".join(path.partition("/")[:2]): path for path in paths}
        paths = [single[top] if count == 1 else f"{count:,} files in {top}" for top, count in tops.items()]
    if len(paths) > (most := 5 * _NAMES_SHOWN):
        paths = [*paths[:most], f"and {len(paths) - most:,} more"]
    return os.fsencode(", ".join(paths)).decode(errors="backslashreplace")
