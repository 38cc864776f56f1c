"""The options of ``run`` that are typed at bedtime. A mistake in them must show then, and not in the morning."""

import time
from datetime import datetime

import pytest

from tests.run.journey import ONE, TWO, last_call, project, works
from tests.support import clients
from tests.support.driven import driven
from tests.support.marks import slow
from tideover.deadline import parse_deadline
from tideover.errors import TideoverError
from tideover.run.spec import MAX_PROMPT


@pytest.fixture
def in_berlin(monkeypatch):
    """In 2027, its clocks go from 02:00 to 03:00 on 28 March, and from 03:00 to 02:00 on 31 October."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("now", "written", "expected"),
    [
        *(("01-10T23:00+01", each, "01-11T07:00+01") for each in ("07:00", "7:00", "7am", " 7 AM ", "7 a.m.", "07.00")),
        ("01-11T01:00+01", "07:00", "01-11T07:00+01"),
        ("01-11T07:00+01", "07:00", "01-12T07:00+01"),
        ("01-10T09:00+01", "7:30pm", "01-10T19:30+01"),
        ("01-10T23:00+01", "12am", "01-11T00:00+01"),
        ("01-10T23:00+01", "24:00", "01-11T00:00+01"),
        ("01-10T23:00+01", "12pm", "01-11T12:00+01"),
        ("03-27T23:00+01", "07:00", "03-28T07:00+02"),
        ("03-27T23:00+01", "02:30", "03-28T03:30+02"),
        ("10-30T23:00+02", "07:00", "10-31T07:00+01"),
        ("10-30T23:00+02", "02:30", "10-31T02:30+02"),
        ("10-31T02:45+02", "02:30", "10-31T02:30+01"),
        ("03-27T23:00+01", "2027-03-29T07:00", "03-29T07:00+02"),
        ("01-10T23:00+01", "2027-01-11 07:00", "01-11T07:00+01"),
        ("01-10T23:00+01", "2027-01-11T07:00Z", "01-11T08:00+01"),
        ("01-10T23:00+01", "2027-01-11t07:00:30-05:00", "01-11T13:00:30+01"),
    ],
)
def test_a_deadline_is_the_next_time_that_the_clock_shows_it(in_berlin, now, written, expected):
    assert parse_deadline(written, at(f"2027-{now}")) == at(f"2027-{expected}")


@pytest.mark.parametrize(
    ("written", "words"),
    [
        *((each, "is not a time") for each in ("", "7", "8h", "25:00", "07:60", "13pm", "0am", "soon", "2027-01-11")),
        *((each, "is not a time") for each in ("2027-02-30T07:00", "0001-01-01T00:00", "07:00 UTC", "7\n8")),
        ("2027-01-10T22:00", "is past"),
        ("2028-01-11T07:00", "over 7 days away"),
    ],
)
def test_what_is_no_deadline_is_refused(in_berlin, written, words):
    with pytest.raises(TideoverError, match=f"--deadline: .*{words}"):
        parse_deadline(written, at("2027-01-10T23:00+01"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--until", "07:00"], "use --deadline"),
        (["--no-such-option", "x"], "No such option: --no-such-option"),
        slow(["--until", "07:00", "--setup", "true"], "use --deadline"),
        slow(["--until", "no-such-checker tests", "--worktree"], "cannot find 'no-such-checker'"),
        slow(["--deadline", "07:00", "--lease", "8h"], "give one of them"),
        slow(["--base", "nowhere"], "there is no commit nowhere"),
        slow(["--branch", "main"], "there is a branch main already"),
        slow(["--branch", "two words"], "cannot be the name of a branch"),
        slow(["--setup", " "], "--setup is empty"),
        slow(["--may-change", "tests/*"], "give the check with --until"),
        slow(["--allow-write", "~/datsets"], "create it first"),
        slow(["--fallback-agent", "codx"], "did you mean 'codex'?"),
        slow(["--fallback-agent", "claude", "--worktree"], "--fallback-agent claude: "),
        slow(["--follow-up", ""], "is empty"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
async def test_a_mistake_is_refused_before_any_call_and_leaves_nothing(machine, options, words):
    project(machine)
    async with driven(machine, "pi") as agent:
        done = await agent.run(*options)
    assert (done.status, done.out, agent.lab.requests, words in done.err) == (2, "", [], True), done.err
    assert (machine.git("branch", "--format=%(refname:short)"), list(machine.root.glob("state/runs/*"))) == ("main", [])


async def test_a_prompt_that_is_too_long_is_refused_with_the_limit(machine):
    machine.configure(1)
    done = await machine.tideover("run", stdin=b"x" * (MAX_PROMPT + 1))
    assert (done.status, "over 8 MiB" in done.err) == (2, True)


async def test_a_failed_set_up_ends_the_run_before_any_model_call_with_its_output(machine):
    project(machine)
    async with machine.provider() as lab:
        done = await machine.run("--setup", "echo npm ERR! no lockfile; echo npm ERR! see the log >&2; exit 7")
    assert (done.status, lab.requests, "status 7" in done.record["error"]["message"]) == (1, [], True)
    assert ("npm ERR! no lockfile" in done.err, "npm ERR! see the log" in done.err) == (True, True)


@pytest.mark.agents
async def test_a_failed_set_up_runs_again_on_a_resume_and_the_task_is_not_lost(machine):
    project(machine)
    async with machine.provider(model=works(ONE)) as lab:
        failed = await machine.run("--setup", f"test -e {machine.root}/online")
        (machine.root / "online").touch()
        resumed = await machine.tideover("resume", failed.record["id"])
    assert (failed.status, resumed.status, last_call(lab).raw.count(clients.TASK.encode())) == (1, 0, 1)
    assert machine.git("show", f"{failed.record['branch']}:steps") == "one"


@pytest.mark.agents
async def test_a_worktree_starts_at_its_base_on_its_branch_and_what_the_set_up_made_is_not_committed(machine):
    project(machine, **{".gitignore": ".env\ndeps/\n"})
    machine.git("commit", "--allow-empty", "--message", "Later")
    (machine.work / ".env").write_text("PORT=1\n")
    options = ["--base", "HEAD~", "--branch", "night/count", "--setup", "mkdir deps; cp .env deps; touch built"]
    async with machine.provider(model=works(ONE)):
        done = await machine.run(*options, "--until", "test -e deps/.env && test -e steps")
    assert (done.status, done.record["branch"]) == (0, "night/count"), done.err
    assert machine.git("rev-parse", "night/count~") == machine.git("rev-parse", "main~")
    assert machine.git("diff", "--name-only", "main~", "night/count") == "steps"


@pytest.mark.agents
async def test_the_config_file_chooses_among_agents_that_are_logged_in_and_says_who_takes_over(machine):
    async with (
        driven(machine, "claude", model=works(ONE, TWO), direct=True) as second,
        driven(machine, "pi", "ok", "99xunauthorized", model=works(ONE, TWO)) as first,
    ):
        several = await machine.run()
        assert (several.status, first.lab.requests, second.lab.requests) == (2, [], [])
        assert all(f"--agent {name}" in several.err for name in ("pi", "claude"))

        machine.config.write_text(f'agent = "pi"\nfallback_agents = ["claude"]\n{machine.config.read_text()}')
        done = await machine.run()
    assert (done.status, [each["agent"] for each in done.record["sessions"]]) == (0, ["pi", "claude"]), done.err
    assert (machine.work / "steps").read_text() == "one\ntwo\n"


@pytest.mark.agents
async def test_the_command_that_is_offered_for_each_agent_keeps_the_users_options(machine):
    project(machine)
    async with driven(machine, "claude", direct=True), driven(machine, "pi"):
        several = await machine.tideover("run", "Do it.", "--worktree", "--until", "make test", "--deadline", "07:00")
    [offered] = [line for line in several.err.splitlines() if "--agent claude" in line]
    assert all(words in offered for words in ("'Do it.'", "--worktree", "--until 'make test'", "--deadline 07:00"))
