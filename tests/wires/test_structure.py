"""An answer is judged by its whole structure, and an event by whether it adds something."""

import json

import pytest

from tests.wires.events import (
    CUT_CALL,
    DONE,
    WHOLE_CALL,
    block,
    call_chunk,
    chunk,
    completed,
    created,
    data,
    item,
    named,
    read,
    start,
    stop,
)
from tideover.turn.meter import Meter
from tideover.verdicts import Cause, Sign
from tideover.wires import Chat, Messages, Responses

TEXT, CALLED, ROLE = chunk(content="a"), chunk("tool_calls"), chunk(role="assistant")
OPEN_CALL = block("tool_use", CUT_CALL, closed=False)


def cases(**by_name):
    return pytest.mark.parametrize("case", by_name.values(), ids=by_name)


@cases(
    second_message=(Messages, start(), OPEN_CALL, start("msg_2"), block("tool_use", WHOLE_CALL), stop("tool_use")),
    replayed_message=(Messages, start(), block("text", "a"), start(), block("text", "a"), stop()),
    stop_in_a_cut_call=(Messages, start(), OPEN_CALL, stop("tool_use")),
    stop_before_any_argument=(Messages, start(), block("tool_use", closed=False), stop("tool_use")),
    bare_stop_in_text=(Messages, start(), block("text", "a", closed=False), named("message_stop")),
    cut_call_closed_by_a_gateway=(Messages, start(), block("tool_use", CUT_CALL), stop()),
    chat_cut_call=(Chat, call_chunk(CUT_CALL, "1"), CALLED, DONE),
    chat_cut_after_an_inner_object=(Chat, call_chunk('{"edits":[{"a":1}', "1"), chunk("stop"), DONE),
    chat_call_begun_again=(Chat, call_chunk(CUT_CALL, "1"), call_chunk(WHOLE_CALL, "2"), CALLED, DONE),
    chat_second_call_cut=(Chat, call_chunk(WHOLE_CALL, "1"), call_chunk(CUT_CALL, "2", 1), CALLED, DONE),
    new_id_and_role=(Chat, ROLE, TEXT, chunk(id="c2", role="assistant"), chunk("stop", id="c2", content="a"), DONE),
    two_new_ids=(Chat, *(chunk(id=i, role="assistant", content="a") for i in "112233"), chunk("stop", "3"), DONE),
    after_a_finish=(Chat, ROLE, TEXT, chunk("stop"), chunk("stop", "c2", role="assistant", content="a"), DONE),
    second_response=(Responses, created(), item("message", "a", done=False), created("resp_2"), completed()),
    replayed_response=(Responses, created(), item("message", "a"), created(), item("message", "a"), completed()),
    completed_in_a_call=(Responses, created(), item("function_call", CUT_CALL, done=False), completed()),
    done_with_a_cut_call=(Responses, created(), item("function_call", CUT_CALL), completed()),
)
def test_an_unusable_answer_never_shows_its_ending(case):
    meter, passed = read(*case)
    assert (meter.verdict(None).cause, meter.verdict(None).sign) == (Cause.TRUNCATED, Sign.ODD)
    assert not any(ending in passed for ending in (b"message_stop", b"[DONE]", b"response.completed"))


@cases(
    no_call=(Chat, TEXT, CALLED, DONE),
    no_call_and_no_done=(Chat, TEXT, CALLED),
    bad_quotes=(Chat, call_chunk('{"a":"say "x""}', "1"), CALLED, DONE),
    no_tool_use=(Messages, start(), block("text", "a"), stop("tool_use")),
    text_left_open=(Messages, start(), block("text", "a", closed=False), stop()),
    no_stop_reason=(Messages, start(), block("text", "a"), named("message_stop")),
    no_start=(Messages, block("text", "a"), stop()),
    message_left_open=(Responses, created(), item("message", "a", done=False), completed(), DONE),
)
def test_an_odd_answer_that_may_be_whole_keeps_every_byte(case):
    meter, passed = read(*case)
    assert (meter.verdict(None).sign, passed) == (Sign.ODD_USABLE, b"".join(case[1:]))


