"""Whose word decides after an error: the proxy's, or the agent's own."""

import pytest

from tideover.agents.events import Exited
from tideover.agents.pi.events import PiReader
from tideover.budgets import Budgets
from tideover.lease_messages import LeaseStatus
from tideover.records import SPENT, Booking, Stop
from tideover.run.diagnosis import Failures
from tideover.run.remedies import Trouble
from tideover.verdicts import Cause, Outcome, Sign

ABORTED = "This operation was aborted"
CUT_OR_ABORT = "OpenAI Responses stream ended before a terminal response event"


def attempt(cause, call="c", **fields):
    same = {"id": "a", "run_id": "r", "turn": 4, "provider": "lab", "model": "m", "wire": "w", "started_at": 0}
    return Booking(**same | fields, call=call, cause=cause, open=False)


def decide(error, *attempts, died=False, asked_at=None, times=1, refusal=None):
    reader = PiReader("session", print, direct=False)
    reader.call = "c" if asked_at is None else None
    failures = Failures("pi", Budgets(), tags_calls=asked_at is None)
    result = Exited(error=error, call=reader.call) if died else reader.failed(error)
    status = LeaseStatus(attempts=list(attempts), refusal=refusal)
    return [failures.diagnose(result, status, asked_at or 0, jitter=0) for _ in range(times)][-1]


def retry(found):
    """Its wait, the turn that it repeats, and the words that the user is shown."""
    assert found.trouble in (Trouble.CUT, Trouble.CRASH)
    return found.wait, found.turn, found.words


@pytest.mark.parametrize(
    "error",
    [
        ABORTED,
        CUT_OR_ABORT,
        "Stream ended without finish_reason",
        "Anthropic stream ended before message_stop",
        "Anthropic stream ended without a stop reason",
        "terminated: other side closed (UND_ERR_SOCKET)",
        "Connection error.: connect ECONNREFUSED 127.0.0.1:1",
        "Request timed out.: This operation was aborted (20)",
        "502 <html>Bad Gateway</html>",
        'lab API error (503): {"message":"draining"}',
    ],
)
def test_a_broken_hop_is_retried_unless_a_stop_was_booked(error):
    assert retry(decide(error)) == (0.5, None, error)
    assert retry(decide(error, attempt(Cause.CLIENT_GONE))) == (0.5, 4, error)
    assert decide(error, attempt(Cause.TRUNCATED, wait_seconds=1), refusal=SPENT).outcome is Outcome.LEASE_SPENT


@pytest.mark.parametrize(
    "error", [f"400: {ABORTED}", f"{ABORTED} by policy", "The account was terminated", "400 timeout"]
)
def test_the_words_are_not_matched_inside_a_longer_message(error):
    assert decide(error).trouble is Trouble.REFUSED


def test_the_ledger_beats_the_wording_both_ways():
    assert retry(decide("billing: never retry", attempt(Cause.STALLED, wait_seconds=7))) == (7, 4, None)
    refused = attempt(Cause.REJECTED, status=400, gave_up=Stop(Outcome.FAILED, Cause.REJECTED, "No."))
    assert decide(ABORTED, refused).trouble is Trouble.REFUSED


def test_another_callers_attempt_is_not_taken_for_pis():
    assert decide("pi's own error", attempt(Cause.STALLED, call=None, wait_seconds=1)).trouble is Trouble.REFUSED


def test_a_whole_attempt_is_reissued_on_the_wording_only_and_three_times_at_most():
    assert decide(CUT_OR_ABORT, attempt(None), attempt(None)).trouble is Trouble.CUT
    assert decide(CUT_OR_ABORT, *[attempt(None)] * 3).trouble is Trouble.UNUSABLE
    assert decide("Provider finish_reason: content_filter", attempt(None)).outcome == "failed"


def test_after_a_live_cut_the_wait_is_the_ladders_and_no_less_than_the_provider_asked():
    assert retry(decide("cut", attempt(Cause.TRUNCATED), attempt(Cause.TRUNCATED))) == (2, 4, "cut")
    assert retry(decide("cut", attempt(Cause.RATE_LIMITED, retry_after=11))) == (11, 4, "cut")


def test_a_hop_that_breaks_while_the_proxy_doubts_a_refusal_keeps_the_turn():
    assert retry(decide(ABORTED, attempt(Cause.REJECTED, wait_seconds=2))) == (2, 4, ABORTED)


def test_of_a_hedged_turn_the_attempt_that_ended_last_decides_unless_it_was_superseded():
    refused = Stop(Outcome.FAILED, Cause.REJECTED, "No.")
    first = attempt(Cause.REJECTED, elapsed_seconds=90, gave_up=refused, message="Its words.")
    second = attempt(Cause.OVERLOADED, started_at=60, wait_seconds=1)
    assert decide(ABORTED, first, second).message == "No. It said: Its words."
    assert retry(decide(ABORTED, attempt(None), attempt(Cause.SUPERSEDED, started_at=60))) == (0.5, 4, ABORTED)


def test_an_agent_that_tags_no_request_owns_the_attempts_since_it_was_asked():
    refused = attempt(
        Cause.REJECTED, None, started_at=5, status=400, gave_up=Stop(Outcome.FAILED, Cause.REJECTED, "No.")
    )
    assert decide(ABORTED, refused, asked_at=4).trouble is Trouble.REFUSED
    assert retry(decide(ABORTED, refused, asked_at=6)) == (0.5, None, ABORTED)
    assert retry(decide("killed", refused, asked_at=4, died=True)) == (0.5, None, "killed")
    assert decide(ABORTED, attempt(None, None), asked_at=0, times=3).trouble is Trouble.UNUSABLE


def test_a_failure_after_a_tool_that_the_provider_ran_gets_no_remedy():
    stop = Stop(Outcome.FAILED, Cause.TRUNCATED, "That tool could run twice.")
    assert decide(ABORTED, attempt(Cause.TRUNCATED, status=200, sign=Sign.NO_REMEDY, gave_up=stop)) == stop
