"""Errors as providers word them. Each is of our own making, after the source that its row names."""

import json
import re
import time
from datetime import UTC, datetime

import pytest

from tideover.providers import classify, error_table
from tideover.verdicts import Cause, Sign

NOW = datetime(2027, 1, 15, 12, 0, tzinfo=UTC).timestamp()
MINUTE, HOUR = 60, 3600


def judged(status, error, headers=None):
    """``error`` is an error object or its message. Status 200 is in-band."""
    error = {"message": error} if isinstance(error, str) else error
    if status == 200:
        return classify.of_error(error, now=NOW)
    return classify.of_response(status, headers or {}, json.dumps({"error": error}).encode(), NOW)


def google(quota, message="You exceeded your current quota, please check your plan and billing details."):
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "1.5s"},
    ]
    return {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": message, "details": details}


def test_every_row_has_a_source_and_can_match():
    for row in (*error_table.OVERRIDING, *error_table.WITHOUT_STATUS, *error_table.PRINTED):
        assert row.source
        assert row.codes or row.wording
        assert re.sub(r"\\.", "", row.codes + row.wording).islower() or row.codes.isdigit()
        assert not (row.wording and re.search(row.wording, "something went wrong"))


@pytest.mark.parametrize("status", [200, 400, 500])
@pytest.mark.parametrize(
    "error",
    [
        "prompt too long; exceeded max context length by 4 tokens",
        {"type": "too_many_prompt_tokens", "message": "x"},
        {"code": "tokens_limit_reached", "message": "Request body too large for m model. Max size: 8000 tokens."},
        {"code": "1261", "message": "Prompt exceeds max length"},
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "prompt token count of 9 exceeds the limit of 8",
        "invalid params, context window exceeds limit",
        "Prompt contains 9 tokens, too large for model with 8 maximum context length",
        "Range of input length should be [1, 30720]",
        "The decoder prompt (length 9) is longer than the maximum model length of 8",
        "litellm.ContextWindowExceededError: x",
        "Current length is 9 while limit is 8",
        "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000",
        {"type": "validationException", "message": "Input is too long for requested model."},
        {"message": "Provider returned error", "metadata": {"raw": '{"error":{"message":"prompt is too long"}}'}},
    ],
)
def test_an_overflow_is_final_whatever_its_status(status, error):
    verdict = judged(status, error)
    assert (verdict.cause, verdict.final) == (Cause.CONTEXT_OVERFLOW, True)


@pytest.mark.parametrize("status", [200, 403, 429])
@pytest.mark.parametrize(
    "error",
    [
        {"type": "rate_limit_error", "code": "1113", "message": "Insufficient balance."},
        {"code": 1113, "message": "余额不足或无可用资源包"},
        {"type": "exceeded_current_quota_error", "message": "Your account is suspended"},
        "Your team has either used all available credits or reached its monthly spending limit.",
        "Model access is denied due to INVALID_PAYMENT_INSTRUMENT",
        {"type": "budget_exceeded", "message": "x"},
        "Budget has been exceeded! Current cost: 26.075, Max budget: 0.25",
        "You exceeded your current quota, please check your plan and billing details.",
        {"status": "RESOURCE_EXHAUSTED", "message": "Your prepayment credits are depleted."},
        google("GenerateRequestsPerDay", "Quota exceeded for metric: free_tier_requests, limit: 0"),
    ],
)
def test_an_empty_account_is_no_rate_limit(status, error):
    assert judged(status, error).cause is Cause.OUT_OF_CREDIT


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (429, "Request too large on tokens per min (TPM): Limit 100, Requested 150"),
        (413, {"code": "rate_limit_exceeded", "message": "Request too large for model `m` (TPM): Limit 6000"}),
        (200, {"code": "rate_limit_exceeded", "message": "Rate limit reached: Limit 30,000, Used 0, Requested 30,601"}),
        *((200, {"code": code}) for code in ("budget_reached", "usage_not_included")),
        *((200, {"code": code}) for code in ("access_program_not_enabled", "inference_hook_denied")),
        (200, {"type": "invalid_request_error", "message": "x"}),
        (400, {"type": "invalid_request_error", "message": "x"}),
        (400, {"code": 400, "status": "INVALID_ARGUMENT"}),
        (422, {"code": "1214"}),
        (400, {"type": "invalid_request_error", "message": "bad role in 'usage limit reached, try again in 5s'"}),
    ],
)
def test_an_error_that_proves_itself_hopeless_is_final(status, error):
    verdict = judged(status, error)
    assert verdict.final
    assert verdict.cause in (Cause.REJECTED, Cause.OUT_OF_CREDIT)


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, b'{"status":400,"detail":"Function f1: DEGRADED"}'),
        (400, b'{"error":{"code":400,"message":"Provider returned error"}}'),
        (400, b'{"error":{"code":"400","type":"None","message":"x"}}'),
        (400, b"<html>Bad Request</html>"),
        (404, b""),
        (404, b'{"error":{"type":"not_found_error"}}'),
        (401, b'{"error":{"code":401,"message":"User not found."}}'),
    ],
)
def test_a_refusal_that_proves_nothing_is_not_final(status, body):
    assert not classify.of_response(status, {}, body, NOW).final
    assert classify.of_response(status, {"x-should-retry": "false"}, body, NOW).final


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (429, "Limit 6000, Used 5034, Requested 1443. Please try again in 4.77s.", Cause.RATE_LIMITED),
        (429, {"code": "insufficient_quota", "message": "Allocated quota exceeded"}, Cause.RATE_LIMITED),
        (429, google("GenerateRequestsPerMinutePerProject"), Cause.RATE_LIMITED),
        (200, {"type": "throttlingException", "message": "Too many tokens, please wait"}, Cause.RATE_LIMITED),
        (200, "Service tier capacity exceeded for this model.", Cause.RATE_LIMITED),
        (424, {"type": "modelStreamErrorException"}, Cause.OVERLOADED),
        (200, {"code": "upstream_invalid_response"}, Cause.OVERLOADED),
        (500, {"code": 500, "message": "Jinja Exception: roles must alternate"}, Cause.OVERLOADED),
    ],
)
def test_errors_that_heal(status, error, cause):
    verdict = judged(status, error)
    assert (verdict.cause, verdict.final, verdict.sign) == (cause, False, None)


