"""The promises of ``docs/contributing/guarantees.md``, as checks on a run that has been played."""

import math
from collections import Counter

from tests.simulation.world import CONFIG, World
from tideover.budgets import FINALE_TURNS
from tideover.run.diagnosis import MAX_WHOLE_REJECTED
from tideover.run.remedies import REMEDIES, Remedy, Trouble

SLACK = 0.01


def p1_a_client_gets_one_attempts_bytes_unchanged(world):
    for call, connection in world.agent.connections.items():
        sent = [request.sent for request in world.provider.by_call[call]]
        assert not connection.received or any(each.startswith(connection.received) for each in sent)


def p3_only_a_whole_answer_looks_whole_and_none_is_lost(world):
    for call, connection in world.agent.connections.items():
        whole = [request.stream for request in world.provider.by_call[call] if request.whole]
        assert len(whole) <= 1, "a whole answer was bought twice"
        if connection.looks_whole:
            assert whole == [connection.received], "a cut answer was passed off as whole"
        elif not connection.left:
            assert not whole, "a whole answer was lost"


def p5_a_transient_failure_spends_the_lease_not_the_run(world):
    requests, attempts = world.requests, world.attempts
    hedged = {attempt.call for attempt, already_open in _with_those_open(attempts) if already_open}
    for limited in requests:
        if limited.retry_after and limited.closed_at is not None:
            later = (each for each in requests if each.at > limited.closed_at)
            # What the provider told a hedge binds that call, but the other attempt's ending comes after it.
            bound = (each for each in later if each.call == limited.call or limited.call not in hedged)
            assert all(each.at >= limited.closed_at + limited.retry_after - SLACK for each in bound), "too soon"
    if world.record.outcome == "failed":
        turn = [pair for pair in zip(requests, attempts, strict=True) if pair[1].turn == attempts[-1].turn]
        discards = sum(attempt.begun or attempt.had_output for _, attempt in turn)
        final = any(request.fault == "unauthorized" or request.ran_a_tool for request, _ in turn)
        # A hop that breaks just as a whole answer goes out looks like an agent that cannot read the answer.
        rejected = sum(request.whole and attempt.cause is None for request, attempt in turn)
        guarded = discards >= CONFIG.budgets.max_discards or rejected >= MAX_WHOLE_REJECTED
        deaths = {attempt.call for _, attempt in turn if world.agent.connections[attempt.call].died}
        keeps_dying = len(deaths) > REMEDIES[Trouble.CRASH].count(Remedy.RELAUNCH)
        assert final or guarded or keeps_dying, "the run failed on transient faults"
    if world.record.outcome == "lease_spent":
        work = [request for request in requests if not request.finale]
        longest_wait = max([6, *(request.retry_after or 0 for request in work if request.call == work[-1].call)])
        gave_up_at = min([request.at for request in requests if request.finale] + [world.ended])
        assert gave_up_at + longest_wait >= world.loop_end - SLACK, "it gave up while a wait still fitted"


def p6_one_layer_owns_each_retry(world):
    for attempt, already_open in _with_those_open(world.attempts):
        assert len(already_open) <= 1, "three attempts were open at once"
        for first in already_open:
            assert first.call == attempt.call, "two layers were retrying at once"
            assert attempt.started_at - first.started_at >= CONFIG.budgets.hedge_after, "that was no hedge"
    if world.terms.delivery == "hold":
        assert all(each.looks_whole or each.left or not each.received for each in world.agent.connections.values())


def p7_a_deliberate_stop_is_never_retried(world):
    assert all(booked for _, booked in world.agent.cuts), "an abort came before its reason was booked"
    work = [request for request in world.requests if not request.finale]
    assert all(request.at <= world.loop_end + SLACK for request in work)
    assert world.requests[: len(work)] == work, "work went on after the finale had begun"
    assert all(at <= world.loop_end + SLACK for _, at in world.agent.tools_run)
    if world.signalled_at is not None:
        assert all(request.at <= world.signalled_at + SLACK for request in world.requests)
    turns = {True: set(), False: set()}
    for request, attempt in zip(world.requests, world.attempts, strict=True):
        turns[request.finale].add(attempt.turn)
    assert len(turns[False]) <= (world.terms.max_turns or math.inf)
    assert len(turns[True]) <= FINALE_TURNS


