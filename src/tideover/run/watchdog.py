"""Tells when an agent has been silent for too long, or a tool has outlived its time. No I/O."""

import math

from tideover.agents import events
from tideover.budgets import HOUR, SECOND, Budgets
from tideover.run.terms import Traits

_START = 30 * SECOND
"""At least, for an agent to start. It says nothing meanwhile."""
_BEHIND_PROXY = 10 * SECOND
"""At least, between two calls at the proxy, of which we hear a moment late."""
_OWN_LIMIT = 5 * SECOND
"""For an agent to end a command that has reached the limit which the agent keeps itself."""


class Watchdog:
    """Silence is no event, no tool at work, and no call open at the proxy.

    Its bound doubles each time that it is reached, so that a slow thinker finishes. After a whole turn, it falls back
    to twice the longest silence that has ended well.
    """

    def __init__(self, budgets: Budgets, traits: Traits) -> None:
        least = min(budgets.hedge_after, budgets.upstream_idle) if traits.reports_deltas else budgets.upstream_idle
        self.bound = self._least = least if traits.direct else max(least, _BEHIND_PROXY)
        self.tools: dict[str, float] = {}
        """The limit of each tool at work."""
        self._commands: set[str] = set()
        self._most = max(self._least, budgets.progress_idle)
        self._default, self._longest_tool = budgets.tool_timeout, max(budgets.tool_timeout, HOUR)
        self._grace = _OWN_LIMIT if traits.limits_commands else 0
        self._heard_at = self._quiet = self._longest_silence = 0.0

    @property
    def due_at(self) -> float:
        """The calls of one turn may run one after another, so each adds its limit to the others'."""
        allowed = math.fsum(self.tools.values()) + self._grace if self.tools else max(self.bound, self._quiet)
        return self._heard_at + allowed

    @property
    def runs_a_command(self) -> bool:
        return not self._commands.isdisjoint(self.tools)

    def silent_for(self, now: float) -> float:
        return now - self._heard_at

    def launched(self, now: float) -> None:
        self.tools.clear()
        self._heard_at, self._quiet = now, _START

    def busy(self, now: float) -> None:
        """Something else shows that the agent is at work."""
        self._heard_at = now

    def heard(self, event: events.AgentEvent, now: float) -> None:
        if not self.tools and not self._quiet:
            self._longest_silence = max(self._longest_silence, now - self._heard_at)
        match event:
            case events.Alive(quiet):
                self._quiet = quiet
            case events.Retried(wait=wait):
                self._quiet = wait + self.bound
            case events.SessionOpened() | events.Streamed():
                self._quiet = 0
            case events.TurnEnded():
                self.tools.clear()  # what is still running is in the background
                self.bound = max(self._least, min(self.bound, 2 * self._longest_silence))
            case events.ToolStarted(id, is_command=is_command, timeout=asked):
                self._commands = (self._commands & self.tools.keys()) | ({id} if is_command else set())
                self.tools[id] = min(asked or (self._default if is_command else math.inf), self._longest_tool)
            case events.ToolEnded(id):
                self.tools.pop(id, None)
                self._quiet = 0
            case _:
                return
        self._heard_at = now

    def fired(self) -> None:
        self.bound = min(2 * self.bound, self._most)
