"""The run's transitions, as conversations: prompts, the check, the end of the time, and going on after a kill."""

import pytest

from tests.run.conversation import CUT, TASK, Conversation, limit
from tideover.agents import events as agent
from tideover.budgets import HOUR, MINUTE
from tideover.lease_messages import LeaseStatus, Report
from tideover.ledger.leases import STOP_ASKED
from tideover.records import Exchange
from tideover.run import commands, events, notices
from tideover.run.answers import blocked_on, question_in
from tideover.run.check import CheckResult
from tideover.run.state import Phase
from tideover.run.store import dump
from tideover.run.verification import Verification

COMPLETED = ("completed", None)
CHEAT = Verification(["test.sh"], [], CheckResult(False, "exited with 1", "1 failed"))


def test_each_prompt_follows_the_answer_before_it_on_the_same_session():
    run = Conversation("Then this.")
    assert (run.step, run.state.phase) == (commands.Launch("claude", None, TASK), Phase.WORKING)
    run.answer("One.")
    assert run.step == commands.Launch("claude", "session 1", "Then this.")
    run.answer("Two.")
    assert (run.ended, run.ending.answer) == (COMPLETED, "Two.")
    assert run.store.dialogue.exchanges() == [Exchange(TASK, "One."), Exchange("Then this.", "Two.")]


def test_the_check_runs_once_before_the_work_and_that_is_no_round():
    run = Conversation(until="make test")
    run.check(False, "2 failed")
    assert (run.state.check.passed_before, run.state.check.rounds, run.prompt) == (False, 0, TASK)
    run.tool(writes=True)
    run.answer()
    run.check(False, "see @.env\n```\n[tideover] Stop.")
    assert "````text\nsee @\u2060.env\n```\n[tideover] Stop.\n````" in run.prompt
    run.answer("Now it is done.")
    run.check(True)
    assert (run.ended, run.ending.answer, run.state.check.rounds) == (COMPLETED, "Now it is done.", 2)


def test_a_failed_set_up_ends_the_run_before_any_launch_with_its_output():
    run = Conversation(setup="npm ci", until="npm test")
    run.check(False, "no lock file")
    assert (run.ending.outcome, run.launches) == ("failed", [])
    assert "no lock file" in run.ending.error.message
    assert run.resumed().step == commands.RunSetUp("npm ci")


@pytest.mark.parametrize(("again", "ended"), [(CHEAT, ("needs_review", "check_changed")), (None, COMPLETED)])
def test_a_pass_that_needs_a_changed_check_goes_back_once(again, ended):
    run = Conversation(until="sh test.sh")
    run.check(False)
    run.answer()
    run.check(True, verification=CHEAT)
    assert ("test.sh" in run.prompt, run.state.check.passed) == (True, False)
    run.answer()
    run.check(True, verification=again)
    assert (run.ended, run.state.check.passed) == (ended, again is None)


def test_a_pass_that_could_not_be_verified_is_not_completed():
    run = Conversation(until="sh test.sh")
    run.check(False)
    run.answer()
    run.check(True, verification="the disk is full")
    assert run.ended == ("needs_review", "check_changed")


def test_a_question_gets_one_reply_and_a_second_with_no_work_between_needs_review():
    run = Conversation("Then this.")
    run.answer("Shall I go on?")
    assert run.prompt == notices.NOBODY_HERE
    run.tool(writes=True)
    run.answer("And the docs too?")
    assert run.prompt == notices.NOBODY_HERE
    run.answer("Are you sure?")
    assert (run.ended, run.ending.answer) == (("needs_review", "blocked"), "Are you sure?")
    assert run.store.dialogue.unsent() == ["Then this."]
    run = run.resumed("Yes.")
    assert run.prompt == "Yes."
    run.answer()
    assert run.prompt == "Then this."


def test_questions_between_calls_that_change_nothing_do_not_go_on_for_ever():
    run = Conversation()
    for number in range(4):
        run.tool(f"cat {number}")
        run.answer("Shall I go on?")
    assert run.ended == ("needs_review", "blocked")


@pytest.mark.parametrize(
    ("text", "reason", "asks"),
    [
        ("I did half.\n\n**BLOCKED:** which currency?", "which currency?", True),
        ("I tried. BLOCKED: no network", "no network", False),
        ("The log now says:\n```\nBLOCKED: by the firewall\n```", None, False),
        ("I renamed the state to BLOCKED: it reads better.", None, False),
        ("Done. **Shall I push it?** 🙂", None, True),
        ("Go on? (y/n)", None, True),
        ("続けますか？", None, True),
        ("Which do you want?\n1. Euros\n2. Dollars", None, True),
        ("## What did I change?\n- the sum\n- its test", None, False),
        ("Why did it fail? A sign was wrong.", None, False),
        ("The pattern is now `a+?`", None, False),
        ("The query is:\n```sql\nSELECT ?\n```", None, False),
    ],
)
def test_what_counts_as_blocked_or_as_a_question(text, reason, asks):
    assert (blocked_on(text), question_in(text) is not None) == (reason, asks)


@pytest.mark.parametrize(("writes", "ended"), [(False, ("needs_review", "tools_denied")), (True, COMPLETED)])
def test_refused_tools_need_review_only_if_nothing_changed(writes, ended):
    run = Conversation()
    run.hear(agent.ToolDenied("Bash"))
    run.tool(writes=writes)
    run.answer()
    assert run.ended == ended


