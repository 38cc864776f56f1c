"""What a client receives: P1 to P4."""

import asyncio
import gzip
import itertools
import json
import zlib

import aiohttp
import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import virtual as virtual_time
from tests.support.lab import CHAT, MESSAGES, RESPONSES, V1_WIRES, lab, sending, whole
from tests.support.machine import until
from tests.support.virtual import virtual
from tideover.budgets import MIB
from tideover.faults.hop import Hop
from tideover.faults.sockets import reset
from tideover.wires import sse
from tideover.wires.base import COMMENT

each_wire = pytest.mark.parametrize("wire", V1_WIRES)
each_delivery = pytest.mark.parametrize("delivery", ["hold", "live"])
MID_ANSWER = {
    "eof": "truncated",
    "torn": "truncated",
    "bare-done": "truncated",
    "reset": "disconnected",
    "drop": "disconnected",
    "error": "overloaded",
    "hang": "stalled",
    "ping-hang": "stalled",
}
SHORT = {"upstream_idle": "20s", "progress_idle": "40s"}


@each_wire
@virtual
async def test_a_held_turn_hides_every_fault(wire):
    async with lab(*MID_ANSWER, "overload", "rate-limit", budgets=SHORT) as it:
        reply = await it.call(wire)
        assert reply.body == whole(wire, 11)
        assert await it.causes() == [*MID_ANSWER.values(), "overloaded", "rate_limited", None]
        assert len({request.raw for request in it.provider.requests}) == 1


@each_wire
@pytest.mark.parametrize("fault", MID_ANSWER)
@virtual
async def test_a_live_cut_ends_in_a_typed_verdict_after_whole_events(wire, fault):
    async with lab(fault, delivery="live", budgets=SHORT) as it:
        reply = await it.call(wire)
        assert len(it.provider.requests) == 1
    before = reply.body.partition(b"event: error")[0].replace(b": ping\n\n", b"")
    assert before.endswith(b"\n\n")
    assert whole(wire, 1).startswith(before)
    assert reply.error["code"] == MID_ANSWER[fault]
    assert b"data: [DONE]" not in reply.body  # the SDK stops reading there, and would never see the error
    assert (b"response.failed" in reply.body) == (wire == RESPONSES)


@each_wire
@virtual
async def test_live_delivery_retries_unseen_until_the_first_output(wire):
    opening, calls = whole(wire, 1).partition(b"\n\n")[0] + b"\n\n", []

    async def handler(request):
        calls.append(request)
        return await sending(opening if len(calls) == 1 else whole(wire, 2))(request)

    async with lab(handler=handler, delivery="live") as it:
        assert (await it.call(wire)).raw == whole(wire, 2)


@virtual
async def test_live_events_arrive_as_they_come():
    events = whole(CHAT, 1).split(b"\n\n")[:-1]
    async with lab(handler=sending(*(event + b"\n\n" for event in events), gap=1), delivery="live") as it:
        async with it.post() as response:
            times = [asyncio.get_running_loop().time() async for line in response.content if line.strip()]
    assert [round(later - times[0]) for later in times] == [0, *range(len(events) - 1)]


@each_delivery
@pytest.mark.parametrize("keepalive", ["15s", "1h"])
@virtual
async def test_a_29s_silence_survives_a_20s_hop_only_with_keepalives(delivery, keepalive):
    async with lab("silence:29s", budgets={"keepalive": keepalive}, delivery=delivery) as it:
        async with Hop(int(it.url.rpartition(":")[2]), idle=20).listening() as port:
            call = it.call(url=f"http://127.0.0.1:{port}")
            if keepalive == "1h":
                with pytest.raises(aiohttp.ClientConnectionError):
                    await call
                return
            assert (await call).raw == COMMENT + whole(CHAT, 1)
        [attempt] = await it.attempts()
    assert (attempt.keepalives, attempt.provider_bytes) == (1, len(whole(CHAT, 1)))
    assert attempt.ttft_seconds == pytest.approx(29, abs=0.2)


@virtual
async def test_the_hop_does_not_take_a_pause_of_its_own_process_for_silence():
    async with lab("silence:50s") as it, Hop(int(it.url.rpartition(":")[2]), idle=20).listening() as port:
        call = asyncio.create_task(it.call(url=f"http://127.0.0.1:{port}"))
        await asyncio.sleep(2)
        asyncio.get_running_loop()._clock.now += 30
        assert (await call).body == whole(CHAT, 1)


@virtual
async def test_keepalives_flow_before_the_headers_and_through_a_ladder_wait():
    async with lab("overload:40s", "rate-limit:60s") as it:
        reply = await it.call()
        assert reply.raw == COMMENT * 6 + whole(CHAT, 3)
        assert [attempt.keepalives for attempt in await it.attempts()] == [2, 0, 4]


@settings(max_examples=20)
@given(st.sampled_from(V1_WIRES), st.sampled_from(["hold", "live"]), st.lists(st.floats(0, 1), max_size=8))
def test_keepalives_at_any_moment_change_no_event_and_no_reading(wire, delivery, pauses):
    data = whole(wire, 1)
    cuts = [0, *sorted(int(pause * (len(data) - 1)) for pause in pauses), len(data)]
    pieces = [data[start:end] for start, end in itertools.pairwise(cuts)]

    async def play(keepalive):
        handler = sending(*(step for piece in pieces for step in (3, piece) if step))
        async with lab(handler=handler, delivery=delivery, budgets={"keepalive": keepalive}) as it:
            reply = await it.call(wire)
            [attempt] = await it.attempts()
        assert reply.body == data
        assert attempt.keepalives == reply.raw.count(COMMENT)
        events = [event[2:] for event in sse.events(reply.raw)]
        return attempt.keepalives, (events, attempt.usage, attempt.provider_bytes, round(attempt.ttft_seconds, 1))

    (many, kept), (none, plain) = virtual_time.run(play("700ms")), virtual_time.run(play("1h"))
    assert kept == plain
    assert (many > 0, none) == (True, 0)


