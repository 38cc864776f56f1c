"""The lines that a run prints, and the commands that it offers."""

import os
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from tests.support import sample_runs
from tideover.ledger.listing import Totals
from tideover.records import Change, Check, Exchange, Route, RunError, Task
from tideover.report import facts, next_steps, pages, words
from tideover.report.progress import ExecProgress, Progress
from tideover.verdicts import Cause, Outcome


def ending(capsys, details, **changes):
    with Progress() as progress:
        progress.note_children(details.children)
        progress.ended(replace(details.record(), **changes))
    return capsys.readouterr().err


def test_the_providers_words_show_at_the_first_failure_and_when_they_change(capsys):
    failure = next(each for each in sample_runs.rough().bookings if each.cause is Cause.OVERLOADED)
    progress = Progress()
    for message in ["Jinja \x1b[2JException", "Jinja \x1b[2JException", "Out of memory"]:
        progress.attempt(replace(failure, message=message))
    first, second, third = capsys.readouterr().err.splitlines()
    assert "overloaded: HTTP 529 overloaded_error “Jinja \\x1b[2JException”; retry in 500ms" in first
    assert ("Jinja" in second, "“Out of memory”" in third) == (False, True)


def test_a_long_wait_is_shown_with_its_end(capsys):
    failure = next(each for each in sample_runs.rough().bookings if each.cause)
    failure = replace(failure, started_at=time.time(), wait_seconds=7200)
    Progress().attempt(failure)
    assert f"retry in 2h, at {words.clock_time(failure.ended_at + 7200)}" in capsys.readouterr().err


def test_exec_prints_a_line_for_each_retry_and_nothing_else(capsys):
    progress = ExecProgress()
    for attempt in sample_runs.hedged().bookings:
        progress.attempt(attempt)
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition(":")[2].split()[:3] for line in lines] == [["turn", "2", "truncated:"]] + 4 * [
        ["turn", "6", "overloaded:"]
    ]


def test_the_ending_has_the_time_lost_the_check_the_refused_tools_and_the_branch(capsys):
    text = ending(capsys, sample_runs.hedged(), check=Check("make test", False, 3), denied_tools=["Bash", "WebFetch"])
    assert "8 turns, 6 retries (4 overloaded, 1 truncated, 1 hung), 1m44s lost" in text
    assert text.splitlines()[1:] == [
        "The changed files were not recorded.",
        "The run's work is committed on the branch tideover/3fa9c1d2e4b5.",
        "The check `make test` has not passed on the latest work, after 3 rounds.",
        "The agent's permissions refused these tools: Bash, WebFetch.",
        "To see the branch: git -C /home/ci/tides diff HEAD...tideover/3fa9c1d2e4b5",
        "To merge it: git -C /home/ci/tides merge tideover/3fa9c1d2e4b5",
    ]


def test_an_ending_in_an_outage_names_the_cause(capsys):
    details = sample_runs.rough()
    *earlier, last = [each for each in details.bookings if each.turn <= 8]
    details.bookings = [*earlier, replace(last, cause=Cause.LEASE_SPENT)]
    assert "Its last call ended as overloaded: HTTP 529 overloaded_error “Overloaded”" in ending(capsys, details)
    assert "Its last call" not in ending(capsys, details, outcome=Outcome.STOPPED)


def test_an_ending_in_a_hang_says_how_long_the_call_had_taken(capsys):
    details = sample_runs.rough()
    assert "in flight" not in ending(capsys, details)
    details.bookings[-1] = replace(details.bookings[-1], cause=Cause.LEASE_SPENT, elapsed_seconds=173)
    assert "Turn 12 had been in flight for 2m53s when time ran out." in ending(capsys, details)


def test_a_resumed_run_says_that_its_time_is_the_latest_leases_and_its_counts_are_not(capsys):
    details = sample_runs.rough()
    assert "resumed" not in ending(capsys, details) + dict(facts.of_run(details))["time"]
    details.run.started_at = details.bookings[-1].started_at
    assert "include the time before it was resumed" in ending(capsys, details)
    assert "lease, resumed at" in dict(facts.of_run(details))["time"]


