"""The ladder, its guards and fallbacks: P5, P9 and P13."""

import asyncio
import contextlib
import itertools
import json

import pytest
from aiohttp import web

from tests.support.lab import CALL_COST, CHAT, KEY, MESSAGES, RESPONSES, V1_WIRES, lab, sending, whole
from tests.support.services import free_port
from tests.support.virtual import virtual
from tideover.errors import TideoverError
from tideover.faults import script
from tideover.faults.provider import ScriptedProvider
from tideover.lease_messages import Report
from tideover.records import Usage

each_wire = pytest.mark.parametrize("wire", V1_WIRES)


def gaps(provider):
    return [later.at - earlier.at for earlier, later in itertools.pairwise(provider.requests)]


@virtual
async def test_the_ladder_climbs_and_its_last_rung_repeats():
    async with lab("7xoverload") as it:
        assert (await it.call()).body == whole(CHAT, 8)
    for gap, rung in zip(gaps(it.provider), [0.5, 2, 5, 15, 30, 30, 30], strict=True):
        assert rung - 0.001 <= gap <= rung * 1.2 + 0.001


@virtual
async def test_retry_after_is_a_floor():
    async with lab("rate-limit:40s", "rate-limit:1s") as it:
        await it.call()
    first, second = gaps(it.provider)
    assert first == pytest.approx(40)
    assert second >= 2


@virtual
async def test_a_wait_that_does_not_fit_fails_the_call_at_once_but_not_the_lease():
    async with lab("rate-limit:77h") as it:
        reply = await it.call()
        assert (reply.status, reply.headers["x-should-retry"], reply.error["code"]) == (400, "false", "rate_limited")
        assert reply.seconds < 1
        assert (await it.call()).raw == whole(CHAT, 2)


@virtual
async def test_an_outage_is_retried_until_the_next_wait_would_pass_the_lease():
    async with lab("outage:1h", lease_seconds=600) as it:
        reply = await it.call()
        last = (await it.attempts())[-1]
    assert 600 - 36 <= reply.seconds < 600
    assert (last.gave_up.outcome, last.gave_up.cause) == ("lease_spent", "overloaded")


@virtual
async def test_the_end_of_the_lease_cuts_a_call_in_flight():
    async with lab("hang", lease_seconds=60) as it:
        reply = await it.call()
        assert (round(reply.seconds), reply.error["code"], await it.causes()) == (60, "lease_spent", ["lease_spent"])


@each_wire
@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [("overflow", 400, "context_overflow"), ("unauthorized", 401, "unauthorized"), ("no-credit", 429, "out_of_credit")],
)
@virtual
async def test_what_cannot_succeed_fails_at_once_in_the_providers_words(wire, fault, status, cause):
    async with lab(fault, fault, f"{fault}:20s") as it:
        direct = await it.call(wire, url=it.proxy.shared.config.provider("lab").base_url.removesuffix("/v1"))
        quick, late = await it.call(wire), await it.call(wire)
        assert await it.causes() == [cause, cause]
    assert (quick.status, quick.raw) == (status, direct.raw)
    assert (late.status, late.error) == (200, direct.error)


@virtual
async def test_a_key_that_a_provider_quotes_does_not_reach_the_client():
    error = {"error": {"code": "invalid_api_key", "message": f"Incorrect key: {KEY}"}}

    async def handler(request):
        way = (await request.json())["way"]
        if way == "in-band":
            return await sending(f"data: {json.dumps(error)}\n\n".encode())(request)
        await asyncio.sleep(20 * (way == "late"))
        return web.json_response(error, status=401)

    async with lab(handler=handler) as it:
        for way in ("quick", "late", "in-band"):
            assert b"Incorrect key: [redacted]" in (await it.call(way=way)).raw


