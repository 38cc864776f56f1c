"""Seeded schedules of faults, cuts, caps and signals, each checked against the promises."""

import pytest

from tests.simulation.nights import CURES, play_nights
from tests.simulation.promises import PROMISES, play_and_check
from tests.simulation.turns import play_turns
from tests.simulation.world import proxy
from tests.support.virtual import virtual
from tideover.run import lease_client, remedies
from tideover.run.remedies import Remedy, Trouble
from tideover.turn import attempt, client, ladder, machine, meter

SEEDS = range(250)
OUTCOMES = {"completed", "failed", "lease_spent", "limit_reached", "stopped"}
HEDGES = {f"hedge: {end}" for end in ("the first won", "the second won", "both failed", "client_gone", "lease_spent")}


@virtual
async def test_random_schedules_keep_the_promises():
    async with proxy() as made:
        seen = await play_and_check(SEEDS, made)
    assert set(seen) >= OUTCOMES


@virtual
async def test_a_long_wait_at_the_proxy_is_no_silence_after_a_hedge_or_as_it_begins_or_ends():
    async with proxy() as made:
        assert (await play_and_check([54, 92, 169, 408], made, scale=50))["runs"] == 4


def test_random_turns_keep_them_too_however_two_open_attempts_end():
    assert set(play_turns(range(200))) >= {*HEDGES, "provider's tool"}


def test_random_nights_end_only_when_done_or_out_of_remedies():
    assert set(play_nights(range(300))) >= {*CURES, "completed", "failed", "lease_spent"}


@pytest.mark.parametrize(
    ("trouble", "row", "words"),
    [
        (Trouble.REFUSED, (Remedy.RELAUNCH, Remedy.NEXT_AGENT), "could have finished"),
        (Trouble.UNUSABLE, (), "could have finished|never tried"),
        (Trouble.CRASH, (Remedy.RELAUNCH,) * 1000, "for ever"),
    ],
)
def test_the_check_on_nights_fails_when_a_remedy_is_missing_or_endless(trouble, row, words, monkeypatch):
    monkeypatch.setitem(remedies.REMEDIES, trouble, row)
    with pytest.raises(AssertionError, match=words):
        play_nights(range(300))


async def nothing(*_):
    pass


def release_tool_calls_too(self):
    events, self.held = bytes(self.held), bytearray()
    return events


FAULTS = {
    "a live turn is replayed": ("P1", machine, "may_replay", lambda client, attempt: attempt.effect is None),
    "a clean end passes for whole": ("P3", meter.Meter, "verdict", lambda self, broken: broken),
    "a live cut ends without an error": (
        "P3",
        client.Client,
        "ask_to_retry",
        lambda self, _, now: self.finished or self._end(now),
    ),
    "one failure ends the turn": ("P5", ladder, "decide", lambda history, *_, **__: ladder._refused(history[-1])),
    "a hedge starts at once": ("P6", machine.Hedging, "threshold", lambda *_: 0.1),
    "a stop is not booked": ("P7", lease_client.LeaseClient, "book", nothing),
    "a tool call is streamed": ("P8", attempt.OpenAttempt, "release", release_tool_calls_too),
    "a provider's tool goes unnoticed": ("P8", attempt.OpenAttempt, "effect", None),
    "the loop end passes unnoticed": (
        "P10",
        lease_client.LeaseClient,
        "until_loop_end",
        lambda self: self.deadline.wait(10),
    ),
    "a silent attempt counts nothing": (
        "P13",
        attempt.OpenAttempt,
        "_may_be_billed",
        lambda self: self.meter.wire.output,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@virtual
async def test_each_check_fails_when_its_promise_is_broken(fault, monkeypatch):
    promise, *patch = FAULTS[fault]
    monkeypatch.setattr(*patch)
    async with proxy() as made:
        with pytest.raises(AssertionError) as caught:
            await play_and_check(SEEDS, made, [promise])
    assert PROMISES[promise].__name__ in [entry.name for entry in caught.traceback]
    assert promise != "P8" or "ran a tool twice" in str(caught.value)


@pytest.mark.parametrize("fault", [fault for fault, (promise, *_) in FAULTS.items() if promise in ("P1", "P3", "P8")])
def test_so_do_the_checks_on_single_turns(fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault][1:])
    with pytest.raises(AssertionError):
        play_turns(range(200))


def test_no_check_is_without_such_a_fault():
    assert {promise for promise, *_ in FAULTS.values()} == set(PROMISES)
