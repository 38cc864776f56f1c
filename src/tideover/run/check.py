"""``--until``: the command that must pass before a run is complete."""

import asyncio
import contextlib
import hashlib
import os
import re
import stat
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from tideover.budgets import KIB, MIB, format_duration
from tideover.process.supervised import SupervisedProcess
from tideover.records import Check, Stop
from tideover.run import notices
from tideover.run.files import MAX_SAVE
from tideover.run.timeline import Timeline
from tideover.verdicts import Cause, Outcome
from tideover.workspace.snapshot import GitError, Workspace

MAX_UNCHANGED_ROUNDS = 3
OUTPUT_KEPT = 8 * KIB
_READ_SIZE = 64 * KIB
_LARGEST_READ = 10 * MIB
_COLOURS_AND_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")


class Checker:
    """A round is the agent's work, and then one run of the command. ``rounds`` are those of earlier leases."""

    def __init__(
        self,
        command: str,
        start: Callable[[list[str]], Awaitable[SupervisedProcess]],
        workspace: Workspace,
        marks: Timeline,
        *,
        timeout: float,
        rounds: int = 0,
    ) -> None:
        self.result = Check(command, passed=False, rounds=rounds)
        self._command = command
        self._start = start
        self._workspace = workspace
        self._marks = marks
        self._timeout = timeout
        self._began = time.time()
        self._files: str | None = None
        self._unchanged_rounds = 0

    async def begin_round(self) -> None:
        """Note the state of the files. What the command itself writes is then not taken for the agent's work."""
        self._files = await self._fingerprint()

    async def run(self) -> str | Stop | None:
        """``None`` if the check passed. Otherwise what to tell the agent, or the reason to give up."""
        unchanged = await self._fingerprint() == self._files
        self._unchanged_rounds = self._unchanged_rounds + 1 if unchanged else 0
        rounds = self.result.rounds + 1
        self.result = Check(self._command, passed=False, rounds=rounds)
        self._marks.begin("check", "check", self._command)
        status, output = await self._execute()
        self._marks.end("check")
        if status == 0:
            self.result = Check(self._command, passed=True, rounds=rounds)
            self._marks.add("note", f"the check passed in round {rounds}")
            return None
        problem = f"exited with status {status}"
        if status is None:
            problem = f"did not finish within tool_timeout ({format_duration(self._timeout)})"
        last_line = output.rpartition("\n")[2].strip()
        summary = f"{problem}: {last_line}" if last_line else problem
        self._marks.add("note", f"the check {summary}")
        if self._unchanged_rounds >= MAX_UNCHANGED_ROUNDS:
            message = f"The agent changed no file in {MAX_UNCHANGED_ROUNDS} rounds in a row, and the check {summary}"
            return Stop(Outcome.FAILED, Cause.AGENT_FAILED, message)
        await self.begin_round()
        return notices.check_failed(self._command, problem, output)

    async def _execute(self) -> tuple[int | None, str]:
        """The command's exit status, or ``None`` if it took too long, and the end of its output."""
        shell = await self._start(["/bin/sh", "-c", 'exec /bin/sh -c "$0" </dev/null 2>&1', self._command])
        assert shell.process.stdout is not None
        status, tail = None, b""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._timeout):
                    while chunk := await shell.process.stdout.read(_READ_SIZE):
                        tail = (tail + chunk)[-OUTPUT_KEPT:]
                    status = await shell.process.wait()
        finally:
            shell.stop()  # if we are cancelled, the closing waits for it
        await shell.end()
        return status, _COLOURS_AND_CONTROLS.sub("", tail.decode(errors="replace")).rstrip()

    async def _fingerprint(self) -> str:
        """A text that changes when a file does. In a git repository, ignored files do not count."""
        digest, workspace = hashlib.sha256(), self._workspace
        try:
            digest.update((await workspace.snapshot(within=MAX_SAVE)).encode())
            unseen = workspace.left_out  # such as the changes inside a submodule
        except (GitError, OSError):
            unseen = [workspace.directory]
        for paths in _files_by_folder(unseen):
            digest.update(await asyncio.to_thread(_describe, paths, self._began))
        return digest.hexdigest()


def _files_by_folder(roots: list[Path]) -> Iterator[list[Path]]:
    """Git's own folders are skipped, since reading a repository can change them."""
    yield roots
    for root in (root for root in roots if root.name != ".git"):
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = sorted(name for name in subfolders if name != ".git")
            yield [Path(folder, name) for name in sorted(names)]


def _describe(paths: list[Path], since: float) -> bytes:
    """Only files that were written ``since`` are read, so that a large folder costs little."""
    parts: list[object] = []
    for path in paths:
        with contextlib.suppress(OSError):
            info = path.lstat()
            if stat.S_ISREG(info.st_mode) and info.st_mtime >= since and info.st_size <= _LARGEST_READ:
                parts.append((path, info.st_mode, hashlib.sha256(path.read_bytes()).digest()))
            elif not stat.S_ISDIR(info.st_mode):
                parts.append((path, info.st_mode, info.st_size, info.st_mtime_ns))
    return ascii(parts).encode() if parts else b""