@virtual
async def test_a_permanent_error_that_the_sdk_would_miss_is_repeated_in_a_shape_that_it_raises_on():
    failed = b'data: {"type":"response.failed","response":{"error":{"code":"invalid_prompt","message":"No."}}}\n\n'
    async with lab(handler=sending(failed)) as it:
        reply = await it.call(RESPONSES)
    assert reply.raw.startswith(failed)
    assert (reply.error["code"], reply.error["message"]) == ("invalid_prompt", "No.")


@virtual
async def test_an_error_in_a_200_that_is_not_streamed_gets_a_failing_status():
    async def handler(_):
        return web.json_response({"error": {"code": 400, "message": "No."}})

    async with lab(handler=handler) as it:
        reply = await it.call(stream=False)
    assert (reply.status, reply.error) == (400, {"code": 400, "message": "No."})


@virtual
async def test_only_attempts_that_cost_money_count_as_discards():
    async with lab("eof", "5xoverload", "9xreset", budgets={"max_discards": 3}) as it:
        assert "max_discards" in (await it.call()).error["message"]
        assert len(it.provider.requests) == 8


@virtual
async def test_three_bare_dones_name_the_fix_and_the_fix_works():
    async with lab("9xbare-done") as it:
        assert "finish_reason = false" in (await it.call()).error["message"]
        assert len(it.provider.requests) == 3
    async with lab("bare-done", entry={"finish_reason": False}, delivery="live") as it:
        assert (await it.call()).raw.endswith(b"data: [DONE]\n\n")
        assert await it.causes() == [None]


async def _page(_):
    return web.Response(text="<html>Welcome</html>", content_type="text/html")


@pytest.mark.parametrize("handler", [None, _page], ids=["refused", "web-page"])
@virtual
async def test_a_provider_that_has_never_answered_is_given_up_after_first_contact(handler):
    entry = {} if handler else {"base_url": f"http://127.0.0.1:{free_port()}/v1"}
    async with lab(handler=handler, entry=entry) as it:
        reply = await it.call()
    assert "Check its base_url" in reply.error["message"]
    assert reply.seconds == pytest.approx(60, abs=1)


@virtual
async def test_a_provider_that_has_answered_is_waited_for_past_first_contact():
    port = free_port()
    async with lab(entry={"base_url": f"http://127.0.0.1:{port}/v1"}) as it:
        async with ScriptedProvider().listening(port):
            await it.call()
        call = asyncio.create_task(it.call())
        await asyncio.sleep(150)
        async with ScriptedProvider().listening(port):
            assert (await call).body == whole(CHAT, 1)


@pytest.mark.parametrize("fault", ["hang", "rate-limit:20s"])
@virtual
async def test_when_the_client_leaves_the_upstream_is_closed_and_nothing_is_retried(fault):
    async with lab(fault) as it:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(it.call(), 5)
        await asyncio.sleep(0.5)
        assert it.provider.open_requests == 0
        await asyncio.sleep(60)
        assert await it.causes() == ["client_gone" if fault == "hang" else "rate_limited"]


@virtual
async def test_a_reissue_keeps_its_turn_its_rung_and_its_discards():
    tagged = {"x-tideover-call": "tag"}
    async with lab("9xeof", delivery="live", budgets={"max_discards": 3}, max_turns=1) as it:
        await it.call(headers=tagged)
        await it.story()
        await it.proxy.lease_service.report(it.grant.harness_key, Report(reissue=1))
        await it.call(headers=tagged)  # after a live cut, this one is held and retried
        first, second, third = await it.attempts()
        assert (await it.call()).error["code"] == "limit_reached"  # only the harness's own call is the re-issue
    assert [attempt.turn for attempt in (first, second, third)] == [1, 1, 1]
    assert first.wait_seconds is None  # the proxy does not wait after a live cut
    assert 2 <= second.wait_seconds < 5
    assert third.gave_up.outcome == "failed"
    assert "x-tideover-call" not in it.provider.requests[0].headers