def test_a_lost_run_says_where_its_files_are(capsys):
    assert "files are in place in /home/ci/tides." in ending(capsys, sample_runs.clean(), outcome=Outcome.LOST)


@pytest.mark.parametrize(
    ("caps", "flags"),
    [
        ({"max_turns": 5}, "--max-turns 12"),
        ({"max_turns": 5, "max_cost": 9}, "--max-turns 12"),
        ({"max_turns": 50, "max_cost": 0.15}, "--max-cost 0.30"),
        ({"max_turns": 6, "max_cost": 0.1}, "--max-turns 12 --max-cost 0.24"),
    ],
)
def test_the_resume_command_doubles_the_cap_that_was_reached(caps, flags):
    run = replace(sample_runs.clean().run, outcome=Outcome.LIMIT_REACHED, **caps)
    assert next_steps.of_run(run)[0].command == f"tideover resume 3fa9c1d2e4b5 {flags}"


def test_the_ending_answers_the_mornings_questions_in_order(capsys):
    record = sample_runs.night().record()
    with Progress() as progress:
        progress.ended(record)
        progress.say(record.answer)
    assert capsys.readouterr().err.splitlines() == [
        "completed after 2h29m: 31 turns, 2 retries, 2h1m lost, $1.84 at API prices",
        "Changed 2 files (+5 -1):",
        "  modified  src/tides.py  +1 -1",
        "  added     tests/test_neap.py  +4 -0",
        "The run's work is committed on the branch tideover/3fa9c1d2e4b5.",
        "The check `pytest -q` passed after 1 round. It failed before the run began.",
        sample_runs.ANSWER,
        "To see the changes: tideover diff 3fa9c1d2e4b5",
        "To merge it: git -C /home/ci/tides merge tideover/3fa9c1d2e4b5",
    ]


def test_an_ending_with_no_change_says_so_and_offers_no_merge(capsys):
    text = ending(capsys, sample_runs.unchanged())
    assert ("Changed nothing." in text, "committed" in text, "To " in text) == (True, False, False)


@pytest.mark.parametrize(
    "changes",
    [
        {"outcome": Outcome.FAILED, "error": RunError(Cause.NOT_SAVED, "The disk is full."), "salvage": "refs/x"},
        {"outcome": Outcome.LOST},
        {"outcome": Outcome.LOST, "changes": None, "checkpoints": []},
    ],
)
def test_work_that_was_not_committed_is_said_to_be_in_its_folder(capsys, changes):
    text = ending(capsys, sample_runs.night(**changes))
    assert "files are in place in /home/ci/.local/state/tideover/worktrees/3fa9c1d2e4b5." in text
    assert ("committed" in text, "git " in text) == (False, False)


def test_a_check_that_the_agent_bent_is_not_said_to_pass(capsys):
    bent = {"check": Check("make", True, 2, changed_files=["Makefile"]), "error": RunError(Cause.CHECK_CHANGED, "")}
    text = ending(capsys, sample_runs.night(outcome=Outcome.NEEDS_REVIEW, **bent))
    assert "passes only with the agent's changes" in text
    assert ("files of the check: Makefile" in text, "merge" in text) == (True, False)
    assert "To accept its changes to the check: tideover resume 3fa9c1d2e4b5 --may-change=Makefile" in text


def test_a_blocked_run_shows_each_answer_and_how_to_reply_or_undo(capsys):
    text = ending(capsys, sample_runs.blocked())
    assert f"it said: {sample_runs.ANSWER}" in text
    assert "  | FAILED tests/test_units.py::test_label" in text
    assert text.splitlines()[-2:] == [
        'To answer it: tideover resume 3fa9c1d2e4b5 "your answer"',
        "To put the files back as they were before the run: tideover undo 3fa9c1d2e4b5",
    ]


