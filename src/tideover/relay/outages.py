"""Keeps a provider's outage from becoming a stampede.

A provider and model are down once three callers are failing there and none has been answered since.
Then callers queue, new ones too, behind its ``Retry-After`` and a single probe, and all go on when it answers.
One caller's bad request must hold up nobody. So it takes three, the failures of one lease bind that lease alone,
and a caller that has not failed yet is the first choice for the probe.
"""

import asyncio
from dataclasses import dataclass, field

from tideover.budgets import PROBE_GAP, PROBE_PATIENCE, PROBE_YIELD

Key = tuple[str, str]
_CALLERS = 3


@dataclass(slots=True)
class Outage:
    failing: set["Caller"] = field(default_factory=set)
    retry_at: float = 0
    probe_at: float = 0
    recovered: bool = False

    @property
    def down(self) -> bool:
        return len(self.failing) >= _CALLERS

    def binds(self, lease: str) -> bool:
        one = next(iter(self.failing)).lease if self.down else None
        return one is not None and (one == lease or any(caller.lease != one for caller in self.failing))


class Caller:
    """One call's place among the outages of its replica."""

    __slots__ = ("_accepted", "_hurried", "_key", "_loop", "_outage", "_outages", "lease")

    def __init__(self, outages: dict[Key, Outage], lease: str) -> None:
        self.lease = lease
        self._outages = outages
        self._loop = asyncio.get_running_loop()
        self._key: Key = ("", "")
        self._outage: Outage | None = None
        self._accepted: asyncio.TimerHandle | None = None
        self._hurried = False

    def is_down(self, key: Key) -> bool:
        return key in self._outages and self._outages[key].binds(self.lease)

    async def wait(self, key: Key, wait: float, floor: float, left: float) -> None:
        """Wait out the ladder and any outage. A recovery cuts the wait short, but never under ``floor``."""
        if key != self._key:
            self.leave()
            self._key = key
        start = now = self._loop.time()
        while True:
            # Only once, or a request that always fails would be hurried by every other's success.
            if self._outage is not None and self._outage.recovered and not self._hurried:
                wait, self._hurried = floor, True
            go_at = start + wait
            outage = self._outages.get(key)
            queued = outage is not None and outage.binds(self.lease) and outage.retry_at < start + left
            if outage is not None and queued:
                go_at = max(go_at, max(outage.retry_at, outage.probe_at) + PROBE_YIELD * (self in outage.failing))
            if now >= go_at:
                if outage is not None and queued:
                    outage.probe_at = now + PROBE_PATIENCE
                return
            nap = min(go_at - now, PROBE_GAP)
            await asyncio.sleep(nap)
            now = max(self._loop.time(), go_at if nap < PROBE_GAP else now)

    def accepted(self) -> None:
        """Status 200 came. It counts as an answer unless an in-band error follows at once."""
        if self.is_down(self._key):
            self._accepted = self._loop.call_later(PROBE_GAP, self.answered)

    def answered(self) -> None:
        self._cancel_acceptance()
        if (outage := self._outages.pop(self._key, None)) is not None:
            outage.recovered = outage.down

    def failed(self, retry_after: float | None) -> None:
        self._cancel_acceptance()
        outage = self._outage = self._outages.setdefault(self._key, Outage())
        outage.failing.add(self)
        now = self._loop.time()
        outage.retry_at = max(outage.retry_at, now + (retry_after or 0))
        outage.probe_at = now + PROBE_GAP

    def leave(self) -> None:
        self._cancel_acceptance()
        outage, self._outage = self._outage, None
        if outage is not None:
            outage.failing.discard(self)
            if not outage.failing and self._outages.get(self._key) is outage:
                del self._outages[self._key]

    def _cancel_acceptance(self) -> None:
        if self._accepted is not None:
            self._accepted.cancel()
            self._accepted = None
