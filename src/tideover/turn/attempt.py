"""One attempt while it is open: its response so far, its idle clocks, and at last its result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from tideover.budgets import ERROR_BODY_WAIT, LINGER, MAX_ERROR_BODY, MAX_HELD, MIB, format_duration
from tideover.providers import classify, redaction
from tideover.providers.prices import BYTES_PER_TOKEN, Bill
from tideover.records import Booking, Usage
from tideover.turn.meter import Meter
from tideover.turn.terms import Target, Terms
from tideover.verdicts import PERMANENT, Cause, Sign, Verdict
from tideover.wires.payloads import dump, load, printable

_TOO_LARGE = Verdict(Cause.REJECTED, f"a held turn passed the limit of {MAX_HELD // MIB} MiB", final=True)
_WEB_PAGE = Verdict(Cause.DISCONNECTED, "a web page came in place of an answer", sign=Sign.UNREACHED)
_REQUEST_ID_HEADERS = ("request-id", "x-request-id", "x-amzn-requestid", "apim-request-id", "x-generation-id")
_MAX_SILENCES = 50
_TURNED_AWAY = frozenset({*range(300, 500), 503, 529}) - {408, 499}
"""The statuses of a request on which no work was begun."""
UNSEEN_TOOL = "(unseen)"


class OpenAttempt:
    def __init__(self, booking: Booking, target: Target, terms: Terms, upstream_idle: float, now: float) -> None:
        self.number = booking.number
        self.target, self.target_number = target, booking.target
        self.meter = Meter(terms.wire(target.destination.settings.finish_reason))
        self.status: int | None = None
        self.headers: Mapping[str, str] = {}
        self.streamed = False
        """The body is read as events. Otherwise it is one document, or a refusal."""
        self.held = bytearray()
        """What the client has not had."""
        self.ended = False
        self.verdict: Verdict | None = None
        """Once it has ended, why it is not whole."""
        self.output_at: float | None = None
        self.progress_at = now
        """When an event last added something. A provider's keepalives do not."""
        self.longest_silence = 0.0
        self._opened = booking
        self._terms = terms
        self._progress_idle = target.progress_idle(terms.budgets)
        self._upstream_idle = upstream_idle if terms.request.stream else self._progress_idle
        self._started_at = self._byte_at = now
        self._read_until: float | None = None
        """Set once only the rest of the body is awaited, and no longer the model."""
        self._left_it = self._blanked = False
        self._released = 0
        self._secrets: Sequence[bytes] = ()
        self._silences: list[tuple[float, float]] = []

    # The response.

    def take_headers(self, status: int, headers: Mapping[str, str], secrets: Sequence[bytes], now: float) -> None:
        self.status, self.headers, self._secrets, self._byte_at = status, headers, secrets, now
        if self.refused:
            self._read_until = now + ERROR_BODY_WAIT
        elif headers.get("content-type", "").lower().startswith("text/html"):
            self._end(_WEB_PAGE)
        else:
            self.streamed = self._terms.request.stream

    def take_data(self, chunk: bytes, now: float) -> None:
        meter = self.meter
        if self.streamed:
            real_events, self._byte_at = meter.real_events, now
            self.held += meter.feed(chunk)
            if meter.real_events != real_events:
                self._note_silence(now)
                self.progress_at = now
            if meter.wire.output and self.output_at is None:
                self.output_at = now
        else:
            meter.provider_bytes += len(chunk)
            self.held += chunk
            meter.wire.output |= not self.refused and not chunk.isspace()  # blank lines are keepalives

        if self.refused and len(self.held) >= MAX_ERROR_BODY:
            self.take_end(None, now)
        elif self.size > MAX_HELD:
            self._end(_TOO_LARGE)
        elif meter.failure is not None and not meter.error_shown and meter.failure.sign is not Sign.ODD_USABLE:
            self._end(meter.failure)  # nothing that follows would be passed on
        elif meter.over and self._read_until is None:
            self._read_until = now + LINGER  # for the body's end, so that the connection can be used again

    def take_end(self, broken: Verdict | None, now: float) -> None:
        if self.status is not None and self.refused:
            self._end(classify.of_response(self.status, self.headers, bytes(self.held), self._terms.unix_time(now)))
        elif broken is not None:
            if not self.streamed:
                self.meter.wire.read_fragment(bytes(self.held))
            self._end(self.meter.verdict(broken))
        elif self.streamed:
            self.held += self.meter.finish()
            self._end(self.meter.verdict(None))
        else:
            self._end(self.meter.verdict_on_document(bytes(self.held)))
        if self.meter.wire.output and self.output_at is None:
            self.output_at = now

    def leave(self, why: Verdict, now: float) -> None:
        """End it from our side. An answer or a refusal that has already come keeps its own verdict."""
        self._left_it = not self.refused and not self.meter.over
        self.take_end(why, now)

    def release(self) -> bytes:
        """Take the held events, up to the first tool call unless the answer is whole."""
        before_tool = None if self.whole or self._blanked else self.meter.before_tool
        size = len(self.held) if before_tool is None else max(before_tool - self._released, 0)
        events = bytes(memoryview(self.held)[:size])
        del self.held[:size]
        self._released += len(events)
        return events

    @property
    def refused(self) -> bool:
        return self.status is not None and not 200 <= self.status < 300

    @property
    def whole(self) -> bool:
        """A stream is whole from its last event on, though its body may not have ended yet."""
        return self.verdict is None if self.ended else self.meter.over and self.meter.failure is None

    @property
    def effect(self) -> str | None:
        """The provider-run tool that has begun, if it can change something."""
        return self.meter.wire.effect

    @property
    def size(self) -> int:
        return len(self.held) + len(self.meter.unfinished)

    def _end(self, verdict: Verdict | None) -> None:
        self.ended, self.verdict = True, verdict
        if verdict is not None and self._may_hide_an_effect(verdict):
            self.meter.wire.effect = self.effect or UNSEEN_TOOL
        if verdict is not None and verdict.error is not None:
            # Blanking moves the offsets, so a tool call is dropped first.
            self.held, self._blanked = bytearray(redaction.without(self._secrets, self.release())), True
            self.verdict = replace(verdict, error=load(redaction.without(self._secrets, dump(verdict.error))))

    def _may_hide_an_effect(self, verdict: Verdict) -> bool:
        """A response that is not streamed shows its tools only at its end, so a failure leaves them unknown."""
        request = self._terms.request
        if request.stream or not request.offers_effects or self.status in _TURNED_AWAY:
            return False
        return verdict.cause not in PERMANENT and verdict.sign not in (Sign.UNREACHED, Sign.ODD_USABLE)

    # The clocks.

    @property
    def awaits_model(self) -> bool:
        return self._read_until is None

    @property
    def due_at(self) -> float:
        """When ``time_out`` is due if nothing more comes."""
        return self._read_until or min(self._byte_at + self._upstream_idle, self.progress_at + self._progress_idle)

    def time_out(self, now: float) -> None:
        silent = self._byte_at + self._upstream_idle < self.progress_at + self._progress_idle
        missing, bound = ("byte", self._upstream_idle) if silent else ("output", self._progress_idle)
        detail = f"no {missing} for {format_duration(bound)}"
        self.leave(Verdict(Cause.STALLED, detail, sign=Sign.SILENT if silent else None), now)

    def restart_clocks(self, now: float) -> None:
        self._byte_at = self.progress_at = now

    def _note_silence(self, now: float) -> None:
        silence = now - self.progress_at
        if silence > self.longest_silence:
            self.longest_silence = silence
        if silence > self._terms.budgets.keepalive and len(self._silences) < _MAX_SILENCES:
            self._silences.append((round(self.progress_at - self._started_at, 3), round(now - self._started_at, 3)))

    # The result.

    def booking(self, now: float) -> Booking:
        """The attempt as it stands."""
        if self.ended:
            self._note_silence(now)
            self.progress_at = now
        wire, verdict = self.meter.wire, self.verdict
        request_id = next(filter(None, map(self.headers.get, _REQUEST_ID_HEADERS)), "")
        return msgspec.structs.replace(
            self._opened,
            status=self.status,
            request_id=printable(request_id) or None,
            elapsed_seconds=round(now - self._started_at, 3),
            ttft_seconds=None if self.output_at is None else round(self.output_at - self._started_at, 3),
            begun=wire.begun,
            silences=list(self._silences),
            provider_bytes=self.meter.provider_bytes,
            usage=wire.usage(),
            cost_usd=wire.cost(),
            estimated_cost_usd=None,
            cause=verdict and verdict.cause,
            detail=verdict and verdict.detail,
            message=verdict and redaction.excerpt(verdict.message, self._secrets),
            sign=verdict and verdict.sign,
            retry_after=verdict and verdict.retry_after,
        )

    def bill(self) -> Bill:
        """What there is to price: the reported usage, and a guess in case that is not whole."""
        wire = self.meter.wire
        if not self._may_be_billed():
            return Bill(self.target.destination, (), None)
        known = wire.usage() or Usage(None, None)
        written = wire.output_size or (0 if self.streamed else self.meter.provider_bytes)
        guess = Usage(
            known.input_tokens or tokens_in(len(self._terms.body)),
            known.output_tokens or tokens_in(written),
            known.cache_read_tokens,
            known.cache_write_tokens,
        )
        return Bill(self.target.destination, wire.billed(), guess)

    def _may_be_billed(self) -> bool:
        """An error before any output costs nothing. A model that had begun does, and so may one that we left."""
        wire, verdict = self.meter.wire, self.verdict
        if verdict is None or wire.begun or self._left_it:
            return not self.refused
        reported_output = (wire.usage() or Usage(None, None)).output_tokens
        was_cut = verdict.error is None and verdict.sign is not Sign.UNREACHED
        return bool(reported_output) or (was_cut and bool(self.meter.real_events or self.meter.unfinished))


def tokens_in(size: int) -> int:
    return math.ceil(size / BYTES_PER_TOKEN)
