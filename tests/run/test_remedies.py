"""Each row of the table of remedies, and the healthy nights on which none may fire: P4 and P19."""

import pytest

from tests.run.conversation import CUT, DIED, EPOCH, TASK, Conversation, limit, refusal
from tideover.agents import events as agent
from tideover.agents.spend import Spend
from tideover.budgets import DAY, HOUR, KIB, MINUTE
from tideover.lease_messages import LeaseStatus
from tideover.records import Booking, Change, Check
from tideover.run import commands, events, notices
from tideover.verdicts import Cause, Sign

TWO = {"fallback_agents": ["codex"]}


def sessions(run):
    return [each.agent for each in run.state.sessions]


def test_a_cut_is_relaunched_on_the_ladder_which_starts_again_after_a_turn():
    run = Conversation()
    run.turn()
    run.fail(*[CUT] * 7)
    assert run.step == commands.Launch("claude", "session 1", notices.INTERRUPTED, is_new=False)
    run.turn()
    run.fail(CUT)
    assert (run.waits, run.machine.supervisor.meter.reported().retries) == ([0.5, 2, 5, 15, 30, 30, 30, 0.5], 8)


def test_max_discards_holds_on_a_direct_route_but_an_outage_spends_the_lease():
    run = Conversation(budgets={"max_discards": 3})
    run.fail(*[refusal(Cause.OVERLOADED)] * 50)
    assert run.ending is None
    run.fail(*[CUT] * 3)
    assert (run.ended, "max_discards" in run.ending.error.message) == (("failed", "truncated"), True)


def test_five_deaths_in_a_row_bring_the_next_agent_and_then_end_the_run_with_its_words():
    run = Conversation(**TWO)
    run.fail(*[DIED] * 4)
    run.turn()
    run.fail(*[DIED] * 5)
    assert run.step.agent == "codex"
    run.fail(*[DIED] * 5)
    assert (run.ended, run.ending.error.message) == (("failed", "agent_failed"), DIED.error)


@pytest.mark.parametrize(("deltas", "bound"), [(True, MINUTE), (False, 5 * MINUTE)])
def test_a_silent_agent_is_ended_and_relaunched_and_the_bound_doubles(deltas, bound):
    run = Conversation(deltas=deltas)
    for doubled, wait in ((bound, 0.5), (2 * bound, 2)):
        run.hear(agent.SessionOpened("s"), agent.Streamed())
        run.advance(doubled - 1)
        assert isinstance(run.step, commands.Launch)
        run.advance(1)
        assert run.done[-2:] == [commands.EndAgent(), commands.Wait(wait, run.step.why)]
        run.advance(wait)
    assert run.machine.supervisor.meter.reported().lost_seconds == 3 * bound


def test_a_slow_thinker_finishes_and_is_not_cut_again_but_a_hang_is_forgotten():
    def silent_for(seconds):
        launches = len(run.launches)
        run.hear(agent.Streamed())
        run.advance(seconds)
        if isinstance(run.step, commands.Wait):
            run.advance(run.step.seconds)
        return len(run.launches) - launches

    run = Conversation()
    assert (silent_for(60), run.tool("a"), silent_for(60), silent_for(100)) == (1, [], 1, 0)
    assert (run.tool("b"), silent_for(100), run.tool("c"), silent_for(100)) == ([], 0, [], 0)


def test_a_call_that_is_open_at_the_proxy_is_no_silence():
    run = Conversation(direct=False)
    call = Booking(id="a", run_id="r", turn=1, provider="lab", model="m", wire="w", started_at=EPOCH)
    run.hear(events.StatusRead(LeaseStatus(attempts=[call])))
    run.advance(HOUR)
    assert len(run.launches) == 1


@pytest.mark.parametrize(("asked", "allowed"), [(None, 10 * MINUTE), (20 * MINUTE, 20 * MINUTE), (3 * DAY, HOUR)])
def test_a_command_gets_its_time_and_an_hour_at_most(asked, allowed):
    run = Conversation()
    run.turn()
    run.hear(agent.ToolStarted("1", "serve", is_command=True, timeout=asked))
    run.advance(allowed - 1)
    assert len(run.launches) == 1
    run.advance(1)
    run.advance(1)
    assert run.prompt == notices.timed_out(allowed)


