"""Follows one attempt's response: which bytes may be passed on, what they cost, and how it ended."""

from contextlib import suppress

from tideover.budgets import MAX_ERROR_BODY, MAX_EVENT, MIB
from tideover.providers import classify
from tideover.turn import non_answers
from tideover.turn.trailer import Trailer
from tideover.verdicts import TRANSIENT, Cause, Sign, Verdict
from tideover.wires import framing, sse, structure
from tideover.wires.base import Wire
from tideover.wires.payloads import Json, has_too_many_values, load, obj

_TOO_LARGE = Verdict(Cause.REJECTED, f"one event passed the limit of {MAX_EVENT // MIB} MiB", final=True)
_MAX_WHITE_SPACE = 100_000
_WHITE_SPACE = Verdict(Cause.STALLED, f"the model wrote {_MAX_WHITE_SPACE:,} characters of white space in a row")
_MAX_EMPTY_EVENTS = 50_000
_EMPTY_EVENTS = Verdict(Cause.STALLED, f"{_MAX_EMPTY_EVENTS:,} events in a row added nothing")


class Meter:
    """Provider bytes go in, whole events come out. Our own keepalives never pass through here."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.provider_bytes = 0
        self.real_events = 0
        """The events that added something."""
        self.failure: Verdict | None = None
        self.error_shown = False
        """The events passed on hold the provider's own error, in a form that its SDK raises on."""
        self.over = False
        """Nothing that may still come can change the verdict."""
        self.before_tool: int | None = None
        """How many bytes ``feed`` returned, in all, before the first event of the first tool call.

        It is 0 if that call was the first output, since the opening events are of no use without it.
        """
        self._framer = wire.framer()
        self.unfinished = self._framer.tail
        """The event that has not come whole yet."""
        self._returned = 0
        self._size_at_progress = 0
        self._empty_events = 0
        self._trailer: Trailer | None = None
        """Set if events that follow the verdict may be passed on."""
        self._opening = bytearray()
        """What came before the first real event. It may turn out to be no stream at all."""

    def feed(self, chunk: bytes) -> bytes:
        """Return the whole events that ``chunk`` completes, less any that a client must not see."""
        self.provider_bytes += len(chunk)
        return self._take(chunk)

    def finish(self) -> bytes:
        """Call this at a clean end of the body. Return a last event that lacked only its blank line, with it."""
        with suppress(framing.FramingError):
            if self.unfinished and (missing := self._framer.missing_end()):
                last = self._take(missing)
                return last if self.over or self.wire.whole(clean=True) else b""
        return b""

    def _take(self, chunk: bytes) -> bytes:
        real_events = self.real_events
        try:
            whole = self._framer.feed(chunk)
            if self.over:
                return self._trailer.take(whole) if self._trailer else b""
            if not (self.wire.output and self._read_deltas(whole)):
                whole = self._read_events(whole)
        except framing.FramingError as error:
            self._stop(structure.unusable(str(error)))
            return b""
        self._returned += len(whole)
        if not self.real_events and len(self._opening) < MAX_ERROR_BODY:
            self._opening += whole[:MAX_ERROR_BODY]
            if self.failure and self.failure.cause is Cause.TRUNCATED:
                self.failure = non_answers.misformatted(self.wire, bytes(self._opening)) or self.failure
        if self.real_events != real_events:
            self._size_at_progress = self.wire.output_size
        elif self.wire.output_size - self._size_at_progress > _MAX_WHITE_SPACE:
            self._stop(_WHITE_SPACE)
        if len(self.unfinished) > MAX_EVENT:
            self._stop(_TOO_LARGE)
        return whole

    def _stop(self, failure: Verdict) -> None:
        if not self.over:
            self.failure, self.over = failure, True

    def _read_deltas(self, whole: bytes) -> bool:
        """The proxy's hot path. Nearly every read holds only plain deltas, which are decoded in one call."""
        decoder = self.wire.deltas
        if decoder is None or len(whole) > MIB or not (found := self._framer.as_array(whole)):
            return False
        array, events = found
        try:
            deltas = decoder.decode(array)
        except (ValueError, RecursionError):
            return False
        if len(deltas) != events or not deltas or (added := self.wire.read_deltas(deltas)) is None:
            return False
        self.real_events += added
        self._empty_events = 0 if added else self._empty_events + events
        if self._empty_events > _MAX_EMPTY_EVENTS:
            self._stop(_EMPTY_EVENTS)
        return True

    def _read_events(self, whole: bytes) -> bytes:
        wire = self.wire
        for start, end, name, data in self._framer.events(whole):
            self._empty_events += 1
            if end - start > MAX_EVENT:
                self.failure = _TOO_LARGE
            elif self._empty_events > _MAX_EMPTY_EVENTS:
                self.failure = _EMPTY_EVENTS
            elif data == sse.DONE or type(event := load(data)) is not dict:
                self._read_other(name, data)
            else:
                had_output = wire.output
                if name != framing.UNFRAMED and wire.read(event):
                    self.real_events, self._empty_events = self.real_events + 1, 0
                if wire.tool_call and self.before_tool is None:
                    self.before_tool = self._returned + start if had_output else 0
                error = classify.error_in(event) or wire.error or structure.error_in_place_of_event(event)
                if error or (name == framing.ERROR and event):
                    self._fail(error or event, name, event)
                elif wire.broken:
                    self.failure = wire.broken
            if wire.ended or self.failure is not None:
                return self._end(whole, start, end)
        return whole

    def _end(self, whole: bytes, start: int, end: int) -> bytes:
        """The event from ``start`` to ``end`` has settled the verdict. Return what of ``whole`` may be passed on."""
        self.over = True
        failure = self.failure = self.failure or self.wire.check()
        if failure is None or failure.sign is Sign.ODD_USABLE or self.error_shown:
            self._trailer = Trailer(type(self.wire), after_refusal=self.error_shown)
            return whole[:end] + self._trailer.take(whole[end:])
        refused = failure.error is not None and failure.cause not in TRANSIENT
        return whole[: end if refused else start]

    def _read_other(self, name: bytes, data: bytes) -> None:
        """An event that is no JSON object. Any but these is some provider's keepalive."""
        if has_too_many_values(data):
            self.failure = non_answers.TOO_MANY_VALUES
        elif name == framing.UNFRAMED:
            return  # part of a document that has blank lines in it
        elif data.lstrip().startswith(b"{"):
            self.wire.read_fragment(data)
            self.failure = non_answers.of_broken_event(data)
        elif name == framing.ERROR:
            self._fail({"message": data.decode(errors="replace")}, name, {})
        elif data.strip() == sse.DONE:
            self.failure = self.wire.read_done()

    def _fail(self, error: Json, name: bytes, event: Json) -> None:
        alone = name == framing.UNFRAMED and not self.real_events
        self.failure = classify.of_error(error, alone=alone)
        self.error_shown = self.failure.cause not in TRANSIENT and self.wire.sdk_raises(name, event)

    def verdict(self, broken: Verdict | None) -> Verdict | None:
        """The verdict once the stream has stopped, cleanly or ``broken``. ``None`` is whole."""
        if self.over:
            return self.failure
        if self.wire.whole(clean=broken is None):
            return self.wire.check()
        rest = bytes(self.unfinished if self.real_events else self._opening + self.unfinished)
        self.wire.read_fragment(rest)
        document = obj(load(rest.removeprefix(sse.BOM)))
        if error := classify.error_in(document):
            return classify.of_error(error, alone=not self.real_events)
        if broken is not None:
            return broken
        if not self.real_events:
            if document:
                return non_answers.error_alone(document) or Verdict(Cause.REJECTED, "JSON came in place of a stream")
            if non_answers.is_prose(rest):
                return classify.of_prose(rest)
            if misformatted := non_answers.misformatted(self.wire, rest):
                return misformatted
        return self.wire.cut() if self.unfinished.strip() else self.wire.without_ending()

    def verdict_on_document(self, body: bytes) -> Verdict | None:
        """The verdict on a response that was not streamed."""
        wire, body = self.wire, body.removeprefix(sse.BOM).strip()
        if (document := wire.as_document(load(body))) is None:
            wire.read_fragment(body)
            wire.output &= not non_answers.is_prose(body)
            return non_answers.of_document(body)
        wire.read_document(document)
        if error := wire.error or classify.error_in(document):
            wire.output = wire.output_size > 0
            return classify.of_error(error, alone=not wire.error and not wire.begun)
        verdict = wire.broken or wire.check()
        if verdict is structure.NO_ANSWER:
            wire.output = False
            return non_answers.error_alone(document) or verdict
        return verdict