@virtual
async def test_a_keepalive_after_an_id_has_no_blank_line():
    first, _, rest = whole(CHAT, 1).partition(b'"task ')
    head, _, torn = first.rpartition(b"\n\n")
    async with lab(handler=sending(b"id: 1\n" + head + b"\n\n", 20, torn + b'"task ' + rest), delivery="live") as it:
        assert b"\n\n: keepalive\ndata: " in (await it.call()).raw


@virtual
async def test_a_byte_order_mark_never_follows_a_keepalive():
    async with lab(handler=sending(20, sse.BOM + whole(CHAT, 1))) as it:
        assert (await it.call()).raw == COMMENT + whole(CHAT, 1)


@virtual
async def test_our_keepalives_do_not_hide_a_hang_and_the_bound_doubles():
    async with lab("4xhang", budgets={"upstream_idle": "20s", "progress_idle": "100s", "hedge_after": "off"}) as it:
        await it.call()
        assert [round(attempt.elapsed_seconds) for attempt in await it.attempts()] == [20, 40, 80, 100, 0]


@virtual
async def test_a_providers_keepalives_reset_only_the_byte_bound():
    async with lab("ping-hang", budgets=SHORT) as it:
        await it.call()
        stalled, _ = await it.attempts()
    assert (stalled.detail, round(stalled.elapsed_seconds)) == ("no output for 40s", 40)


@virtual
async def test_a_provider_can_have_idle_bounds_of_its_own():
    async with lab("silence:70s", budgets=SHORT, entry={"upstream_idle": "80s"}) as it:
        await it.call()
        assert await it.causes() == [None]


@each_wire
@each_delivery
@pytest.mark.parametrize("then", [3600, lambda request: reset(request.transport)], ids=["left-open", "reset"])
@virtual
async def test_a_whole_stream_is_never_retried_whatever_follows(wire, delivery, then):
    """With no pause before the reset, aiohttp's client would drop the bytes that it had buffered."""
    async with lab(handler=sending(whole(wire, 1), then), delivery=delivery) as it:
        reply = await it.call(wire)
        assert (reply.raw, await it.causes()) == (whole(wire, 1), [None])
    assert reply.seconds < 1


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
@virtual
async def test_a_compressed_stream_is_decoded(encoding, compress):
    data = compress(whole(MESSAGES, 1))
    async with lab(handler=sending(data[:50], data[50:], gap=1, headers={"content-encoding": encoding})) as it:
        reply = await it.call(MESSAGES)
        [attempt] = await it.attempts()
    assert (reply.raw, attempt.provider_bytes) == (whole(MESSAGES, 1), len(whole(MESSAGES, 1)))
    assert "content-encoding" not in reply.headers


@each_wire
@virtual
async def test_a_call_that_does_not_stream_gets_the_same_ladder(wire):
    async with lab("eof", "reset", "overload", "ping-hang", "silence:30s", budgets=SHORT) as it:
        reply = await it.call(wire, stream=False)
        attempts = await it.attempts()
    assert json.loads(reply.raw)["id"].endswith("5")
    assert [attempt.cause for attempt in attempts] == ["truncated", "disconnected", "overloaded", "stalled", None]
    assert (attempts[-1].usage.input_tokens, attempts[-1].usage.output_tokens) == (1100, 70)


def _text(size):
    return b'data: {"choices":[{"index":0,"delta":{"content":"%b"}}]}\n\n' % (b"x" * size)


async def test_a_slow_client_holds_the_provider_back_and_is_no_stall():
    sent = 0

    async def flood(request):
        nonlocal sent
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(1000):
            await response.write(_text(100_000))
            sent += 1
        await response.write(whole(CHAT, 1))
        return response

    async with lab(handler=flood, delivery="live", budgets={"upstream_idle": "2s"}) as it, it.post() as response:
        await asyncio.sleep(3)
        assert sent < 500
        assert (await response.read()).endswith(whole(CHAT, 1))
        assert await it.causes() == [None]


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        ([b"data: " + b"x" * 17 * MIB], "one event passed the limit"),
        ([_text(MIB)] * 65, "a held turn passed the limit"),
    ],
    ids=["event", "turn"],
)
async def test_a_response_past_a_limit_is_refused_and_not_retried(pieces, words):
    async with lab(handler=sending(*pieces, 3600)) as it:
        assert words in (await it.call()).error["message"]
        assert await it.causes() == ["rejected"]


async def test_when_too_much_is_held_in_all_the_largest_turn_goes():
    async def handler(request):
        large = b"large" in await request.read()
        return await sending(*([_text(MIB)] * 3 + [3600] if large else [_text(10), 1, whole(CHAT, 1)]))(request)

    async with lab(handler=handler, budgets={"max_held_mib": 2}) as it:
        small, large = await asyncio.gather(it.call(), it.call(size="large"))
        await until(lambda: it.proxy.shared.held == 0)
    assert (large.status, large.error["code"]) == (503, "overloaded")
    assert small.raw.endswith(whole(CHAT, 1))
