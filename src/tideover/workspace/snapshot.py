"""Snapshots a working tree through an index of its own, so that no branch, index or file is touched.

Files go in by batches, and each batch succeeds or fails by itself. So a file that is large, unreadable or behind a slow
filter costs only itself. Whatever is left out is named in ``Workspace.notes``.
"""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tideover.workspace import changes
from tideover.workspace.changes import LARGE, Change, LeftOut, joined, split
from tideover.workspace.git import OUR_IDENTITY, Git, GitError, quarantine

__all__ = ["GitError", "Workspace", "drop_snapshot"]

_REFS = "refs/tideover/"


class Workspace:
    """The folder that an agent works in. ``ours`` are paths that we write to, which are not its work."""

    def __init__(self, directory: Path, ours: Sequence[Path] = ()) -> None:
        self.directory = directory
        self._git = Git(directory, OUR_IDENTITY)
        self._ours = ours
        self.left_out: list[Path] = []
        """The files and folders that the latest snapshot lacks, and names in its notes."""
        self._snapshot_notes: list[str] = []
        self._patch_notes: list[str] = []

    @property
    def notes(self) -> list[str]:
        """What the latest snapshot and the latest patch left out."""
        return self._snapshot_notes + self._patch_notes

    async def head(self) -> str | None:
        return await self._git.commit_of("HEAD")

    async def snapshot(self, within: float | None = None) -> str:
        """Return a tree of every file that is not ignored. Files that are not in after ``within`` seconds are left out.

        Writing the tree takes a moment more.
        """
        until, left_out = _after(within), LeftOut()
        top = await self._git.at_top()
        index, objects, plain = await top.path("index"), await top.path("objects"), await top.without_filters()
        here = os.path.relpath(self.directory.resolve(), top.folder.resolve())
        if here != os.curdir and await top.answer("check-ignore", "--quiet", f"./{here}") is not None:
            left_out.add(changes.IGNORED_FOLDER, [f"{here}/"])
        with tempfile.TemporaryDirectory(prefix="tideover-") as scratch:
            own_index = {"GIT_INDEX_FILE": f"{scratch}/index"}
            top, plain = top.using(own_index), plain.using(own_index)
            if index.exists():
                shutil.copy2(index, own_index["GIT_INDEX_FILE"])  # it knows which files are unchanged
            found = await changes.find(plain, self._paths(top.folder), left_out)
            if found.deleted:
                await plain.run("update-index", "-z", "--force-remove", "--stdin", stdin=joined(found.deleted))
            pending = list(found.batches())
            try:
                async with asyncio.timeout_at(until):
                    while pending:
                        git = top if pending[0][0].filtered else plain
                        pending[:1] = await _add(git, objects, pending[0], left_out)
            except TimeoutError:
                Path(scratch, "index.lock").unlink(missing_ok=True)
                reason = changes.SLOW_FILTER if pending[0][0].filtered else changes.NO_TIME
                left_out.add(reason, (change.path for batch in pending for change in batch))
            tree = await plain.text("write-tree")
        self._snapshot_notes = left_out.notes("the saved work")
        self.left_out = [top.folder / path for path in left_out.paths()]
        return tree

    async def keep(self, tree: str, run_id: str) -> str:
        """Commit ``tree`` on top of HEAD, and return the ref that holds it."""
        head, ref = await self.head(), _REFS + run_id
        parent = ["-p", head] if head else []
        message = f"Work of tideover run {run_id}"
        commit = await self._git.text("commit-tree", "--no-gpg-sign", *parent, "-m", message, tree)
        await self._git.run("update-ref", "--create-reflog", ref, commit)
        return ref

    async def patch(self, base: str | None, tree: str, within: float | None = None) -> bytes:
        """From commit ``base``, or from nothing, to ``tree``. A large file is left out after ``within`` seconds."""
        until, left_out = _after(within), LeftOut()
        git = await self._git.at_top()
        base = base or await git.text("hash-object", "-t", "tree", os.devnull)

        async def diff(*paths: str) -> bytes:
            output, _ = await git.run("diff-tree", "--patch", "--binary", base, tree, "--", *paths)
            return output

        large = await _large_changes(git, base, tree)
        parts = [await diff(":/", *(f":(exclude,literal){path}" for path in large))]
        try:
            async with asyncio.timeout_at(until):
                while large:
                    parts.append(await diff(f":(literal){large[0]}"))
                    del large[0]
        except TimeoutError:
            left_out.add(changes.NO_TIME, large)
        self._patch_notes = left_out.notes("the patch")
        return b"".join(parts)

    def _paths(self, top: Path) -> list[str]:
        """The whole repository but for our own files, as pathspecs."""
        inside = [path.resolve() for path in self._ours if top.resolve() in path.resolve().parents]
        return [":/", *(f":(top,exclude,literal){path.relative_to(top.resolve())}" for path in inside)]


async def drop_snapshot(folder: Path, ref: str) -> bool:
    """Delete a snapshot's ref. Return false if it, or the repository, is gone already."""
    git = Git(folder)
    if not ref.startswith(_REFS) or await git.commit_of(ref) is None:
        return False
    await git.run("update-ref", "--no-deref", "-d", ref)
    return True


async def _add(git: Git, objects: Path, batch: list[Change], left_out: LeftOut) -> list[list[Change]]:
    """Add a batch to the index. If git refuses it, return its halves to be tried apart."""
    paths = [change.path for change in batch]
    try:
        with quarantine(objects) as aside:
            options = ("-z", "--add", "--remove", "--replace", "--stdin")
            await git.using(aside).run("update-index", *options, stdin=joined(paths))
    except GitError as error:
        if len(batch) > 1:
            return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        left_out.add(changes.UNREADABLE if "Permission denied" in str(error) else str(error), paths)
    return []


async def _large_changes(git: Git, base: str, tree: str) -> list[str]:
    """The changed files that are large on either side, smallest first."""
    fields = split(await git.text("diff-tree", "-r", "-z", base, tree))
    blobs = [(blob, path) for head, path in zip(fields[::2], fields[1::2], strict=True) for blob in head.split()[2:4]]
    asked = "".join(f"{blob}\n" for blob, _ in blobs).encode()
    answers = (await git.text("cat-file", "--batch-check=%(objectsize)", stdin=asked)).splitlines()
    sized = sorted((int(size), path) for size, (_, path) in zip(answers, blobs, strict=True) if size.isdigit())
    return list(dict.fromkeys(path for size, path in sized if size > LARGE))


def _after(seconds: float | None) -> float | None:
    return None if seconds is None else asyncio.get_running_loop().time() + seconds
