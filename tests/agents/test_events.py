"""The readers of the agents' output, on events shaped like those of the tested versions."""

import json
import os
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tideover.agents.claude.events import ClaudeReader
from tideover.agents.codex.events import CodexReader
from tideover.agents.codex.subagents import Subagents
from tideover.agents.driver import Options
from tideover.agents.events import (
    AgentResult,
    Alive,
    Answered,
    Broken,
    Failed,
    PaidUsageSeen,
    Retried,
    Said,
    Spent,
    Streamed,
    ToolDenied,
    ToolEnded,
    ToolStarted,
    TurnEnded,
)
from tideover.agents.gemini.events import GeminiReader
from tideover.agents.lines import SessionFile
from tideover.agents.opencode.events import OpenCodeReader
from tideover.agents.pi.events import PiReader
from tideover.agents.reader import QUIET_WORK, tool_ended, tool_started
from tideover.agents.registry import AGENTS, agent_of
from tideover.agents.spend import Spend
from tideover.errors import TideoverError
from tideover.verdicts import Cause, Sign


def read(reader, *records, status=0):
    """Its events, and last its result."""
    events = [event for record in records for event in reader.read(record)]
    reader.finish(status)
    return [*events, reader.harmful_retry or reader.result]


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def gemini():
    return GeminiReader(SessionFile(lambda _: None, None))


def codex(file=None):
    return CodexReader(SessionFile(lambda _: file, None), Subagents(Path(os.devnull)))


def opencode():
    return OpenCodeReader(direct=True)


def pi(direct=False):
    return PiReader("session.jsonl", print, direct=direct)


def claude_says(message, *blocks, **fields):
    return {"type": "assistant", "message": {"id": message, "content": list(blocks)}, **fields}


def claude_fails(name, words, status, *before):
    result = {"type": "result", "subtype": "success", "is_error": True, "terminal_reason": "api_error"}
    records = [*before, claude_says("e", error=name), result | {"result": words, "api_error_status": status}]
    return read(ClaudeReader(), *records)[-1]


def codex_fails(words):
    return read(codex(), {"type": "turn.failed", "error": {"message": words}})[-1]


def opencode_fails(name, **data):
    return read(opencode(), {"type": "error", "error": {"name": name, "data": data}})[-1]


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
    ids=lambda value: value.error[:40] if isinstance(value, Failed) else "",
)
def test_an_agents_error_is_judged(settled, cause):
    assert settled.verdict.cause is cause


def test_an_error_that_is_not_the_providers_has_no_verdict():
    [*_, settled] = read(ClaudeReader(), {"type": "result", "subtype": "error_during_execution", "is_error": True})
    assert settled == Failed(error="error_during_execution")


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
    events = read(codex(), *({"type": kind, "item": item} for kind, item in records))
    assert [event.label for event in only(ToolStarted, events)] == ["shell make test", "apply_patch a.py"]
    assert [event.id for event in only(ToolEnded, events)] == ["i", "p"]
    assert only(ToolDenied, events) == [ToolDenied("apply_patch")]


def test_opencode_can_recover_from_an_error_and_from_a_cut_stream():
    overflow = {"type": "error", "error": {"name": "ContextOverflowError"}}
    events = read(opencode(), overflow, *step("unknown", "The ta"), *step("stop", "The task."), status=1)
    assert (only(TurnEnded, events), only(AgentResult, events)) == ([TurnEnded()], [Answered(text="The task.")])


def test_opencodes_last_step_is_no_answer_if_it_was_cut_or_called_a_tool():
    assert read(opencode(), *step("unknown", "The ta"))[-1].verdict.cause is Cause.TRUNCATED
    assert only(AgentResult, read(opencode(), *step("tool-calls", "I will."))) == []
    assert read(opencode(), *step("length", "The ta"))[-1] == Answered(text="The ta", cut_short=True)


