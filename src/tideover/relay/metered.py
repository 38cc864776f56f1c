"""Counts a forwarded request that runs a model, such as a compaction or an embedding, as a turn with one attempt."""

import asyncio
import contextlib
import json
import re
import time
import uuid

from msgspec.structs import replace

from tideover.budgets import CAP_CHECK, KIB
from tideover.errors import UnavailableError
from tideover.leases import caps
from tideover.providers import classify, prices, redaction
from tideover.providers.credentials import Outgoing
from tideover.providers.routes import Destination
from tideover.records import Booking, Stop, Usage
from tideover.relay.call import Shared
from tideover.relay.reply import Reply
from tideover.turn.attempt import tokens_in
from tideover.verdicts import Cause, Outcome, Verdict
from tideover.wires import billing
from tideover.wires.payloads import Fields, Json, LimitError, count, obj, printable

_FREE = re.compile(r"(count.?tokens|input_tokens|tokenize|/api/show|/moderations)$", re.IGNORECASE)
_PAID = re.compile(
    r"/(compact|embeddings|completions|rerank|search|batches|videos|converse(-stream)?|(images|audio)/\w+)$"
    r"|:\w*(embedContents?|predict\w*|generateContent)$",
    re.IGNORECASE,
)
_MODEL_IN_PATH = re.compile(r"/(?:models?|deployments)/([^/:]+)[/:]")
_KEPT = 64 * KIB  # of the end of a response, which is where usage stands


def model_of(request: Outgoing) -> str | None:
    """The model that a request runs, empty if it names none, or ``None`` if it runs none."""
    if request.method != "POST" or _FREE.search(request.path):
        return None
    named = ""
    with contextlib.suppress(LimitError):  # an upload can hold anything
        named = printable(Fields(request.body)["model"])
    if not named and not _PAID.search(request.path):
        return None
    return named or next(map(printable, _MODEL_IN_PATH.findall(request.path)), "")


class Metered:
    def __init__(
        self, shared: Shared, admission: caps.Admission, destination: Destination, model: str, size: int
    ) -> None:
        """``size`` is the request's."""
        self._shared = shared
        self._capped = admission.cost_capped
        self._size = size
        self._tail = b""
        self._reply: Reply | None = None
        self._bill = prices.Bill(destination, (), Usage(tokens_in(size), 0))
        self._booking = Booking(
            id=uuid.uuid4().hex,
            run_id=admission.lease.id,
            turn=admission.turn,
            provider=destination.name,
            model=model,
            wire="other",
            started_at=time.time(),
        )

    async def open(self) -> Stop | None:
        """Wait for room under any cost cap. Raises ``UnavailableError``."""
        booking, books = self._booking, self._shared.books
        if not self._capped:
            books.note(booking, self._bill)
            return None
        booking = await asyncio.to_thread(self._with_reservation)
        if booking.reserved_usd is None:
            return Stop(Outcome.FAILED, Cause.REJECTED, prices.unpriced(booking.provider, booking.model))
        try:
            while not (room := await self._shared.database.write(caps.reserve, booking, time.time())):
                await asyncio.sleep(CAP_CHECK)
                booking = replace(booking, started_at=time.time())
        except (UnavailableError, asyncio.CancelledError):
            books.withdraw(booking.id)  # a write that we stopped waiting for may have landed
            raise
        self._booking = replace(booking, estimated_cost_usd=None)
        return room if isinstance(room, Stop) else None

    def saw(self, reply: Reply, chunk: bytes) -> None:
        self._reply, self._tail = reply, (self._tail + chunk[-_KEPT:])[-_KEPT:]
        self._booking = replace(self._booking, provider_bytes=self._booking.provider_bytes + len(chunk))

    def close(self, broken: Verdict | None) -> None:
        reply, verdict, bill, now = self._reply, broken, self._bill, time.time()
        if reply is not None and reply.status >= 300:
            verdict = classify.of_response(reply.status, reply.headers, self._tail, now)
        if (reply.status >= 300) if reply else verdict is not None and verdict.sign is not None:
            bill = replace(bill, guess=None)  # it was refused, or never got there
        reported = _last_usage(self._tail)
        if usage := _tokens(reported):
            bill = replace(bill, parts=[billing.Charge(usage)])
        booking = replace(
            self._booking,
            open=False,
            status=reply and reply.status,
            elapsed_seconds=round(now - self._booking.started_at, 3),
            usage=usage,
            cost_usd=billing.stated_cost(reported),
            cause=verdict and verdict.cause,
            detail=verdict and verdict.detail,
            message=verdict and redaction.excerpt(verdict.message, reply.secrets if reply else ()),
        )
        self._shared.books.close(booking, bill)

    def _with_reservation(self) -> Booking:
        """A request that names no model has no price to find, so it is only refused once the cap is reached."""
        model = self._booking.model
        ceiling = prices.ceiling(self._bill.destination, model, self._size) if model else 0
        return replace(prices.settle(self._booking, self._bill), reserved_usd=ceiling)


def _last_usage(tail: bytes) -> Json:
    text = tail.decode(errors="replace")
    with contextlib.suppress(ValueError, IndexError, RecursionError):
        start = list(re.finditer(r'"usage"\s*:\s*(?=\{)', text))[-1].end()
        return obj(json.JSONDecoder().raw_decode(text, start)[0])
    return {}


def _tokens(reported: Json) -> Usage | None:
    """An embedding reports no output."""
    names = ("input_tokens", "output_tokens") if "input_tokens" in reported else ("prompt_tokens", "completion_tokens")
    return billing.openai_usage({**reported, names[1]: count(reported.get(names[1])) or 0}, *names)
