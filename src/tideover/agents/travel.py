"""Takes an agent's session to another home and working folder. It needs no lease and no running agent."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from tideover.agents.driver import Place
from tideover.agents.lines import records
from tideover.agents.registry import AGENTS
from tideover.budgets import MIB
from tideover.errors import TideoverError
from tideover.files import write_atomic
from tideover.providers import redaction

MAX_SESSION = 256 * MIB


async def pack(
    agent: str, session: str, *, folder: Path, directory: Path, into: Path, secrets: Sequence[str] = ()
) -> bool:
    """Write a session to the folder ``into``, with ``secrets`` blanked. The agent may be at work.

    ``folder`` and ``directory`` are as in ``Setup``.
    """
    with contextlib.suppress(OSError, TideoverError):
        data = await AGENTS[agent].driver.export(Place(os.environ, folder, directory), session)
        if 0 < len(data) <= MAX_SESSION:
            data = redaction.without([secret.encode(errors="replace") for secret in secrets], data)
            into.mkdir(parents=True, exist_ok=True)
            await asyncio.to_thread(write_atomic, into / f"{agent}.jsonl", data)
            return True
    return False


async def unpack(agent: str, source: Path, *, folder: Path, directory: Path) -> str | None:
    """Install what ``pack`` wrote as a new session, and return its id. ``source`` may hold anything."""
    file = source / f"{agent}.jsonl"
    with contextlib.suppress(OSError, TideoverError):
        if file.is_file() and not file.is_symlink() and file.stat().st_size <= MAX_SESSION:
            found = await asyncio.to_thread(lambda: records(file.read_bytes()))
            return await AGENTS[agent].driver.install(Place(os.environ, folder, directory), found) if found else None
    return None