def test_opencode_is_stopped_before_a_retry_that_would_do_harm():
    def retry(wait):
        return {"type": "tideover.retry", "retry": {"message": "Rate limit", "next": int((time.time() + wait) * 1000)}}

    def stops(*records):
        read(reader := opencode(), *records)
        return [reader.harmful_retry.verdict] if reader.harmful_retry else []

    assert stops(retry(2), *step("unknown", "") * 2, *step("stop", "Done."), *step("unknown", "")) == []
    assert [event.why for event in only(Retried, read(opencode(), retry(2)))] == ["Rate limit"]
    assert len(stops({"type": "tideover.tool", "tool": "bash", "callID": "c"}, retry(2))) == 1
    assert [verdict.cause for verdict in stops(*step("unknown", "") * 3)] == [Cause.TRUNCATED]
    assert [verdict.retry_after for verdict in stops(retry(3600))] == [pytest.approx(3600, abs=60)]


def test_opencodes_summary_of_its_context_is_no_answer():
    events = read(opencode(), {"type": "tideover.compacting"}, *step("stop", "The work so far."))
    assert only(AgentResult | Said | TurnEnded, events) == []


def test_gemini_clis_success_is_an_answer_only_if_the_stream_had_a_finish_reason():
    def after(finish, *said):
        pieces = [{"type": "message", "role": "assistant", "content": piece} for piece in said]
        records = [{"type": "tideover.call"}, *pieces, {"type": "tideover.chunk", "finish": finish}]
        return read(gemini(), *records, {"type": "result", "status": "success"})[-1]

    assert after(None, "The ta").verdict.cause is after(None).verdict.cause is Cause.TRUNCATED
    assert after("MAX_TOKENS", "The ta") == Answered(text="The ta", cut_short=True)
    assert (after("STOP", "The ta"), after("STOP")) == (Answered(text="The ta"), Answered(text=""))
    assert after("SAFETY", "The ta").verdict.sign is Sign.NO_REMEDY


def test_gemini_clis_thinking_counts_as_output():
    stats = {"models": {"m": {"total_tokens": 1170, "input_tokens": 1100, "output_tokens": 40, "cached": 500}}}
    assert only(Spent, read(gemini(), {"type": "result", "stats": stats})) == [Spent(Spend(1100, 70, 500), model="m")]


def test_claude_codes_pings_are_no_sign_of_life_and_its_hooks_and_compactions_may_be_quiet():
    def quiet(*records):
        return [event.quiet for event in only(Alive, read(ClaudeReader(), *records))]

    def system(subtype, **fields):
        return {"type": "system", "subtype": subtype, **fields}

    pieces = [{"type": "stream_event", "event": {"type": kind}} for kind in ("ping", "content_block_delta")]
    assert read(ClaudeReader(), *pieces) == [Streamed(), None]
    assert quiet(system("status", status="compacting")) == [QUIET_WORK]
    hooks = [system(kind, hook_id=name) for kind in ("hook_started", "hook_response") for name in "ab"]
    assert quiet(*hooks) == [QUIET_WORK] * 3 + [0]


def codex_command(name, command="true", **fields):
    item = {"id": name, "type": "command_execution", "command": f"/bin/bash -lc '{command}'"}
    return [{"type": "item.started", "item": item}, {"type": "item.completed", "item": item | fields}]


def codex_with_file(tmp_path, *payloads):
    kinds = {"usage": "token_usage_record", "function_call": "response_item", "token_count": "event_msg"}
    file = tmp_path / "rollout.jsonl"
    file.write_text("".join(json.dumps({"type": kinds[each["type"]], "payload": each}) + "\n" for each in payloads))
    return codex(file), {"type": "thread.started", "thread_id": "t"}


def test_codexs_parallel_calls_are_one_turn_and_its_total_is_not_counted_again(tmp_path):
    call, usage = {"type": "function_call"}, {"type": "usage", "model": "m", "usage": {"input_tokens": 7}}
    done = {"type": "turn.completed", "usage": {"input_tokens": 14}}
    events = read(*codex_with_file(tmp_path, call, call, usage, usage), *codex_command("a"), *codex_command("b"), done)
    assert (len(only(TurnEnded, events)), only(Spent, events)) == (2, [Spent(Spend(7), model="m")] * 2)


