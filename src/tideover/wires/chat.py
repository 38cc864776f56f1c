"""OpenAI Chat Completions, as OpenAI and its many imitators speak it."""

from tideover.records import Usage
from tideover.verdicts import Cause, Sign, Verdict
from tideover.wires.base import Wire, openai_usage
from tideover.wires.payloads import Json, count, obj

_FAILED = ("error", "network_error", "aborted", "insufficient_system_resource")


class Chat(Wire):
    """Neither a finish reason nor ``[DONE]`` is dependable alone. Text or an error can follow the first."""

    name = "openai-chat"
    path = "/chat/completions"
    ending = "a finish reason"

    def __init__(self, needs_finish_reason: bool = True) -> None:
        super().__init__(needs_finish_reason)
        self._finished: dict[int, bool] = {}
        self._usage_closes = False
        self._usage_since_finish = False

    def read(self, event: Json) -> bool:
        real = False
        choices = event.get("choices")
        if isinstance(choices, list):
            for choice in choices:
                real |= self._read_choice(obj(choice))
        usage = event.get("usage") or ("x_groq" in event and obj(event["x_groq"]).get("usage"))
        self._usage_closes = bool(usage) and not choices
        if usage:
            self.reported = obj(usage)
            self._usage_since_finish = self._all_finished()
        return real or self._usage_closes

    def _read_choice(self, choice: Json) -> bool:
        output = False
        for key, value in obj(choice.get("delta")).items():
            if value and key != "role":
                output = self.output = True
        index, reason = count(choice.get("index")) or 0, choice.get("finish_reason")
        if reason:
            self._finished[index] = True
            if reason in _FAILED:
                self.error = obj(choice.get("error")) or {
                    "code": reason,
                    "message": f"finish_reason: {reason}",
                }
        else:
            self._finished.setdefault(index, False)
        return output or bool(reason)

    def read_done(self) -> Verdict | None:
        excused = self._usage_closes or not self.needs_finish_reason
        self.ended = self._all_finished() or (bool(self._finished) and excused)
        if self.ended:
            return None
        return Verdict(Cause.TRUNCATED, "a bare [DONE] ended the stream", sign=Sign.BARE_DONE if self.output else None)

    def read_document(self, document: Json) -> None:
        self.read(document)

    def whole(self, clean: bool) -> bool:
        return self.ended or (self._all_finished() and (clean or self._usage_since_finish))

    def usage(self) -> Usage | None:
        return openai_usage(self.reported, "prompt_tokens", "completion_tokens")

    def _all_finished(self) -> bool:
        return bool(self._finished) and all(self._finished.values())
