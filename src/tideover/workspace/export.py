"""Turns the latest checkpoint into what git would commit: with its filters and line endings, and without secrets.

The tree is built in the store, so the user's repository gains nothing until ``publish`` is called.
"""

import asyncio
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from tideover.workspace import diffs, left_out
from tideover.workspace.git import GITLINK, SYMLINK, Entry, Git, TreeDiff, folders_above, is_among, joined
from tideover.workspace.history import History
from tideover.workspace.repository import Repository, link_objects, path_in
from tideover.workspace.store import Store

_CONVERSIONS = {"filter", "text", "eol", "crlf", "ident", "working-tree-encoding"}


class Export:
    """Files that are not in by ``until``, on the loop's clock, are left out."""

    def __init__(self, store: Store, history: History, until: float | None = None) -> None:
        self.left_out: dict[str, str] = {}
        self.secrets: set[str] = set()
        """After ``tree``: the user's own files, which must be in no commit."""
        self._store, self._history, self._until = store, history, until
        self._lines = store.index_lines(history.latest.git)
        self._tracked = {path_in(line) for line in self._lines}
        self._gitlinks = {path_in(line): line.split()[2] for line in self._lines if line[2:8] == GITLINK}
        self._index = store.scratch() / "index"
        self._is_clone = cache(_is_clone)

    async def tree(self, parent: str | None, *, with_untracked: bool = False, lfs_content: bool = False) -> str:
        """The tree of commit ``parent`` with the changes. ``with_untracked`` adds the user's own untracked files."""
        store, history = self._store, self._history
        git = git_for(store).using("core.sparseCheckout=false", "index.sparse=false", GIT_INDEX_FILE=self._index)
        plain = await git.without_filters()
        base, start = await self._trees_of(store.state.base_commit, parent)
        asked = [(base, history.latest.tree), (start, history.latest.tree), (base, start)]
        since_base, uncommitted, committed = await git.diff_trees(asked)
        withheld = self._withheld(since_base, committed, with_untracked)
        entries = {path: old for path, (old, _) in committed.items() if path in withheld}
        entries |= await self._wanted({path: sides for path, sides in uncommitted.items() if path not in withheld})

        assert store.state.repository
        if store.state.repository.index.exists():
            shutil.copy2(store.state.repository.index, self._index)  # it knows which files need no filter again
        await plain.run("read-tree", "--reset", "-i", start)
        files = [path for path, entry in entries.items() if entry and path not in withheld and entry.mode != GITLINK]
        # Where a folder has no .gitattributes, git reads the one in the index.
        await plain.set_entries(
            {path: None for path, new in entries.items() if not new and path.endswith(".gitattributes")}
        )
        attributes, set_up = await plain.attributes(files), await git.filters()
        for path, first in (await first_filters(store, history, files)).items():
            if first in store.state.filters and (
                first not in set_up or attributes.get(path, {}).get("filter") != first
            ):
                entries.pop(path)
                if path in history.work:
                    self.left_out[path] = left_out.LOST_FILTER
        everything = await git.answer("config", "--type=bool-or-str", "core.autocrlf") not in (None, "false")
        lacks_modes = await git.answer("config", "--type=bool", "core.fileMode") == "false"
        from_disk = {
            path: entry
            for path in files
            if (entry := entries.get(path))
            and (everything or lacks_modes or not entry.mode or _CONVERSIONS & attributes.get(path, {}).keys())
        }
        filters = {path: name for path in from_disk if (name := attributes.get(path, {}).get("filter"))}
        if lfs_content:  # a pointer is of no use on another machine
            lfs = {path for path, name in filters.items() if name == "lfs" and path in history.work}
            from_disk = {path: entry for path, entry in from_disk.items() if path not in lfs or not entry.mode}
        await plain.set_entries({path: entry for path, entry in entries.items() if path not in from_disk})
        await self._add(git, plain, list(from_disk), filters)
        return await plain.text("write-tree", "--missing-ok")

    async def patch(self, most: int | None) -> bytes:
        """From the commit where the run began. With no repository, from the first checkpoint."""
        store, latest = self._store, self._history.latest
        if store.state.repository is None:
            git, work = store.git(), await diffs.work_alone(store, self._history)
            self.left_out |= {path: why.reason for path, why in latest.extras.unsaved.items() if path in work}
            work = {path: sides for path, sides in work.items() if path not in self.left_out}
            base, tree = [await store.tree_of({path: sides[side] for path, sides in work.items()}) for side in (0, 1)]
        else:
            git, [base] = git_for(store), await self._trees_of(store.state.base_commit)
            tree = await self.tree(latest.git.head.commit if latest.git else store.state.base_commit, lfs_content=True)

        async def part(*paths: str) -> bytes:
            return (await git.run("diff-tree", "--patch", "--binary", base, tree, "--", *paths)).out

        [diff] = await git.diff_trees([(base, tree)])
        known = await git.sizes(entry.oid for sides in diff.values() for entry in sides if entry)
        sizes = {path: sum(known.get(entry.oid, 0) for entry in sides if entry) for path, sides in diff.items()}
        large = sorted((path for path in sizes if sizes[path] > left_out.LARGE), key=sizes.__getitem__)
        patch = await part(":/", *(f":(top,exclude,literal){path}" for path in large))
        try:
            async with asyncio.timeout_at(self._until):
                while large:
                    patch += await part(f":(top,literal){large[0]}")
                    del large[0]
        except TimeoutError:
            self.left_out |= dict.fromkeys(large, left_out.NO_TIME)
        return patch if most is None or len(patch) <= most else self._cut(patch, most)

    def _cut(self, patch: bytes, most: int) -> bytes:
        """Drop the largest files whole, so that the rest still applies."""
        opening = b"\ndiff --git "
        parts: dict[bytes, bytes] = defaultdict(bytes)  # a file that changes its type has two sections
        for section in (b"\n" + patch[:-1]).split(opening)[1:]:
            parts[section.partition(b"\n")[0]] += opening[1:] + section + b"\n"
        size = len(patch)
        for names in sorted(parts, key=lambda names: -len(parts[names])):
            if size > most:
                size -= len(parts.pop(names))
                name = names[: len(names) // 2].strip(b'"').removeprefix(b"a/")
                self.left_out[name.decode(errors="backslashreplace")] = left_out.NO_ROOM
        return b"".join(parts.values())

    async def _trees_of(self, *commits: str | None) -> list[str]:
        assert self._store.state.repository
        empty = self._store.state.repository.oid_of_empty("tree")
        return (
            await git_for(self._store).text("rev-parse", *(f"{each or empty}^{{tree}}" for each in commits))
        ).split()

    def _withheld(self, since_base: TreeDiff, committed: TreeDiff, with_untracked: bool) -> set[str]:
        """The paths that stay as the first commit has them, even if the agent has committed them."""
        store, history = self._store, self._history
        self.secrets = {path for path in store.state.private if not path.endswith("/")}
        self.left_out |= {path: left_out.WAS_IGNORED for path in self.secrets & self._tracked if path not in since_base}
        added = {path: new for path, (old, new) in since_base.items() if new and not old}
        if not with_untracked:
            first = store.index_lines()
            staged = (path for step in history.index_steps(first) if step.by == "user" for path in step.changes)
            self.secrets |= added.keys() - history.touched.keys() - history.byproducts - {*map(path_in, first), *staged}
        links = [path for path, entry in added.items() if entry.mode == SYMLINK and self._leads_home(path)]
        self.left_out |= dict.fromkeys(links, left_out.LINK_HOME)
        return {*self.secrets, *history.byproducts, *links}

    def _leads_home(self, link: str) -> bool:
        """Merged, such a link would replace the user's folder, or point at itself."""
        state, target = self._store.state, Path(os.path.realpath(self._store.top / link))
        if state.place.worktree is None or target.is_relative_to(state.top):
            return False
        home = Path(state.place.origin, os.path.relpath(state.top, state.directory)).resolve()
        return target.is_relative_to(home) or (home / link).exists()

    async def _wanted(self, uncommitted: TreeDiff) -> dict[str, Entry | None]:
        """An entry with no mode is of a file that the store lacks, and that is read from the disk."""
        store, history = self._store, self._history
        extras, hidden = history.latest.extras, set(history.latest.extras.hidden)
        submodules = {f"{path}/" for path in self._gitlinks}
        absent = {path_in(line) for line in self._lines if line[0] in "Ss"}  # as in a sparse checkout
        entries: dict[str, Entry | None] = dict.fromkeys(hidden)
        for path, (_, new) in uncommitted.items():
            if path in hidden or path in self._gitlinks or is_among(path, submodules):
                continue
            if new is None and path in absent and path not in history.touched:
                continue
            if new is None or path in self._tracked or self._is_in_this_repository(path):
                entries[path] = new
        for path, why in extras.unsaved.items():
            if why.reason != left_out.IGNORED:
                entries.pop(path, None)
                if why.reason == left_out.OVER_BUDGET and path in self._tracked:
                    entries[path] = Entry("", "")
                elif path in history.touched:
                    self.left_out[path] = why.reason
        for path, staged in self._gitlinks.items():
            inner = Git(store.top / path).using(GIT_DIR=".git")
            entries[path] = Entry(GITLINK, await inner.commit_of("HEAD") or staged)
            if any(each.startswith(f"{path}/") for each in history.work) and await _has_own_work(inner):
                self.left_out[path] = left_out.SUBMODULE
        untracked = {path: entry for path, entry in entries.items() if entry and path not in self._tracked}
        sizes = await store.git().sizes(entry.oid for entry in untracked.values())
        for path, entry in untracked.items():
            if sizes[entry.oid] > left_out.LARGE:
                self.left_out[path] = left_out.TOO_LARGE
                del entries[path]
        return entries

    def _is_in_this_repository(self, path: str) -> bool:
        """The files of a ``git init`` in a subfolder count. Those of a clone are mostly not the agent's work."""
        for folder in folders_above(path):
            if (is_clone := self._is_clone(self._store.top / folder)) is not None:
                if is_clone:
                    self.left_out[folder] = left_out.OTHER_REPOSITORY
                    return False
                self.left_out[f"{folder}.git"] = left_out.HISTORY
        return True

    async def _add(self, git: Git, plain: Git, paths: list[str], filters: dict[str, str]) -> None:
        """Read files from the disk as ``git add`` would. None goes in without its filter, which may encrypt it."""
        if overlooked := {path_in(line) for line in self._lines if line[0] in "hSs"}.intersection(paths):
            overlooked &= set(await plain.fields("ls-files", "-z"))
            for flag in ("--no-assume-unchanged", "--no-skip-worktree"):
                await plain.run("update-index", "-z", flag, "--stdin", stdin=joined(overlooked))
        groups: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            groups[filters.get(path, "")].append(path)
        pending = sorted(groups)
        try:
            async with asyncio.timeout_at(self._until):
                while pending:
                    self.left_out |= await (git if pending[0] else plain).add(groups[pending[0]])
                    del pending[0]
        except TimeoutError:
            self._index.with_suffix(".lock").unlink(missing_ok=True)
            reason = left_out.SLOW_FILTER if pending[0] else left_out.NO_TIME
            self.left_out |= {path: reason for name in pending for path in groups[name]}


def git_for(store: Store) -> Git:
    """Git with the user's settings, or our copy if ``.git`` is gone. It reads their objects and writes to ours."""
    repository = store.state.repository
    assert repository
    git = repository.git.using(GIT_OBJECT_DIRECTORY=store.objects)
    if not repository.exists():
        return git.using(GIT_DIR=store.copy_of_repository)
    return git.using(GIT_ALTERNATE_OBJECT_DIRECTORIES=json.dumps(str(repository.objects), ensure_ascii=False))


async def first_filters(store: Store, history: History, paths: Iterable[str]) -> dict[str, str]:
    """The filter that each of these files had, or would have had, when the run began. That of LFS hides nothing."""
    git = git_for(store).using(GIT_INDEX_FILE=store.scratch() / "index")
    if is_edited := any(path.endswith(".gitattributes") for path in history.touched):
        await git.run("read-tree", history.snapshots[0].tree)
    attributes = await git.attributes(paths, *["--cached"] * is_edited)
    return {path: name for path, its in attributes.items() if (name := its.get("filter", "lfs")) != "lfs"}


async def publish(store: Store, repository: Repository, oids: Iterable[str], known: Iterable[str] = ()) -> None:
    """Give the user's repository these objects and all that they need, but for what the ``known`` commits have."""
    (pack := store.scratch() / "pack").mkdir()
    wanted = "".join(f"{line}\n" for line in (*oids, *(f"^{commit}" for commit in known))).encode()
    git = git_for(store).using("pack.compression=1")
    await git.run("pack-objects", "--revs", "--quiet", "--non-empty", "--window=0", str(pack / "pack"), stdin=wanted)
    await link_objects(pack.parent, repository.objects, at_any_size=True)


async def _has_own_work(submodule: Git) -> bool:
    """Whether it differs from every commit that can be fetched."""
    unpushed = await submodule.answer("rev-list", "-1", "HEAD", "--not", "--remotes", "--tags")
    return bool(unpushed or await submodule.answer("--no-optional-locks", "status", "--porcelain", "-unormal"))


def _is_clone(folder: Path) -> bool | None:
    """``None`` if the folder is no repository."""
    if not (folder / ".git").exists():
        return None
    config = folder / ".git/config"
    return not config.is_file() or b'[remote "' in config.read_bytes()
