"""One agent under one lease, across however many processes it takes."""

import asyncio

from tideover.agents.driver import Driver, Setup
from tideover.agents.events import (
    AgentEvent,
    AgentResult,
    Broken,
    Exited,
    Noted,
    NoticeDelivered,
    ToolDenied,
    ToolEnded,
    TurnEnded,
)
from tideover.agents.hooks import Hooks, When
from tideover.agents.launch import Emit
from tideover.agents.one_shot import OneShot
from tideover.agents.pi.driver import Pi
from tideover.agents.pi.rpc import Rpc
from tideover.budgets import SECOND
from tideover.errors import TideoverError
from tideover.wires.payloads import dump

_POLL = SECOND / 4  # for delivered notices, and for what an agent tells only its session's file


class Session:
    """No process starts until the agent is asked something. Its owner must await ``close``."""

    def __init__(self, driver: type[Driver], setup: Setup, emit: Emit) -> None:
        self._emit = emit
        self._hooks = Hooks(setup.folder / "hooks", lambda key: emit(NoticeDelivered(key)))
        self._driver = agent = driver(setup, self._hooks)
        self._transport = Rpc(agent, self._on_event) if isinstance(agent, Pi) else OneShot(agent, self._on_event)
        self._notes: set[str] = set()
        self._work: asyncio.Task[AgentResult] | None = None

    async def ask(self, text: str, *, session: str | None, is_new: bool) -> AgentResult:
        """Give the agent a prompt, in a new conversation if ``session`` is ``None``, and wait until it is at rest.

        Unless ``is_new``, the text only says to go on, and pi sends its last request again instead.
        If this is cancelled, the agent goes on until ``interrupt``, ``close`` or the next ``ask``.
        """
        if self._work is not None:
            await self.interrupt()
        self.hold(None)
        self._work = work = asyncio.create_task(self._see_through(text, session, is_new=is_new))
        await asyncio.wait([work])
        if work.cancelled():
            return Exited(error=f"{self._driver.title} was interrupted")
        self._work = None
        return work.result()

    def notify(self, key: str, text: str) -> None:
        """Have ``text`` go to the model with its next tool result, in place of any that waits under this key."""
        self._hooks.notify(key, text)

    def withdraw(self) -> None:
        """Report the notices that were delivered, and drop the others."""
        self._hooks.withdraw()

    def turn_tools_off(self, reason: str) -> None:
        """From now on, a tool call gets ``reason`` for its result."""
        self._hooks.turn_tools_off(reason)

    def hold(self, when: When) -> None:
        """From then on, a tool waits before it starts, and so does the next call. ``None`` and ``ask`` lift that."""
        self._hooks.hold(when)

    async def interrupt(self) -> None:
        """Abort the tool or turn in flight."""
        await self._stop_waiting()
        if not await self._transport.abort():
            await self.close()
        self._hooks.report_deliveries()

    async def close(self) -> None:
        """End the agent and every process that it started. It may be called again, also after a cancellation."""
        await self._stop_waiting()
        if self._transport.launch is not None:
            await self._transport.launch.end()
        self._hooks.report_deliveries()

    async def _see_through(self, text: str, session: str | None, *, is_new: bool) -> AgentResult:
        self._driver.setup.log(dump({"type": "tideover.prompt", "text": text}))
        polling = asyncio.create_task(self._poll())
        try:
            return await self._transport.ask(text, session, is_new=is_new)
        except (OSError, TideoverError) as error:
            return Broken(f"{self._driver.title} would not start: {error}")
        finally:
            polling.cancel()
            self._hooks.report_deliveries()
            await asyncio.wait([polling])

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL)
            self._hooks.report_deliveries()
            if self._transport.launch is not None:
                self._transport.launch.poll()

    async def _stop_waiting(self) -> None:
        if (work := self._work) is not None:
            if not work.cancelling():  # a second cancellation would interrupt its clean-up
                work.cancel()
            await asyncio.wait([work])

    def _on_event(self, event: AgentEvent) -> None:
        match event:
            case ToolDenied() if self._hooks.tools_are_off:
                return
            case Noted(text) if text in self._notes:
                return
            case Noted(text):
                self._notes.add(text)
            case TurnEnded() if not self._hooks.ran():
                problem = "did not run tideover's hooks, so it gets no warning before its time is up."
                self._on_event(Noted(f"{self._driver.title} {problem} {self._driver.why_hooks_are_off}".strip()))
        if isinstance(event, ToolEnded | TurnEnded):
            self._hooks.report_deliveries()
        self._emit(event)
