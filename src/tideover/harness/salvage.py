"""Snapshots a working tree through an index of its own, so that no branch, index or file is touched."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

_SETTINGS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false", "core.safecrlf=false")
_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "tideover"), ("EMAIL", "tideover@localhost"))
}


class GitError(Exception):
    """Says why there is no snapshot."""


class Workspace:
    """The folder that an agent works in. ``ours`` are paths that we write to, which are not its work."""

    def __init__(self, directory: Path, ours: Sequence[Path] = ()) -> None:
        self.directory = directory
        self._ours = ours

    async def head(self) -> str | None:
        try:
            return await self._text("rev-parse", "--verify", "--quiet", "HEAD")
        except GitError:
            return None

    async def snapshot(self) -> str:
        """Return a tree of every file that is not ignored."""
        top = Path(await self._text("rev-parse", "--show-toplevel"))
        index = self.directory / await self._text("rev-parse", "--git-path", "index")
        inside = [path.resolve() for path in self._ours if top.resolve() in path.resolve().parents]
        left_out = [f":(top,exclude,literal){path.relative_to(top.resolve())}" for path in inside]
        with tempfile.TemporaryDirectory() as scratch:
            env = {"GIT_INDEX_FILE": f"{scratch}/index"}
            if index.exists():
                shutil.copy2(index, env["GIT_INDEX_FILE"])  # it knows which files are unchanged
            # Status 1 is a file that cannot be read, which must not cost us the rest.
            await self._git("add", "--all", "--ignore-errors", "--", ":/", *left_out, env=env, fine=(0, 1))
            return await self._text("write-tree", env=env)

    async def keep(self, tree: str, run_id: str) -> str:
        """Commit ``tree`` on top of HEAD, and return the ref that holds it."""
        head, ref = await self.head(), f"refs/tideover/{run_id}"
        parent = ["-p", head] if head else []
        commit = await self._text("commit-tree", "--no-gpg-sign", *parent, "-m", f"Work of tideover run {run_id}", tree)
        await self._git("update-ref", "--create-reflog", ref, commit)
        return ref

    async def patch(self, base: str | None, tree: str) -> bytes:
        """From commit ``base``, or from nothing, to ``tree``."""
        base = base or await self._text("hash-object", "-t", "tree", os.devnull)
        return await self._git("diff-tree", "--patch", "--binary", base, tree)

    async def _text(self, *arguments: str, env: dict[str, str] | None = None) -> str:
        return os.fsdecode(await self._git(*arguments, env=env)).removesuffix("\n")

    async def _git(self, *arguments: str, env: dict[str, str] | None = None, fine: tuple[int, ...] = (0,)) -> bytes:
        try:
            process = await asyncio.create_subprocess_exec(
                "git",
                *(word for setting in _SETTINGS for word in ("-c", setting)),
                *arguments,
                cwd=self.directory,
                env={**os.environ, **_IDENTITY, "LC_ALL": "C", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # a second Ctrl-C must not reach it
            )
        except OSError:
            raise GitError("git is not installed" if self.directory.exists() else "the folder is gone") from None
        try:
            output, errors = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode not in fine:
            said = errors.decode(errors="replace").strip().partition("\n")[0]
            raise GitError("this is not a git repository" if "not a git repository" in said else f"git said: {said}")
        return output
