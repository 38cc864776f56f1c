import pytest

from tideover.agents.pi import wording
from tideover.agents.protocol import Settled
from tideover.budgets import Budgets
from tideover.harness.judge import Again, Situation, judge
from tideover.ledger.leases import SPENT
from tideover.records import Booking, LeaseStatus, Stop
from tideover.verdicts import Cause, Outcome

ABORTED = "This operation was aborted"
CUT_OR_ABORT = "OpenAI Responses stream ended before a terminal response event"


def attempt(cause, call="c", **fields):
    same = {"id": "a", "run_id": "r", "turn": 4, "provider": "lab", "model": "m", "wire": "w", "started_at": 0}
    return Booking(**same | fields, call=call, cause=cause, open=False)


def decide(error, *attempts, left=600, died=False, **more):
    call = None if "asked_at" in more else "c"
    situation = Situation(
        agent="pi", status=LeaseStatus(attempts=list(attempts)), left=left, now=0, budgets=Budgets(), **more
    )
    return judge(Settled(error=error, verdict=wording.verdict(error), call=call, died=died), situation)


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
    assert decide(error) == Again(0.5, None, error)
    assert decide(error, attempt(Cause.CLIENT_GONE)) == Again(0.5, 4, error)
    assert decide(error, attempt(Cause.TRUNCATED, wait_seconds=1), booked=SPENT).outcome is Outcome.LEASE_SPENT


@pytest.mark.parametrize(
    "error", [f"400: {ABORTED}", f"{ABORTED} by policy", "The account was terminated", "400 timeout"]
)
def test_the_words_are_not_matched_inside_a_longer_message(error):
    assert decide(error).outcome is Outcome.FAILED


def test_the_ledger_beats_the_wording_both_ways():
    assert decide("billing: never retry", attempt(Cause.STALLED, wait_seconds=7)) == Again(7, 4)
    refused = attempt(Cause.REJECTED, gave_up=Stop(Outcome.FAILED, Cause.REJECTED, "No."))
    assert decide(ABORTED, refused).outcome is Outcome.FAILED


def test_another_callers_attempt_is_not_taken_for_pis():
    assert decide("pi's own error", attempt(Cause.STALLED, call=None, wait_seconds=1)).outcome is Outcome.FAILED


def test_a_whole_attempt_is_reissued_on_the_wording_only_and_three_times_at_most():
    assert isinstance(decide(CUT_OR_ABORT, attempt(None), attempt(None)), Again)
    assert decide(CUT_OR_ABORT, *[attempt(None)] * 3).outcome is Outcome.FAILED
    assert decide("Provider finish_reason: content_filter", attempt(None)).outcome is Outcome.FAILED


def test_a_wait_past_the_loop_end_spends_the_lease():
    ending = decide(ABORTED, left=0.4)
    assert (ending.outcome, ending.error.cause) == (Outcome.LEASE_SPENT, Cause.DISCONNECTED)


def test_after_a_live_cut_the_wait_is_the_ladders_and_no_less_than_the_provider_asked():
    assert decide("cut", attempt(Cause.TRUNCATED), attempt(Cause.TRUNCATED)) == Again(2, 4, "cut")
    assert decide("cut", attempt(Cause.RATE_LIMITED, retry_after=11)) == Again(11, 4, "cut")


def test_a_hop_that_breaks_while_the_proxy_doubts_a_refusal_keeps_the_turn():
    assert decide(ABORTED, attempt(Cause.REJECTED, wait_seconds=2)) == Again(2, 4, ABORTED)


def test_of_a_hedged_turn_the_attempt_that_ended_last_decides_unless_it_was_superseded():
    refused = Stop(Outcome.FAILED, Cause.REJECTED, "No.")
    first = attempt(Cause.REJECTED, elapsed_seconds=90, gave_up=refused, message="Its words.")
    second = attempt(Cause.OVERLOADED, started_at=60, wait_seconds=1)
    assert decide(ABORTED, first, second).error.message == "No. It said: Its words."
    assert decide(ABORTED, attempt(None), attempt(Cause.SUPERSEDED, started_at=60)) == Again(0.5, 4, ABORTED)


def test_an_agent_that_tags_no_request_owns_the_attempts_since_it_was_asked():
    refused = attempt(Cause.REJECTED, None, started_at=5, gave_up=Stop(Outcome.FAILED, Cause.REJECTED, "No."))
    assert decide(ABORTED, refused, asked_at=4).outcome is Outcome.FAILED
    assert decide(ABORTED, refused, asked_at=6) == Again(0.5, None, ABORTED)
    assert decide("killed", refused, asked_at=4, died=True) == Again(0.5, None, "killed")
    assert decide(ABORTED, attempt(None, None), asked_at=0, failures=3).outcome is Outcome.FAILED
