"""The one classifier: from a status, an error object, an exception or an agent's printed error to a verdict.

The codes and wordings are in ``error_table``, and stated waits are read by ``waits``.
"""

import errno
import json
import re
import socket
import ssl
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from tideover.budgets import MINUTE
from tideover.providers import error_table as table
from tideover.providers import waits
from tideover.providers.error_table import IN_BAND, Meaning, Row
from tideover.verdicts import TRANSIENT, Cause, Sign, Verdict
from tideover.wires.payloads import Json, dump, load, obj, objects, pruned, text
from tideover.wires.structure import STATUS_FIELDS, status_in

_MAX_WORDS = 2000
_BAD_REQUEST = (400, 413, 422)
_SHORT_WAIT = 5 * MINUTE
_SHORT_LIMIT = r"per.?(min|sec)"  # a rate limit may list its daily figure too
_QUOTED_CODE = r"""\b(?:code|type)\\*["']: ?\\*["']([a-z_]{1,60})\\*["']"""
_STATUS_IN_TEXT = (
    r"(?:^|\b(?:api error|error|status(?: code)?|http|code|repeated))[\s:(\"']{0,4}([45][0-9][0-9])\b(?![.,]?[0-9])"
)


def error_in(payload: object) -> Json | None:
    """The error that an event or a body carries, nested or flat."""
    if not isinstance(payload, dict):
        return None
    if error := payload.get("error"):
        beside = waits.fields_in(payload)
        if isinstance(error, dict):
            return {**beside, **error}
        error = objects(error)[0] if objects(error) else {"message": _joined(error, payload.get("message"))}
        return {**{key: payload[key] for key in STATUS_FIELDS if key in payload}, **beside, **error}
    if payload.get("type") in ("error", "response.error") or payload.get("object") == "error":
        return obj(obj(payload.get("response")).get("error")) or payload
    return None


def of_response(status: int, headers: Mapping[str, str], body: bytes, now: float) -> Verdict:
    """The verdict on a response that is not a success. ``headers`` must find lower-case names."""
    if status < 400:
        return Verdict(Cause.REJECTED, f"HTTP {status}, a redirect, which is never followed")
    payload = load(body)
    if isinstance(payload, list) and payload:  # Google wraps its error in a list
        payload = payload[0]
    error = pruned(error_in(payload) or obj(payload))
    if not (words := _words(error)):
        words = body[:_MAX_WORDS].decode(errors="replace").strip()
        words = "" if words.startswith("<") else words
    error = {"message": words or f"HTTP {status}", **error}
    if kind := headers.get("x-amzn-errortype", "").partition(":")[0]:
        error = {"type": kind, **error}
    verdict = _judge(status, error, words, headers, now, waits.in_error(error, words, now))
    return replace(verdict, detail=f"HTTP {status}{_label(error)}")


def of_error(error: Json, *, alone: bool = False, now: float | None = None) -> Verdict:
    """The verdict on an error inside a 200. ``alone`` says that it was the whole body, in place of an answer."""
    error, now = pruned(error), time.time() if now is None else now
    words, status = _words(error), status_in(error) or IN_BAND
    verdict = _judge(status, error, words, {}, now, waits.in_error(error, words, now))
    if alone and status in (IN_BAND, 404) and verdict.retry_after is None and not _meaning(status, error, words):
        # Some servers answer every unknown path in this way.
        return replace(verdict, cause=Cause.DISCONNECTED, detail="an error came with status 200", sign=Sign.UNREACHED)
    return verdict


def of_prose(body: bytes) -> Verdict:
    """The verdict on a 200 whose body is plain text or a web page."""
    words = body[:_MAX_WORDS].decode(errors="replace").strip()
    if words.startswith("<"):
        return Verdict(Cause.DISCONNECTED, "a web page came in place of an answer", sign=Sign.UNREACHED)
    return replace(of_error({"message": words}, alone=True), detail="plain text came in place of an answer")


