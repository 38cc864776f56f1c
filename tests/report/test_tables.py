import io
import time

from rich.console import Console

from tests.support import sample_runs
from tideover.report import tables, words


def printed(show, *arguments):
    console = Console(file=io.StringIO(), width=80, markup=False)
    show(console, *arguments)
    return console.file.getvalue()


def test_one_look_answers_the_mornings_questions_at_80_columns():
    text = printed(tables.details, sample_runs.rough())
    flat = " ".join(text.split())
    for answer in [
        "run 3fa9c1d2e4b5 lease_spent",
        "12 turns, 9 retries (6 overloaded, 1 truncated, 1 disconnected, 1 stalled)",
        "$0.2400; 3 discarded attempts wasted about $0.0450 more",
        "tideover resume 3fa9c1d2e4b5",
        "files are in place in /home/ci/tides",
        "git -C /home/ci/tides show refs/tideover/3fa9c1d2e4b5",
        "8 overloaded 300ms 30s",
        "“Overloaded” request req_011CV008x0",
        "route anthropic at api.anthropic.com (kept)",
        "total $0.2850 ($0.0450 estimated)",
    ]:
        assert answer in flat
    # A command stays on one line, so that it can be pasted.
    assert max(len(line) for line in text.splitlines() if not line.startswith("To ")) <= 80
    assert "…" not in text


def test_a_long_run_says_what_it_leaves_out():
    assert "284 earlier attempts not shown" in printed(tables.details, sample_runs.long())


def test_the_list_has_a_line_a_run_whatever_its_task():
    runs = [sample_runs.long().run, sample_runs.rough("任务\n" * 90).run]
    _, first, second = printed(tables.runs, runs).splitlines()
    assert ("completed" in first, "$6.11" in first, "lease_spent" in second) == (True, True, True)


def test_show_answers_in_order_and_leaves_the_proxy_out_on_a_direct_route():
    text = printed(tables.details, sample_runs.blocked())
    order = [
        "It needs you",
        "src/tides.py",
        "The check",
        "Add the units",
        "you added\nKeep it short",
        "BLOCKED",
        "To answer it",
    ]
    places = [text.index(part) for part in [*order, "2 retries", "it is started again"]]
    assert places == sorted(places)
    assert [text.count(word) for word in ("BLOCKED", "proxy", "attempt", "route")] == [1, 0, 0, 0]


def test_a_wait_shows_with_its_end_beside_the_agent_and_the_check():
    details = sample_runs.waiting()
    details.run.waiting_until = time.time()
    end = words.clock_time(details.run.waiting_until, seconds=False)
    assert f"Waiting until {end}: the usage limit is reached" in printed(tables.details, details)
    assert f"waiting claude not run $1.84 until {end};" in printed(tables.runs, [details.run])
