"""Failures that a quick retry cannot heal: a limit, a policy, a tool that may have run, an answer that restarts."""

import json
from datetime import UTC, datetime

import pytest

from tests.support.lab import CHAT, MESSAGES, RESPONSES
from tests.turn.conversation import EPOCH, Stage, event
from tideover.budgets import DAY, HOUR, MINUTE
from tideover.providers import classify
from tideover.verdicts import Cause, Sign, Verdict
from tideover.wires.payloads import conversation_digest

NOW = datetime(2026, 8, 22, 12, tzinfo=UTC).timestamp()
LIMIT = {"error": {"type": "access_terminated_error", "message": "You've reached your usage limit for this cycle."}}
MCP = {"stream": False, "tools": [{"type": "mcp", "server_url": "https://tools.test"}]}


def verdicts(status, message, **fields):
    """As the proxy meets the error, and as an agent prints it."""
    body = json.dumps({"error": {"message": message, **fields}}, ensure_ascii=False)
    return classify.of_response(status, {}, body.encode(), NOW), classify.of_text(f"API Error: {status} {body}", NOW)


@pytest.mark.parametrize("status", [403, 429])
def test_a_usage_limit_with_no_time_is_one_all_the_same(status):
    for verdict in verdicts(status, LIMIT["error"]["message"]):
        assert (verdict.cause, verdict.sign, verdict.retry_after) == (Cause.RATE_LIMITED, Sign.USAGE_LIMIT, None)
    assert [each.sign for each in verdicts(429, "At most 20 per minute and 200 per day")] == [None, None]


def test_a_limit_with_no_time_is_tried_again_at_long_intervals_up_to_the_end_of_the_lease():
    call, waits = Stage().call(lease_seconds=30 * MINUTE), []
    while call.provider_refuses(403, LIMIT) or not call.is_over:
        waits.append(round(call.next_attempt()))
    assert waits[:4] == [600, 600, 300, 150]
    assert (call.results[-1].gave_up.outcome, call.results[-1].gave_up.resets_at) == ("lease_spent", None)


def test_a_stated_reset_that_does_not_fit_is_in_the_stop():
    call = Stage().call()
    call.provider_refuses(429, LIMIT, headers={"retry-after": "9000"})
    assert call.results[0].gave_up.resets_at == EPOCH + 9000


@pytest.mark.parametrize(
    ("words", "wait"),
    [
        ("您的限额将在 2026-08-25 12:00:00 重置。", 3 * DAY - 14 * HOUR),  # with no zone, as soon as it can be
        ("限额将于2026年8月25日 20:00 (UTC+8)重置", 3 * DAY),
        ("Kontingent erschöpft. Wieder verfügbar am 25.08.2026 um 14:00 +02:00", 3 * DAY),
        ("Depuis 2026-08-22T11:00:00Z. Réessayez le 25/08/2026 à 12h00 UTC", 3 * DAY),
        ("Лимит исчерпан до 2026-08-25T12:00:00Z", 3 * DAY),
        ("请在 1小时30分钟后重试", 1.5 * HOUR),
        ("Please retry after PT20S.", 20),
        ("Try again in PT1H2M", HOUR + 2 * MINUTE),
        ("Please try again in 20.", 20),
        ("Wait 1.5, then call again", 1.5),
        ("Please wait 20 requests", None),
        ("Zu viele Anfragen (2026-08-22 20:00:00)", None),  # the present time, somewhere
        ("Demasiadas peticiones. El modelo termina el 2027-06-01.", None),
        ("Too many requests for gpt-9-2026-08-30", None),
    ],
)
def test_a_stated_time_is_read_whatever_the_words_around_it(words, wait):
    assert [each.retry_after for each in verdicts(429, words)] == [wait, wait]
    assert [each.retry_after for each in verdicts(429, "No.", retry_delay="PT0.5S")] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("status", "words", "fields"),
    [
        (400, "Output blocked by content filtering policy", {"type": "invalid_request_error"}),
        (400, "Your prompt was flagged as potentially violating our usage policy.", {"code": "invalid_prompt"}),
        (400, "No.", {"code": "content_filter"}),
        (403, "This model requires moderation. Your input was flagged for violence.", {}),
    ],
)
def test_a_refusal_on_grounds_of_policy_has_no_remedy(status, words, fields):
    assert [each.sign for each in verdicts(status, words, **fields)] == [Sign.NO_REMEDY] * 2
    call = Stage().answered_before(fallbacks=["spare/m"])
    call.provider_refuses(status, {"error": {"message": words, **fields}}, headers={"x-should-retry": "true"})
    assert (call.status, [each.sign for each in call.results]) == (status, [Sign.NO_REMEDY])


