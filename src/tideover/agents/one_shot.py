"""The transport for an agent that takes one prompt, prints events as it works, and exits.

Only its hooks can speak to it while it runs. For all else it is ended, and launched again on its session.
"""

import asyncio
import contextlib

from tideover.agents.driver import Driver
from tideover.agents.events import AgentResult, Failed, PromptKept, SessionGone
from tideover.agents.launch import Emit, Launch
from tideover.budgets import SECOND
from tideover.verdicts import BY_SIGNAL

_EXIT_WAIT = 3 * SECOND


class OneShot:
    def __init__(self, driver: Driver, emit: Emit) -> None:
        self._driver, self._emit = driver, emit
        self.launch: Launch | None = None

    async def ask(self, text: str, session: str | None, *, is_new: bool) -> AgentResult:
        driver = self._driver
        reader = driver.reader(session)
        self.launch = launch = await Launch.start(driver, session, reader, self._emit)
        launch.stdin.write(text.encode())
        launch.stdin.close()
        with contextlib.suppress(TimeoutError):
            while await launch.until(lambda: reader.at_rest or reader.harmful_retry) and not reader.harmful_retry:
                async with asyncio.timeout(_EXIT_WAIT):
                    if not await launch.until(lambda: not reader.at_rest):
                        break
        status = await launch.end()
        reader.finish(status)
        result = launch.unreadable or reader.harmful_retry or reader.result
        is_providers = isinstance(result, Failed) and result.verdict is not None
        if session and 0 < status <= BY_SIGNAL and not (launch.opened or is_providers or launch.unreadable):
            said = result.error if isinstance(result, Failed) else launch.stderr.rpartition("\n")[2]
            return SessionGone(f"{driver.title} did not open its session {session}. It said: {said}")
        if is_providers and launch.opened and not launch.replied and driver.keeps_failed_prompt:
            self._emit(PromptKept())
        return result or launch.without_result(status)

    async def abort(self) -> bool:
        """Whether the agent has dropped its work and can stay."""
        return False
