"""The one way to start a process.

A child gets a session of its own, so the terminal's Ctrl-C does not reach it, and all that it starts can be ended
with it. A command that cannot be started raises ``OSError``.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import NamedTuple

from tideover.budgets import KILL_WAIT, MILLISECOND

__all__ = ["DEVNULL", "PIPE", "STDOUT", "Child", "Completed", "capture", "end", "on_a_pipe", "spawn", "start"]

Child = asyncio.subprocess.Process
Command = Sequence[str | Path]

_EXIT_POLL = 2 * MILLISECOND
_GRACE = 100 * MILLISECOND  # between SIGTERM, on which git removes its lock files, and SIGKILL
_LINE_LIMIT = 65536


class Completed(NamedTuple):
    status: int
    """Negative after a signal."""
    out: bytes
    err: bytes


async def capture(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    directory: Path | None = None,
    stdin: bytes = b"",
    merge_stderr: bool = False,
) -> Completed:
    """Run a command to its end. Cancelling this ends it and its process group."""
    # A checkpoint runs git a dozen times in the last seconds of a run. On a busy machine, uvloop's fork takes five
    # times as long as Popen. With files in place of pipes, there is nothing to do but wait for the exit.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        given.write(stdin)
        given.seek(0)
        errors = out if merge_stderr else err
        child = subprocess.Popen(
            command, cwd=directory, env=env, stdin=given, stdout=out, stderr=errors, start_new_session=True
        )
        try:
            await asyncio.sleep(0)  # a time limit that has passed must strike, even if the command was quick
            await _exit(child.poll, None)
        finally:
            await end(child)
        out.seek(0)
        err.seek(0)
        return Completed(child.returncode, out.read(), err.read())


@contextlib.asynccontextmanager
async def spawn(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    directory: Path | None = None,
    stdin: int | None = DEVNULL,
    stdout: int | None = DEVNULL,
    stderr: int | None = DEVNULL,
    limit: int = _LINE_LIMIT,
    grace: float = _GRACE,
) -> AsyncIterator[Child]:
    """Run a command for the length of the block. Its process group then gets SIGTERM, and after ``grace`` SIGKILL."""
    child = await start(command, env=env, directory=directory, stdin=stdin, stdout=stdout, stderr=stderr, limit=limit)
    try:
        yield child
    finally:
        try:
            await _end_group(child.pid, lambda: child.returncode, grace)
        finally:
            # Pipes that were not read to their end would stay open, and asyncio has no public way to close them.
            child._transport.close()  # type: ignore[attr-defined]


async def start(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    directory: Path | None = None,
    stdin: int | None = DEVNULL,
    stdout: int | None = DEVNULL,
    stderr: int | None = DEVNULL,
    limit: int = _LINE_LIMIT,
    pass_fds: Sequence[int] = (),
    own_session: bool = True,
) -> Child:
    """For an owner that ends and awaits the child itself. A stream that is ``None`` is shared with us."""
    return await asyncio.create_subprocess_exec(
        *command,
        env=None if env is None else dict(env),
        cwd=directory,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        limit=limit,
        pass_fds=pass_fds,
        start_new_session=own_session,
    )


def on_a_pipe(
    command: Command, *, env: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
) -> tuple[subprocess.Popen[bytes], int]:
    """Start a silent side process that may outlive us, and return it with a pipe to its standard input.

    It sees that pipe end however we die. It works in ``/``, which cannot vanish and holds no disk.
    """
    far, near = os.pipe()
    try:
        child = subprocess.Popen(
            command,
            cwd="/",
            env=env,
            stdin=far,
            stdout=DEVNULL,
            stderr=DEVNULL,
            pass_fds=pass_fds,
            start_new_session=True,
        )
    except BaseException:
        os.close(near)
        raise
    finally:
        os.close(far)
    return child, near


async def end(child: subprocess.Popen[bytes]) -> None:
    await _end_group(child.pid, child.poll, _GRACE)


async def _exit(status: Callable[[], int | None], within: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(within):
            while status() is None:
                await asyncio.sleep(_EXIT_POLL)


async def _end_group(leader: int, status: Callable[[], int | None], grace: float) -> None:
    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, number)

    send(signal.SIGTERM)
    try:
        await _exit(status, grace)
    finally:
        send(signal.SIGKILL)
        await _exit(status, KILL_WAIT)