def test_only_a_real_child_run_outlasts_the_tool_timeout():
    run = Conversation()
    run.turn()
    run.hear(agent.ToolStarted("1", "tideover run x", is_command=True))
    run.advance(2 * HOUR, child_running=True)
    assert isinstance(run.step, commands.Launch)
    run.advance(10 * MINUTE)
    assert commands.EndAgent() in run.done


@pytest.mark.parametrize("cycle", [["make"], ["make", "cat log"], ["make", "cat log", "ls"]], ids=len)
def test_a_loop_is_told_then_gets_a_fresh_session_then_the_next_agent_and_then_a_write_up(cycle):
    run = Conversation(**TWO)
    for number in range(4):
        launches, told = len(run.launches), []
        for _ in range(12):
            assert len(run.launches) == launches
            told.append(any([run.tool(command) for command in cycle]))  # noqa: C419
        assert (len(run.launches), sum(told)) == (launches + 1, 1)
        assert told.index(True) <= 5
        assert run.prompt.startswith(TASK) or number == 3
    run.answer("I was stuck.")
    assert (run.ended, run.ending.answer) == (("failed", "stuck"), "I was stuck.")
    assert sessions(run) == ["claude", "claude", "codex", "codex"]


@pytest.mark.parametrize(
    "night",
    [
        lambda run, _: run.tool("echo x >> data", writes=True),
        lambda run, n: run.tool("edit", writes=True) + run.tool("pytest", "1 failed"),
        lambda run, n: run.tool("tail log", result=str(n)),
        lambda run, _: run.tool("sleep 20; cat status", seconds=20),
        lambda run, n: run.tool(f"make target{n}", seconds=9 * MINUTE),
    ],
    ids=["appending", "the same test after each edit", "a growing log", "polling", "quiet builds"],
)
def test_no_remedy_fires_on_a_healthy_night(night):
    run = Conversation()
    assert [notice for number in range(50) for notice in night(run, number)] == []
    run.answer()
    assert (run.ending.outcome, len(run.launches), run.shown) == ("completed", 1, [])


def test_polling_is_a_loop_after_half_an_hour():
    run = Conversation()
    told = [bool(run.tool("sleep 60; cat status", seconds=MINUTE)) for _ in range(38)]
    assert (told.index(True), sessions(run)) == (30, ["claude", "claude"])


def test_an_agents_own_loop_detection_does_not_end_a_wait_for_a_job():
    run = Conversation()
    for _ in range(6):
        for _ in range(5):
            run.tool("sleep 5; cat status", seconds=5)
        run.fail(agent.LoopDetected("Loop detected"))
    assert (run.prompt, sessions(run)) == (notices.LOOP, ["claude"])


def test_a_late_event_of_the_last_agent_does_not_cost_the_fresh_session_its_hand_off():
    run = Conversation()
    run.tool(writes=True)
    run.fail(refusal())
    waiting = run.machine.handle(events.VerdictRead(refusal(), LeaseStatus()), run.now())
    assert commands.TakeCheckpoint("hand-off") in waiting
    run.step = None
    run.hear(agent.SessionOpened("session 1"), agent.TurnEnded(), agent.PromptKept(), events.Checkpointed("1", []))
    assert (run.step.session, run.prompt.startswith(TASK)) == (None, True)


def test_a_check_that_fails_with_nothing_changed_climbs_its_row_and_a_change_starts_it_afresh():
    run = Conversation(until="make test", **TWO)
    run.check(False)

    def rounds(count):
        for _ in range(count):
            run.answer()
            run.check(False, "1 failed")

    rounds(3)
    assert notices.NO_CHANGE in run.prompt
    run.tool(writes=True)
    rounds(4)
    assert (notices.NO_CHANGE in run.prompt, sessions(run)) == (True, ["claude"])
    rounds(2)
    assert (sessions(run), "1 failed" in run.prompt) == (["claude", "claude", "codex"], True)


