"""Runs the user's own shell commands: the check of ``--until``, and ``--setup``."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tideover.budgets import KIB, LINGER, format_duration
from tideover.deadline import race
from tideover.errors import TideoverError
from tideover.process.spawn import capture
from tideover.process.supervised import SupervisedProcess
from tideover.run.shell import simple_commands

OUTPUT_KEPT = 8 * KIB
_READ_SIZE = 64 * KIB
_COLOURS_AND_CONTROLS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)
_TIME = re.compile(
    r"(tomorrow )?(\d\d?([:.]\d\d){0,2} ?([ap]\.?m\.?)?|noon|midnight|morning)|tomorrow"
    r"|\d{4}-\d\d-\d\d([ T][\d:Z+-]+)?",
    re.IGNORECASE,
)
_LEAVE_THE_PATH_ALONE = {"cd", "set", "echo", "true", ":"}


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    problem: str
    """Goes on from "the check": for example, "exited with status 2". Empty after a pass."""
    output: str
    """The end of what it printed, without colours or control characters."""


async def run_command(
    command: str, start: Callable[[list[str]], Awaitable[SupervisedProcess]], timeout: float
) -> CheckResult:
    """When this returns or is cancelled, every process that the command started is gone."""
    shell = await start(["/bin/sh", "-c", 'exec /bin/sh -c "$0" </dev/null 2>&1', command])
    tail = b""

    async def read() -> None:
        nonlocal tail
        assert shell.process.stdout is not None
        while chunk := await shell.process.stdout.read(_READ_SIZE):
            tail = (tail + chunk)[-OUTPUT_KEPT:]
        await shell.process.wait()

    async def exited() -> None:
        """A process that could not be ended may keep the pipe open."""
        while shell.process.returncode is None:
            await asyncio.sleep(LINGER)
        await asyncio.sleep(LINGER)

    try:
        await race(read(), exited(), asyncio.sleep(timeout))
        in_time = shell.process.returncode is not None
    finally:
        status = await _end(shell)
    problem = f"exited with status {status}" if status else ""
    if not in_time:
        problem = f"did not finish within tool_timeout ({format_duration(timeout)})"
    return CheckResult(not problem, problem, _COLOURS_AND_CONTROLS.sub("", tail.decode(errors="replace")).rstrip())


async def _end(shell: SupervisedProcess) -> int:
    """A cancellation waits for the end, since the caller may go on to change files that the command writes."""
    ending = asyncio.ensure_future(shell.end())
    try:
        return await asyncio.shield(ending)
    finally:
        await ending


def refuse_a_time(command: str) -> None:
    if _TIME.fullmatch(command.strip()):
        raise TideoverError(
            f"--until takes a command that must pass, and {command.strip()!r} is a time. "
            "To end the run by then, use --deadline, as in `--deadline 07:00`"
        )


async def vet(command: str, directory: Path, env: Mapping[str, str]) -> None:
    """Refuse a check whose first program the shell cannot find. The check itself is not run.

    A path is let through, since the agent may be meant to write it. So is all that an earlier step could provide.
    """
    refuse_a_time(command)
    program = _first_program(command, relative_path=not all(map(os.path.isabs, os.get_exec_path(env))))
    if program is None:
        return
    if (await capture(["/bin/sh", "-c", 'command -v "$0"', program], env=env, directory=directory)).status == 0:
        return
    fix = "Install it, activate its environment, or give its path"
    if re.fullmatch(r"([\d.]+[smhd])+", program):
        fix = f"--until takes a command that must pass. To limit the run's time, use `--lease {program}`"
    elif program == "source":
        fix = "The check is run by /bin/sh, which spells it `.`"
    elif (directory / program).is_file():
        fix = f"For the file in this folder, write ./{program}"
    raise TideoverError(f"the check could never pass: the shell cannot find {program!r}. {fix}")


def _first_program(command: str, *, relative_path: bool) -> str | None:
    """``None`` unless the command surely needs this name to be found."""
    if re.search(r"\|\||PATH=|=\$\(|=`|\(\s*\)|<<|\b(if|while|until|for|case)\b|!", command):
        return None
    for step in simple_commands(command):
        program = step.words[0]
        if program not in _LEAVE_THE_PATH_ALONE or (program == "cd" and relative_path):
            return program if re.fullmatch(r"\w[\w.+:-]*", program) else None
    return None
