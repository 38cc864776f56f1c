"""Counts what an agent reports on a direct route, where the proxy sees no call, and holds it to the caps. No I/O."""

from tideover.agents.events import Spent
from tideover.agents.spend import Spend
from tideover.lease_messages import LeaseStatus
from tideover.records import Reported, Stop, Usage
from tideover.verdicts import Cause, Outcome


class Meter:
    """The totals under one lease."""

    def __init__(self) -> None:
        self.turns = self.retries = 0
        self.lost_seconds = 0.0
        self._spend = Spend()
        self._unpriced: str | None = None

    def spent(self, event: Spent, session: Spend) -> Spend:
        """``session`` is the session's total so far. Return its new total."""
        total = session.at_least(event.spend) if event.whole_session else session + event.spend
        self._spend += total - session
        if event.spend.input or event.spend.output:
            self._unpriced = None if event.spend.cost_usd else event.model or "its model"
        return total

    def reported(self) -> Reported | None:
        """An agent reports zero for what it does not know."""
        spend = self._spend
        usage = Usage(spend.input, spend.output, spend.cache_read, spend.cache_write)
        totals = Reported(
            turns=self.turns,
            retries=self.retries,
            lost_seconds=round(self.lost_seconds, 3),
            usage=usage if spend.input or spend.output else None,
            cost_usd=round(spend.cost_usd, 8) or None,
        )
        return None if totals == Reported() else totals

    def cap_reached(self, status: LeaseStatus) -> Stop | None:
        if status.turns_left is not None and self.turns >= status.turns_left:
            return Stop(Outcome.LIMIT_REACHED, Cause.LIMIT_REACHED, "The run has reached its cap of turns.")
        if status.cost_left is None:
            return None
        if self._spend.cost_usd >= status.cost_left:
            return Stop(Outcome.LIMIT_REACHED, Cause.LIMIT_REACHED, "The run has reached its cap of cost.")
        if self._unpriced is not None:
            problem = f"--max-cost cannot be kept, since the agent reports no cost and {self._unpriced} has no price"
            return Stop(Outcome.FAILED, Cause.LIMIT_REACHED, f"{problem}. Give it a price in the config file.")
        return None