def test_an_agents_own_words_for_a_refusal_are_known_and_other_policies_are_not_one():
    for printed in ("API Error: this appears to violate our Usage Policy.", "Provider finish_reason: content_filter"):
        assert classify.of_text(printed, NOW).sign is Sign.NO_REMEDY
    assert [each.sign for each in verdicts(403, "No identity-based policy allows this action")] == [None, None]


@pytest.mark.parametrize("wire", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("fail", "retried"),
    [
        (lambda call: call.connection_breaks(), False),
        (lambda call: call.provider_refuses(504), False),
        (lambda call: call.provider_answers(b'{"id": "cut'), False),
        (lambda call: call.advance(16 * MINUTE), False),
        (lambda call: call.provider_refuses(429), True),
        (lambda call: call.connection_breaks(verdict=Verdict(Cause.DISCONNECTED, "", sign=Sign.UNREACHED)), True),
    ],
)
def test_a_call_that_is_not_streamed_is_not_sent_again_if_a_providers_tool_may_have_run(wire, fail, retried):
    offering, plain = Stage().call(wire=wire, body=MCP), Stage().call(wire=wire, body={"stream": False})
    for call in (offering, plain):
        fail(call)
    assert (offering.is_over, offering.results[0].sign is Sign.NO_REMEDY, plain.is_over) == (not retried,) * 2 + (
        False,
    )


def chat_event(answer_id, last):
    choice = {"index": 0, "delta": {"role": "assistant", "content": "a"}, "finish_reason": "stop" if last else None}
    return event({"id": answer_id, "choices": [choice]})


def gemini_event(answer_id, last):
    candidate = {"content": {"parts": [{"text": "a"}]}, **({"finishReason": "STOP"} if last else {})}
    return event({"responseId": answer_id, "candidates": [candidate]})


@pytest.mark.parametrize(
    ("ids", "whole"), [("aabb", False), ("aab", False), ("aabc", False), ("abcd", True), ("ab", True)]
)
@pytest.mark.parametrize(
    ("terms", "make"),
    [({}, chat_event), ({"wire": "gemini", "path": "/models/m:streamGenerateContent?alt=sse"}, gemini_event)],
)
def test_an_answer_that_restarts_is_never_passed_as_whole(terms, make, ids, whole):
    call = Stage().call(**terms)
    while call.provider_answers(*(make(each, n == len(ids)) for n, each in enumerate(ids, 1))) or not call.is_over:
        call.next_attempt()
    assert call.causes == ([None] if whole else ["truncated"] * 3)
    assert (b'"a"' in call.client_saw) == whole


def test_a_remembered_failure_stops_only_its_own_conversation():
    stage, terms = Stage(), {"agent": "codex_exec/1", "wire": RESPONSES}
    first = {"input": "Go on.", "prompt_cache_key": "one"}
    stage.call(**terms, body=first).provider_refuses(429, LIMIT, headers={"retry-after": "9000"})
    assert stage.call(**terms, body=first).started == []
    for other in ({"input": "Begin."}, {"prompt_cache_key": "two"}, {"previous_response_id": "r"}):
        assert stage.call(**terms, body=first | other).started
    assert conversation_digest(b'{"prompt": "a"}') != conversation_digest(b'{"prompt": "b"}')