@cases(
    start_repeated=(Messages, start(), start(), block("text", "a"), start(), stop()),
    call_cut_by_max_tokens=(Messages, start(), OPEN_CALL, stop("max_tokens")),
    full_context=(Messages, start(), block("text", "a"), stop("model_context_window_exceeded")),
    to_be_resumed=(Messages, start(), block("text", "a"), stop("server_timeout")),
    schema_not_met=(Messages, start(), block("text", "a"), stop("schema_enforcement_failed")),
    only_thinking=(Messages, start(), block("thinking", "hm"), stop()),
    call_without_arguments=(Messages, start(), block("tool_use"), stop("tool_use")),
    raw_newline_in_arguments=(Messages, start(), block("tool_use", '{"a":"x\ny"}'), stop("tool_use")),
    empty=(Chat, ROLE, chunk("stop"), DONE),
    two_calls_at_one_index=(Chat, call_chunk(WHOLE_CALL, "1"), call_chunk(WHOLE_CALL, "2"), CALLED, DONE),
    new_id_for_each_piece=(Chat, call_chunk('{"a":', "1"), call_chunk("1}", "2"), CALLED, DONE),
    new_id_for_each_chunk=(Chat, *(chunk(id=i, role="assistant", content="a") for i in "123"), chunk("stop", "4")),
    new_id_for_each_of_two=(Chat, chunk(id="1", role="assistant", content="a"), chunk("stop", "2", role="assistant")),
    first_id_comes_late=(Chat, chunk(id=None, content="a"), ROLE, TEXT, chunk("stop"), DONE),
    old_function_call=(Chat, chunk(function_call={"name": "f", "arguments": "{}"}), chunk("function_call"), DONE),
    created_repeated=(Responses, created(), created(), item("message", "a"), completed()),
    reasoning_left_open=(Responses, created(), item("reasoning", done=False), completed()),
    listed_at_the_end=(Responses, created(), item("message", "a", done=False), completed(output=[{"type": "message"}])),
)
def test_harmless_oddities_are_whole(case):
    meter, passed = read(*case)
    assert (meter.verdict(None), passed) == (None, b"".join(case[1:]))


