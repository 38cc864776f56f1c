"""Tells when a model repeats itself to no effect. No I/O.

A loop is the same call, or a cycle of up to three, with the same results and no file changed. Repeats that take a
second or more are waiting, such as for a build, and are a loop only once they have gone on for long.
"""

from collections import deque
from enum import Enum, auto
from typing import NamedTuple

from tideover.agents.events import ToolEnded, ToolStarted
from tideover.budgets import MINUTE, SECOND

LONGEST_CYCLE = 3
TELL_AT, GIVE_UP_AT = 4, 12
_WAITING_TAKES = SECOND
_LONGEST_WAITING = 30 * MINUTE


class Finding(Enum):
    REPEATS = auto()
    """It is time to tell the model."""
    GOES_ON = auto()
    """Telling it did not help."""


class _Call(NamedTuple):
    label: str
    digest: tuple[str, str]
    began_at: float
    took: float


class _Cycle:
    """The latest calls that each equal the one ``length`` places before."""

    def __init__(self, length: int) -> None:
        self.length, self.calls, self.began_at, self.quickest = length, 0, 0.0, float("inf")

    @property
    def repeats(self) -> int:
        return self.calls // self.length

    def add(self, latest: list[_Call]) -> None:
        turn = latest[-self.length :]
        if len(latest) > self.length and latest[-1].digest == latest[-1 - self.length].digest:
            self.calls += 1
        else:
            self.calls, self.began_at, self.quickest = len(turn), turn[0].began_at, float("inf")
        self.quickest = min(self.quickest, sum(call.took for call in turn))


class LoopDetector:
    def __init__(self) -> None:
        self._started: dict[str, tuple[ToolStarted, float]] = {}
        self._count = 0
        self._looking_since: int | None = None
        self._files: tuple[str | None, int] | None = None
        """The fingerprint, and how many calls had ended when it was first seen."""
        self.reset()

    def reset(self) -> None:
        self._latest: deque[_Call] = deque(maxlen=LONGEST_CYCLE + 1)
        self._cycles = [_Cycle(length) for length in range(1, LONGEST_CYCLE + 1)]
        self._nothing_changes = False
        self._told_at: int | None = None

    @property
    def repeats(self) -> int:
        return self._cycle.repeats

    @property
    def is_unsure(self) -> bool:
        """Whether a look is under way that may show a loop."""
        return self._looking_since is not None and self.repeats >= TELL_AT - 1 and not self._nothing_changes

    @property
    def is_at_last_call(self) -> bool:
        """Whether one more call that repeats shows that telling the model did not help."""
        cycle = self._cycle
        return self._told_at is not None and cycle.calls + 1 >= (self._told_at + GIVE_UP_AT - TELL_AT) * cycle.length

    @property
    def label(self) -> str:
        return "; ".join(call.label for call in list(self._latest)[-self._cycle.length :])

    @property
    def _cycle(self) -> _Cycle:
        return max(self._cycles, key=lambda cycle: cycle.repeats)

    def started(self, tool: ToolStarted, now: float) -> None:
        self._started[tool.id] = tool, now

    def ended(self, result: ToolEnded, now: float) -> bool:
        """Return whether it is time to look at the files."""
        if result.id not in self._started:
            return False
        tool, began_at = self._started.pop(result.id)
        self._count += 1
        self._latest.append(_Call(tool.label, (tool.call, result.result), began_at, now - began_at))
        for cycle in self._cycles:
            cycle.add(list(self._latest))
        if self.repeats <= 1:
            self._nothing_changes, self._told_at, self._files = False, None, None
        if self.repeats <= 1 or self._looking_since is not None:
            return False
        self._looking_since = self._count
        return True

    def saw(self, files: str | None) -> None:
        """A look takes time, so two equal ones count only if a whole cycle ran between them."""
        since, self._looking_since = self._looking_since or 0, None
        if files is None or (self._files is not None and files != self._files[0]):
            self.reset()
            self._files = None
        elif self._files is None:
            self._files = files, self._count
        elif since > self._files[1] + self._cycle.length:
            self._nothing_changes = True

    def finding(self, now: float) -> Finding | None:
        cycle = self._cycle
        waiting = cycle.quickest >= _WAITING_TAKES
        if not self._nothing_changes or (waiting and now - cycle.began_at < _LONGEST_WAITING):
            return None
        if self._told_at is None and cycle.repeats >= TELL_AT:
            self._told_at = cycle.repeats if waiting or cycle.repeats >= GIVE_UP_AT else TELL_AT
            return Finding.REPEATS
        if self._told_at is not None and cycle.repeats >= self._told_at + GIVE_UP_AT - TELL_AT:
            return Finding.GOES_ON
        return None
