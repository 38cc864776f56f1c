"""The marks of one lease: the tools, waits and notes that progress and the timeline show."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator

from tideover.budgets import SYNC
from tideover.records import Mark, MarkKind


class Timeline:
    """Collects marks until the lease's client takes them, to show them and to send them to the ledger."""

    def __init__(self, skew: float) -> None:
        """``skew`` is how far the proxy's clock is ahead of ours. Marks go by its clock, as attempts do."""
        self.unsent: dict[str, Mark] = {}
        self.added = asyncio.Event()
        self._skew = skew
        self._unshown: list[Mark] = []
        self._open: dict[str, Mark] = {}

    def now(self) -> float:
        return time.time() + self._skew

    def add(self, kind: MarkKind, label: str, seconds: float | None = 0) -> Mark:
        now = self.now()
        ended_at = None if seconds is None else now + seconds
        # Ids that grow go to the end of the ledger's index. Random ones would each rewrite another page of it.
        mark = Mark(
            id=f"{time.time_ns():016x}{secrets.token_hex(8)}", kind=kind, label=label, started_at=now, ended_at=ended_at
        )
        self._unshown.append(mark)
        self.unsent[mark.id] = mark
        self.added.set()
        return mark

    def begin(self, key: str, kind: MarkKind, label: str, planned: float | None = None) -> None:
        """Begin a mark that lasts until ``end`` is called, which corrects any ``planned`` length."""
        self.end(key)
        self._open[key] = self.add(kind, label, planned)

    def end(self, key: str) -> None:
        if (mark := self._open.pop(key, None)) is not None:
            mark.ended_at = max(self.now(), mark.started_at)  # the clock may have been set back
            self.unsent[mark.id] = mark

    def end_all(self) -> None:
        for key in list(self._open):
            self.end(key)

    def take_unshown(self, *, hold_tools_after: float) -> list[Mark]:
        """The proxy books a turn a moment late. A tool or check that began since then is shown after its turn."""
        since = max(hold_tools_after, self.now() - SYNC)
        kinds = {mark.kind for mark in self._unshown}
        can_wait = kinds <= {"tool", "check", "note"} and kinds != {"note"}  # a check's result is a note
        if can_wait and all(since < mark.started_at <= self.now() for mark in self._unshown):
            return []
        taken, self._unshown = self._unshown, []
        return taken

    @contextlib.contextmanager
    def during(self, kind: MarkKind, label: str, planned: float | None = None) -> Iterator[None]:
        self.begin(kind, kind, label, planned)
        try:
            yield
        finally:
            self.end(kind)