def test_bedrock_names_its_error_in_a_header():
    headers = {"x-amzn-errortype": "ServiceQuotaExceededException:http://internal.amazon.com/"}
    assert classify.of_response(400, headers, b'{"message":"x"}', NOW).cause is Cause.RATE_LIMITED


@pytest.mark.parametrize("status", [200, 429])
@pytest.mark.parametrize(
    ("error", "wait"),
    [
        (google("GenerateRequestsPerMinute"), 1.5),
        ("Rate limit reached. Please try again in 11s.", 11),
        ("Please try again in 250ms. Visit", 0.25),
        ("Please try again in 9m38.5s. Need more?", 578.5),
        ("Please retry after 86400 seconds.", 86400),
        ("Try again in 1 day, 2 hours and 3 minutes.", 26 * HOUR + 3 * MINUTE),
        ("Please wait 20 seconds before retrying", 20),
        ("Your quota will reset after 2h3m.", 2 * HOUR + 3 * MINUTE),
        ("resets at 2027-01-15T15:00:00Z (2056)", 3 * HOUR),
        ("Resets at 10:00 UTC. Top up", 22 * HOUR),
        ("available at 2027-01-15T21:00:00+08:00", HOUR),
        ("Your limit will reset at 2027-01-16 04:00:00", 2 * HOUR),
        ({"retry_after": 7}, 7),
        ({"resets_in_seconds": 90}, 90),
        ({"resets_at": NOW - 5}, 0),
        ({"metadata": {"headers": {"X-RateLimit-Reset": str(int(NOW + 30) * 1000)}}}, 30),
        ("Limit of 5 requests in 60 seconds. Try again in a moment, or after 3 more tries.", None),
        ({"retry_after": True, "resets_at": [1]}, None),
    ],
)
def test_a_stated_wait_is_read(status, error, wait):
    assert judged(status, error).retry_after == wait


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "6m0s"}, 360),
        ({"x-ratelimit-remaining-tokens": "9", "x-ratelimit-reset-tokens": "6m0s"}, None),
        ({"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "6m0s", "retry-after": "2"}, 2),
        (
            {"anthropic-ratelimit-tokens-remaining": "0", "anthropic-ratelimit-tokens-reset": "2027-01-15T12:00:40Z"},
            40,
        ),
        ({"x-ms-retry-after-ms": "1500"}, 1.5),
    ],
)
def test_a_reset_header_counts_only_for_a_limit_that_is_spent(headers, wait):
    assert judged(429, "x", headers).retry_after == wait


