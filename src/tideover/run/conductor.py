"""The order of an agent's work: its prompts, the check, and the write-up when time, a cap or the user ends it.

::

    start ─────────── work ─────────── warning ── loop end ── finale ── deadline
"""

import asyncio
import math
from collections.abc import Awaitable, Sequence

import msgspec

from tideover.agents.protocol import Agent
from tideover.budgets import ABORT, format_duration, warning_for
from tideover.deadline import Deadline, race
from tideover.ledger.leases import SPENT, STOP_ASKED
from tideover.records import Ending, Report, Stop
from tideover.run import notices
from tideover.run.check import Checker
from tideover.run.lease_client import LeaseClient
from tideover.run.recovery import Recovery
from tideover.run.stop_signal import StopSignal
from tideover.verdicts import Outcome

_WHY_IT_ENDS = {
    Outcome.LEASE_SPENT: "time is up",
    Outcome.LIMIT_REACHED: "its budget is used up",
    Outcome.STOPPED: "the user has stopped it",
}


class Conductor:
    """``instruction`` is a new prompt for a resumed run. It comes before the follow-ups that were never sent."""

    def __init__(
        self,
        agent: Agent,
        recovery: Recovery,
        lease: LeaseClient,
        halt: StopSignal,
        prompts: Sequence[str],
        *,
        instruction: str | None = None,
        checker: Checker | None = None,
    ) -> None:
        self._agent = agent
        self._recovery = recovery
        self._lease = lease
        self._halt = halt
        self._prompts = list(prompts)
        self._instruction = instruction
        self._checker = checker

    async def conduct(self) -> Ending:
        lease = self._lease
        ending = await race(
            self._work(), self._halt.wait(), lease.until_loop_end(), lease.write_up_asked.wait(), self._warn()
        )
        if ending is None:
            ending = await self._interrupt(STOP_ASKED if lease.write_up_asked.is_set() else SPENT)
        if ending.outcome in _WHY_IT_ENDS and (self._halt.stop is None or ending.outcome is not Outcome.STOPPED):
            ending = await self._wind_down(ending)
        ending.unsent_follow_ups = self._unsent(ending)
        return ending

    async def _work(self) -> Ending:
        if self._checker is not None:
            await self._checker.begin_round()
        for prompt in self._prompts_to_send():
            ending = await self._recovery.answer(prompt, self._lease.loop_end)
            if ending.outcome is not Outcome.COMPLETED:
                return ending
        while self._checker is not None and ending.outcome is Outcome.COMPLETED:
            result = await self._checker.run()
            if result is None:
                break
            if isinstance(result, Stop):
                return msgspec.structs.replace(Ending.of(result), answer=ending.answer)
            ending = await self._recovery.answer(result, self._lease.loop_end)
        return ending

    def _prompts_to_send(self) -> list[str | None]:
        so_far = self._agent.transcript()
        if begun := self._begun(so_far.told):
            return [notices.to_resume(so_far, self._instruction), *self._prompts[begun:]]
        return [self._prompts[0], *filter(None, [self._instruction]), *self._prompts[1:]]

    async def _warn(self) -> None:
        """Warn the agent before the loop end, and take the warning back if the lease is extended. Never returns."""
        lease, extended, warned = self._lease, asyncio.Event(), False
        lease.on_extended.append(extended.set)
        while True:
            extended.clear()
            lead, left = warning_for(lease.seconds - lease.grant.write_up), lease.loop_end.left()
            if left > lead:
                if warned:
                    await self._agent.warn(notices.extended(math.floor(left)))
                warned = False
                await race(lease.loop_end.wait(-lead), extended.wait())
                continue
            if left > 0:
                left = min(lead, math.ceil(left))
                lease.marks.add("warning", f"the agent is warned: {format_duration(left)} of work left")
                await self._agent.warn(notices.warning(left))
            warned = True
            await extended.wait()

    async def _interrupt(self, stop: Stop) -> Ending:
        """The work was cancelled first, so nothing is left to judge the error that this abort causes."""
        await self._lease.book(self._halt.stop or stop)
        # An agent that is slow to stop is waited for by the finale or by the closing, each within its own time.
        await race(self._agent.cut(notices.TOOLS_OFF), asyncio.sleep(ABORT))
        self._lease.marks.end_all()
        return Ending.of(self._halt.stop or self._recovery.blame(stop))

    async def _wind_down(self, ending: Ending) -> Ending:
        write_up = None
        if await self._provider_is_ready():
            until = Deadline(min(self._lease.deadline.left(), self._lease.grant.write_up))
            finale = self._finale(_WHY_IT_ENDS[ending.outcome], until)
            write_up = await race(finale, self._halt.wait(), until.wait()) or await self._interrupt(SPENT)
        if write_up is not None and write_up.answer is not None:
            ending.answer = write_up.answer
            return ending
        if self._halt.stop is not None:
            ending = Ending.of(self._halt.stop)
        ending.answer = self._agent.transcript().last_said
        gives = "The answer is the last thing that the agent said." if ending.answer else "The agent had said nothing."
        ending.notes.append(f"No write-up could be had. {gives}")
        return ending

    async def _provider_is_ready(self) -> bool:
        """Wait out a pause that the provider asked for, if the lease allows it and nobody is waiting for the end."""
        lease, next_call = self._lease, self._recovery.next_call
        wait, user_waits = next_call.left(), lease.write_up_asked.is_set()
        if wait >= min(lease.deadline.left(), lease.grant.write_up if user_waits else math.inf):
            return False
        if wait > 0:
            stopped: list[Awaitable[object]] = [] if user_waits else [lease.write_up_asked.wait()]
            await race(next_call.wait(), self._halt.wait(), *stopped)
        return self._halt.stop is None and next_call.left() <= 0 < lease.deadline.left()

    async def _finale(self, why: str, until: Deadline) -> Ending:
        await self._agent.cut(notices.TOOLS_OFF)
        self._lease.marks.begin("finale", "finale", f"{why}; asking for a write-up")
        await self._lease.tell(Report(finale=True))
        return await self._recovery.answer(notices.finale(why), until)

    def _unsent(self, ending: Ending) -> list[str]:
        """The follow-ups that never got a whole turn."""
        so_far = self._agent.transcript()
        begun = self._begun(so_far.told)
        if begun and ending.outcome is not Outcome.COMPLETED and self._prompts[begun - 1] in so_far.unanswered:
            begun -= 1
        unsent = self._prompts[max(begun, 1) :]
        if self._instruction and not any(text.endswith(self._instruction) for text in so_far.told):
            unsent.insert(0, self._instruction)
        return unsent

    def _begun(self, texts: list[str]) -> int:
        """How many of the prompts are among these texts, in order."""
        begun = 0
        for text in texts:
            begun += self._prompts[begun : begun + 1] == [text]
        return begun
