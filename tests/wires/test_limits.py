"""Strange bodies are refused or read with bounded work, and large ordinary ones pass."""

import asyncio
import gzip
import json
import tracemalloc

import pytest

from tests.support.lab import CHAT, lab, sending, whole
from tests.support.virtual import virtual
from tests.wires.events import DONE, call_chunk, chunk, data, read
from tideover.budgets import MIB
from tideover.faults import render
from tideover.faults.model import Answer
from tideover.providers import classify
from tideover.turn.meter import Meter
from tideover.verdicts import Cause
from tideover.wires import WIRES, Chat, payloads

TOO_DEEP = b"[" * 900_000 + b"]" * 900_000  # from Python 3.14 on, the size of the stack sets the limit


def arrays(megabytes):
    return b'{"model":"m","choices":[' + b"[]," * (megabytes * MIB // 3) + b"[]]}"


def peak(function, *arguments):
    """What a function returns, and the most memory that it had."""
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("megabytes", [5, 48])
def test_a_document_of_empty_arrays_is_refused_without_being_decoded(megabytes):
    verdict, memory = peak(Meter(Chat()).verdict_on_document, body := arrays(megabytes))
    assert (verdict.cause, verdict.final) == (Cause.REJECTED, True)
    assert "1,000,000 values" in verdict.detail
    assert memory < 2 * len(body)


def test_and_so_is_an_event():
    verdict = read(Chat, b"data: %b\n\n" % arrays(5))[0].verdict(None)
    assert (verdict.final, "1,000,000 values" in verdict.detail) == (True, True)


@pytest.mark.parametrize(
    "rest",
    [b'"input":[%b1]' % (b"[]," * 400_000), b'"input":["\\ud83d",%b1]' % (b"[]," * 400_000)],
    ids=["plain", "half a surrogate pair"],
)
def test_a_conversation_is_never_decoded(rest):
    body = b'{"model":"m",%b}' % rest
    request, memory = peak(Chat.read_request, "/", body)
    assert (request.model, memory < 3 * len(body)) == ("m", True)


@pytest.mark.parametrize("wire", WIRES.values())
def test_a_request_with_endless_fields_or_depth_is_refused(wire):
    with pytest.raises(payloads.LimitError, match="1,000 top-level fields"):
        wire.read_request("/", b'{%b"a":1}' % b"".join(b'"%d":1,' % number for number in range(2000)))
    with pytest.raises(payloads.LimitError, match="nested too deeply"):
        wire.read_request("/", b'{"a":%b}' % TOO_DEEP)


async def test_such_a_request_gets_413_and_spends_no_turn():
    async with lab(max_turns=1) as it:
        reply = await it.call(data=b'{"a":%b}' % TOO_DEEP)
        assert (reply.status, "nested too deeply" in reply.error["message"]) == (413, True)
        assert (await it.call()).status == 200


@pytest.mark.parametrize("event", [b"data\n\n", chunk(content="")])
def test_a_flood_of_events_that_add_nothing_is_a_stall(event):
    meter, _ = read(Chat, chunk(content="a"))
    for _ in range(49):
        meter.feed(event * 1000)
    assert not meter.over
    meter.feed(event * 2000)
    assert meter.failure.cause is Cause.STALLED


def test_what_users_really_send_is_within_the_limits():
    images = [{"type": "image", "source": {"data": "A" * 5 * MIB}}] * 10
    table = {"type": "text", "text": "1,2,3,4,5\n" * 100_000}  # about a million tokens
    body = json.dumps({"model": "m", "messages": [{"content": [*images, table]}]}).encode()
    assert not payloads.has_too_many_values(body)
    assert Chat.read_request("/", body).model == "m"
    call = call_chunk(json.dumps({"content": table["text"]}), "1")
    assert read(Chat, chunk(images=[{"url": "A" * 10 * MIB}]), call, chunk("stop"), DONE)[0].verdict(None) is None


@pytest.mark.parametrize("depth", [200, 900, 990, 100_000])
def test_deep_nesting_gets_a_verdict_that_can_be_written_out(depth):
    nested = b"[" * depth + b"]" * depth
    error = b'{"error":{"code":"x","details":%b,"message":%b}}' % (nested, nested)
    verdicts = [
        classify.of_response(400, {}, error, 0),
        read(Chat, b"data: %b\n\n" % error)[0].verdict(None),
        Meter(Chat()).verdict_on_document(error),
    ]
    assert all(len(payloads.dump(verdict.error)) < 5000 for verdict in verdicts)
    assert Chat.with_model("/", b'{"model":"m","x":%b}' % nested, "b")[1].endswith(b"]}")


def test_an_event_of_endless_lines_is_refused():
    assert "100,000 lines" in read(Chat, b"data\n" * 200_000 + b"\n")[0].verdict(None).detail
    assert "100,000 lines" in read(Chat, b":\r" * 200_000)[0].verdict(None).detail


@pytest.mark.parametrize("wire", ["openai-chat", "openai-responses", "anthropic-messages"])
def test_runs_of_plain_deltas_are_not_read_one_by_one(wire):
    events = [event for _, event in render.stream(wire, Answer("word " * 200), "m", 1)]
    meter, one_by_one = Meter(WIRES[wire]()), []
    read_one = meter.wire.read
    meter.wire.read = lambda event: one_by_one.append(event) or read_one(event)
    for start in range(0, len(events), 10):
        meter.feed(b"".join(events[start : start + 10]))
    assert (meter.verdict(None), meter.wire.output_size) == (None, 1000)
    assert len(one_by_one) <= 20


def test_two_cut_events_that_would_join_into_one_are_still_cut():
    first, second = chunk(content="a").split(b', "choices"')
    meter, _ = read(Chat, chunk(content="a"))
    meter.feed(first + b'\n\ndata: "choices"' + second)
    assert meter.failure.cause is Cause.TRUNCATED


def test_an_error_among_plain_deltas_is_found():
    meter, _ = read(Chat, chunk(content="a"))
    meter.feed(chunk(content="b") + data(json.loads(chunk(content="c")[6:]) | {"error": {"code": 502}}))
    assert meter.failure.cause is Cause.OVERLOADED


@virtual
async def test_gzip_that_expands_to_blank_lines_is_refused_while_other_calls_go_on():
    bomb = sending(gzip.compress(b"\n" * 100 * MIB, 1), headers={"content-encoding": "gzip"})
    asked = asyncio.Event()

    async def handler(request):
        if asked.is_set():
            return await sending(whole(CHAT, 1))(request)
        asked.set()
        return await bomb(request)

    async with lab(handler=handler) as it:
        first = asyncio.create_task(it.call())
        await asked.wait()
        assert (await it.call()).body == whole(CHAT, 1)
        assert not first.done()
        assert "limit of 64 MiB" in (await first).error["message"]


def test_numbers_that_are_slow_to_convert_are_left_out_of_a_large_text():
    numbers = [b"7" * 4000, b"0." + b"7" * 4000, *[b"1e-320"] * 200_000]
    document = payloads.load(b'{"cost":0.25,"x":[%b],"prompt_tokens":9}' % b",".join(numbers))
    assert (document["cost"], document["prompt_tokens"]) == (0.25, 9)
    assert document["x"][:3] + document["x"][-1:] == [None, None, 1e-320, None]


def test_an_answer_with_endless_tool_calls_is_refused():
    body = b'{"choices":[{"message":{"tool_calls":[%b{}]}}]}' % (b"{}," * 10_000)
    assert "10,000 tool calls" in Meter(Chat()).verdict_on_document(body).detail
