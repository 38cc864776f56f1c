"""Made-up runs for the reports: clean, rough, hedged and long ones behind the proxy, and a subscriber's nights."""

import random

from msgspec.structs import replace

from tideover.ledger import losses
from tideover.records import (
    Booking,
    Change,
    Check,
    Checkpoint,
    Exchange,
    Mark,
    Route,
    RunDetails,
    RunError,
    RunSummary,
    Session,
    Task,
    Usage,
)
from tideover.verdicts import Cause, Outcome

START = 1_798_000_000.0
DETAILS = {
    Cause.TRUNCATED: "the stream ended without message_stop",
    Cause.DISCONNECTED: "connection reset",
    Cause.STALLED: "no byte for 5m",
    Cause.OVERLOADED: "HTTP 529 overloaded_error",
    Cause.SUPERSEDED: "the other attempt was whole first",
}
HANGS = {Cause.STALLED: 300, Cause.SUPERSEDED: 60}


def story(turns, faults=None, *, spent=False, pace=1.0, text=None):
    """``faults`` maps a turn to the causes of its failed attempts. ``text`` fills every field of outside text."""
    chance, now, bookings, marks = random.Random(turns), START + 1, [], []

    def mark(kind, label, seconds):
        marks.append(Mark(id=str(len(marks)), kind=kind, label=text or label, started_at=now, ended_at=now + seconds))

    for turn in range(1, turns + 1):
        if spent and turn == turns - 1:
            mark("warning", "the agent is warned: 3m of work left", 0)
        if spent and turn == turns:
            mark("finale", "time is up; asking for a write-up", 60)
        for rung, cause in enumerate([*(faults or {}).get(turn, []), None]):
            think, write = chance.choice([1, 2, 4, 9, 48]) * pace, chance.uniform(3, 20) * pace
            hang, refused = HANGS.get(cause, 0), cause is Cause.OVERLOADED
            took = 0.3 if refused else think + write + hang
            booking = Booking(
                id=f"{turn}-{rung}",
                run_id="3fa9c1d2e4b5",
                turn=turn,
                number=rung + 1,
                target=int(bool(text)),
                provider=text or "anthropic",
                model=text or "claude-sonnet-5",
                wire="anthropic-messages",
                open=False,
                cause=cause,
                detail=text or DETAILS.get(cause),
                message=text or ("Overloaded" if refused else None),
                request_id=text or f"req_011CV{turn:03}x{rung}",
                started_at=now,
                elapsed_seconds=took,
                ttft_seconds=None if refused else think,
                wait_seconds=None if cause in (None, Cause.SUPERSEDED) else [0.5, 2, 5, 15, 30][min(rung, 4)],
                keepalives=int(took // 15),
                silences=[(think + write, took)] * bool(hang),
                usage=None if cause else Usage(9000 + 400 * turn, int(write * 40), 8000 + 400 * turn),
                cost_usd=None if cause else 0.02,
                estimated_cost_usd=0.015 if cause and not refused else None,
            )
            if rung and (hung := bookings[-1]).cause is Cause.SUPERSEDED:  # it stays open beside its hedge
                until = hung.elapsed_seconds + took
                bookings[-1] = replace(hung, elapsed_seconds=until, silences=[(hung.silences[0][0], until)])
            bookings.append(booking)
            now += took + (booking.wait_seconds or 0)
        if turn < turns:
            label, seconds = chance.choice(
                [("read src/tides.py", 0.1), ("edit src/tides.py", 0.1), ("bash pytest -q", 40)]
            )
            mark("tool", label, seconds * pace)
            now += seconds * pace

    lost = losses.losses(bookings, [], now, lambda start, end: end)
    run = RunSummary(
        id="3fa9c1d2e4b5",
        parent=None,
        kind="run",
        title=text or "Fix the failing test in the tide tables",
        provider=text or "anthropic",
        model=text or "claude-sonnet-5",
        outcome=Outcome.LEASE_SPENT if spent else Outcome.COMPLETED,
        answer=text or "tidal_range added the two levels. It now subtracts them, and the tests pass.",
        error=RunError(Cause.LEASE_SPENT, text or "The lease is spent.") if spent else None,
        notes=[text] * bool(text),
        unsent_follow_ups=[text] * bool(text),
        started_at=START,
        lease_seconds=(now - START) // 60 * 60 + 120 if spent else 2700 * (1 + (now - START) // 2700),
        elapsed_seconds=now - START,
        turns=turns,
        retries=len(bookings) - turns,
        usage=Usage(*(sum(getattr(b.usage, name) for b in bookings if b.usage) for name in Usage.__struct_fields__)),
        cost_usd=0.02 * turns,
        salvage=(text or "refs/tideover/3fa9c1d2e4b5") if spent else None,
        agent=text or "claude",
        directory=text or "/home/ci/tides",
        routes=[Route(text or "anthropic", text or "api.anthropic.com", "kept")],
        branch=text,
        check=text and Check(text, False, 2),
        denied_tools=[text] * bool(text),
        lost_seconds=lost.seconds,
        faults_survived=lost.faults_survived,
        total_cost_usd=0.02 * turns + sum(booking.estimated_cost_usd or 0 for booking in bookings),
    )
    return RunDetails(
        run=run,
        directory=run.directory,
        bookings=bookings,
        marks=marks,
        children=[run] * bool(text),
        as_of=now + 6 * 3600,
        waited=losses.waited(bookings, lambda start, end: end),
    )


def clean():
    return story(6)


def rough(text=None):
    faults = {3: [Cause.TRUNCATED, Cause.DISCONNECTED], 5: [Cause.STALLED], 8: [Cause.OVERLOADED] * 6}
    return story(12, faults, spent=True, text=text)


def long():
    return story(300, {turn: [Cause.TRUNCATED, Cause.OVERLOADED] for turn in range(17, 300, 41)}, pace=0.5)


def hedged():
    """Turn 4 hangs, and a second attempt beside it wins."""
    details = story(8, {2: [Cause.TRUNCATED], 4: [Cause.SUPERSEDED], 6: [Cause.OVERLOADED] * 4})
    details.run = replace(
        details.run,
        branch="tideover/3fa9c1d2e4b5",
        origin="/home/ci/tides",
        directory="/home/ci/.local/state/tideover/worktrees/3fa9c1d2e4b5",
        check=Check("pytest -q", True, 1),
    )
    return details


DIFF = """\
diff --git a/src/tides.py b/src/tides.py
index 3b18e51..9c2f0aa 100644
--- a/src/tides.py
+++ b/src/tides.py
@@ -8,3 +8,3 @@ def levels(day):
 def tidal_range(high, low):
     \"""In metres.\"""
-    return round(high) - round(low)
+    return round(high - low, 2)
diff --git a/tests/test_neap.py b/tests/test_neap.py
new file mode 100644
--- /dev/null
+++ b/tests/test_neap.py
@@ -0,0 +1,4 @@
+from tides import tidal_range
+
+def test_a_neap_tide_keeps_its_centimetres():
+    assert tidal_range(3.41, 2.6) == 0.81
"""
TASK = "Fix the rounding of tidal ranges, and add a test for it"
ANSWER = "tidal_range rounded each level before it subtracted them. It now rounds the result, to centimetres."
HOUR = 3600


def night(**changes):
    """A subscriber's run in a worktree, which waited out a usage limit. No call passed the proxy."""
    timeline = [
        ("tool", "Read src/tides.py", 20, 0.1),
        ("tool", "Bash pytest -q", 60, 41),
        ("wait", "the usage limit is reached", 900, 2 * HOUR),
        ("tool", "Edit src/tides.py", 8200, 0.1),
        ("remedy", "the agent was silent for 1m; it is started again", 8400, 0),
        ("tool", "Write tests/test_neap.py", 8500, 0.1),
        ("check", "pytest -q", 8900, 44),
    ]
    marks = [
        Mark(id=str(at), kind=kind, label=label, started_at=START + at, ended_at=START + at + took)
        for kind, label, at, took in timeline
    ]
    run = replace(
        clean().run,
        title=TASK,
        answer=ANSWER,
        model=None,
        routes=[Route("anthropic", "api.anthropic.com", "direct")],
        lease_seconds=8 * HOUR,
        elapsed_seconds=8950,
        lost_seconds=7260,
        turns=31,
        retries=2,
        cost_usd=1.84,
        total_cost_usd=1.84,
        branch="tideover/3fa9c1d2e4b5",
        origin="/home/ci/tides",
        directory="/home/ci/.local/state/tideover/worktrees/3fa9c1d2e4b5",
        check=Check("pytest -q", True, 1, passed_before=False),
        changes=[Change("src/tides.py", "modified", 1, 1), Change("tests/test_neap.py", "added", 4, 0)],
        checkpoints=[Checkpoint(0, START, "start"), Checkpoint(1, START + 8890, "end")],
        exchanges=[Exchange(TASK, ANSWER)],
        sessions=[Session("claude", "start")],
        guard="landlock",
    )
    run = replace(run, **changes)
    diff = DIFF if run.changes else None
    as_of = START + run.elapsed_seconds
    return RunDetails(run=run, directory=run.directory, bookings=[], marks=marks, children=[], as_of=as_of, diff=diff)


IN_PLACE = {"branch": None, "origin": None, "directory": "/home/ci/tides"}
UNANSWERED = {"answer": None, "exchanges": [Exchange(TASK)], "check": Check("pytest -q", False, 0, passed_before=False)}


def waiting():
    details = night(outcome=Outcome.RUNNING, waiting_until=START + 8100, elapsed_seconds=4000, **UNANSWERED)
    return replace(details, marks=details.marks[:3])


def lost():
    error = RunError(Cause.STOPPED, "The tideover process that ran this was killed.")
    cut_off = [Checkpoint(0, START, "start"), Checkpoint(1, START + 8890, "timer")]
    return night(outcome=Outcome.LOST, error=error, checkpoints=cut_off, **IN_PLACE | UNANSWERED)


def unchanged():
    return night(changes=[], check=Check("pytest -q", True, 1, passed_before=True))


def blocked():
    answer = "BLOCKED: should ranges be in metres or in feet?"
    return night(
        outcome=Outcome.NEEDS_REVIEW,
        error=RunError(Cause.BLOCKED, "The agent is blocked: should ranges be in metres or in feet?"),
        answer=answer,
        exchanges=[Exchange(TASK, ANSWER), Exchange("Add the units", answer), Exchange("Keep it short", answer)],
        check=Check("pytest -q", False, 2, False, output="FAILED tests/test_units.py::test_label\n1 failed\n"),
        **IN_PLACE,
    )


def hostile(text):
    """A run behind the proxy, with ``text`` in every field of outside text."""
    details = rough(text)
    details.diff = f"diff --git {text}\n@@ -1 +1 @@\n+{text}"
    details.run = replace(
        details.run,
        changes=[Change(text, "added", 1, 0)],
        checkpoints=[Checkpoint(0, START, text)],
        exchanges=[Exchange(text, text)],
        sessions=[Session(text, text)] * 2,
        check=Check(text, False, 2, changed_files=[text], output=text),
    )
    return details


def batch(text=None):
    """Two tasks are on the batch's branch, one changed nothing, one is blocked, and one has not started."""
    joined, own = text or "tideover/ba7c40000000", text or "tideover/000000000003"
    stuck = replace(blocked().run, branch=own, error=RunError(Cause.BLOCKED, text or blocked().run.error.message))
    children = [night().run, unchanged().run, night().run, stuck]
    children = [replace(run, id=f"{index:012}", parent="ba7c40000000") for index, run in enumerate(children)]
    titles = ["Fix the rounding", "Remove dead code", "Test neap tides", "Add the units"]
    listed = [
        Task(text or title, run.id, run.outcome, branch)
        for title, run, branch in zip(titles, children, [joined, None, joined, own], strict=True)
    ]
    details = night(
        id="ba7c40000000",
        kind="batch",
        title="tasks.md",
        outcome=Outcome.LEASE_SPENT,
        error=RunError(Cause.LEASE_SPENT, "The lease is spent."),
        branch=joined,
        tasks=[*listed, Task("Draw the chart")],
        turns=0,
        cost_usd=None,
        total_cost_usd=4 * 1.84,
        answer=None,
        check=None,
        exchanges=[],
        checkpoints=[],
    )
    return replace(details, children=children, marks=[])
