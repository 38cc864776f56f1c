"""One pi session, across however many pi processes it takes."""

import asyncio
import contextlib
import json
import time

from tideover.agents.pi import command, transcript, wording
from tideover.agents.pi.rpc import GoneError, Rpc
from tideover.agents.protocol import AgentResult, Process, Setup, Totals
from tideover.agents.spend import Spend, price, tokens
from tideover.budgets import ABORT
from tideover.errors import TideoverError
from tideover.providers import classify
from tideover.verdicts import Cause
from tideover.wires.payloads import Json, obj

SESSION_FILE = "session.jsonl"
_KILLED = 128
_DIALOGS = ("select", "confirm", "input", "editor")
_SUMMARY_FAILED = "ummarization failed: "  # it begins a sentence or follows "Turn prefix"


class PiSession:
    """Launches pi when it is needed and not there. ``close`` ends it and every process that it started."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._file = setup.folder / SESSION_FILE
        self._orders: Json = {"toolTimeout": setup.tool_timeout, "tagCalls": not setup.route.direct}
        self._process: Process | None = None
        self._rpc: Rpc | None = None
        self._asked: tuple[str, int] | None = None
        self._must_compact = False
        self._compaction_began = False
        self._small_window = False
        self._settled: asyncio.Future[Json] | None = None
        self._last: Json = {}
        self._call: str | None = None
        self._progressed = False
        self._turns, self._spend = 0, Spend()

    def transcript(self) -> transcript.Transcript:
        return transcript.read(self._file)

    def totals(self) -> Totals:
        return self._spend.totals(self._turns)

    async def ask(self, text: str) -> AgentResult:
        """Give pi a new prompt."""
        self._asked, self._must_compact = (text, self.transcript().told.count(text)), False
        return await self._advance({"say": text})

    async def again(self) -> AgentResult:
        """Go on from where the session stands, adding nothing to it."""
        so_far, self._progressed = self.transcript(), False
        if self._asked is not None and so_far.told.count(self._asked[0]) == self._asked[1]:
            return await self._advance({"say": self._asked[0]})  # pi died before it had the prompt
        if so_far.last.get("stopReason") in ("stop", "length"):
            return self._settled_on(so_far.last)  # or just after its answer
        return await self._advance({"reissue": True})

    async def warn(self, text: str) -> None:
        """Have ``text`` go to the model with its next tool result."""
        self._orders["warning"] = text
        if self._rpc is not None:
            with contextlib.suppress(GoneError):
                await _order(self._rpc, {"warning": text})

    async def cut(self, tools_off: str) -> None:
        """Abort the tool or turn in flight. From now on a tool call gets ``tools_off`` for its result."""
        self._orders["toolsOff"] = tools_off
        if (rpc := self._rpc) is None:
            return
        try:
            async with asyncio.timeout(ABORT):
                await _order(rpc, self._orders)
                # A message left in the queue would enter the history, and no model call would follow it.
                await rpc.request("clear_queue")
                await rpc.request("abort")
        except (GoneError, TimeoutError):
            self._rpc = None  # the next launch, or close, ends it
            await rpc.close()

    async def close(self) -> None:
        await self._end()

    async def _advance(self, order: Json) -> AgentResult:
        """pi does not compact its last 20,000 tokens, so a model with a smaller window needs a second try."""
        self._compaction_began = False
        settled = await self._until_settled(order)
        verdict = classify.of_text(settled.error, time.time())
        overflowed = verdict is not None and verdict.cause is Cause.CONTEXT_OVERFLOW
        if not overflowed or self._compaction_began or self._small_window or not await self._can_compact():
            return settled
        await self._end()
        self._small_window = self._must_compact = True
        return await self._until_settled({"reissue": True})

    async def _can_compact(self) -> bool:
        """A prompt alone cannot be compacted, and the user may have turned compaction off."""
        with contextlib.suppress(GoneError):
            if self._rpc is not None and self.transcript().has_whole_turn:
                return obj((await self._rpc.request("get_state")).get("data")).get("autoCompactionEnabled") is True
        return False

    async def _until_settled(self, order: Json) -> AgentResult:
        self._last, self._call, self._progressed = {}, None, False
        ready = self._rpc is not None
        try:
            rpc = self._rpc or await self._launch()
            ready = True
            if self._must_compact:
                compacted = await rpc.request("compact")
                if not compacted.get("success"):
                    return self._failed(_compaction_error(compacted.get("error")))
                self._must_compact = False
            self._settled = asyncio.get_running_loop().create_future()
            response = await _order(rpc, order)
            event = await rpc.until(self._settled) if response.get("success") else response
        except GoneError:
            return await self._died(ready)
        except TideoverError as error:
            return AgentResult(error=f"pi would not start: {error}", broken=True)
        except OSError as error:
            problem = f"{error.strerror or error} ({error.filename or 'its folder'})"
            return AgentResult(error=f"pi would not start: {problem}", broken=True)
        if event.get("error"):
            return AgentResult(error=str(event["error"]))
        return self._settled_on(self._last)

    async def _launch(self) -> Rpc:
        await self._end()
        launch = command.launch(self._setup, self._file, small_window=self._small_window)
        self._process = await self._setup.spawn(launch.command, launch.env)
        self._rpc = rpc = Rpc(self._process.process, self._on_event)
        await _order(rpc, self._orders)
        return rpc

    async def _end(self) -> int | None:
        process, rpc = self._process, self._rpc
        status = None if process is None else await process.end()
        self._process = self._rpc = None
        if rpc is not None:
            await rpc.close()
        return status

    async def _died(self, was_ready: bool) -> AgentResult:
        rpc = self._rpc
        status = await self._end() or 0
        said = f": {rpc.stderr}" if rpc and rpc.stderr else ""
        if not was_ready and 0 <= status < _KILLED:
            return AgentResult(error=f"pi would not start (status {status}){said}", broken=True)
        return AgentResult(
            error=f"pi exited with status {status}", died=True, call=self._call, progressed=self._progressed
        )

    def _settled_on(self, message: Json) -> AgentResult:
        if not message or not transcript.is_whole(message):
            return self._failed(str(message.get("errorMessage") or "pi gave no answer"))
        answer, cut_short = transcript.text_of(message).strip(), message.get("stopReason") == "length"
        return AgentResult(answer=answer, cut_short=cut_short, progressed=self._progressed)

    def _failed(self, error: str) -> AgentResult:
        verdict = classify.of_text(error, time.time()) if self._setup.route.direct else None
        verdict, advice = verdict or wording.verdict(error), wording.advice(error)
        return AgentResult(error=error, verdict=verdict, advice=advice, call=self._call, progressed=self._progressed)

    def _on_event(self, event: Json) -> None:
        message = obj(event.get("message"))
        match event.get("type"):
            case "extension_ui_request" if event.get("statusKey") == "tideover-call":
                self._call = event.get("statusText")
            case "message_end" if message.get("role") == "assistant":
                self._last = message
                self._progressed |= message.get("stopReason") == "toolUse"
                self._turns += transcript.is_whole(message)
                self._spend += _spend(message.get("usage"))
            case "message_end" if message.get("customType") == "tideover-warning":
                if self._orders.get("warning") == transcript.text_of(message):
                    del self._orders["warning"]
            case "extension_ui_request" if event.get("method") in _DIALOGS and self._rpc is not None:
                self._rpc.send({"type": "extension_ui_response", "id": event.get("id"), "cancelled": True})
                self._setup.on_note(f"One of pi's extensions asked a question, and was declined: {event.get('title')}")
            case "tool_execution_start":
                self._setup.on_tool(str(event.get("toolCallId")), _label(event))
            case "tool_execution_end":
                self._setup.on_tool(str(event.get("toolCallId")), None)
            case "compaction_start":
                self._compaction_began = True
            case "compaction_end" if _was_cut(event) and self._last.get("stopReason") != "stop":
                # pi compacts only once for an overflow, and would now settle on the provider's 400.
                self._must_compact = True
                self._last = {"stopReason": "error", "errorMessage": _compaction_error(event["errorMessage"])}
            case "agent_settled":
                self._settle(event)
            case "extension_error" if event.get("event") in ("send_user_message", "send_message"):
                self._settle(event)

    def _settle(self, event: Json) -> None:
        if self._settled is not None and not self._settled.done():
            self._settled.set_result(event)


async def _order(rpc: Rpc, order: Json) -> Json:
    return await rpc.request("prompt", message=f"/tideover {json.dumps(order)}")


def _was_cut(compaction: Json) -> bool:
    return compaction.get("reason") == "overflow" and _SUMMARY_FAILED in str(compaction.get("errorMessage"))


def _compaction_error(text: object) -> str:
    """The error of a compaction's model call, without pi's preamble."""
    return str(text).rpartition(_SUMMARY_FAILED)[2]


def _label(event: Json) -> str:
    arguments = obj(event.get("args"))
    subject = " ".join(str(arguments.get("command") or arguments.get("path") or "").split())
    return f"{event.get('toolName')} {subject}".strip()[:200]


def _spend(usage: object) -> Spend:
    read, write = tokens(usage, "cacheRead"), tokens(usage, "cacheWrite")
    cost = price(obj(obj(usage).get("cost")).get("total"))
    return Spend(tokens(usage, "input") + read + write, tokens(usage, "output"), read, write, cost)
