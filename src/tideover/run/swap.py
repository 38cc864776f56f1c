"""Stands other files in for the agent's, and puts the agent's back, also after a crash.

Before any file is touched, a journal with both versions of each is synced to disk. What is in a file later tells whose
it is: the stand-in, the agent's, or an edit that somebody has made since.
"""

import contextlib
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock, Timeout

from tideover.files import write_atomic

_JOURNAL, _LOCK, _HIDDEN = "journal", "lock", "hidden"


class File(NamedTuple):
    content: bytes
    """For a symbolic link, its target."""
    mode: int
    """As in ``stat`` and git: the kind, and the permissions."""


class _Journal(msgspec.Struct):
    """Paths are bytes, since a file's name need not be text."""

    top: bytes
    files: list[tuple[bytes, File | None, File | None]]
    """Each path, the agent's file, and its stand-in."""
    new_folders: list[bytes]
    hidden: list[bytes]


def read(path: Path) -> File | None:
    """``None`` for a folder too, and for what lies behind a link to one. The path's top must be resolved."""
    if not os.path.lexists(path) or path.parent.resolve() != path.parent:
        return None
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return File(os.fsencode(path.readlink()), stat.S_IFLNK)
    return File(path.read_bytes(), mode) if stat.S_ISREG(mode) else None


@contextlib.contextmanager
def swapped(
    top: Path, stand_ins: Mapping[str, File | None], hidden: Sequence[str], folder: Path
) -> Iterator[list[str]]:
    """A stand-in of ``None`` removes a file. What is ``hidden`` may be large, and is moved. Gives a list for notes."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        notes = _put_back(folder, crashed=True)
        parents = {parent for path, file in stand_ins.items() if file for parent in Path(path).parents}
        journal = _Journal(
            os.fsencode(top),
            [(os.fsencode(path), read(top / path), file) for path, file in stand_ins.items()],
            [
                os.fsencode(each)
                for each in sorted(parents, reverse=True)
                if read(top / each) or not (top / each).exists()
            ],
            [os.fsencode(path) for path in hidden],
        )
        (folder / _HIDDEN).mkdir(exist_ok=True)
        write_atomic(folder / _JOURNAL, msgspec.msgpack.encode(journal))
        try:
            for number, path in enumerate(hidden):
                with contextlib.suppress(OSError):  # across file systems, a move could be cut short
                    (top / path).rename(folder / _HIDDEN / str(number))
            for path, file in sorted(stand_ins.items(), key=lambda item: item[1] is not None):
                _write(top / path, file)
            yield notes
        finally:
            notes += _put_back(folder, crashed=False)


def restore(folder: Path) -> list[str]:
    """Put the agent's files back if a verification was cut short, and return notes. One that is at work is left be."""
    if not (folder / _JOURNAL).exists():
        return []
    try:
        with FileLock(folder / _LOCK, blocking=False):
            return _put_back(folder, crashed=True)
    except Timeout:
        return []
    except OSError as error:
        return [f"Some of the agent's files are set aside in {folder}, and could not be put back yet: {error}"]


def _put_back(folder: Path, *, crashed: bool) -> list[str]:
    """A third version is the user's if we ``crashed``, and stays. Otherwise it is most likely the check's."""
    if not (folder / _JOURNAL).exists():
        return []
    journal = msgspec.msgpack.decode((folder / _JOURNAL).read_bytes(), type=_Journal)
    top = Path(os.fsdecode(journal.top))
    notes = ["A verification of the check was cut short. The agent's files are back."] if crashed else []

    def place_to_keep(path: Path) -> Path:
        kept = Path(tempfile.mkdtemp(dir=folder, prefix="kept-"), path.name)
        version = "The agent's version" if crashed else "That version"
        notes.append(f"{path} was changed while the check was being verified. {version} is kept in {kept}")
        return kept

    def settle(path: Path, agents: File | None, stand_in: File | None) -> None:
        _remove_drafts(path, [file.content for file in (agents, stand_in) if file])
        found = read(path)
        if found == agents:
            return
        if found and (stand_in is None or found.content != stand_in.content):
            if loser := agents if crashed else stand_in and found:
                _write(place_to_keep(path), loser)
            if crashed:
                return
        _write(path, agents)

    files = [(top / os.fsdecode(name), agents, stand_in) for name, agents, stand_in in journal.files]
    for each in (each for each in files if each[1] is None):
        settle(*each)
    for name in journal.new_folders:
        for empty in (top / os.fsdecode(name) / "__pycache__", top / os.fsdecode(name)):
            with contextlib.suppress(OSError):
                empty.rmdir()
    for each in (each for each in files if each[1] is not None):
        settle(*each)
    for number, name in enumerate(journal.hidden):
        path, aside = top / os.fsdecode(name), folder / _HIDDEN / str(number)
        if not os.path.lexists(aside):
            continue
        if crashed and os.path.lexists(path):
            path = place_to_keep(path)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        aside.rename(path)
    (folder / _JOURNAL).unlink()
    return notes


def _write(path: Path, file: File | None) -> None:
    """The file gets the present time, so that make builds again from it. Python's cache knows only whole seconds."""
    if path.suffix == ".py":
        for compiled in path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"):
            compiled.unlink(missing_ok=True)
    if file is None:
        if read(path):
            path.unlink()
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() and not path.is_symlink():
        for emptied, _, _ in os.walk(path, topdown=False):
            Path(emptied).rmdir()
    if stat.S_ISLNK(file.mode):
        path.unlink(missing_ok=True)
        path.symlink_to(os.fsdecode(file.content))
    else:
        write_atomic(path, file.content, stat.S_IMODE(file.mode))


def _remove_drafts(path: Path, contents: list[bytes]) -> None:
    """A kill in the middle of ``write_atomic`` leaves its draft."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[a-z0-9_]' * 8}"):
        if (found := read(draft)) and any(content.startswith(found.content) for content in contents):
            draft.unlink()