def of_text(printed: str, now: float) -> Verdict | None:
    """The verdict on an error as an agent printed it, or ``None`` if it names no failure of a model call."""
    words = printed.strip()[:_MAX_WORDS].encode(errors="replace").decode()
    error = {"message": words}
    with suppress(ValueError, RecursionError):
        quoted = load(dump(json.JSONDecoder().raw_decode(words, words.index("{"))[0]))
        error = pruned(error_in(quoted) or obj(quoted)) or error
    stated = re.search(_STATUS_IN_TEXT, words, re.IGNORECASE)
    status = int(stated[1]) if stated else status_in(error) or IN_BAND
    verdict = _judge(status, error, words, {}, now, waits.in_error(error, words, now, zone=None))
    verdict = replace(verdict, detail=f"the agent reported an error{_label(error)}", error=None)
    if status != IN_BAND:
        return replace(verdict, detail=f"HTTP {status}{_label(error)}")
    if _meaning(status, error, words):
        return verdict
    met = _match(table.PRINTED, status, (), words.lower())
    return replace(verdict, cause=met.cause) if met else None


def of_exception(error: BaseException, *, connected: bool) -> Verdict:
    """The verdict on a transport failure. ``error`` is the operating system's, where there is one."""
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = getattr(error, "verify_message", "bad certificate")
        return Verdict(Cause.REJECTED, f"TLS check failed: {reason}; SSL_CERT_FILE can name a private CA")
    if connected:
        reset = isinstance(error, OSError) and error.errno == errno.ECONNRESET
        return Verdict(Cause.DISCONNECTED, "connection reset" if reset else "connection broke")
    if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
        return Verdict(Cause.REJECTED, "TLS check failed: no handshake; the server may speak plain HTTP")
    reasons = {socket.gaierror: "no such host", ConnectionRefusedError: "connection refused"}
    detail = next((text for kind, text in reasons.items() if isinstance(error, kind)), "could not connect")
    return Verdict(Cause.DISCONNECTED, detail, sign=Sign.UNREACHED)


def _judge(
    status: int, error: Json, words: str, headers: Mapping[str, str], now: float, stated: float | None
) -> Verdict:
    """``stated`` is the wait that the error itself states."""
    meaning = _meaning(status, error, words)
    if status == 429 and (reset := waits.until_plan_reset(headers, now)) is not None:
        meaning, stated = table.USAGE_LIMIT, reset
    elif meaning is table.GOOGLE_DAILY and (stated or 0) < _SHORT_WAIT:  # its RetryInfo is the per-minute one
        stated = waits.until_pacific_midnight(now)
    elif meaning is table.NO_CREDIT and stated is not None and status in table.USAGE_LIMIT.statuses:
        meaning = table.USAGE_LIMIT
    wait = max((wait for wait in (stated, waits.in_headers(headers, now)) if wait is not None), default=None)
    if wait is None and status == 429:
        wait = waits.until_reset(headers, now)
    is_limit = meaning.cause is Cause.RATE_LIMITED if meaning else status == 429
    if wait is None and is_limit and (wait := waits.until_any_date(words, now)) and wait > _SHORT_WAIT:
        meaning = table.USAGE_LIMIT

    verdict = Verdict(_by_status(status), f"in-band error{_label(error)}", wait, error=error, message=words or None)
    if meaning and meaning.deliberate:
        return replace(verdict, cause=meaning.cause, sign=Sign.NO_REMEDY, final=True)
    if meaning and meaning.resets:
        if wait is None and status == 402:
            meaning = table.NO_CREDIT
        elif wait is not None or not re.search(_SHORT_LIMIT, words, re.IGNORECASE):
            return replace(verdict, cause=meaning.cause, sign=Sign.USAGE_LIMIT)
    if status == 402 and wait is not None and _limit_source(error) == "openrouter_in_flight_budget":
        meaning = table.THROTTLED
    cause = meaning.cause if meaning else verdict.cause
    final = bool(meaning and meaning.final) or (status in _BAD_REQUEST and _blames_request(error, words))

    retry = {"true": True, "false": False}.get(headers.get("x-should-retry", "").lower())
    if retry is None and obj(error.get("availability")).get("retryable") in (True, False):
        retry = error["availability"]["retryable"]
    if retry is False:
        cause, final = Cause.REJECTED if cause in TRANSIENT else cause, True
    elif retry and cause in (Cause.REJECTED, Cause.UNAUTHORIZED) and meaning is not table.HOPELESS:
        cause = Cause.OVERLOADED
    return replace(verdict, cause=cause, final=final and cause not in TRANSIENT)