@each_wire
@virtual
async def test_every_attempt_is_booked_once_and_the_unknown_is_null(wire):
    async with lab("overload", "eof") as it:
        await it.call(wire)
        story = await it.story()
    refused, cut, good = story.bookings
    assert (refused.status, refused.usage, refused.cost_usd, refused.ttft_seconds) == (529, None, None, None)
    assert (cut.usage, cut.cost_usd) == (Usage(1100, None, 500, 0) if wire == MESSAGES else None, None)
    assert cut.estimated_cost_usd > 0
    assert (good.usage, good.cost_usd) == (Usage(1100, 70, 500, 0), pytest.approx(CALL_COST))
    assert (story.run.turns, story.run.retries, story.run.cost_usd) == (1, 2, pytest.approx(CALL_COST))


@contextlib.asynccontextmanager
async def with_spare(*faults, spare=(), **terms):
    provider = ScriptedProvider(script.parse(*spare))
    async with provider.listening() as port:
        others = {"spare": {"base_url": f"http://127.0.0.1:{port}/v1"}}
        async with lab(*faults, others=others, fallbacks=["spare/other"], **terms) as it:
            it.spare = provider
            yield it


async def who(it):
    return [attempt.provider for attempt in await it.attempts()]


@pytest.mark.parametrize(("faults", "tries"), [("3xoverload", 3), ("rate-limit:9h", 1), ("no-credit", 1)])
@virtual
async def test_a_fallback_answers_for_that_turn_only(faults, tries):
    async with with_spare(faults) as it:
        assert (await it.call()).status == (await it.call()).status == 200
        assert await who(it) == ["lab"] * tries + ["spare", "lab"]
        assert (await it.attempts())[tries].model == "other"
    [asked] = it.spare.requests
    assert asked.body == it.provider.requests[0].body | {"model": "other"}
    assert "authorization" not in asked.headers


@pytest.mark.parametrize(("spare", "tries"), [("unauthorized", 1), ("9xoverload", 3)])
@virtual
async def test_a_failing_fallback_hands_the_turn_back(spare, tries):
    async with with_spare("3xoverload", spare=[spare]) as it:
        assert (await it.call()).body == whole(CHAT, 4)
        assert await who(it) == ["lab"] * 3 + ["spare"] * tries + ["lab"]


@virtual
async def test_no_fallback_for_a_bad_request_or_on_another_wire():
    async with with_spare("overflow", "4xoverload") as it:
        assert (await it.call()).status == 400
        await it.call(MESSAGES)
        assert it.spare.requests == []
    with pytest.raises(TideoverError, match="does not speak openai-chat"):
        async with lab(fallbacks=["anthropic/claude"]):
            pass


@virtual
async def test_first_contact_holds_when_the_fallback_is_out_of_reach_too():
    async with lab(entry={"base_url": f"http://127.0.0.1:{free_port()}/v1"}, fallbacks=["lab/other"]) as it:
        reply = await it.call()
    assert ("Check its base_url" in reply.error["message"], reply.seconds < 100) == (True, True)


@virtual
async def test_a_refusal_whose_body_hangs_is_judged_by_its_status():
    async def handler(request):
        await web.StreamResponse(status=401).prepare(request)
        await asyncio.sleep(3600)

    async with lab(handler=handler) as it:
        assert ((await it.call()).status, await it.causes()) == (401, ["unauthorized"])


@virtual
async def test_an_empty_turn_that_ends_in_a_bare_done_is_tried_three_times():
    async with lab(handler=sending(b'data: {"choices":[{"delta":{"role":"assistant"}}]}\n\ndata: [DONE]\n\n')) as it:
        await it.call()
        assert await it.causes() == ["truncated"] * 3


@virtual
async def test_a_credential_among_a_providers_headers_is_hidden_too():
    async def handler(request):
        return web.json_response(
            {"error": f"No {request.headers['x-gateway-token']} in {request.headers['x-team']}"}, status=403
        )

    async with lab(
        handler=handler, entry={"headers": {"x-gateway-token": "a-long-secret", "x-team": "the-blue-team"}}
    ) as it:
        assert (await it.call()).error == "No [redacted] in the-blue-team"
