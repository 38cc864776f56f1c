import pytest
from hypothesis import given
from hypothesis import strategies as st

from tideover.wires import sse


def frame(*chunks):
    framer = sse.Framer()
    blocks = [framer.feed(chunk) for chunk in chunks]
    events = [
        (name, data)
        for index, block in enumerate(filter(None, blocks))
        for *_, name, data in sse.events(block, first=index == 0)
    ]
    return b"".join(blocks), events, bytes(framer.tail)


STREAM = (
    "\ufeffdata: é😀\r\n\r\n: note\n\nevent: a\ndata:one\ndata:  two\n\ndata\r\rid: 7\n\ndata: x\u2028y\r\n\r\n"
).encode()
EVENTS = [(b"", "é😀".encode()), (b"a", b"one\n two"), (b"", b""), (b"", "x\u2028y".encode())]


def test_the_whatwg_rules():
    assert frame(STREAM) == (STREAM, EVENTS, b"")


@pytest.mark.parametrize("cut", range(1, len(STREAM)))
def test_splitting_changes_nothing(cut):
    assert frame(STREAM[:cut], STREAM[cut:]) == (STREAM, EVENTS, b"")


def test_an_unfinished_event_is_kept_back():
    assert frame(b"data: a\n\ndata: b\r\n") == (b"data: a\n\n", [(b"", b"a")], b"data: b\r\n")


@given(st.lists(st.sampled_from([b"data: a", b"event: e", b":c", b"\n", b"\r", b"\r\n"]), max_size=30))
def test_any_mix_of_line_ends_reads_the_same_byte_by_byte(parts):
    stream = b"data: first" + b"".join(parts)
    whole, events, tail = frame(*(stream[index : index + 1] for index in range(len(stream))))
    assert events == frame(stream)[1]
    assert whole + tail == stream