def p8_no_tool_runs_twice_and_a_reissue_adds_nothing(world):
    steps = [step for step, _ in world.agent.tools_run]
    assert steps == list(range(len(steps))), "the agent ran a tool twice"
    for number, request in enumerate(world.requests):
        if request.ran_a_tool:
            again = [each for each in world.requests[number + 1 :] if each.body == request.body]
            unharmed = all(each.at <= request.closed_at and not each.ran_a_tool for each in again)
            assert unharmed, "the provider ran a tool twice"
    bodies = {}
    for request, attempt in zip(world.requests, world.attempts, strict=True):
        assert bodies.setdefault(attempt.turn, request.body) == request.body
    # A real agent that dies may have the answer in its session, so its next request is rightly a new turn.
    died = {each.turn for each in world.attempts if each.cause is None and world.agent.connections[each.call].died}
    turns = [body for turn, body in bodies.items() if turn not in died]
    assert len(set(turns)) == len(turns), "a re-issue was counted as a new turn"


def p10_the_lease_is_the_whole_promise(world):
    assert world.ended <= min(world.began + world.grant.lease_seconds, world.signalled_at or 10**12) + 5
    assert not world.proxy.shared.calls
    assert (world.proxy.shared.held, world.proxy.shared.memory.outages) == (0, {})


def p13_every_attempt_is_booked_once(world):
    assert [attempt.call for attempt in world.attempts] == [request.call for request in world.requests]
    assert len(world.record.attempts) == len(world.booked)
    spent = 0
    for request, attempt in zip(world.requests, world.attempts, strict=True):
        counted = attempt.cost_usd or attempt.estimated_cost_usd or 0
        assert (attempt.cause is None) == request.whole
        assert attempt.cost_usd or not request.whole
        if b"Answer" in request.sent or attempt.cause in ("superseded", "stalled"):
            assert counted, "an attempt that may be billed counted nothing"
        if attempt.status not in (None, 200):
            assert not counted, "a refusal was counted"
        assert request.finale or spent < (world.terms.max_cost or math.inf), "an attempt began past the cost cap"
        spent += counted


PROMISES = {
    name.partition("_")[0].upper(): check for name, check in globals().items() if name[0] == "p" and name[1].isdigit()
}


async def play_and_check(seeds, proxy, promises=PROMISES, scale=1):
    """Return how often each thing of interest happened."""
    seen = Counter()
    for seed in seeds:
        world = World(seed, proxy, scale)
        try:
            await world.play()
            for name in promises:
                PROMISES[name](world)
        except Exception as error:
            error.add_note(f"seed {seed}: {world.provider.wire}, {world.terms}")
            raise
        seen.update(_happenings(world))
    return seen


def _happenings(world):
    attempts = world.attempts
    yield from ["runs", world.record.outcome, *["attempts"] * len(attempts)]
    yield from ["turns"] * len({attempt.turn for attempt in attempts})
    yield from ("provider's tool" for request in world.requests if request.ran_a_tool)
    yield from hedge_endings(attempts)


def hedge_endings(attempts):
    for second, already_open in _with_those_open(attempts):
        for first in already_open:
            causes = {first.cause, second.cause}
            if None in causes:
                yield f"hedge: the {'first' if first.cause is None else 'second'} won"
            elif causes <= {"client_gone", "lease_spent"}:
                yield f"hedge: {first.cause}"
            elif "superseded" not in causes:
                yield "hedge: both failed"


def _with_those_open(attempts):
    """Each attempt, with those that were still open when it began."""
    still_open = []
    for attempt in attempts:
        still_open = [other for other in still_open if other.ended_at > attempt.started_at + SLACK]
        yield attempt, still_open
        still_open = [*still_open, attempt]