@pytest.mark.parametrize("cause", [Cause.CONTEXT_OVERFLOW, Cause.REJECTED])
def test_a_refused_session_is_relaunched_once_and_then_handed_off(cause):
    run = Conversation("Then this.", "And this.")
    run.answer("The first part is done.")
    run.tool("edit tides.py", writes=True)
    run.fail(refusal(cause))
    assert (run.step.session, "modified tides.py" in run.prompt) == ("session 1", cause is Cause.CONTEXT_OVERFLOW)
    run.fail(refusal(cause))
    assert (run.step.session, "And this." in run.prompt) == (None, False)
    for part in (
        TASK,
        "Then this.",
        "The first part is done.",
        "modified tides.py",
        "edit tides.py",
        "provider's words",
    ):
        assert part in run.prompt
    assert run.resumed().prompt.startswith(TASK)


def test_a_hand_off_is_at_most_16_kib_besides_the_prompts():
    long = "é@`" * 50_000
    text = notices.hand_off(
        [TASK], long, long, [Change(long, "added", 1, 0)] * 9, [long] * 20, Check(long, False, 1, output="`" * 50_000)
    )
    assert len(text.encode()) - len(TASK) <= 16 * KIB


def test_fresh_sessions_that_change_nothing_do_not_go_on_for_ever():
    run = Conversation()
    for number in range(4):
        run.tool(f"open picture {number}")
        run.fail(refusal(), refusal())
    assert (run.ended, len(sessions(run))) == (("failed", "rejected"), 4)


@pytest.mark.parametrize(
    ("failure", "launches"),
    [
        (refusal(), 2),
        (refusal(sign=Sign.DOUBTFUL), 2),
        (refusal(Cause.UNAUTHORIZED), 1),
        (refusal(Cause.OUT_OF_CREDIT), 1),
        (agent.Broken("it would not start"), 1),
    ],
)
def test_a_request_that_can_never_succeed_fails_within_a_few_calls(failure, launches):
    run = Conversation(**TWO)
    while run.ending is None:
        run.fail(failure)
    assert [launch.agent for launch in run.launches] == ["claude"] * launches + ["codex"] * launches


def test_a_doubtful_refusal_gets_three_more_tries_once_the_provider_has_answered():
    run = Conversation()
    run.turn()
    run.fail(*[refusal(Cause.UNAUTHORIZED, Sign.DOUBTFUL)] * 4)
    assert (run.ended, len(run.launches)) == (("failed", "unauthorized"), 4)


def test_a_refusal_on_grounds_of_policy_gets_no_remedy():
    run = Conversation(**TWO)
    run.turn()
    run.fail(refusal(sign=Sign.NO_REMEDY))
    assert (run.ended, len(run.launches)) == (("failed", "rejected"), 1)


def test_a_session_that_was_deleted_is_replaced():
    run = Conversation()
    run.answer()
    run = run.resumed("Now the docs.")
    run.fail(agent.SessionGone("no such session"))
    assert (run.step.session, TASK in run.prompt, "Now the docs." in run.prompt) == (None, True, True)


@pytest.mark.parametrize(("text", "cut_short", "words"), [("", False, "was empty"), ("Half", True, "output limit")])
def test_a_poor_answer_is_asked_again_twice_and_a_tool_call_starts_the_count_again(text, cut_short, words):
    run = Conversation()
    for _ in range(2):
        run.answer(text, cut_short=cut_short)
    run.tool()
    for _ in range(3):
        run.answer(text, cut_short=cut_short)
    assert (run.ending.outcome, words in run.ending.error.message) == ("failed", True)


def test_a_short_limit_is_waited_for_and_a_long_one_brings_the_next_agent_until_the_earliest_reset():
    run = Conversation(**TWO)
    run.fail(limit(5 * MINUTE))
    run.fail(limit(2 * HOUR))
    assert (run.step.agent, run.waits) == ("codex", [5 * MINUTE])
    run.fail(limit(3 * DAY))
    assert (run.step.agent, run.waits[1:]) == ("claude", [2 * HOUR])
    run.fail(limit(2 * DAY))
    assert (run.ended, run.ending.error.resets_at) == (("lease_spent", "rate_limited"), EPOCH + run.time + 2 * DAY)


