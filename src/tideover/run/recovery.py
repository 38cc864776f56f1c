"""Carries one prompt to its answer, through the failures that the proxy could not hide and those that it never saw."""

import random
import time

from tideover.agents.protocol import Agent, AgentResult
from tideover.budgets import Budgets
from tideover.deadline import Deadline
from tideover.ledger.leases import SPENT
from tideover.records import Ending, LeaseStatus, Report, Stop
from tideover.run import notices
from tideover.run.judge import Again, AskAgain, Situation, blamed, judge, own_attempt, stated_wait
from tideover.run.lease_client import LeaseClient, proxy_goes_on
from tideover.run.stop_signal import StopSignal
from tideover.verdicts import TRANSIENT, Outcome


class Recovery:
    """``name`` is the agent's. On a ``direct`` route, the proxy sees none of its calls."""

    def __init__(
        self, agent: Agent, lease: LeaseClient, halt: StopSignal, *, name: str, tags_calls: bool, direct: bool = False
    ) -> None:
        self.next_call = Deadline(0)
        """The provider has asked not to be called before this."""
        self._agent = agent
        self._lease = lease
        self._halt = halt
        self._name = name
        self._tags_calls = tags_calls
        self._direct = direct
        self._budgets = Budgets(ladder=lease.grant.ladder, max_discards=lease.grant.max_discards)
        self._has_answered = False
        self._waiting_on: AgentResult | None = None

    async def answer(self, prompt: str | None, until: Deadline) -> Ending:
        """With no ``prompt``, the agent goes on from where its session stands."""
        errors = empty_turns = 0
        while True:
            asked_at = None if self._tags_calls else self._lease.marks.now()
            self._waiting_on = None
            settled = await (self._agent.again() if prompt is None else self._agent.ask(prompt))
            self._lease.marks.end_all("tool")
            if settled.progressed:
                errors = empty_turns = 0
            if settled.answer is None:
                errors += 1
            else:
                errors, empty_turns = 0, empty_turns + 1
            match step := await self._judge(settled, asked_at, errors or empty_turns, until):
                case Ending():
                    return step
                case AskAgain():
                    self._lease.marks.add("note", "the model's turn was empty; asking again")
                    prompt = notices.EMPTY
                case Again():
                    self._waiting_on = settled
                    await self._wait(step)
                    prompt = None

    def blame(self, stop: Stop) -> Stop:
        """When the lease ran out on a provider's failure, say that."""
        verdict = self._waiting_on and self._waiting_on.verdict
        if self._direct and stop is SPENT and self._waiting_on and verdict and verdict.cause in TRANSIENT:
            message = f"The lease ran out while the provider was failing. It said: {self._waiting_on.error}"
            return Stop(Outcome.LEASE_SPENT, verdict.cause, message)
        return blamed(stop, self._lease.status.attempts)

    async def _judge(
        self, settled: AgentResult, asked_at: float | None, failures: int, until: Deadline
    ) -> Ending | Again | AskAgain:
        def has_verdict(status: LeaseStatus) -> bool:
            """The proxy books a failure as it tells the agent, so the booking may be a moment behind."""
            last = own_attempt(status.attempts, settled, asked_at)
            if last is None:
                made_no_call = self._direct or settled.broken or (self._tags_calls and settled.call is None)
                return made_no_call or status.refusal is not None
            return not last.open and (not proxy_goes_on(last) or status.refusal is not None)

        self._has_answered |= settled.progressed or settled.answer is not None
        status = LeaseStatus()
        if settled.answer is None:
            status = await self._lease.status_when(has_verdict)
            self.next_call = Deadline(stated_wait(settled, own_attempt(status.attempts, settled, asked_at)))
        situation = Situation(
            agent=self._name,
            status=status,
            asked_at=asked_at,
            booked=self._halt.stop or (SPENT if until.left() <= 0 else None),
            failures=failures,
            has_answered=self._has_answered,
            left=until.left(),
            now=time.time(),
            budgets=self._budgets,
            jitter=random.random(),
        )
        return judge(settled, situation)

    async def _wait(self, step: Again) -> None:
        if step.why is not None:
            self._lease.marks.begin("wait", "wait", step.why, planned=step.wait)
        try:
            await Deadline(step.wait).wait()
        finally:
            self._lease.marks.end("wait")
        if step.turn is not None:
            await self._lease.tell(Report(reissue=step.turn))