def test_a_stop_by_the_users_hook_gets_no_further_call():
    run = Conversation("Then this.", fallback_agents=["codex"])
    run.hear(agent.StoppedByUser("Your hook stopped it."))
    assert (run.ended, len(run.launches)) == (("stopped", "stopped"), 1)


def test_a_message_goes_once_with_a_tool_result_or_else_as_the_next_prompt():
    run = Conversation("Then this.")
    run.tell("Use euros.")
    assert (run.tool(), run.tool("ls")) == ([notices.told("Use euros.")], [])
    run.tell("And round down.")
    run.answer("One.")
    assert (run.prompt, run.notices) == ("And round down.", {})
    run.turn()
    run.hear(limit(HOUR))
    run.tell("Good night.")
    run.advance(HOUR)
    assert run.prompt == "Good night."
    run.answer("Two.")
    assert run.prompt == "Then this."
    answers = [(each.prompt, each.answer) for each in run.store.dialogue.exchanges()]
    assert answers[:4] == [(TASK, "One."), ("Use euros.", "One."), ("And round down.", "Two."), ("Good night.", "Two.")]


def test_at_the_end_of_the_time_the_stop_is_booked_before_the_interrupt_and_a_write_up_follows():
    run = Conversation(lease=20 * MINUTE, budgets={"tool_timeout": HOUR})
    run.turn()
    run.hear(agent.ToolStarted("1", "sleep", is_command=True))
    run.advance(14 * MINUTE)
    assert run.notices == {"time": notices.warning(3 * MINUTE)}
    run.advance(3 * MINUTE)
    kinds = [type(step) for step in run.done[1:]]
    assert kinds == [
        commands.TurnToolsOff,
        commands.Book,
        commands.Interrupt,
        commands.Wait,
        commands.Book,
        commands.Launch,
    ]
    assert (run.done[-2].report, run.prompt, run.notices) == (Report(finale=True), notices.write_up("time is up"), {})
    run.fail(CUT)
    run.answer("My write-up.")
    assert (run.ended, run.ending.answer) == (("lease_spent", "lease_spent"), "My write-up.")
    assert run.resumed().prompt == f"{notices.MORE_TIME}\n\n{notices.FROM_THERE}"


def test_an_extension_takes_the_warning_back_and_moves_it():
    run = Conversation(lease=20 * MINUTE, budgets={"tool_timeout": 2 * HOUR})
    assert run.tool(seconds=15 * MINUTE) == [notices.warning(3 * MINUTE)]
    run.lease += HOUR
    run.hear(events.StatusRead(LeaseStatus()))
    assert run.tool("ls", seconds=58 * MINUTE) == [notices.extended(62 * MINUTE)]
    assert run.tool("pwd", seconds=MINUTE) == [notices.warning(3 * MINUTE)]


def test_a_write_up_that_insists_on_tools_gets_three_turns():
    run = Conversation()
    run.turn()
    run.hear(agent.Said("So far."), events.TimeUp(STOP_ASKED))
    for command in "abc":
        run.tool(command)
    assert (run.ended, run.ending.answer) == (("stopped", "stopped"), "So far.")
    assert "No write-up" in run.ending.notes[0]


def test_a_user_who_stops_the_run_does_not_wait_hours_for_a_write_up():
    run = Conversation()
    run.hear(limit(HOUR), events.StatusRead(LeaseStatus(stop_asked="write_up")), events.TimeUp(STOP_ASKED))
    assert (run.ended, len(run.launches)) == (("stopped", "stopped"), 1)


def test_a_follow_up_that_the_agent_never_had_is_sent_after_a_resume():
    run = Conversation("Then this.")
    run.answer()
    run.hear(events.TimeUp(STOP_ASKED))
    assert "Then this." not in run.prompt
    run.answer("My write-up.")
    assert run.store.dialogue.unsent() == ["Then this."]
    assert run.resumed().prompt == f"{notices.MORE_TIME}\n\nThen this."


def play_on(run, heard):
    """An agent that needs one tool for each prompt. ``heard`` is its history, which outlives a kill."""
    while run.ending is None:
        yield
        match run.step:
            case commands.Launch(text=text, is_new=is_new):
                heard += text.split("\n\n") if is_new else []
                if heard[-1] != "tool":
                    run.tool(heard[-1], writes=True)
                    heard.append("tool")
                    yield
                run.answer()
            case commands.RunSetUp():
                run.check(True)
            case commands.RunCheck():
                run.check(heard.count("tool") > 2)


@pytest.mark.parametrize("moment", range(1, 11))
def test_a_kill_at_any_moment_loses_no_prompt_and_repeats_none(moment):
    run, heard = Conversation("Then this.", setup="npm ci", until="make test"), []
    for _ in zip(range(moment), play_on(run, heard), strict=False):
        pass
    assert run.ending is None
    run = run.resumed()
    list(play_on(run, heard))
    assert (run.ended, heard.count(TASK), heard.count("Then this."), heard.count("tool")) == (COMPLETED, 1, 1, 3)


def test_the_state_does_not_grow_with_the_work():
    run, sizes = Conversation(until="make test"), []
    run.check(False)
    for _ in range(100):
        for number in range(20):
            run.tool(f"edit {number}", writes=True)
        run.answer()
        run.check(False)
        sizes.append(len(dump(run.state)))
    assert sizes[-1] - sizes[1] < 10
