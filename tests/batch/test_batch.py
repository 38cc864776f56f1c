"""``tideover batch``, with real agents and git."""

import json
import signal

import pytest

from benchmarks.night.agents import CODEX
from tests.support.batches import branches, command_in, obeys, outcomes, project, subjects, worktrees
from tests.support.driven import WRITE_UP, driven
from tests.support.machine import until
from tests.support.overnight import ADMIN, serve
from tideover.faults import script
from tideover.faults.provider import ScriptedProvider

COMPLETED = "completed"


def start(machine, *options):
    return machine.start("batch", "tasks.md", "--json", "--allow-write", machine.root / "marks", *options)


async def batch(machine, *options):
    return await (await start(machine, *options)).done()


@pytest.fixture(autouse=True)
def marks(machine):
    """A folder outside the repository, in which commands say how far they are."""
    (folder := machine.root / "marks").mkdir()
    machine.env["MARKS"] = str(folder)
    return folder


async def reaches(running, file):
    await until(lambda: file.exists() or running.output.done(), within=300)
    assert file.exists(), running.err.decode()


async def test_tasks_build_on_each_other_in_one_worktree_and_a_late_one_joins(machine, marks):
    project(
        machine,
        ("Add a", "echo a > a; git add a; git -c user.name=A -c user.email=a@b commit -m wip; echo a >> a"),
        ("Ask", "BLOCKED: which unit?", "until: test -e b -a -e late"),
        ("Add b", "cp a b", "until: test -e b"),
    )
    async with machine.provider(model=obeys) as lab:
        hooks = "--setup", "echo ran >> $MARKS/setup", "--on-end", "cat >> $MARKS/ended"
        done = await batch(machine, "--branch", "night", "--output", machine.root / "out", *hooks)
        record = done.record
        assert (done.status, outcomes(record)) == (1, [COMPLETED, "needs_review", COMPLETED]), done.err
        assert [task["branch"] for task in record["tasks"]] == ["night", None, "night"]
        assert (branches(machine), worktrees(machine)) == (["main", "night"], [])
        assert [change["path"] for change in record["changes"]] == ["a", "b"]
        assert ((marks / "setup").read_text(), json.loads((marks / "ended").read_text())) == ("ran\n", record)
        assert all(words in lab.requests[-1].raw for words in (b"Keep the API.", b"Add a: done", b"Ask: not done"))
        assert "which unit?" in done.err and "merge --no-edit night" in done.err
        machine.git("apply", "--check", machine.root / "out/changes.patch")

        late = await machine.tideover("resume", record["tasks"][1]["run"], "Run [[cp b late]]", "--json")
    assert (late.status, late.record["check"]["passed"]) == (0, True), late.err
    assert (subjects(machine, "night"), branches(machine)) == (["Add a", "Add b", "Ask"], ["main", "night"])
    assert machine.git("show", "night:late") == "a\na"
    assert (await machine.tideover("show", record["id"], "--json")).record["outcome"] == COMPLETED


@pytest.mark.parametrize(
    ("words", "text", "message"),
    [
        ((), "## A\n## B\nuntil: pytset", "task 2 (line 2): the check could never pass"),
        (("--only", "3"), "## A\n## B", "--only counts from 1, and tasks.md has 2 tasks"),
        (("--branch", "main"), "## A", "there is a branch main already"),
    ],
)
async def test_a_mistake_is_refused_before_anything_starts(machine, words, text, message):
    project(machine, files={"tasks.md": text})
    machine.configure(1)
    done = await batch(machine, *words)
    assert (done.status, message in done.err) == (2, True), done.err
    assert not list(machine.root.glob("state/runs/*"))


async def test_a_dry_run_lists_the_tasks_as_they_were_read(machine):
    (machine.work / "tasks.md").write_text("- [x] Done\n- One\n  agent: codex\n- Two\n  until: make two\n")
    done = await batch(machine, "--dry-run", "--until", "make")
    assert [list(task.values()) for task in done.record] == [[1, "One", "make", "codex"], [2, "Two", "make two", None]]


