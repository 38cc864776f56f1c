"""Google's Gemini wire, at the Gemini API and on Vertex."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qs, quote, unquote

from tideover.records import Usage
from tideover.verdicts import Cause, Verdict
from tideover.wires import framing, structure
from tideover.wires.base import Wire
from tideover.wires.payloads import Fields, Json, Request, count, dump, obj, objects, printable, size_of, text

_MODEL = re.compile(r"[^:]+(?=:(?:streamGenerateContent|generateContent)$)")
_MODEL_FOLDERS = ("/models/", "/tunedModels/", "/endpoints/")
_NOT_FINISHED = ("", "FINISH_REASON_UNSPECIFIED")
# Provider-run tools that only read. Any other is taken to have effects.
_HARMLESS = re.compile("SEARCH|URL_CONTEXT|MAPS|MEDIA|CODE_EXECUTION")
_NO_OUTPUT = ("text", "thought", "thoughtSignature")
_STATUS_NAMES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
}
_VERTEX_TIERS = {"ON_DEMAND_FLEX": "flex", "ON_DEMAND_PRIORITY": "priority"}


class Gemini(Wire):
    """Every event is a small response. There is no last event: a stream is whole if each candidate has finished."""

    name = "gemini"
    path = ":generateContent"
    ending = "a finish reason"
    keepalive = b"\n"  # a comment makes the Python SDK raise, and Gemini CLI discard the turn
    overflow_code = None

    def __init__(self, needs_finish_reason: bool = True) -> None:
        super().__init__(needs_finish_reason)
        self._reasons: dict[int, str] = {}
        """Each candidate's finish reason, empty until it has one."""
        self._open_calls: set[int] = set()
        """The candidates with a call whose arguments are still coming in pieces."""
        self._call_abandoned = False
        self._ids = structure.AnswerIds()
        self._blocked = False
        self._output_after_finish = False
        self._usage_since_finish = False
        self._queries: set[str] = set()
        self._version = ""

    @classmethod
    def serves(cls, path: str) -> bool:
        return cls.model_in(path) is not None

    @classmethod
    def model_in(cls, path: str) -> str | None:
        folder, _, last = path.partition("?")[0].rpartition("/")
        match = _MODEL.match(last)
        return unquote(match[0]) if match and f"{folder}/".endswith(_MODEL_FOLDERS) else None

    @classmethod
    def read_request(cls, path: str, body: bytes) -> Request:
        """Without ``alt=sse`` a streamed answer is one JSON array, which is read as a document."""
        fields, (bare_path, _, query) = Fields(body), path.partition("?")
        stream = bare_path.endswith(":streamGenerateContent") and parse_qs(query).get("alt") == ["sse"]
        settings = obj(fields["generationConfig"] or fields["generation_config"])
        limit = count(settings.get("maxOutputTokens") or settings.get("max_output_tokens"))
        return cls.request(fields, cls.model_in(path), stream, limit)

    @classmethod
    def offers_effects(cls, fields: Fields) -> bool:
        return any(tool.get("mcpServers") or tool.get("mcp_servers") for tool in objects(fields["tools"]))

    @classmethod
    def with_model(cls, path: str, body: bytes, model: str) -> tuple[str, bytes]:
        bare_path, mark, query = path.partition("?")
        folder, _, last = bare_path.rpartition("/")
        name = quote(model.removeprefix("models/"), safe="@")
        return f"{folder}/{name}:{last.rpartition(':')[2]}{mark}{query}", body

    def read(self, event: Json) -> bool:
        real, had_output, finished, size = False, self.output, self._finished(), self.output_size
        for candidate in objects(event.get("candidates")):
            real |= self._read_candidate(count(candidate.get("index")) or 0, candidate)
        if real and (answer_id := text(event.get("responseId"))):
            self._ids.events += 1
            if answer_id != self._ids.current:  # no event of this wire is more of an opening than another
                self._ids.take(answer_id, opens=had_output, finished=finished, output_size=size)
        if obj(event.get("promptFeedback")).get("blockReason") and not self._blocked:
            real = self._blocked = True
        if usage := obj(event.get("usageMetadata")):
            # The last counts are the true ones. Earlier ones can be higher.
            self.reported = usage
            self.opened |= bool(usage.get("thoughtsTokenCount"))
            self._usage_since_finish = self._finished() and "totalTokenCount" in usage
            tier = printable(usage.get("serviceTier")) or _VERTEX_TIERS.get(text(usage.get("trafficType")))
            self.price_context = {"service_tier": tier.lower()} if tier else self.price_context
        self._version = text(event.get("modelVersion")) or self._version
        return real

    def _read_candidate(self, index: int, candidate: Json) -> bool:
        real, before = False, self._reasons.setdefault(index, "")
        self.opened = True
        for part in objects(obj(candidate.get("content")).get("parts")):
            real |= self._read_part(index, part)
        self._output_after_finish |= real and bool(before)
        if type(queries := obj(candidate.get("groundingMetadata")).get("webSearchQueries")) is list:
            self._queries.update(filter(None, map(text, queries)))
        reason = text(candidate.get("finishReason")).upper()
        if reason in _NOT_FINISHED:
            return real
        self._reasons[index] = reason
        self.error = self.error or structure.failed_ending("finishReason", reason)
        return real or reason != before

    def _read_part(self, index: int, part: Json) -> bool:
        if (call := part.get("functionCall")) is not None:
            return self._read_call(index, obj(call))
        if tool := obj(part.get("toolCall")):
            kind = printable(tool.get("toolType"))
            if not _HARMLESS.search(kind):
                self.effect = self.effect or printable(tool.get("toolName")) or kind or "toolCall"
        other = any(key not in _NO_OUTPUT for key in part)
        self.output |= other
        return self.add(part.get("text")) or other or bool(part.get("thoughtSignature"))

    def _read_call(self, index: int, call: Json) -> bool:
        self.tool_call = self.output = True
        was_open = index in self._open_calls
        self._call_abandoned |= was_open and bool(call.get("name") and "args" in call)
        self._open_calls.discard(index)
        if call.get("willContinue"):
            self._open_calls.add(index)
        if arguments := call.get("args"):
            self.output_size += size_of(arguments)
        pieces = [self.add(each.get("stringValue", "0")) for each in objects(call.get("partialArgs"))]
        return any(pieces) or not (was_open and index in self._open_calls)

    def _finished(self) -> bool:
        return self._blocked or (bool(self._reasons) and all(self._reasons.values()))

    def whole(self, clean: bool) -> bool:
        # Some gateways put a finish reason on every event. Then only the end of the body shows the last one.
        sure = self._usage_since_finish and not self._output_after_finish
        excused = clean and bool(self._reasons) and not self.needs_finish_reason
        return excused or (self._finished() and (clean or sure))

    @classmethod
    def as_document(cls, value: object) -> Json | None:
        if type(value) is not list:
            return value if isinstance(value, dict) else None
        chunks = objects(value)
        return next((chunk for chunk in chunks if chunk.get("error")), {}) | {"chunks": chunks}

    def read_document(self, document: Json) -> None:
        for event in objects(document.get("chunks")) or [document]:
            self.read(event)

    def check(self) -> Verdict | None:
        if not (self._reasons or self._blocked):
            return structure.NO_ANSWER
        if self._call_abandoned or any(self._reasons[index] != "MAX_TOKENS" for index in self._open_calls):
            return structure.CUT_CALL
        if began_again := self._ids.check(self.output_size):
            return began_again
        if not self._finished() and self.needs_finish_reason:
            return structure.doubtful("the answer has no finish reason")
        return structure.worst(map(structure.unclear_ending, self._reasons.values()))

    def usage(self) -> Usage | None:
        """Thinking is billed as output, and what the provider's own tools fetched as input."""

        def total(*names: str) -> int:
            return sum(count(self.reported.get(f"{name}TokenCount")) or 0 for name in names)

        read, written = total("prompt", "toolUsePrompt"), total("candidates", "thoughts")
        if not (read or written):
            return None
        # A stream that is cut has written an unknown amount.
        known = self._finished() or not self.needs_finish_reason
        return Usage(count(read), count(written) if known else None, total("cachedContent"))

    def web_searches(self) -> int:
        """Gemini 2 is charged for each prompt that searched, and later models for each query."""
        return min(len(self._queries), 1) if self._version.startswith("gemini-2") else len(self._queries)

    @classmethod
    def sdk_raises(cls, name: bytes, event: Json) -> bool:
        """Gemini CLI takes an error behind ``data:`` for the end of a whole answer."""
        return name == framing.UNFRAMED

    @classmethod
    def error_type(cls, cause: Cause, status: int) -> str:
        return _STATUS_NAMES.get(status, "UNAVAILABLE" if status >= 500 else "FAILED_PRECONDITION")

    @classmethod
    def our_error(cls, cause: Cause, status: int, message: str) -> Json:
        details = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": cause.value, "domain": "tideover"}]
        return {"code": status, "message": message, "status": cls.error_type(cause, status), "details": details}

    @classmethod
    def their_error(cls, cause: Cause, status: int, error: Mapping[str, Any]) -> Json:
        """Clients go by the numeric code."""
        code = count(error.get("code")) or 0
        code = code if 400 <= code < 600 else status
        return {"status": cls.error_type(cause, code), **error, "code": code}

    @classmethod
    def error_events(cls, error: Mapping[str, Any]) -> bytes:
        """Plain JSON outside any event, as Google sends it."""
        return dump(cls.error_body(error)) + b"\n"
