"""Reads ``opencode run --format json``, and the events that our plugin adds."""

import dataclasses
import re
import time

from msgspec.structs import replace

from tideover.agents import events
from tideover.agents.events import Failed
from tideover.agents.reader import QUIET_WORK, Events, Reader, failure, http_status, refusal, tool_ended, tool_started
from tideover.agents.spend import Spend, positive, tokens
from tideover.budgets import MILLISECOND, MINUTE
from tideover.providers import classify
from tideover.verdicts import Cause
from tideover.wires.payloads import Json, obj, printable, text

_LONG_WAIT = MINUTE
_MAX_CUTS = 3  # as in plugin.js
_CUT = "The stream ended without a finish reason."
_REFUSED = re.compile("The user (has specified a rule|rejected permission)")
_CAUSES = {"ContextOverflowError": Cause.CONTEXT_OVERFLOW, "ProviderAuthError": Cause.UNAUTHORIZED}


class OpenCodeReader(Reader):
    """A step is one model call and its tools. OpenCode can recover from an error, so the exit status is not used."""

    def __init__(self, *, direct: bool) -> None:
        super().__init__()
        self._direct = direct
        self._opened = False
        self._model: str | None = None
        self._started: set[str] = set()
        self._texts: list[str] = []
        self._counted = False
        """Whether the step in flight has been reported as a turn."""
        self._summarising = False
        self._cuts = 0

    def read(self, record: Json) -> Events:
        part = obj(record.get("part"))
        if not self._opened and isinstance(record.get("sessionID"), str):
            self._opened = True
            yield events.SessionOpened(record["sessionID"])
        match record.get("type"):
            case "tideover.session":
                self._model = printable(record.get("model")) or None
            case "tideover.compacting":
                self._summarising = True
                yield events.Alive(QUIET_WORK)
            case "step_start":
                self._texts, self.result, self.at_rest = [], None, False
                yield events.Alive(QUIET_WORK) if self._summarising else events.Streamed()
            case "text" if not part.get("synthetic"):
                self._texts.append(str(part.get("text")))
                yield events.Streamed()
            case "tideover.tool":
                yield from self._start(record, obj(record.get("args")))
            case "tool_use":
                yield from self._end(part, obj(part.get("state")))
            case "tideover.subagent":
                yield from (events.Spent(_spend(part), model=self._model), events.Alive())
            case "tideover.retry":
                yield from self._retry(obj(record.get("retry")))
            case "step_finish":
                yield from self._finish_step(part)
            case "error":
                self.result = _failure(obj(record.get("error")))
            case "tideover.idle" if self.result is not None:
                self.rest(self.result)

    def _start(self, call: Json, arguments: Json) -> Events:
        if (name := str(call.get("callID"))) not in self._started:
            self._started.add(name)
            yield from self._count()
            yield tool_started(name, call.get("tool"), arguments, shell="bash", unit=MILLISECOND)

    def _end(self, call: Json, state: Json) -> Events:
        yield from self._start(call, obj(state.get("input")))
        about = obj(state.get("metadata"))
        output = text(state.get("output")).removesuffix(text(about.get("tideoverNotice")))
        yield tool_ended(call.get("callID"), output, about.get("exit"), state.get("error"))
        if _REFUSED.match(str(state.get("error"))):
            yield events.ToolDenied(str(call.get("tool")))

    def _retry(self, retry: Json) -> Events:
        """Its retry leaves out a tool that the failed attempt has run, and it will sleep past the lease."""
        wait, words = max(tokens(retry, "next") * MILLISECOND - time.time(), 0), str(retry.get("message"))
        if self._direct and (self._started or wait > _LONG_WAIT):
            failed = failure(words, otherwise=Cause.DISCONNECTED)
            if failed.verdict is not None and wait > _LONG_WAIT:
                failed = replace(failed, verdict=dataclasses.replace(failed.verdict, retry_after=wait))
            self.harmful_retry = failed
        else:
            yield events.Retried(words, wait)

    def _count(self) -> Events:
        if not self._counted:
            self._counted = True
            yield events.TurnEnded()

    def _finish_step(self, step: Json) -> Events:
        yield events.Spent(_spend(step), model=self._model)
        said, reason = "\n".join(self._texts), step.get("reason")
        if reason == "unknown":  # the stream was cut, and OpenCode asks again, at once and without end
            self.result = failure(_CUT)
            self._cuts += 1
            if self._direct and self._cuts >= _MAX_CUTS:
                self.harmful_retry = self.result
            else:
                yield events.Retried(_CUT)
        elif reason == "content-filter":
            self.result = refusal("The provider's content filter stopped the reply.")
        elif self._summarising:
            self._summarising = False
            yield events.Alive()
        else:
            self._cuts = 0
            yield from self._count()
            yield events.Said(said)
            if reason in ("stop", "length") and not self._started:
                self.result = events.Answered(text=said.strip(), cut_short=reason == "length")
            elif reason != "tool-calls" and not self._started:
                self.result = failure(f"The reply ended with the reason {reason}.", otherwise=Cause.TRUNCATED)
        self._counted, self._started = False, set()


def _failure(error: Json) -> Failed:
    data = obj(error.get("data"))
    words, status = str(data.get("message") or error.get("name")), http_status(data.get("statusCode"))
    if error.get("name") == "ContentFilterError":
        return refusal(words)
    otherwise = Cause.DISCONNECTED if data.get("isRetryable") is True else _CAUSES.get(str(error.get("name")))
    failed = failure(words, status, otherwise)
    if status is None or not isinstance(data.get("responseBody"), str):
        return failed
    headers = {name.lower(): str(value) for name, value in obj(data.get("responseHeaders")).items()}
    return replace(failed, verdict=classify.of_response(status, headers, data["responseBody"].encode(), time.time()))


def _spend(step: Json) -> Spend:
    used = obj(step.get("tokens"))
    read, write = tokens(used.get("cache"), "read"), tokens(used.get("cache"), "write")
    cost = positive(step.get("cost"))
    return Spend(tokens(used, "input") + read + write, tokens(used, "output", "reasoning"), read, write, cost)