@pytest.mark.agents
async def test_six_tasks_come_through_a_weekly_limit_and_a_kill(machine, marks):
    project(
        machine,
        ("One", "echo 1 > one", "until: test -e one"),
        ("Two", "BLOCKED: which currency?"),
        ("Three", "cp one three", "until: test -e three"),
        ("Four", "echo tried > four", "until: echo 1 failed; false"),
        ("Five", "echo 5 >> five; touch $MARKS/five; sleep 300"),
        ("Six", "cat one three five > six"),
    )
    second = ScriptedProvider(script.parse(), obeys)
    # Claude Code makes two calls for the first task and one for the second.
    async with (
        driven(machine, "claude", "3xok", "usage-limit:3d", model=obeys, direct=True) as claude,
        second.listening() as port,
    ):
        machine.env |= CODEX.login.install(machine.home, str(port))
        running = await start(machine, "--agent", "claude", "--fallback-agent", "codex", "--lease", "8h")
        await reaches(running, marks / "five")
        running.process.send_signal(signal.SIGKILL)
        await running.done()
        calls = len(second.requests)
        done = await machine.tideover("resume", "--lost")
    record = json.loads((await machine.tideover("runs", "--json")).out)
    record = next(run for run in record if run["kind"] == "batch")
    assert (done.status, outcomes(record)) == (1, [COMPLETED, "needs_review", COMPLETED, "failed", *[COMPLETED] * 2])
    assert {command_in(call) for call in claude.lab.requests[3:]} == {"cp one three"}
    assert {command_in(call)[:6] for call in second.requests[calls:]} == {"echo 5", "cat on"}
    assert subjects(machine, record["branch"]) == ["One", "Three", "Five", "Six"]
    assert (len(branches(machine)), worktrees(machine)) == (3, [])
    for words in ("which currency?", f'resume {record["tasks"][1]["run"]} "your answer"', "1 failed"):
        assert words in done.err
    assert f"Its work is on {record['tasks'][3]['branch']}" in done.err
    machine.git("merge", "--ff-only", record["branch"])
    assert ((machine.work / "six").read_text(), (machine.work / "four").exists()) == ("1\n1\n5\n", False)


@pytest.mark.agents
async def test_a_batch_behind_a_shared_proxy_needs_no_key_and_its_task_is_resumed_there(machine):
    project(machine, ("One", "echo 1 > one"), ("Ask", "BLOCKED: which unit?"), ("Two", "cp one two"))
    async with machine.provider(model=obeys):
        proxy = "--proxy", (await serve(machine, {"TIDEOVER_HOME": str(machine.root / "proxy")})).url
        machine.env["TIDEOVER_ADMIN_TOKEN"] = ADMIN
        del machine.env["LAB_KEY"]
        done = await batch(machine, "--branch", "night", *proxy)
        assert (done.status, outcomes(done.record)) == (1, [COMPLETED, "needs_review", COMPLETED]), done.err
        late = await machine.tideover("resume", done.record["tasks"][1]["run"], "Run [[cp two late]]")
        assert late.status == 0, late.err
        shown = await machine.tideover("show", done.record["id"], "--json", *proxy)
    assert (outcomes(shown.record), subjects(machine, "night")) == ([COMPLETED] * 3, ["One", "Two", "Ask"])


@pytest.mark.agents
async def test_separate_tasks_work_side_by_side(machine):
    meet = "echo {0} > file; touch $MARKS/{0}; until test -e $MARKS/{1}; do sleep 0.1; done"
    project(machine, ("A", meet.format("a", "b")), ("B", meet.format("b", "a")), ("C", "test -e file && touch seen"))
    async with machine.provider(model=obeys):
        done = await batch(machine, "--jobs", "2", "--branch", "try")
    assert (done.status, [task["branch"] for task in done.record["tasks"]]) == (0, ["try-1", "try-2", None]), done.err
    assert [subjects(machine, branch) for branch in branches(machine)] == [[], ["A"], ["B"]]
    assert worktrees(machine) == []


@pytest.mark.agents
async def test_a_late_task_that_conflicts_stays_on_its_own_branch(machine):
    project(machine, ("A", "echo a > file", "until: test -e $MARKS/go"), ("B", "echo b > file"))
    async with machine.provider(model=obeys):
        first = (await batch(machine, "--branch", "night")).record["tasks"][0]
        late = await machine.tideover("resume", first["run"], "--until", "true")
    assert "does not merge cleanly with night" in late.err
    assert (subjects(machine, "night"), machine.git("show", f"{first['branch']}:file")) == (["B"], "a")


