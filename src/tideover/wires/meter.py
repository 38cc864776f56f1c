"""Follows one attempt's response: which bytes may be passed on, what they cost, and how it ended."""

from tideover.budgets import MAX_EVENT, MIB
from tideover.verdicts import TRANSIENT, Cause, Verdict
from tideover.wires import classify, sse
from tideover.wires.base import Wire
from tideover.wires.payloads import load, obj

_TOO_LARGE = Verdict(Cause.REJECTED, f"one event passed the limit of {MAX_EVENT // MIB} MiB")


class Meter:
    """Provider bytes go in, whole events come out. Our own keepalives never pass through here."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.provider_bytes = 0
        self.real_events = 0
        self.failure: Verdict | None = None
        self.error_shown = False
        """The events passed on hold the provider's own error, in a form that its SDK raises on."""
        self._framer = sse.Framer()
        self._started = False

    @property
    def over(self) -> bool:
        """Nothing that may still come can change the verdict."""
        return self.wire.ended or self.failure is not None

    @property
    def unfinished(self) -> int:
        """The size of the event that has not come whole yet."""
        return len(self._framer.tail)

    def feed(self, chunk: bytes) -> bytes:
        """Return the whole events that ``chunk`` completes, less any that a client must not see."""
        self.provider_bytes += len(chunk)
        whole = self._framer.feed(chunk)
        if self.over:
            return whole if self.failure is None or self.error_shown else b""
        if whole:
            first, self._started = not self._started, True
            for start, end, name, data in sse.events(whole, first):
                if end - start > MAX_EVENT:
                    self.failure = _TOO_LARGE
                else:
                    self._read(name, data)
                if self.failure is not None:
                    refused = self.failure.error is not None and self.failure.cause not in TRANSIENT
                    return whole if self.error_shown else whole[: end if refused else start]
                if self.wire.ended:
                    return whole
        if len(self._framer.tail) > MAX_EVENT:
            self.failure = _TOO_LARGE
        return whole

    def _read(self, name: bytes, data: bytes) -> None:
        wire = self.wire
        event = load(data) if data.lstrip().startswith(b"{") else None
        if event is not None:
            self.real_events += wire.read(event)
            error = classify.error_in(event) or wire.error
        else:
            error = None
            if data.strip() == b"[DONE]":
                self.failure = wire.read_done()
            elif data.lstrip().startswith(b"{"):
                self.failure = Verdict(Cause.TRUNCATED, "an event was cut inside its JSON")
        if error is None and name in (b"error", sse.ERROR_FIELD):
            error = event or {"message": data.decode(errors="replace")}
        if error is not None:
            self.failure = classify.of_error(error)
            self.error_shown = self.failure.cause not in TRANSIENT and wire.sdk_raises(name, obj(event))

    def verdict(self, broken: Verdict | None) -> Verdict | None:
        """The verdict once the stream has stopped, cleanly or ``broken``. ``None`` is whole."""
        if self.failure is not None:
            return self.failure
        if self.wire.whole(clean=broken is None):
            return None
        if broken is not None:
            return broken
        if not self.real_events and isinstance(document := load(bytes(self._framer.tail)), dict):
            error = classify.error_in(document)
            return classify.of_error(error) if error else Verdict(Cause.REJECTED, "JSON came in place of a stream")
        return Verdict(Cause.TRUNCATED, f"the stream ended without {self.wire.ending}")

    def verdict_on_document(self, body: bytes) -> Verdict | None:
        """The verdict on a response that was not streamed."""
        document = load(body)
        self.wire.output = bool(body.strip())
        if not isinstance(document, dict):
            return Verdict(Cause.TRUNCATED, "the response is not whole JSON")
        self.wire.read_document(document)
        if error := self.wire.error or classify.error_in(document):
            self.wire.output = False
            return classify.of_error(error)
        return None