def test_a_reset_that_was_stated_to_the_minute_costs_a_minute_more_at_most():
    run = Conversation()
    run.fail(limit(HOUR), limit(None), limit(None))
    assert run.waits == [HOUR, MINUTE, 10 * MINUTE]


def test_a_tool_that_was_announced_before_paid_usage_showed_is_not_held():
    run = Conversation()
    run.turn()
    run.hear(agent.ToolStarted("1", "edit"), agent.PaidUsageSeen(EPOCH + HOUR))
    assert run.held == "after_tool"
    run.hear(agent.ToolStarted("2", "edit"))
    assert run.held is None
    run.hear(agent.ToolEnded("1"))
    assert (run.held, run.waits) == ("now", [HOUR])


def test_a_limit_with_no_stated_reset_is_tried_again_at_long_intervals():
    run = Conversation()
    run.fail(*[limit(None)] * 3)
    assert run.waits == [10 * MINUTE] * 3


@pytest.mark.parametrize(("options", "agent_now"), [(TWO, "codex"), ({}, "claude")])
def test_the_proxy_is_left_to_wait_for_a_limit_only_if_no_other_agent_is_free(options, agent_now):
    run = Conversation(direct=False, **options)
    same = {"id": "a", "run_id": "r", "turn": 1, "provider": "lab", "model": "m", "wire": "w", "started_at": EPOCH}
    waiting = Booking(
        **same, open=False, cause=Cause.RATE_LIMITED, sign=Sign.USAGE_LIMIT, retry_after=HOUR, wait_seconds=HOUR
    )
    run.hear(events.StatusRead(LeaseStatus(attempts=[waiting])))
    assert (run.step.agent, len(run.launches)) == (agent_now, 1 + len(options))


@pytest.mark.parametrize(("extra_usage", "waits"), [(False, [HOUR]), (True, [])])
def test_paid_extra_usage_is_a_usage_limit_unless_it_is_allowed(extra_usage, waits):
    run = Conversation(extra_usage=extra_usage)
    run.hear(agent.PaidUsageSeen(EPOCH + HOUR))
    assert run.held == (None if extra_usage else "now")
    run.tool()
    run.hear(agent.PaidUsageSeen(EPOCH + HOUR))  # said again, by an agent that is being ended
    run.advance(HOUR if waits else 0)
    assert (run.waits, len(run.launches), run.ending) == (waits, 1 + len(waits), None)


def test_an_answer_that_was_paid_for_is_kept_and_no_follow_up_is_sent():
    run = Conversation("Then this.")
    run.hear(agent.PaidUsageSeen(EPOCH + DAY))
    run.answer("One.")
    assert (run.ended, len(run.launches), run.ending.answer) == (("lease_spent", "rate_limited"), 1, "One.")


@pytest.mark.parametrize("left", [{"turns_left": 3}, {"cost_left": 0.25}], ids=str)
def test_a_cap_on_a_direct_route_stops_the_agent_at_its_next_turn(left):
    run = Conversation()
    run.cap(**left)
    for number in range(3):
        assert len(run.launches) == 1
        run.hear(agent.Spent(Spend(100, 10, cost_usd=0.1)))
        run.tool(f"step {number}")
    run.answer("My write-up.")
    assert (run.ended, run.ending.answer) == (("limit_reached", "limit_reached"), "My write-up.")


def test_a_cost_cap_that_cannot_be_kept_ends_the_run_and_says_why():
    run = Conversation()
    run.cap(cost_left=5)
    run.hear(agent.Spent(Spend(100, 10), model="mystery"))
    run.tool()
    assert (run.ending.outcome, "mystery has no price" in run.ending.error.message) == ("failed", True)


def test_a_sessions_total_is_not_counted_twice():
    run = Conversation()
    run.hear(agent.Spent(Spend(100, 1)), agent.Spent(Spend(100, 10, cost_usd=0.1), whole_session=True))
    run.answer()
    run = run.resumed("More.")
    run.hear(agent.Spent(Spend(300, 30, cost_usd=0.3), whole_session=True))
    reported = run.machine.supervisor.meter.reported()
    assert (reported.usage.input_tokens, reported.cost_usd) == (200, 0.2)