@pytest.mark.agents
async def test_a_task_that_runs_out_of_time_gets_what_the_others_leave(machine, marks, clock):
    project(machine, ("Slow", "echo slow > slow; touch $MARKS/slow; sleep 600"), ("Quick", "touch quick"))
    async with machine.provider(model=obeys):
        running = await start(machine, "--lease", "2h", "--branch", "night")
        await reaches(running, marks / "slow")
        clock.skip_to(clock.now() + 88 * 60)  # its share is an hour and a half, with the write-up
        done = await running.done()
    assert (done.status, subjects(machine, "night")) == (0, ["Quick", "Slow"]), done.err


@pytest.mark.agents
@pytest.mark.parametrize("direct", [True, False])
async def test_the_batch_waits_out_a_usage_limit_once(machine, direct):
    project(machine, ("A", "touch a"), ("B", "touch b"))
    async with driven(machine, "claude", "ok", "usage-limit:15s", model=obeys, direct=direct):
        done = await batch(machine, "--agent", "claude", "--branch", "night")
    assert (done.status, subjects(machine, "night")) == (0, ["A", "B"]), done.err
    assert done.err.count("a usage limit holds it up") == 1


@pytest.mark.agents
async def test_a_detached_batch_is_told_extended_stopped_and_resumed(machine, marks):
    project(machine, ("A", "touch a $MARKS/a; sleep 600"), ("B", "touch b"))
    async with machine.provider(model=obeys) as lab:
        run = (await batch(machine, "--detach", "--lease", "1h", "--branch", "night")).out.strip()
        await until((marks / "a").exists)
        assert (await machine.tideover("tell", run, "Use metres.")).status == 0
        assert (await machine.tideover("extend", run, "1h")).status == 0

        async def shown(run):
            return (await machine.tideover("show", run, "--json")).record

        child = (await shown(run))["tasks"][0]["run"]
        while (await shown(child))["lease_seconds"] < 70 * 60:
            assert (await shown(run))["outcome"] == "running"
        await machine.tideover("stop", run)
        await machine.tideover("watch", run)
        assert (outcomes(await shown(run)), (await shown(child))["answer"]) == (["stopped", None], WRITE_UP)
        done = await machine.tideover("resume", run)
    assert (done.status, subjects(machine, "night")) == (0, ["A", "B"]), done.err
    last = {command_in(call): call.raw for call in lab.requests}
    assert [raw.count(b"Use metres.") for raw in last.values()] == [1, 1]


@pytest.mark.agents
async def test_a_cap_counts_the_whole_batch(machine):
    project(machine, ("A", "touch a"), ("B", "touch b"), ("C", "touch c"))
    async with machine.provider(model=obeys):
        done = await batch(machine, "--max-turns", "3")
        assert (done.status, done.record["outcome"]) == (1, "limit_reached"), done.err
        assert outcomes(done.record) == [COMPLETED, "limit_reached", None]
        again = await machine.tideover("resume", done.record["id"], "--max-turns", "20", "--json")
    assert (again.status, subjects(machine, again.record["branch"])) == (0, ["A", "B", "C"]), again.err


@pytest.mark.agents
@pytest.mark.parametrize(("number", "outcome"), [(signal.SIGTERM, "stopped"), (signal.SIGKILL, "lost")])
async def test_on_end_hears_once_of_a_signal_when_the_work_is_saved(machine, marks, number, outcome):
    project(machine, ("A", "touch a $MARKS/a; sleep 600"), ("B", "touch b"))
    on_end = "git log --all --format=%s > $MARKS/log; cat >> $MARKS/record; touch $MARKS/ended"
    async with machine.provider(model=obeys):
        running = await start(machine, "--on-end", on_end)
        await reaches(running, marks / "a")
        running.process.send_signal(number)
        await running.done()
        await until((marks / "ended").exists)
    record = json.loads((marks / "record").read_text())
    child = (await machine.tideover("show", record["tasks"][0]["run"], "--json")).record
    assert (record["outcome"], child["outcome"], "Add a" in (marks / "log").read_text()) == (outcome, outcome, True)


@pytest.mark.agents
async def test_a_weekly_limit_ends_the_batch_without_a_call_for_each_task(machine):
    project(machine, ("A", "touch a"), ("B", "touch b"))
    async with driven(machine, "claude", "usage-limit:3d", model=obeys, direct=True) as claude:
        record = (await batch(machine, "--agent", "claude")).record
    assert (record["outcome"], outcomes(record)) == ("lease_spent", ["lease_spent", None])
    assert record["error"]["resets_at"] > record["started_at"] + 2 * 86400
    assert {command_in(call) for call in claude.lab.requests} == {"touch a"}
    assert (branches(machine), worktrees(machine)) == (["main"], [])