def _blames_request(error: Json, words: str) -> bool:
    """Whether an error names its type or code. Gateways also answer 400 with a name for their own failure."""
    meaning = _meaning(IN_BAND, error, words)
    return bool(_codes(error)) and not (meaning and meaning.cause in TRANSIENT and not meaning.resets)


def _by_status(status: int) -> Cause:
    # An error that says nothing of itself came from a server that had accepted the request.
    return table.BY_STATUS.get(status, Cause.REJECTED if 400 <= status < 500 else Cause.OVERLOADED)


def _meaning(status: int, error: Json, words: str) -> Meaning | None:
    """What the error table says, if anything."""
    codes = _codes(error)
    said = f"{words} {dump(error.get('details'))[: 2 * _MAX_WORDS].decode()}".removesuffix(" null").lower()
    meaning = _match(table.OVERRIDING, status, codes, said)
    if status < 500 and not (meaning and meaning.cause is Cause.CONTEXT_OVERFLOW) and _can_never_fit(said):
        return table.HOPELESS
    if meaning or status != IN_BAND:
        return meaning
    if error_type := _error_type(error):  # those that the table lacks stand for a 4xx
        return _match(table.WITHOUT_STATUS, status, [error_type], "") or table.REFUSED
    by_code = (_match(table.WITHOUT_STATUS, status, [code], "") for code in codes)
    return next(filter(None, by_code), None) or _match(table.WITHOUT_STATUS, status, (), said)


def _match(rows: Sequence[Row], status: int, codes: Sequence[str], said: str) -> Meaning | None:
    """The first row that matches. A code that the words quote, as a gateway's do, counts like a wording."""
    quoted = re.findall(_QUOTED_CODE, said)[:10]
    for row in rows:
        named = [*codes, *quoted] if status in row.meaning.statuses else codes
        if any(fnmatchcase(code, pattern) for pattern in row.codes.split() for code in named):
            return row.meaning
        if row.wording and status in row.meaning.statuses and re.search(row.wording, said):
            return row.meaning
    return None


def _can_never_fit(said: str) -> bool:
    """Whether a rate limit's own figures show that the request alone is above it."""
    figure = r"(?: of| is)?[ :=~]{1,3}([0-9][0-9,]{0,14}+)(?![.0-9a-z]*[0-9a-z]| ?(?:requests|rpm|calls))"
    limit, requested = (re.search(rf"\b{name}{figure}", said) for name in ("limit", "request(?:ed|(?= of))"))
    return bool(limit and requested and int(requested[1].replace(",", "")) > int(limit[1].replace(",", "")))


def _words(error: Json) -> str:
    """The provider's own words. OpenRouter quotes those of the provider behind it."""
    said = next(filter(None, map(error.get, ("message", "Message", "msg", "detail", "title"))), "")
    return _joined(said, obj(error.get("metadata")).get("raw"))


def _joined(*parts: object) -> str:
    texts = (text(part) or dump(pruned({"": part}).get("")).decode() for part in parts if part and part is not True)
    return ": ".join(part[:_MAX_WORDS] for part in texts).strip()[:_MAX_WORDS]


def _limit_source(error: Json) -> object:
    return obj(error.get("metadata")).get("limit_source")


def _error_type(error: Json) -> str:
    """OpenRouter's own name for the cause."""
    return text(error.get("error_type") or obj(error.get("metadata")).get("error_type"))[:100].lower()


def _codes(error: Json) -> list[str]:
    """The names that an error gives itself, the most specific first. A copy of the status is none."""
    details = error.get("details")
    found = [_error_type(error), obj(details).get("error_code"), *(part.get("reason") for part in objects(details))]
    found += map(error.get, ("code", "type", "status"))
    codes = (str(code)[:100].lower() for code in found[-10:] if code and type(code) in (str, int))
    return [
        code
        for code in codes
        if not re.fullmatch("[45][0-9][0-9]|bad request|urn:.*bad-request|error|none|null|unknown|about:blank", code)
    ]


def _label(error: Json) -> str:
    """The error's code for our own message, if it is a plain word."""
    return next((f" {code}" for code in _codes(error) if re.fullmatch("[a-z_]{1,48}", code)), "")
