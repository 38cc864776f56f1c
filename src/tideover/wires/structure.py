"""Checks on an answer that has ended, which the wires share.

A gateway whose own upstream breaks often closes the stream properly, so the last event proves little.
"""

import re
from collections.abc import Iterable

from tideover.verdicts import Cause, Sign, Verdict
from tideover.wires.payloads import Json, load, obj, objects, text

_FAILED = re.compile(
    "error|exception|fail|crash|malformed|abort|cancel|interrupt|terminated|kill|preempt|time.?out|timed.?out"
    "|disconnect|connection|network|broken|overload|unavailable|busy|capacity|insufficient|resource|rate.?limit|throttl",
    re.IGNORECASE,
)
# Gateways give these both for a cut and for a reason that they cannot translate.
_UNCLEAR = re.compile(
    r"(image_)?other|unknown|unexpected\w{0,20}|incomplete|partial|(stream_)?truncated", re.IGNORECASE
)
STATUS_FIELDS = ("status_code", "statusCode", "http_code", "http_status", "code", "status")
_CODE_FIELDS = frozenset({*STATUS_FIELDS, "base_resp"})
_MAX_STRINGS = 100_000
_CONTROLS_AS_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class AnswerIds:
    """Tells whether an answer began again under a new id, on the wires whose every event names its answer."""

    def __init__(self) -> None:
        self.current: object = None
        self.events = 0
        self._ids = 0
        self._reopened_at: int | None = None

    def take(self, answer_id: object, *, opens: bool, finished: bool, output_size: int) -> None:
        """An event with a new id. ``opens``: it has an answer's opening, though there has been output before it."""
        self.current, self._ids = answer_id, self._ids + 1
        if opens and self._ids > 1 and self._reopened_at is None:
            self._reopened_at = output_size if finished else -1  # after a finish, only more output is a new answer

    def check(self, output_size: int) -> Verdict | None:
        """Some servers give nearly every event a new id, which then means nothing."""
        ids_last = self.events - self._ids >= self.events / 4
        return BEGAN_AGAIN if self._reopened_at is not None and output_size > self._reopened_at and ids_last else None


def unusable(detail: str) -> Verdict:
    """The verdict on an answer that ended cleanly and must never reach the client."""
    return Verdict(Cause.TRUNCATED, detail, sign=Sign.ODD)


def doubtful(detail: str) -> Verdict:
    """The verdict on an answer that ended cleanly in an odd way, and may be whole."""
    return Verdict(Cause.TRUNCATED, detail, sign=Sign.ODD_USABLE)


def worst(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    return min(filter(None, verdicts), key=lambda verdict: verdict.sign is Sign.ODD_USABLE, default=None)


def failed_ending(field: str, reason: object) -> Json | None:
    """An error object, if the reason given for the ending means that generation failed."""
    word = text(reason)[:100]
    return {"code": word, "message": f"{field}: {word}"} if _FAILED.search(word) else None


def unclear_ending(reason: object) -> Verdict | None:
    """The verdict if the reason given for the ending leaves open whether the answer is whole."""
    unclear = _UNCLEAR.fullmatch(text(reason)) and text(reason).isascii()
    return doubtful(f"the answer ended with the finish reason {reason}") if unclear else None


def error_in_place_of_event(event: Json) -> Json | None:
    """The error in an event that has a code or a failing status, but no ``error`` field."""
    if _CODE_FIELDS.isdisjoint(event) or event.get("choices") or event.get("candidates"):
        return None
    coded = event.get("code") not in (None, 0, 200, "0", "200") or "base_resp" in event
    return error_in_place_of_answer(event) if coded or status_in(event) else None


def status_in(error: Json) -> int | None:
    """The failing HTTP status that an error object states."""
    numbers = (str(value) for value in map(error.get, STATUS_FIELDS) if type(value) in (int, str))
    return next((int(number) for number in numbers if re.fullmatch("[45][0-9][0-9]", number)), None)


def error_in_place_of_answer(payload: Json) -> Json | None:
    """The error in a payload that holds no answer. Some gateways give it no ``error`` field."""
    status = obj(payload.get("base_resp"))  # MiniMax
    if status.get("status_code"):
        return {"code": status["status_code"], "message": text(status.get("status_msg"))}
    words = text(payload.get("message") or payload.get("msg") or payload.get("detail"))
    return {**payload, "message": words} if words else next(iter(objects(payload.get("errors"))), None)


def check_arguments(arguments: str) -> Verdict | None:
    """The verdict on the arguments of a tool call. Agents repair JSON that stops short, and would run half a call."""
    arguments = arguments.strip()
    if not arguments or _is_json(arguments):
        return None
    outside = _STRING.sub("", arguments, count=_MAX_STRINGS)
    if arguments.endswith("}") and outside.count("{") <= outside.count("}"):
        return doubtful("a tool call's arguments are not valid JSON")  # the model's own slip, which agents report to it
    return CUT_CALL


def _is_json(arguments: str) -> bool:
    """Models write tabs and line ends into strings unescaped, and agents accept that."""
    return load(arguments.encode().translate(_CONTROLS_AS_SPACES)) is not None or arguments == "null"


CUT_CALL = unusable("a tool call was cut inside its arguments")
NO_TOOL_CALL = doubtful("the answer ended for a tool call, but held none")
BEGAN_AGAIN = unusable("the answer began again under a new id")
SECOND_ANSWER = unusable("a second answer began inside the first")
NO_ANSWER = unusable("the JSON holds no answer")
