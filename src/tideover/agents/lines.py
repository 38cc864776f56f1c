"""Reads an agent's output by lines, from a pipe or from a file that it is still writing."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from tideover.budgets import KIB, MIB
from tideover.errors import TideoverError
from tideover.wires.payloads import Json, load, obj

MAX_LINE = 64 * MIB
_CHUNK = 256 * KIB


async def lines(stream: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """One line can hold a whole conversation. One over ``MAX_LINE`` raises ``TideoverError``."""
    pending = bytearray()
    while chunk := await stream.read(_CHUNK):
        first, *others = chunk.split(b"\n")
        if len(pending) + len(first) > MAX_LINE:
            raise TideoverError(f"it printed a line of more than {MAX_LINE // MIB} MiB")
        pending += first
        for piece in others:
            yield bytes(pending)
            pending = bytearray(piece)
    if pending:
        yield bytes(pending)


def records(data: bytes) -> list[Json]:
    """The objects in JSON Lines. A kill can tear a line, which is left out."""
    return [record for line in data.split(b"\n") if (record := obj(load(line)))]


class SessionFile:
    """Follows what an agent adds to its session's file. ``find`` gives the file of a session, once it has one."""

    def __init__(self, find: Callable[[str], Path | None], session: str | None) -> None:
        self._find = find
        self.session = session
        self.path = find(session) if session else None
        self._offset = self.path.stat().st_size if self.path else 0

    def new_records(self) -> list[Json]:
        with contextlib.suppress(OSError):
            self.path = self.path or (self._find(self.session) if self.session else None)
            if self.path is not None:
                with self.path.open("rb") as file:
                    file.seek(self._offset)
                    whole, end, _ = file.read().rpartition(b"\n")
                self._offset += len(whole) + len(end)
                return records(whole)
        return []
