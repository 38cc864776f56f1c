"""Reads ``opencode run --format json``, and the events that our plugin adds."""

import re
import time
from collections.abc import Iterator
from dataclasses import replace

from tideover.agents.oneshot import events
from tideover.agents.oneshot.events import Event
from tideover.agents.protocol import AgentResult
from tideover.agents.spend import Spend, price, tokens
from tideover.budgets import MILLISECOND, MINUTE
from tideover.providers import classify
from tideover.verdicts import Cause
from tideover.wires.payloads import Json, obj

_LONG_WAIT = MINUTE
_MAX_CUTS = 3  # as in plugin.js
_REFUSED = re.compile("The user (has specified a rule|rejected permission)")
_CAUSES = {"ContextOverflowError": Cause.CONTEXT_OVERFLOW, "ProviderAuthError": Cause.UNAUTHORIZED}


class OpenCodeReader(events.Reader):
    """A step is one model call and its tools. OpenCode can recover from an error, so the exit status is not used."""

    def __init__(self) -> None:
        self._opened = False
        self._started: set[str] = set()
        self._texts: list[str] = []
        self._counted = False
        """Whether the step in flight has been reported as a turn."""
        self._cuts = 0
        self._settled: AgentResult | None = None

    def read(self, record: Json) -> Iterator[Event]:
        part = obj(record.get("part"))
        if not self._opened and isinstance(record.get("sessionID"), str):
            self._opened = True
            yield events.SessionOpened(record["sessionID"])
        match record.get("type"):
            case "step_start":
                self._texts, self._settled = [], None
            case "text":
                self._texts.append(str(part.get("text")))
            case "tideover.tool":
                yield from self._start(record, obj(record.get("args")))
            case "tool_use":
                state = obj(part.get("state"))
                yield from self._start(part, obj(state.get("input")))
                yield events.ToolEnded(str(part.get("callID")))
                if _REFUSED.match(str(state.get("error"))):
                    yield events.ToolDenied(str(part.get("tool")))
            case "tideover.retry":
                yield from self._retry(obj(record.get("retry")))
            case "step_finish":
                yield from self._finish_step(part)
            case "error":
                self._settled = _failure(obj(record.get("error")))

    def finish(self, status: int) -> Iterator[Event]:
        if self._settled is not None:
            yield self._settled

    def _start(self, call: Json, arguments: Json) -> Iterator[Event]:
        if (name := str(call.get("callID"))) not in self._started:
            self._started.add(name)
            yield from self._count()
            yield events.ToolStarted(name, str(call.get("tool")), arguments)

    def _retry(self, retry: Json) -> Iterator[Event]:
        """Its retry leaves out a tool that the failed attempt has run, and it will sleep past the lease."""
        wait = tokens(retry, "next") * MILLISECOND - time.time()
        if self._started or wait > _LONG_WAIT:
            settled = events.failure(str(retry.get("message")), otherwise=Cause.DISCONNECTED)
            if settled.verdict is not None and wait > _LONG_WAIT:
                settled = replace(settled, verdict=replace(settled.verdict, retry_after=wait))
            yield events.Failing(settled)

    def _count(self) -> Iterator[Event]:
        if not self._counted:
            self._counted = True
            yield events.TurnEnded()

    def _finish_step(self, step: Json) -> Iterator[Event]:
        yield events.Spent(_spend(step))
        text, reason = "\n".join(self._texts), step.get("reason")
        if reason == "unknown":  # the stream was cut, and OpenCode asks again, at once and without end
            self._settled = events.failure("The stream ended without a finish reason.")
            self._cuts += 1
            if self._cuts >= _MAX_CUTS:
                yield events.Failing(self._settled)
        else:
            self._cuts = 0
            yield from self._count()
            yield events.Said(text)
            if reason != "tool-calls" and not self._started:
                self._settled = AgentResult(answer=text.strip(), cut_short=reason == "length")
        self._counted, self._started = False, set()


def _failure(error: Json) -> AgentResult:
    data = obj(error.get("data"))
    words, status = str(data.get("message") or error.get("name")), events.http_status(data.get("statusCode"))
    otherwise = Cause.DISCONNECTED if data.get("isRetryable") is True else _CAUSES.get(str(error.get("name")))
    settled = events.failure(words, status, otherwise)
    if status is None or not isinstance(data.get("responseBody"), str):
        return settled
    headers = {name.lower(): str(value) for name, value in obj(data.get("responseHeaders")).items()}
    return replace(settled, verdict=classify.of_response(status, headers, data["responseBody"].encode(), time.time()))


def _spend(step: Json) -> Spend:
    used = obj(step.get("tokens"))
    read, write = tokens(used.get("cache"), "read"), tokens(used.get("cache"), "write")
    cost = price(step.get("cost"))
    return Spend(tokens(used, "input") + read + write, tokens(used, "output", "reasoning"), read, write, cost)
