"""Runs git without the user's hooks, so that it can be cancelled at once and leaves nothing behind."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tideover.budgets import MILLISECOND

_SETTINGS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false", "core.safecrlf=false")
_EXIT_POLL = 2 * MILLISECOND
_EXIT_WAIT = 100 * MILLISECOND  # after each of SIGTERM, on which git removes its lock files, and SIGKILL

OUR_IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "tideover"), ("EMAIL", "tideover@localhost"))
}


class GitError(Exception):
    """Says what git could not do, in words that can follow a colon."""


@dataclass(frozen=True)
class Git:
    """Git in one folder, with more variables and ``-c`` settings if need be."""

    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)
    settings: tuple[str, ...] = ()

    def using(self, env: Mapping[str, str]) -> "Git":
        return Git(self.folder, {**self.env, **env}, self.settings)

    async def at_top(self) -> "Git":
        return Git(Path(await self.text("rev-parse", "--show-toplevel")), self.env, self.settings)

    async def without_filters(self) -> "Git":
        """Git may run a clean filter whenever it reads or writes an index, and a filter can take any time."""
        keys = await self.answer("config", "--name-only", "--get-regexp", r"^filter\..*\.(clean|process)$") or ""
        names = {key.rpartition(".")[0] for key in keys.splitlines()}
        off = (f"{name}.{setting}" for name in names for setting in ("clean=", "process=", "required=false"))
        return Git(self.folder, self.env, (*self.settings, *off))

    async def path(self, name: str) -> Path:
        """Where the repository keeps ``name``, such as ``index``."""
        return self.folder / await self.text("rev-parse", "--git-path", name)

    async def commit_of(self, name: str) -> str | None:
        return await self.answer("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")

    async def answer(self, *arguments: str) -> str | None:
        """The output of a command that says no by failing."""
        try:
            return await self.text(*arguments)
        except GitError:
            return None

    async def text(self, *arguments: str, stdin: bytes = b"") -> str:
        output, _ = await self.run(*arguments, stdin=stdin)
        return os.fsdecode(output).removesuffix("\n")

    async def run(self, *arguments: str, stdin: bytes = b"") -> tuple[bytes, bytes]:
        """Return the output and the warnings. Cancelling this ends git and the filters that it started."""
        # A snapshot runs git a dozen times in the last seconds of a run. On a busy machine, uvloop's fork takes five
        # times as long as Popen. With files in place of pipes, there is nothing to do but wait for the exit.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            given.write(stdin)
            given.seek(0)
            settings = [word for setting in (*_SETTINGS, *self.settings) for word in ("-c", setting)]
            try:
                process = subprocess.Popen(
                    ["git", *settings, *arguments],
                    cwd=self.folder,
                    env={**os.environ, "LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0", **self.env},
                    stdin=given,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,  # a second Ctrl-C must not reach it
                )
            except OSError:
                raise GitError("git is not installed" if self.folder.exists() else "the folder is gone") from None
            try:
                await _exit_of(process)
            except BaseException:
                await _end_group(process)
                raise
            out.seek(0)
            err.seek(0)
            output, errors = out.read(), err.read()
        if process.returncode:
            lines = errors.decode(errors="replace").strip().splitlines()
            said = next((line for line in lines if line.startswith(("error:", "fatal:"))), "".join(lines[:1]))
            raise GitError("this is not a git repository" if "not a git repository" in said else f"git said: {said}")
        return output, errors


@contextlib.contextmanager
def quarantine(objects: Path) -> Iterator[dict[str, str]]:
    """Variables under which git writes new objects aside. They move into ``objects`` only if the block succeeds."""
    # If we are killed, git's own gc removes a folder whose name begins so.
    aside = Path(tempfile.mkdtemp(prefix="tmp_objdir-tideover-", dir=objects))
    try:
        (aside / "info").mkdir()
        (aside / "info/alternates").write_text("..\n")
        yield {"GIT_OBJECT_DIRECTORY": str(aside)}
        shutil.rmtree(aside / "info")
        for file in sorted(aside.glob("*/*"), key=lambda file: file.suffix == ".idx"):  # a pack before its index
            target = objects / file.parent.name
            with contextlib.suppress(FileExistsError):
                target.mkdir()
                shutil.copymode(file.parent, target)  # a shared repository's folders are writable by its group
            file.replace(target / file.name)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


async def _exit_of(process: subprocess.Popen[bytes]) -> None:
    await asyncio.sleep(0)  # a time limit that has passed must strike, even if git was quick
    while process.poll() is None:
        await asyncio.sleep(_EXIT_POLL)


async def _end_group(process: subprocess.Popen[bytes]) -> None:
    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)

    async def exited() -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_WAIT):
                await _exit_of(process)

    send(signal.SIGTERM)
    try:
        await exited()
    finally:
        send(signal.SIGKILL)
    await exited()