@cases(
    **{reason: (Chat, TEXT, chunk(reason), DONE) for reason in ("abort", "cancelled", "ERROR", "timeout", "failed")},
    native=(Chat, data({"choices": [{"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}]})),
    in_a_choice=(Chat, TEXT, data({"choices": [{"error": {"code": 502}, "finish_reason": "stop"}]}), DONE),
    no_error_field=(Chat, TEXT, data({"code": 500, "msg": "x"}), chunk("stop"), DONE),
    plain_json_at_the_end=(Chat, TEXT, b'{\n "error": {"code": 503}\n}\n'),
    plain_json_between_events=(Chat, TEXT, b'{"error": "runner stopped"}\n\n', chunk("stop"), DONE),
    stop_reason=(Messages, start(), block("text", "a"), stop("error")),
    incomplete=(Responses, created(), completed("incomplete", incomplete_details={"reason": "upstream_error"})),
    cancelled_response=(Responses, created(), completed("cancelled")),
    completed_with_an_error=(Responses, created(), completed(error={"code": "server_error"})),
)
def test_an_ending_that_means_failure_is_retried(case):
    verdict = read(*case)[0].verdict(None)
    assert (verdict.cause, verdict.sign) == (Cause.OVERLOADED, None)


@pytest.mark.parametrize("lacking", [1, 2])
@cases(
    responses=(Responses, created(), completed()),
    messages=(Messages, start(), stop()),
    chat=(Chat, TEXT, chunk("stop"), DONE),
    chat_without_done=(Chat, TEXT, chunk("stop")),
    done_after_the_ending=(Responses, created(), completed(), DONE),
)
def test_a_last_event_gets_its_missing_blank_line(case, lacking):
    whole = b"".join(case[1:])
    meter, passed = read(case[0], whole[:-lacking])
    assert (meter.verdict(None), passed, meter.provider_bytes) == (None, whole, len(whole) - lacking)


def test_no_other_event_is_completed():
    for cut in (item("message", "a")[:-1], completed()[:-3], completed()[:-1] + b"event: respo"):
        meter, passed = read(Responses, created(), cut)
        assert meter.verdict(None).cause is Cause.TRUNCATED
        assert not passed.endswith(cut + b"\n")


@cases(
    chat_arguments=(Chat, call_chunk("{", "1"), call_chunk(" \n")),
    chat_opening_of_a_call=(Chat, call_chunk("", "1"), call_chunk("", "1")),
    chat_text=(Chat, TEXT, chunk(content="\n\n")),
    chat_reasoning=(Chat, TEXT, chunk(reasoning=" ", reasoning_details=[{"type": "reasoning.text", "text": " "}])),
    chat_finish=(Chat, chunk("stop"), chunk("stop")),
    chat_usage=(Chat, *[data({"choices": [], "usage": {"prompt_tokens": 1}})] * 2),
    messages_start=(Messages, start(), start()),
    messages_block=(Messages, *[block("text", closed=False)] * 2),
    messages_arguments=(Messages, OPEN_CALL, named("content_block_delta", index=0, delta={"partial_json": " \n"})),
    messages_empty=(Messages, OPEN_CALL, named("content_block_delta", index=0, delta={"type": "x", "text": ""})),
    messages_delta=(Messages, *[named("message_delta", usage={"output_tokens": 1})] * 2),
    responses_created=(Responses, created(), created()),
    responses_item=(Responses, *[item("reasoning", done=False)] * 2),
    responses_status=(Responses, *[named("response.web_search_call.searching", output_index=0)] * 2),
    responses_arguments=(Responses, created(), named("response.function_call_arguments.delta", delta=" \n")),
)
@pytest.mark.parametrize("at_once", [1, 50])
def test_repeats_and_white_space_are_no_progress(case, at_once):
    wire, first, again = case
    meter = Meter(wire())
    meter.feed(first)
    progress = meter.real_events
    assert meter.feed(again * at_once) == again * at_once
    assert 0 < progress == meter.real_events


def answer(reason="stop", **choice):
    return {"choices": [{"message": {"content": "Half a"}, "finish_reason": reason, **choice}]}


CUT_MESSAGE = {"tool_calls": [{"id": "1", "function": {"name": "write", "arguments": CUT_CALL}}]}
ODD, USABLE = (Cause.TRUNCATED, Sign.ODD), (Cause.TRUNCATED, Sign.ODD_USABLE)
UNREACHED = (Cause.DISCONNECTED, Sign.UNREACHED)


@pytest.mark.parametrize(
    ("wire", "body", "expected"),
    [
        (Chat, answer(), None),
        (Chat, b"\xef\xbb\xbf\n\n" + json.dumps(answer()).encode(), None),
        (Chat, answer(None) | {"usage": {"prompt_tokens": 1}}, None),
        (Chat, answer(None), USABLE),
        (Chat, answer(None, error={"code": 502, "message": "x"}), (Cause.OVERLOADED, None)),
        (Chat, answer("abort"), (Cause.OVERLOADED, None)),
        (Chat, answer("tool_calls"), USABLE),
        (Chat, answer("tool_calls", message=CUT_MESSAGE), ODD),
        (Chat, answer("length", message=CUT_MESSAGE), None),
        (Chat, {"choices": []}, ODD),
        (Chat, {"choices": None, "base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}}, "credit"),
        (Chat, json.dumps(answer()).encode() + b"data: [DONE]\n\n", ODD),
        (Chat, json.dumps(answer()).encode()[:-1], (Cause.TRUNCATED, None)),
        (Chat, TEXT + DONE, ODD),
        (Chat, b"", (Cause.TRUNCATED, None)),
        (Chat, b"null", UNREACHED),
        (Messages, {"content": [], "stop_reason": "end_turn"}, None),
        (Messages, {"content": [{"type": "text", "text": "Half a"}], "stop_reason": None}, USABLE),
        (Messages, {"content": [], "stop_reason": "tool_use"}, USABLE),
        (Messages, answer(), ODD),
        (Responses, {"status": "completed", "output": []}, None),
        (Responses, {"status": "queued", "background": True}, None),
        (Responses, {"status": "in_progress", "output": []}, USABLE),
        (Responses, {"status": "cancelled", "output": []}, (Cause.OVERLOADED, None)),
        (Responses, {"status": "completed", "output": [{"type": "function_call", "arguments": CUT_CALL}]}, ODD),
    ],
)
def test_an_answer_that_was_not_streamed(wire, body, expected):
    verdict = Meter(wire()).verdict_on_document(body if isinstance(body, bytes) else json.dumps(body).encode())
    assert (verdict and (verdict.cause, verdict.sign)) == (
        (Cause.OUT_OF_CREDIT, None) if expected == "credit" else expected
    )


@pytest.mark.parametrize("wire", [Chat, Messages, Responses])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"error":"Unexpected endpoint or method."}', "Unexpected endpoint or method."),
        (b'{"error":"Unexpected endpoint or method."}\n\n', "Unexpected endpoint or method."),
        (b'{"code":404,"msg":"No such route","success":false}', "No such route"),
        (b'{"detail":"Not Found"}', "Not Found"),
        (b"Ollama is running", "Ollama is running"),
        (b"<!DOCTYPE html>\n\n<title>Home</title>", None),
    ],
)
def test_a_200_that_is_no_answer_points_at_the_address(wire, body, words):
    for verdict in (read(wire, body)[0].verdict(None), Meter(wire()).verdict_on_document(body)):
        assert (verdict.cause, verdict.sign, verdict.message) == (*UNREACHED, words)
