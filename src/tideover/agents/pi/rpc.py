"""The transport for pi, which stays alive between prompts and speaks one JSON object a line, each way."""

import asyncio
import contextlib
import itertools
import json

from msgspec.structs import replace

from tideover.agents.events import AgentResult, Exited, Failed, SessionGone, SessionOpened
from tideover.agents.launch import Emit, Launch
from tideover.agents.lines import records
from tideover.agents.pi.driver import Pi, new_session
from tideover.agents.pi.events import PiReader, is_whole
from tideover.agents.reader import failure
from tideover.budgets import ABORT
from tideover.verdicts import Cause
from tideover.wires.payloads import Json, dump, obj


class _GoneError(Exception):
    """pi has exited."""


class Rpc:
    def __init__(self, driver: Pi, emit: Emit) -> None:
        self._driver, self._emit = driver, emit
        self.launch: Launch | None = None
        self._reader = self._new_reader("")
        self._ids = itertools.count()
        self._must_compact = False

    async def ask(self, text: str, session: str | None, *, is_new: bool) -> AgentResult:
        if session is not None and self._driver.session_file(self._driver.place, session) is None:
            return SessionGone(f"pi's session {session} is not in {self._driver.setup.folder}")
        if is_new or session is None:
            self._must_compact = False
        try:
            await self._open(session or new_session())
            if session is not None:
                self._emit(SessionOpened(session))
            if is_new or session is None:
                return await self._advance(text)
            *_, last = [{}, *await self._messages()]
            if last.get("stopReason") in ("stop", "length"):  # it was ended just after its answer
                return self._reader.result_of(last)
            return await self._advance(None)
        except _GoneError:
            assert self.launch is not None
            result = self.launch.without_result(await self.launch.end())
            return replace(result, call=self._reader.call) if isinstance(result, Exited) else result

    async def abort(self) -> bool:
        """Whether pi has dropped its work and can stay."""
        with contextlib.suppress(_GoneError, TimeoutError):
            async with asyncio.timeout(ABORT):
                # A message left in the queue would enter the history, and no model call would follow it.
                await self._request("clear_queue")
                await self._request("abort")
                return True
        return False

    async def _advance(self, text: str | None) -> AgentResult:
        """pi does not compact its last 20,000 tokens, so a model with a smaller window needs a second try."""
        result = await self._until_settled(text)
        verdict = failure(result.error).verdict if isinstance(result, Failed) else None
        overflowed = verdict is not None and verdict.cause is Cause.CONTEXT_OVERFLOW
        if not overflowed or self._reader.compaction_began or self._driver.small_window:
            return result
        # A prompt alone cannot be compacted, and the user may have turned compaction off.
        state = obj((await self._request("get_state")).get("data"))
        if state.get("autoCompactionEnabled") is not True or not any(map(is_whole, await self._messages())):
            return result
        self._driver.small_window = self._must_compact = True
        await self._open(self._reader.session, afresh=True)
        return await self._until_settled(None)

    async def _until_settled(self, text: str | None) -> AgentResult:
        """With no text, pi sends its last request again."""
        assert self.launch is not None
        reader = self._reader
        reader.begin()
        if self._must_compact:
            if not (compacted := await self._request("compact")).get("success"):
                return reader.failed(str(compacted.get("error")))
            self._must_compact = False
        order = {"say": text, "tagCalls": not self._driver.setup.route.direct}
        if not (response := await self._request("prompt", message=f"/tideover {json.dumps(order)}")).get("success"):
            return failure(str(response.get("error")))
        await self.launch.until(lambda: reader.result)
        if reader.result is None:
            raise _GoneError
        self._must_compact = reader.compaction_was_cut
        return reader.result

    async def _open(self, session: str, *, afresh: bool = False) -> None:
        if self.launch is not None:
            if session == self._reader.session and not (afresh or self.launch.gone):
                return
            await self.launch.end()
        self._reader = self._new_reader(session)
        self.launch = await Launch.start(self._driver, session, self._reader, self._emit)
        await self._request("get_state")
        self.launch.opened = True

    def _new_reader(self, session: str) -> PiReader:
        return PiReader(session, self._send, direct=self._driver.setup.route.direct)

    async def _messages(self) -> list[Json]:
        entries = records(await self._driver.export(self._driver.place, self._reader.session))
        messages = [obj(entry.get("message")) for entry in entries]
        return [message for message in messages if message.get("role") in ("user", "assistant", "toolResult")]

    def _send(self, record: Json) -> None:
        if self.launch is not None and not self.launch.stdin.is_closing():
            self.launch.stdin.write(dump(record) + b"\n")

    async def _request(self, command: str, **fields: object) -> Json:
        """Send a command, and return its response."""
        number, responses = str(next(self._ids)), self._reader.responses
        self._send({"id": number, "type": command, **fields})
        if self.launch is None or not await self.launch.until(lambda: number in responses):
            raise _GoneError
        return responses.pop(number)
