"""The write guard: where a command, and all that it starts, may write. It guards against accidents.

The innermost path decides. A protected path inside an allowed folder is out of reach, and an allowed path inside a
protected folder is writable. Seatbelt can say just that. Landlock can only allow a folder with all that is below it,
so a folder that holds a protected path is treated by its kind:

- The run's own folder stays whole, since the work needs that, and a note names what it exposes.
- A temporary folder is left out, and ``TMPDIR`` names a folder inside it.
- Any other is split: what it holds now is allowed, but for the protected path, and nothing new can be made beside that.
  The cache folder always is, since tideover's own cache is in it. So ``XDG_CACHE_HOME`` names a folder of links to its
  entries, where new ones can be made.
"""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tideover.process import gnupg, landlock, seatbelt
from tideover.process.usual_places import IN_THE_CACHE, UsualPlaces

_CACHE_OF_LINKS = "tideover-guarded"


@dataclass(frozen=True)
class Guard:
    kind: Literal["landlock", "seatbelt"]
    writable: tuple[Path, ...]
    """What was asked for, without the usual places."""
    allowed: frozenset[Path]
    denied: frozenset[Path] = frozenset()
    variables: dict[str, str] = field(default_factory=dict)
    """To be set for the command."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the user, on where the guard differs from what was asked for."""

    @property
    def allows_tmp(self) -> bool:
        return _within(_real(Path("/tmp")), self.allowed)


async def plan_guard(*, writable: Sequence[Path], protected: Sequence[Path], env: Mapping[str, str]) -> Guard | None:
    """``None`` if the system has no guard, or ``/`` is writable. The first of ``writable`` is the run's own folder.

    Folders that are allowed and missing are made now, since a guarded command could not make them.
    """
    asked = tuple(dict.fromkeys(map(_real, writable)))
    fenced = set(map(_real, protected)) - set(asked)
    if Path("/") in asked:
        return None
    if sys.platform == "linux" and landlock.works():
        plan = _plan_landlock
    elif sys.platform == "darwin" and await seatbelt.works():
        plan = _plan_seatbelt
    else:
        return None
    places = UsualPlaces(env)
    guard = await asyncio.to_thread(plan, asked, fenced, places)
    temporary = Path(guard.variables.get("TMPDIR", places.tmpdir))
    if not _within(places.gnupg, asked) and (links := await gnupg.home_of_links(places.gnupg, temporary, env)):
        guard.variables["GNUPGHOME"] = str(links)
    return guard


def _plan_seatbelt(asked: tuple[Path, ...], protected: set[Path], places: UsualPlaces) -> Guard:
    usual = _prepare(asked, protected, places) | places.temporary
    home = set() if _within(places.home, asked) else {places.home}
    denied = protected | home
    return Guard("seatbelt", asked, frozenset({*asked, *(usual - denied)}), frozenset(denied))


def _plan_landlock(asked: tuple[Path, ...], protected: set[Path], places: UsualPlaces) -> Guard:
    usual = _prepare(asked, protected, places)
    fenced = protected | {places.home}
    allowed: set[Path] = set()
    variables, notes = {}, []

    for path in asked:
        held = sorted(each for each in protected if each.is_relative_to(path))
        names = " and ".join(map(str, held))
        is_own = path == asked[0] or (asked[0].is_relative_to(path) and os.path.lexists(path / ".git"))
        allowed.update([path] if is_own else _without(path, held))
        if held and is_own:
            notes.append(f"The agent can change {names}, as the guard cannot leave out a part of the run's folder.")
        elif held:
            notes.append(f"The agent cannot add or remove files in the folders that lead from {path} to {names}.")
        elif not os.path.lexists(path):
            notes.append(f"The agent cannot make {path}. Make it first, or allow its folder.")

    allowed.update(folder for folder in places.temporary if not _holds(folder, fenced))
    if not _within(places.tmpdir, allowed):
        with contextlib.suppress(OSError):
            allowed.add(private := _private_folder_in(places.tmpdir, fenced))
            variables["TMPDIR"] = str(private)

    if _holds(places.cache, fenced) and not _within(places.cache, allowed):
        with contextlib.suppress(OSError):
            variables["XDG_CACHE_HOME"] = str(_cache_of_links(places.cache))
    allowed.update(part for folder in usual for part in _without(folder, fenced))

    if landlock.version() < landlock.WITH_TRUNCATION:
        notes.append("Before Linux 6.2, the guard cannot stop a program from emptying a file with truncate(2).")
    return Guard("landlock", asked, frozenset(allowed), variables=variables, notes=notes)


def _prepare(asked: Sequence[Path], protected: set[Path], places: UsualPlaces) -> set[Path]:
    """Make the missing folders, and return the usual places other than the temporary ones."""
    tools = list(places.of_tools())
    needed = [*(path for path in asked if not path.suffix), places.cache, *(path for path, used in tools if used)]
    for folder in needed:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    moved = {_real(entry) for entry in _entries(places.cache) if os.path.islink(entry)}  # noqa: PTH114
    named = {places.cache, *places.system, *(folder for folder, _ in tools)}
    return named | {folder for folder in moved if not _within(folder, protected)}


def _without(path: Path, fenced: Collection[Path]) -> Iterator[Path]:
    """The largest files and folders that make up ``path`` without the ``fenced`` ones."""
    if not _holds(path, fenced):
        yield path
    elif path not in fenced:
        for entry in _entries(path):
            yield from _without(entry, fenced)


def _private_folder_in(temporary: Path, fenced: Collection[Path]) -> Path:
    """The same for each run of a user, so that there is nothing to remove, and a resumed run finds its files."""
    folder = temporary / f"guarded-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        return Path(tempfile.mkdtemp(prefix="guarded-", dir=temporary))
    return Path(tempfile.mkdtemp(dir=folder)) if _holds(folder, fenced) else folder


def _cache_of_links(cache: Path) -> Path:
    links = cache / _CACHE_OF_LINKS
    for name in (_CACHE_OF_LINKS, *IN_THE_CACHE):
        with contextlib.suppress(FileExistsError):
            (cache / name).mkdir()
    for link in _entries(links):
        if not os.path.exists(link):  # noqa: PTH110
            link.unlink(missing_ok=True)
    for entry in set(_entries(cache)) - {links}:
        with contextlib.suppress(FileExistsError):
            (links / entry.name).symlink_to(Path("..", entry.name))
    return links


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _holds(folder: Path, paths: Collection[Path]) -> bool:
    return any(path.is_relative_to(folder) for path in paths)


def _within(path: Path, folders: Collection[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _real(path: Path) -> Path:
    """Unlike ``Path.resolve``, this takes a loop of links."""
    return Path(os.path.realpath(path))
