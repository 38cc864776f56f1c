"""The readers of the agents' output, on events shaped like those of the tested versions."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tideover.agents.claude.events import ClaudeReader
from tideover.agents.codex.events import CodexReader
from tideover.agents.gemini.events import GeminiReader
from tideover.agents.oneshot.events import Failing, Said, Spent, ToolDenied, ToolEnded, ToolStarted, TurnEnded
from tideover.agents.opencode.events import OpenCodeReader
from tideover.agents.protocol import AgentResult, Options
from tideover.agents.registry import driver_for
from tideover.agents.spend import Spend
from tideover.errors import TideoverError
from tideover.verdicts import Cause, Sign


def read(reader, *records, status=0):
    return [*(event for record in records for event in reader.read(record)), *reader.finish(status)]


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def gemini(finish_reason=None):
    return GeminiReader(lambda: finish_reason)


def claude_says(message, *blocks, **fields):
    return {"type": "assistant", "message": {"id": message, "content": list(blocks)}, **fields}


def claude_fails(name, words, status, *before):
    result = {"type": "result", "subtype": "success", "is_error": True, "terminal_reason": "api_error"}
    records = [*before, claude_says("e", error=name), result | {"result": words, "api_error_status": status}]
    return read(ClaudeReader(), *records)[-1]


def codex_fails(words):
    return read(CodexReader(), {"type": "turn.failed", "error": {"message": words}})[-1]


def opencode_fails(name, **data):
    return read(OpenCodeReader(), {"type": "error", "error": {"name": name, "data": data}})[-1]


def gemini_fails(words, status):
    return read(gemini(), {"type": "result", "status": "error", "error": {"message": words}}, status=status)[-1]


def step(reason, text):
    finish = {"type": "step_finish", "part": {"reason": reason}}
    return [{"type": "step_start"}, {"type": "text", "part": {"text": text}}, finish]


@pytest.mark.parametrize(
    ("settled", "cause"),
    [
        (claude_fails("server_error", "API Error: 529 Overloaded.", 529), Cause.OVERLOADED),
        (claude_fails("unknown", "API Error: words that we have never seen", None), Cause.DISCONNECTED),
        (claude_fails("invalid_request", "Prompt is too long", 400), Cause.CONTEXT_OVERFLOW),
        (claude_fails("authentication_failed", "Not logged in · Please run /login", None), Cause.UNAUTHORIZED),
        (codex_fails("stream disconnected before completion: Transport error: network error"), Cause.DISCONNECTED),
        (codex_fails("unexpected status 401 Unauthorized: Incorrect API key provided"), Cause.UNAUTHORIZED),
        (codex_fails("exceeded retry limit, last status: 429 Too Many Requests"), Cause.RATE_LIMITED),
        (codex_fails("Selected model is at capacity. Please try a different model."), Cause.OVERLOADED),
        (codex_fails("Quota exceeded. Check your plan and billing details."), Cause.OUT_OF_CREDIT),
        (codex_fails("Codex ran out of room in the model's context window."), Cause.CONTEXT_OVERFLOW),
        (opencode_fails("APIError", message="Words that we have never seen", isRetryable=True), Cause.DISCONNECTED),
        (opencode_fails("APIError", message="No.", statusCode=402, responseBody="{}"), Cause.OUT_OF_CREDIT),
        (opencode_fails("ProviderAuthError", message="No."), Cause.UNAUTHORIZED),
        (gemini_fails("[API Error: Words that we have never seen]", 503 % 256), Cause.OVERLOADED),
        (gemini_fails("[API Error: API key not valid. Please pass a valid API key.]", 400 % 256), Cause.UNAUTHORIZED),
        (gemini_fails("Model stream ended without a finish reason.", 0), Cause.TRUNCATED),
    ],
    ids=lambda value: value.error[:40] if isinstance(value, AgentResult) else "",
)
def test_an_agents_error_is_judged(settled, cause):
    assert (settled.answer, settled.verdict.cause) == (None, cause)


def test_an_error_that_is_not_the_providers_has_no_verdict():
    [*_, settled] = read(ClaudeReader(), {"type": "result", "subtype": "error_max_turns", "is_error": True})
    assert settled == AgentResult(error="error_max_turns")


@pytest.mark.parametrize("status", ["rejected", "allowed_warning"])
def test_only_a_rejected_limit_of_claude_codes_is_waited_out(status):
    limit = {"type": "rate_limit_event", "rate_limit_info": {"status": status, "resetsAt": time.time() + 3600}}
    verdict = claude_fails("rate_limit", "Too many requests", 429, limit).verdict
    expected = (Sign.USAGE_LIMIT, pytest.approx(3600, abs=60)) if status == "rejected" else (None, None)
    assert (verdict.sign, verdict.retry_after) == expected


def test_claude_codes_fragments_and_sub_agents_are_not_its_turns():
    call = {"type": "tool_use", "id": "t", "name": "Read", "input": {"file_path": "a.py"}}
    events = read(
        ClaudeReader(),
        claude_says("cut", {"type": "text", "text": "I will re"}),
        claude_says("whole", {"type": "text", "text": "I will read."}),
        claude_says("whole", call),
        claude_says("whole", call | {"id": "u"}),
        claude_says("sub", {"type": "text", "text": "Aside."}, call | {"id": "v"}, parent_tool_use_id="u"),
    )
    assert (only(TurnEnded, events), only(Said, events)) == ([TurnEnded()], [Said("I will read.")])
    assert [event.label for event in only(ToolStarted, events)] == ["Read a.py"] * 3


def test_codexs_commands_are_shown_as_the_model_wrote_them():
    item = {"id": "i", "type": "command_execution", "command": "/bin/bash -lc 'make  test'"}
    patch = {"id": "p", "type": "file_change", "changes": [{"path": "a.py"}], "status": "declined"}
    records = [("item.started", item), ("item.completed", item), ("item.completed", patch)]
    events = read(CodexReader(), *({"type": kind, "item": item} for kind, item in records))
    assert [event.label for event in only(ToolStarted, events)] == ["shell make test", "apply_patch a.py"]
    assert only(ToolEnded | ToolDenied, events) == [ToolEnded("i"), ToolEnded("p"), ToolDenied("apply_patch")]


def test_opencode_can_recover_from_an_error_and_from_a_cut_stream():
    overflow = {"type": "error", "error": {"name": "ContextOverflowError"}}
    events = read(OpenCodeReader(), overflow, *step("unknown", "The ta"), *step("stop", "The task."), status=1)
    assert (only(TurnEnded, events), only(AgentResult, events)) == ([TurnEnded()], [AgentResult(answer="The task.")])


def test_opencodes_last_step_is_no_answer_if_it_was_cut_or_called_a_tool():
    assert read(OpenCodeReader(), *step("unknown", "The ta"))[-1].verdict.cause is Cause.TRUNCATED
    assert only(AgentResult, read(OpenCodeReader(), *step("tool-calls", "I will."))) == []
    assert read(OpenCodeReader(), *step("length", "The ta"))[-1] == AgentResult(answer="The ta", cut_short=True)


def test_opencode_is_stopped_before_a_retry_that_would_do_harm():
    def retry(wait):
        return {"type": "tideover.retry", "retry": {"message": "Rate limit", "next": int((time.time() + wait) * 1000)}}

    def stops(*records):
        return [event.settled.verdict for event in only(Failing, read(OpenCodeReader(), *records))]

    assert stops(retry(2), *step("unknown", "") * 2, *step("stop", "Done."), *step("unknown", "")) == []
    assert len(stops({"type": "tideover.tool", "tool": "bash", "callID": "c"}, retry(2))) == 1
    assert [verdict.cause for verdict in stops(*step("unknown", "") * 3)] == [Cause.TRUNCATED]
    assert [verdict.retry_after for verdict in stops(retry(3600))] == [pytest.approx(3600, abs=60)]


def test_gemini_clis_success_is_an_answer_only_if_the_stream_had_a_finish_reason():
    records = [{"type": "message", "role": "assistant", "content": "The ta"}, {"type": "result", "status": "success"}]
    assert read(gemini(""), *records)[-1].verdict.cause is Cause.TRUNCATED
    assert read(gemini("MAX_TOKENS"), *records)[-1] == AgentResult(answer="The ta", cut_short=True)
    assert read(gemini("STOP"), *records)[-1] == AgentResult(answer="The ta")


def test_gemini_clis_thinking_counts_as_output():
    stats = {"total_tokens": 1170, "input_tokens": 1100, "output_tokens": 40, "cached": 500}
    assert only(Spent, read(gemini(), {"type": "result", "stats": stats})) == [Spent(Spend(1100, 70, 500))]


KINDS = """system assistant user result rate_limit_event thread.started item.started item.completed turn.completed
    turn.failed step_start text tool_use step_finish error init message tool_result command_execution tideover.tool"""
KEYS = """type subtype message content item part state error data usage modelUsage result errors is_error tokens stats
    permission_denials id name input changes statusCode responseBody responseHeaders status api_error_status cost"""
FIELDS = st.sampled_from(KEYS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 600) | st.sampled_from(KINDS.split()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=4),
    max_leaves=6,
)


@given(st.dictionaries(FIELDS, VALUES, max_size=10))
def test_no_shape_of_event_raises_or_passes_for_an_answer_that_is_not_text(fields):
    for make in (ClaudeReader, CodexReader, OpenCodeReader, gemini):
        events = read(make(), *(fields | {"type": kind} for kind in KINDS.split()))
        assert all(isinstance(settled.answer, str | None) for settled in only(AgentResult, events))


@pytest.mark.parametrize(
    ("agent", "flag"),
    [
        ("claude", "--output-format=text"),
        ("codex", "--ephemeral"),
        ("opencode", "-c"),
        ("gemini", "-o"),
        ("pi", "-p"),
        ("pi", "--continue"),
    ],
)
def test_a_flag_that_tideover_sets_is_refused(agent, flag):
    with pytest.raises(TideoverError, match=flag.partition("=")[0]):
        driver_for(agent).check(Options(arguments=["--verbose", flag]))


def test_codexs_sandbox_can_be_chosen_by_a_config_override_too():
    options = Options(arguments=["-c", 'sandbox_mode="danger-full-access"'])
    assert driver_for("codex").permissions(options) == "has the permissions of your sandbox_mode"
