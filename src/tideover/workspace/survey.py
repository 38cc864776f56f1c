"""Looks at the files on disk: which ignored ones are worth keeping, and which have permissions of their own."""

import contextlib
import os
import stat
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

from tideover.budgets import MIB
from tideover.workspace.git import is_among, paced
from tideover.workspace.left_out import LARGE

_MOST_IGNORED_FILES = 2000
_MOST_IGNORED_BYTES = 64 * MIB


async def statuses(top: Path, paths: Iterable[str]) -> dict[str, os.stat_result]:
    """Of those that exist."""
    found = {}
    async for path in paced(paths):
        try:
            found[path] = os.lstat(f"{top}/{path}")
        except OSError:
            continue
    return found


def stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def as_whole_folders(top: Path, ignored: set[str]) -> set[str]:
    """A folder such as ``.venv`` ignores itself, by a ``.gitignore`` with ``*``. Git then lists what is in it."""
    folders = set()
    for path in ignored:
        with contextlib.suppress(OSError):
            if path.endswith("/.gitignore") and b"*" in (top / path).read_bytes().split():
                folders.add(path.removesuffix(".gitignore"))
    return {path for path in ignored if not is_among(path, folders)} | folders


def small_ones(files: Mapping[str, os.stat_result], first: Container[str] = ()) -> list[str]:
    """The ignored files to keep. If there are too many, those near the top are the likeliest to be settings."""
    kept: list[str] = []
    room = _MOST_IGNORED_BYTES
    for path in sorted(files, key=lambda path: (path not in first, path.count("/"), files[path].st_size, path)):
        if len(kept) < _MOST_IGNORED_FILES and files[path].st_size <= min(room, LARGE):
            kept.append(path)
            room -= files[path].st_size
    return kept


def walk(top: Path, folder: str, skipped: Container[str]) -> Iterator[tuple[str, os.stat_result, bool]]:
    """Each file and folder in ``folder``, with its status and whether it is an empty folder."""
    pending = [folder]
    while pending:
        folder = pending.pop()
        with contextlib.suppress(OSError):
            entries = list(os.scandir(f"{top}/{folder}"))
            if folder:
                yield folder, os.lstat(f"{top}/{folder}"), not entries
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                if entry.name == ".git" or (path := folder + entry.name + "/" * is_folder) in skipped:
                    continue
                if is_folder:
                    pending.append(path)
                else:
                    with contextlib.suppress(OSError):
                        yield path, entry.stat(follow_symlinks=False), False


async def own_permissions(found: Iterable[tuple[str, os.stat_result, bool]]) -> dict[str, int]:
    """Git knows only whether a file can be run. These are the permissions that a checkout would not bring back."""
    allowed, permissions = usual_permissions(), {}
    async for path, status, is_empty in paced(found):
        mode = status.st_mode
        usual = allowed if mode & stat.S_IXUSR else allowed & 0o666
        if is_empty or (mode & 0o777 != usual and (stat.S_ISREG(mode) or stat.S_ISDIR(mode))):
            permissions[path] = stat.S_IMODE(mode)
    return permissions


def usual_permissions() -> int:
    """Of a new folder or program."""
    return 0o777 & ~_UMASK


# It can only be read by setting it, so that is done once, and to a value that gives no other thread's file away.
os.umask(_UMASK := os.umask(0o077))
