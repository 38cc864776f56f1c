"""What the machine knows of its run from the start, and which of its agents is next. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

from tideover.budgets import Budgets
from tideover.run.diagnosis import LONG_WAIT
from tideover.run.events import Now
from tideover.run.remedies import NEED_A_CHANGE, Trouble
from tideover.run.spec import RunSpec
from tideover.run.state import RunState
from tideover.turn.ladder import UNTIMED_LIMIT_RUNGS


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    title: str
    direct: bool
    """Its calls bypass the proxy."""
    tags_calls: bool = False
    reports_deltas: bool = False
    limits_commands: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    spec: RunSpec
    agents: Mapping[str, Traits]
    """In the order in which the user listed them."""
    budgets: Budgets
    write_up: float
    """The seconds between the end of the work and the deadline."""
    waits_for_limits: bool = True
    """If not, a usage limit that no other agent gets past ends the run, and its caller does the waiting."""

    def next_agent(self, state: RunState, now: Now) -> str | None:
        """The first of the other agents that is free, or else the one whose limit is reset first."""
        others = (name for name in self.agents if name != state.agent and name not in state.tried.agents_out)
        return min(others, key=lambda name: max(state.limits.get(name, 0), now.unix), default=None)

    def successor(self, state: RunState, now: Now, trouble: Trouble) -> str | None:
        """Who takes over after this trouble. A run that is stuck ends as such, and not on another agent's limit."""
        other = self.next_agent(state, now)
        patience = now.left if self.waits_for_limits else 0
        if other and trouble in NEED_A_CHANGE and state.limits.get(other, 0) - now.unix > patience:
            return None
        return other

    def stand_in(self, state: RunState, now: Now, reset_in: float | None) -> str | None:
        """Who takes over from an agent that has reached a usage limit. A short wait is better than a new session."""
        other = self.next_agent(state, now)
        if other is None or (reset_in is not None and reset_in <= min(LONG_WAIT, now.left)):
            return None
        return other if state.limits.get(other, 0) < now.unix + self.pause_for(reset_in) else None

    def pause_for(self, reset_in: float | None) -> float:
        return UNTIMED_LIMIT_RUNGS * self.budgets.ladder[-1] if reset_in is None else reset_in
