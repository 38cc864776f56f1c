"""OpenAI Chat Completions, as OpenAI and its many imitators speak it."""

from tideover.records import Usage
from tideover.verdicts import Cause, Sign, Verdict
from tideover.wires.base import Wire, openai_usage
from tideover.wires.payloads import Json, obj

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
        for choice in choices if type(choices) is list else ():
            if type(choice) is not dict:
                continue
            if type(delta := choice.get("delta")) is dict:
                for key in delta:
                    if key != "role" and delta[key]:
                        real = self.output = True
            if type(index := choice.get("index")) is not int:
                index = 0
            if reason := choice.get("finish_reason"):
                real = self._finished[index] = True
                if reason in _FAILED:
                    self.error = obj(choice.get("error")) or {"code": reason, "message": f"finish_reason: {reason}"}
            elif index not in self._finished:
                self._finished[index] = False
        self._usage_closes = False
        if usage := event.get("usage") or ("x_groq" in event and obj(event["x_groq"]).get("usage")):
            self.reported = obj(usage)
            self._usage_closes = not choices
            self._usage_since_finish = self._all_finished()
        return real or self._usage_closes

    def read_done(self) -> Verdict | None:
        excused = self._usage_closes or not self.needs_finish_reason
        self.ended = self._all_finished() or (bool(self._finished) and excused)
        if self.ended:
            return None
        return Verdict(
            Cause.TRUNCATED, "a bare [DONE] ended the stream", sign=Sign.BARE_DONE if self._finished else None
        )

    def read_document(self, document: Json) -> None:
        self.read(document)

    def whole(self, clean: bool) -> bool:
        return self.ended or (self._all_finished() and (clean or self._usage_since_finish))

    def usage(self) -> Usage | None:
        return openai_usage(self.reported, "prompt_tokens", "completion_tokens")

    def _all_finished(self) -> bool:
        return bool(self._finished) and all(self._finished.values())