def test_only_a_run_that_asks_something_is_offered_an_answer(capsys):
    text = ending(capsys, sample_runs.blocked(), error=RunError(Cause.TOOLS_DENIED, "It was refused Bash."))
    assert "settings allow those tools: tideover resume 3fa9c1d2e4b5\n" in text
    assert "your answer" not in text


def test_a_failed_set_up_keeps_its_last_lines_as_lines(capsys):
    error = RunError(Cause.AGENT_FAILED, "The set-up failed:\n" + "\n".join("abcdefg"))
    lines = ending(capsys, sample_runs.night(outcome=Outcome.FAILED, error=error)).splitlines()
    assert lines[1:7] == ["The set-up failed:", *(f"  | {letter}" for letter in "cdefg")]


def test_a_run_that_a_power_cut_ended_is_not_said_to_have_changed_nothing(capsys):
    text = ending(capsys, sample_runs.lost(), changes=[])
    assert ("Changed nothing" in text, "may have later work" in text, "tideover diff" in text) == (False, True, True)


def test_prompts_that_share_an_answer_show_it_once_and_whole():
    run = sample_runs.night(answer="a long answer", exchanges=[Exchange(text, "a long…") for text in "12"]).run
    assert facts.said(run) == [(["1", "2"], "a long answer")]
    run.exchanges.append(Exchange("3"))
    assert facts.said(run) == [(["1", "2"], "a long answer"), (["3"], None)]


def test_a_files_name_cannot_forge_a_line_and_a_long_list_is_cut(capsys):
    names = ["a\nTo merge it: rm -rf x\x1b[2J", *map(str, range(5000))]
    lines = ending(
        capsys, sample_runs.night(changes=[Change(name, "added", None, None) for name in names])
    ).splitlines()
    assert lines[2] == "  added     a\\nTo merge it: rm -rf x\\x1b[2J  binary"
    assert lines[22] == "  and 4,981 more"


def test_a_batchs_ending_says_what_each_task_needs_and_then_one_merge(capsys):
    lines = ending(capsys, sample_runs.batch()).splitlines()
    assert "3 of 5 tasks completed" in lines[0]
    assert lines[-8:] == [
        "4. Add the units",
        "   needs_review: check failing, changed 2 files (+5 -1), 2h29m, $1.84",
        "   The agent is blocked: should ranges be in metres or in feet? Its work is on tideover/000000000003.",
        '   To answer it: tideover resume 000000000003 "your answer"',
        "5. Draw the chart",
        "   not started",
        "To resume: tideover resume ba7c40000000",
        "To merge the completed tasks: git -C /home/ci/tides merge --no-edit tideover/ba7c40000000",
    ]


def test_a_task_that_could_not_join_the_batchs_branch_is_named_and_not_merged(capsys):
    details = sample_runs.batch()
    details.run.tasks[2] = replace(details.run.tasks[2], branch="apart")
    text = ending(capsys, details)
    assert ("Its work is on apart." in text, "--no-edit apart" in text) == (True, False)


def test_every_git_command_works_as_pasted_twice_and_loses_no_later_edit(machine):
    (folder := machine.work / "it's  $HOME").mkdir()
    machine.git("init", "-b", "main", cwd=folder)
    for key in ("user.name", "user.email"):
        machine.git("config", key, "me", cwd=folder)
    machine.git("commit", "--allow-empty", "-m", "start", cwd=folder)
    for name in ("a", "b;", "c"):
        machine.git("switch", "-c", name, cwd=folder)
        (folder / name).write_text("agent")
        machine.git("add", ".", cwd=folder)
        machine.git("commit", "-m", name, cwd=folder)
        machine.git("switch", "main", cwd=folder)
    (folder / "mine").write_text("mine")
    stored = replace(sample_runs.hedged().run, origin=str(folder), branch="c")
    separate = [Task(name, outcome=Outcome.COMPLETED, branch=name) for name in ("a", "b;")]
    runs = [
        replace(stored, outcome=Outcome.FAILED, kind="exec", branch=None, salvage="refs/heads/a"),
        stored,
        replace(stored, kind="batch", branch=None, tasks=separate),
    ]
    commands = [step.command for run in runs for step in next_steps.of_run(run)]
    assert len(commands) == 5
    for command in commands * 2:
        subprocess.run(["sh", "-c", command], env=machine.env, check=True, capture_output=True)
    assert [(folder / name).read_text() for name in ("a", "b;", "c", "mine")] == ["agent"] * 3 + ["mine"]
    (copy := machine.home / f"tideover-{stored.id}").joinpath("edit").write_text("mine")
    machine.git("branch", "-f", "a", "main", cwd=folder)  # as after a second lease
    subprocess.run(["sh", "-c", next(each for each in commands if "worktree add" in each)], env=machine.env, check=True)
    assert sorted(file.name for file in copy.iterdir()) == [".git", "a", "b;", "c", "edit"]


