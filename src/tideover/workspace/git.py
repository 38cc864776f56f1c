"""Runs git without the user's hooks, and reads what it prints."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from tideover.process.spawn import Completed, capture

T = TypeVar("T")

GITLINK = "160000"
SYMLINK = "120000"
OUR_IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "tideover"), ("EMAIL", "tideover@localhost"))
}

_SETTINGS = (
    "core.hooksPath=/dev/null",
    # From git 2.54, a hook can also be set in the config.
    *(f"hook.{event}.enabled=false" for event in ("post-index-change", "reference-transaction", "post-checkout")),
    "core.fsmonitor=false",
    "core.splitIndex=false",
    "core.safecrlf=false",
    "core.ignoreStat=false",
)
_ITEMS_BETWEEN_PAUSES = 500


class GitError(Exception):
    """Says what git could not do, in words that can follow a colon."""


class Entry(NamedTuple):
    """A file in a tree."""

    mode: str
    oid: str


TreeDiff = dict[str, tuple[Entry | None, Entry | None]]
"""By path, the old entry and the new."""


@dataclass(frozen=True)
class Git:
    """Git in one folder, with more variables and ``-c`` settings if need be."""

    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)
    settings: tuple[str, ...] = ()

    def using(self, *settings: str, **env: str | Path) -> "Git":
        variables = {name: str(value) for name, value in env.items()}
        return replace(self, env={**self.env, **variables}, settings=(*self.settings, *settings))

    async def without_filters(self) -> "Git":
        """Git may run a clean filter whenever it reads or writes an index, and a filter can take any time."""
        off = ("clean=", "process=", "required=false")
        return self.using(*(f"filter.{name}.{setting}" for name in await self.filters() for setting in off))

    async def filters(self) -> list[str]:
        """The names of those that are set up."""
        keys = await self.answer("config", "--name-only", "--get-regexp", r"^filter\..*\.(clean|process)$") or ""
        return sorted({key.removeprefix("filter.").rpartition(".")[0] for key in keys.splitlines()})

    async def commit_of(self, name: str) -> str | None:
        return await self.answer("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")

    async def diff_trees(self, pairs: Sequence[tuple[str, str]]) -> list[TreeDiff]:
        found: dict[tuple[str, ...], TreeDiff] = {pair: {} for pair in pairs}
        asked = "".join(f"{old} {new}\n" for old, new in found if old != new)
        fields = await self.fields("diff-tree", "-r", "-z", "--stdin", stdin=asked.encode()) if asked else []
        for header, path in zip(fields[::2], fields[1::2], strict=True):
            *trees, header = header.split("\n")
            if trees:
                diff = found[tuple(trees[-1].split())]
            old_mode, new_mode, old, new, status = header[1:].split()
            diff[path] = (
                None if status == "A" else Entry(old_mode, old),
                None if status == "D" else Entry(new_mode, new),
            )
        return [found[pair] for pair in pairs]

    async def sizes(self, oids: Iterable[str]) -> dict[str, int]:
        """The size of each of these objects that exists."""
        if not (asked := list(dict.fromkeys(oids))):
            return {}
        lines = "".join(f"{oid}\n" for oid in asked).encode()
        answers = (await self.text("cat-file", "--buffer", "--batch-check=%(objectsize)", stdin=lines)).splitlines()
        return {oid: int(size) for oid, size in zip(asked, answers, strict=True) if size.isdigit()}

    async def attributes(self, paths: Iterable[str], *options: str) -> dict[str, dict[str, str]]:
        """For each path that has any, the attributes that are set or have a value."""
        fields = await self.fields("check-attr", "-z", "--all", *options, "--stdin", stdin=joined(paths))
        found: dict[str, dict[str, str]] = {}
        for path, name, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            if value != "unset":
                found.setdefault(path, {})[name] = value
        return found

    async def set_entries(self, entries: Mapping[str, Entry | None]) -> None:
        """Put entries into the index, or take them out, without a look at the files."""
        if removed := [path for path, entry in entries.items() if entry is None]:
            await self.run("update-index", "-z", "--force-remove", "--stdin", stdin=joined(removed))
        if lines := [f"{entry.mode} {entry.oid}\t{path}" for path, entry in entries.items() if entry]:
            await self.run("update-index", "-z", "--index-info", stdin=joined(lines))

    async def add(self, paths: list[str], *options: str) -> dict[str, str]:
        """Bring these files into the index. One that git refuses costs only itself, and is returned with the reason."""
        try:
            always = ("-z", "--add", "--remove", "--replace")
            await self.run("update-index", *always, *options, "--stdin", stdin=joined(paths))
        except GitError as error:
            if "No space left" in str(error) or "index.lock" in str(error):
                raise
            if len(paths) == 1:
                return {paths[0]: "could not be read" if "Permission denied" in str(error) else str(error)}
            half = len(paths) // 2
            return await self.add(paths[:half], *options) | await self.add(paths[half:], *options)
        return {}

    async def answer(self, *arguments: str) -> str | None:
        """The output of a command that says no by failing."""
        try:
            return await self.text(*arguments)
        except GitError:
            return None

    async def fields(self, *arguments: str, stdin: bytes = b"") -> list[str]:
        return split((await self.run(*arguments, stdin=stdin)).out)

    async def text(self, *arguments: str, stdin: bytes = b"") -> str:
        return os.fsdecode((await self.run(*arguments, stdin=stdin)).out).removesuffix("\n")

    async def run(self, *arguments: str, stdin: bytes = b"") -> Completed:
        """Cancelling this ends git and the filters that it started."""
        settings = [word for setting in (*_SETTINGS, *self.settings) for word in ("-c", setting)]
        env = {**os.environ, "LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0", "GIT_NO_LAZY_FETCH": "1", **self.env}
        try:
            done = await capture(["git", *settings, *arguments], env=env, directory=self.folder, stdin=stdin)
        except (FileNotFoundError, NotADirectoryError):
            raise GitError("git is not installed" if self.folder.is_dir() else "the folder is gone") from None
        if done.status:
            lines = done.err.decode(errors="replace").strip().splitlines()
            said = next((line for line in lines if line.startswith(("error:", "fatal:"))), "".join(lines[:1]))
            raise GitError("this is not a git repository" if "not a git repository" in said else f"git said: {said}")
        return done


def split(output: bytes) -> list[str]:
    """The fields of git's ``-z`` output."""
    return os.fsdecode(output).split("\0")[:-1]


def joined(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def folders_above(path: str) -> list[str]:
    """``a/b/c`` gives ``a/`` and ``a/b/``. Throughout this package, a folder's path ends with a slash."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) + "/" for depth in range(1, len(parts))]


def is_among(path: str, places: Mapping[str, object] | set[str]) -> bool:
    """Whether the path is one of these files, or lies in one of these folders."""
    return bool(places) and (path in places or any(folder in places for folder in folders_above(path)))


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """For a long loop over files, which must neither hold up the proxy nor outlast a time limit."""
    for number, item in enumerate(items, 1):
        if number % _ITEMS_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)
        yield item