CLAUDE_PLAN = {"anthropic-ratelimit-unified-status": "rejected", "anthropic-ratelimit-unified-reset": f"{NOW + 99:.0f}"}


@pytest.mark.parametrize(
    ("status", "error", "headers", "wait"),
    [
        (429, {"type": "usage_limit_reached", "resets_at": int(NOW + HOUR)}, {"retry-after": "1"}, HOUR),
        (200, {"type": "usage_limit_reached", "resets_at": int(NOW + HOUR)}, None, HOUR),
        (429, {"type": "rate_limit_error"}, CLAUDE_PLAN | {"x-should-retry": "false"}, 99),
        (429, {"type": "GoUsageLimitError"}, {"retry-after": "600"}, 600),
        (429, google("GenerateRequestsPerDayPerProject"), None, 20 * HOUR),
        (429, "on tokens per day (TPD): Limit 100, Used 99, Requested 3. Please try again in 9m", None, 540),
        (402, {"type": "insufficient_quota", "message": "Free quota used. Resets at 13:00 UTC."}, None, HOUR),
    ],
)
def test_a_usage_limit_lifts_at_its_time(status, error, headers, wait):
    verdict = judged(status, error, headers)
    assert (verdict.cause, verdict.sign, verdict.retry_after) == (Cause.RATE_LIMITED, Sign.USAGE_LIMIT, wait)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"error":{"message":"No."}}', "No."),
        (b'{"code":"Some resource has been exhausted","error":"No."}', "No."),
        (b'{"error":"Bad Request","message":"No."}', "Bad Request: No."),
        (b'{"detail":[{"msg":"No."}]}', '[{"msg":"No."}]'),
        (b'{"error":{"message":"Provider returned error","metadata":{"raw":"No."}}}', "Provider returned error: No."),
        (b"No.\n", "No."),
        (b"<html>No.</html>", None),
        (b"", None),
    ],
)
def test_the_providers_words_are_kept(body, message):
    assert classify.of_response(400, {}, body, NOW).message == message