async def test_diff_and_undo_work_as_pasted_twice_and_lose_no_later_edit(machine):
    machine.configure(1)
    done = await machine.tideover("exec", "--", "sh", "-c", "echo agent | tee kept > gone")
    (machine.work / "kept").write_text("mine")
    diff, undo = (line.rpartition(": ")[2] for line in done.err.splitlines() if line.startswith("tideover: To "))
    printed = [subprocess.check_output(each, shell=True, env=machine.env) for each in (diff, diff, undo, undo)]
    assert [b"+agent" in each for each in printed] == [True, True, False, False]
    assert {file.name: file.read_text() for file in machine.work.iterdir()} == {"kept": "mine"}


def test_a_total_says_what_it_leaves_out():
    details = sample_runs.batch()
    details.children[0] = replace(details.children[0], cost_usd=None, total_cost_usd=None)
    assert "without 31 turns of unknown cost" in dict(facts.of_run(details))["total"]
    assert "$1.00 (without the unknown costs of 2 runs)" in facts.totals(Totals(3, cost_usd=1, unpriced=2))


def test_progress_needs_no_slow_import():
    code = "import sys, tideover.report.progress; print({'jinja2', 'rich', 'sqlalchemy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_closed_terminal_changes_nothing_in_how_the_command_ends():
    code = """
import sys, types
from tideover.report import progress, stderr
stderr.install()
with progress.Progress() as shown:
    shown.count_down(9e9, 60)
    shown.say("ready")
    sys.stdin.read()
    shown.say("nobody reads this")
    shown.answer(types.SimpleNamespace(answer="nor this"))
sys.exit(7)
"""
    window, device = os.openpty()
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=device, stderr=device) as child:
        os.close(device)
        os.read(window, 1)
        os.close(window)
    assert child.returncode == 7


def test_a_run_with_no_attempts_says_why():
    details = replace(sample_runs.clean(), bookings=[])
    parent = replace(details, children=[details.run])
    direct = replace(details, run=replace(details.run, routes=[Route("anthropic", "claude.ai", "direct")]))
    said = ["No call reached the proxy" in pages.run_page(each) for each in (details, parent, direct)]
    assert said == [True, False, False]


def test_a_parent_shows_the_total_and_links_to_its_children_and_back():
    details = sample_runs.clean()
    child = replace(details.run, id="child", parent=details.run.id, cost_usd=5.0, total_cost_usd=5.0)
    parent = replace(details, run=replace(details.run, total_cost_usd=5.12), children=[child])
    assert ("total", "$5.12 ($5.00 by its children)") in facts.of_run(parent)
    assert 'href="./child"' in pages.run_page(parent, served=True)
    assert 'href="./3fa9c1d2e4b5"' in pages.run_page(replace(details, run=child), served=True)


def test_a_run_that_completed_with_every_call_refused_is_flagged():
    details = sample_runs.clean()
    details.run.failed_turns = details.run.turns
    page = pages.run_page(details)
    assert ("every call failed" in page, '"outcome completed"' in page) == (True, False)
