"""Server-sent events, by the WHATWG rules, without changing a byte."""

import re

BOM = b"\xef\xbb\xbf"
ERROR_FIELD = b"error:"
"""Stands as the name of an event that has an ``error:`` field in place of ``data:`` (older llama.cpp)."""
_PLAIN = re.compile(rb"(?:event: ([\w.]*)\n)?data: (.*+)\n\n")

Event = tuple[int, int, bytes, bytes]
"""Where it starts and ends, its name and its data."""


class Framer:
    """Cuts a byte stream at event boundaries, in time linear in its length."""

    __slots__ = ("_after_cr", "tail")

    def __init__(self) -> None:
        self.tail = bytearray()
        """The unfinished event."""
        self._after_cr = False

    def feed(self, chunk: bytes) -> bytes:
        """Return the whole events that ``chunk`` completes."""
        tail = self.tail
        if not tail and chunk.endswith(b"\n\n"):
            self._after_cr = False
            return chunk
        start = max(len(tail) - 1, 0)
        tail += chunk
        # Two line ends in a row, of whatever kind, contain one of these pairs.
        pair = max(tail.rfind(b"\n\n", start), tail.rfind(b"\n\r", start), tail.rfind(b"\r\r", start))
        end = pair + 2 if pair >= 0 else 0
        ends_in_cr = tail[end - 1 : end] == b"\r" if end else self._after_cr
        if ends_in_cr and tail[end : end + 1] == b"\n":
            end += 1
        whole = bytes(tail[:end])
        del tail[:end]
        self._after_cr = not tail and whole.endswith(b"\r")
        return whole


def events(whole: bytes, first: bool = False) -> list[Event]:
    """The events that have data. ``first`` skips a leading BOM."""
    if b"\r" not in whole and (plain := _PLAIN.fullmatch(whole)):  # nearly every read of a live stream
        return [(0, len(whole), plain[1] or b"", plain[2])]
    start = end = len(BOM) if first and whole.startswith(BOM) else 0
    found, name, data = [], b"", []
    for line in whole[end:].splitlines(keepends=True):
        end += len(line)
        field, _, value = line.rstrip(b"\r\n").partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ")
        elif field == b"error":
            name, data = ERROR_FIELD, [value.removeprefix(b" ")]
        elif line[0] in b"\r\n":
            if data:
                found.append((start, end, name, b"\n".join(data)))
            start, name, data = end, b"", []
    return found


def encode(data: bytes, name: str | None = None) -> bytes:
    """One event. ``data`` is a single line, as JSON is."""
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % data