@pytest.mark.parametrize(
    ("printed", "cause", "wait"),
    [
        ("API Error: Connection to the API was lost", Cause.DISCONNECTED, None),
        ("API Error: Connection lost mid-response. The response above may be incomplete.", Cause.TRUNCATED, None),
        ("API Error: Repeated 529 Overloaded errors", Cause.OVERLOADED, None),
        ('API Error: 400 {"type":"error","error":{"type":"invalid_request_error"}}', Cause.REJECTED, None),
        ("Quota exceeded. Check your plan and billing details.", Cause.OUT_OF_CREDIT, None),
        ("HTTP 400: [API Error: API key not valid. Please pass a valid API key.]", Cause.UNAUTHORIZED, None),
        ("HTTP 429: [API Error: You have exhausted your daily quota on this model.]", Cause.RATE_LIMITED, 20 * HOUR),
        ("Prompt is too long", Cause.CONTEXT_OVERFLOW, None),
        ("Credit balance is too low", Cause.OUT_OF_CREDIT, None),
        ("Invalid API key · Please run /login", Cause.UNAUTHORIZED, None),
        ("You've hit your session limit · resets 3pm (Europe/Berlin)", Cause.RATE_LIMITED, 2 * HOUR),
        ("You've hit your weekly limit · resets Jan 16, 10:30am (UTC)", Cause.RATE_LIMITED, 22.5 * HOUR),
        ("You've hit your limit · resets 11:59am (UTC)", Cause.RATE_LIMITED, 0),
        (f"Claude AI usage limit reached|{NOW + 50:.0f}", Cause.RATE_LIMITED, 50),
        ("You’ve hit your usage limit. Try again at 8:15 AM.", Cause.RATE_LIMITED, 1.25 * HOUR),
        ("You’ve hit your usage limit, or try again at Jan 16th, 2027 7:00 AM.", Cause.RATE_LIMITED, 24 * HOUR),
        ("stream disconnected before completion: stream closed before response.completed", Cause.TRUNCATED, None),
        ("stream disconnected before completion: idle timeout waiting for SSE", Cause.STALLED, None),
        ("unexpected status 503 Service Unavailable", Cause.OVERLOADED, None),
        ("exceeded retry limit, last status: 429 Too Many Requests", Cause.RATE_LIMITED, None),
        ("Selected model is at capacity. Please try a different model.", Cause.OVERLOADED, None),
        ("Error: Connection reset by server", Cause.DISCONNECTED, None),
        (f"[API Error: {json.dumps({'error': google('PerMinute')})}]", Cause.RATE_LIMITED, 1.5),
    ],
)
def test_an_agents_printed_error_is_judged(printed, cause, wait, monkeypatch):
    """A time with no zone is local, here five hours behind UTC."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        verdict = classify.of_text(printed, NOW)
    time.tzset()
    assert (verdict.cause, verdict.retry_after, verdict.message) == (cause, wait, printed)


@pytest.mark.parametrize("printed", ["", "Unknown option --x", "TypeError at line 503", "wrote 429 files {"])
def test_text_that_names_no_failed_call_gets_no_verdict(printed):
    assert classify.of_text(printed, NOW) is None


@pytest.mark.parametrize(
    "error",
    [
        "Please retry your request in 20 seconds",
        "Rate limited for 20 seconds",
        "Please try again 20 seconds later",
        "请在 20 秒后再试",
        "retry_delay {\n  seconds: 20\n}",
        'The provider said: {"retry_after": 20}',
        {"retry_after_ms": 20_000},
        {"resetAtMs": int(NOW + 20) * 1000},
        {"reset_seconds": 20},
        {"data": {"retryAfter": 20}},
        {"details": [{"retry_delay": {"seconds": "20"}}]},
    ],
)
def test_a_wait_is_read_however_it_is_spelled(error):
    assert judged(429, error).retry_after == 20


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (429, "Your account has no credits left", Cause.OUT_OF_CREDIT),
        (429, "Account balance is 0, please recharge", Cause.OUT_OF_CREDIT),
        (403, {"code": "insufficient_user_quota"}, Cause.OUT_OF_CREDIT),
        (429, "RateLimitError: {'error': {'code': 'insufficient_quota'}}", Cause.OUT_OF_CREDIT),
        (200, "Input prompt (9 tokens) is too long and exceeds limit of 8", Cause.CONTEXT_OVERFLOW),
        (400, {"code": "model_max_prompt_tokens_exceeded"}, Cause.CONTEXT_OVERFLOW),
        (400, "The maximum context limit is 8, but you requested 9", Cause.CONTEXT_OVERFLOW),
        (429, "Limit 100, Used 0, Requested ~150", Cause.REJECTED),
        (429, "Requested 150 tokens, but your limit is 100 tokens per minute", Cause.REJECTED),
        (403, "Rate limit exceeded", Cause.RATE_LIMITED),
        (429, "Rate limit: 60 requests per minute. Requested 150 tokens", Cause.RATE_LIMITED),
        (429, "Limit 30k, Requested 150", Cause.RATE_LIMITED),
        (429, "Rate limit reached. Add credits or top up to raise your limits.", Cause.RATE_LIMITED),
        (429, "Concurrency limit: 0 slots free", Cause.RATE_LIMITED),
        (200, "Too many input tokens per minute", Cause.RATE_LIMITED),
        (200, "Processing the prompt took too long", Cause.OVERLOADED),
        (200, {"code": "image_generation_timeout"}, Cause.OVERLOADED),
        (503, "The load balance pool is exhausted", Cause.OVERLOADED),
    ],
)
def test_a_wording_of_no_known_provider_is_read_by_its_general_form(status, error, cause):
    assert judged(status, error).cause is cause