@pytest.mark.parametrize(("used", "credits", "paid"), [(100, True, True), (99, True, False), (100, False, False)])
def test_codex_pays_once_its_plan_is_used_up_and_it_has_credits(tmp_path, used, credits, paid):
    limits = {"secondary": {"used_percent": used, "resets_at": 99}, "credits": {"has_credits": credits}}
    events = read(*codex_with_file(tmp_path, {"type": "token_count", "rate_limits": limits}), {})
    assert only(PaidUsageSeen, events) == [PaidUsageSeen(99)] * paid


@pytest.mark.parametrize(("command", "kind"), [("make", Broken), ("bwrap true", Answered)])
def test_an_answer_after_codexs_sandbox_could_not_start_a_command_is_no_success(command, kind):
    failed = codex_command("a", command, exit_code=1, aggregated_output="bwrap: No permissions to create a namespace")
    assert isinstance(read(codex(), *failed, {"type": "turn.completed"})[-1], kind)


@pytest.mark.parametrize(
    ("error", "is_hop"),
    [
        ("Stream ended without finish_reason", True),
        ("terminated: other side closed (UND_ERR_SOCKET)", True),
        ("Connection error.: connect ECONNREFUSED 127.0.0.1:1", True),
        ("503: no replica", True),
        ("400: your account was terminated", False),
    ],
)
def test_behind_the_proxy_only_a_broken_hop_is_judged_by_pis_words(error, is_hop):
    verdict = pi().failed(error).verdict
    assert (verdict and verdict.cause) == (Cause.DISCONNECTED if is_hop else None)


def test_two_calls_are_the_same_whatever_the_model_says_about_them():
    def call(**arguments):
        return tool_started("t", "Bash", arguments, shell="Bash", unit=0.001)

    assert call(command="make", description="Try").call == call(description="Try again", command="make").call
    assert call(command="make").call != call(command="make test").call
    assert (call(command="make").timeout, call(command="make", timeout=5000).timeout) == (None, 5)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("1 failed in 0.03s", "1 failed in 12.50s", True),
        ("real\t0m0.012s", "real\t1m3.100s", True),
        ("Time:\n12 ms", "Time:\n9 ms", True),
        ("Process Group PGID: 24864", "Process Group PGID: 7", True),
        ("Chunk ID: 5af062\nWall time: 0.1 seconds", "Chunk ID: 00beef\nWall time: 2.0 seconds", True),
        ("<Foo at 0x7f3a2c001230>", "<Foo at 0x7f3a2c00beef>", True),
        ("3 failed in 0.03s", "2 failed in 0.03s", False),
        ("line 12: 4 steps", "line 13: 4 steps", False),
    ],
)
def test_two_results_are_the_same_whatever_their_timings_and_ids(first, second, same):
    assert (tool_ended("t", [{"text": first}]) == tool_ended("t", [{"text": second}])) is same


def test_only_a_program_of_exactly_an_agents_name_is_that_agent():
    assert [*map(agent_of, ["/opt/bin/claude", "pi", "./pi.py", "./claude.sh"])] == ["claude", "pi", None, None]


KINDS = """system assistant user result rate_limit_event thread.started item.started item.completed turn.completed
    turn.failed step_start text tool_use step_finish error init message tool_result command_execution tideover.tool
    stream_event message_end agent_settled compaction_end tool_execution_start tool_execution_end tideover.chunk"""
KEYS = """type subtype message content item part state error data usage modelUsage result errors is_error tokens stats
    permission_denials id name input changes statusCode responseBody responseHeaders status api_error_status cost
    event delta args stopReason role finish models timeout"""
FIELDS = st.sampled_from(KEYS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 600) | st.sampled_from(KINDS.split()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=4),
    max_leaves=6,
)


@given(st.dictionaries(FIELDS, VALUES, max_size=10))
def test_no_shape_of_event_raises_or_passes_for_an_answer_that_is_not_text(fields):
    for make in (ClaudeReader, codex, opencode, gemini, pi):
        events = read(make(), *(fields | {"type": kind} for kind in KINDS.split()))
        assert all(isinstance(answered.text, str) for answered in only(Answered, events))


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
        AGENTS[agent].driver.check(Options(arguments=["--verbose", flag]))
