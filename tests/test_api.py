import asyncio
import contextlib
import threading
import time
from datetime import UTC, datetime, timedelta

import anthropic
import openai
import pytest

import tideover
from tests.support.machine import COUNT, alive
from tideover.faults.model import ANSWER, runs
from tideover.ledger import history
from tideover.ledger.database import open_ledger


@pytest.fixture(autouse=True)
def _on_the_machine(machine, monkeypatch):
    monkeypatch.setattr("os.environ", machine.env)
    monkeypatch.chdir(machine.work)


async def test_run_returns_the_typed_record(machine):
    async with machine.provider("reset", model=runs(COUNT)):
        record = await asyncio.to_thread(tideover.run, "Do it.", model="lab/m", lease="5m")
    assert isinstance(record, tideover.RunRecord)
    assert (record.outcome, record.answer, record.lease_seconds) == (tideover.Outcome.COMPLETED, ANSWER, 300)
    assert (record.attempts[0].cause, record.usage) == (tideover.Cause.DISCONNECTED, tideover.Usage(2200, 140, 1000, 0))


async def test_cancelling_one_run_stops_it_and_leaves_another_alone(machine):
    def model(prompt):
        name = "first" if b"The first." in prompt.raw else "second"
        return runs(f"setsid sleep 300 >/dev/null 2>&1 & echo $! > {name}; until [ -e go ]; do sleep 0.1; done")(prompt)

    async with machine.provider(model=model):
        first, second = (asyncio.create_task(tideover.arun(prompt)) for prompt in ("The first.", "The second."))
        daemons = [await machine.pid_in(name) for name in ("first", "second")]
        first.cancel()
        with pytest.raises(asyncio.CancelledError):
            await first
        assert list(map(alive, daemons)) == [False, True]
        (machine.work / "go").touch()
        assert (await second).answer == ANSWER
    assert sorted(run["outcome"] for run in (await machine.tideover("runs", "--json")).record) == [
        "completed",
        "stopped",
    ]


async def test_proxy_gives_any_sdk_a_url_and_a_token(machine):
    async with (
        machine.provider("eof", "ok", "overload"),
        tideover.proxy(provider="lab", lease=timedelta(minutes=10)) as p,
    ):
        async with openai.AsyncOpenAI(base_url=f"{p.url}/v1", api_key=p.token) as client:
            assert (await client.responses.create(model="m", input="Hi")).output_text == ANSWER
        async with anthropic.AsyncAnthropic(base_url=p.url, api_key=p.token) as client:
            assert (await client.messages.create(model="m", max_tokens=9, messages=[])).content[0].text == ANSWER
    record = await machine.latest()
    assert (record["id"], record["outcome"], record["retries"]) == (p.id, "completed", 2)
    assert p.token not in repr(p)


async def test_wrong_usage_raises_before_anything_starts(machine):
    with pytest.raises(tideover.TideoverError, match="needs a unit"):
        await tideover.arun("Do it.", model="ollama/m", lease=45)
    with pytest.raises(tideover.TideoverError, match="until must be a string"):
        await tideover.arun("Do it.", until=["make", "test"])
    with pytest.raises(TypeError, match="'leese'"):
        await tideover.arun("Do it.", leese="45m")
    assert not (machine.root / "state").exists()


def test_every_public_name_resolves():
    assert [getattr(tideover, name).__name__ for name in tideover.__all__] == tideover.__all__


async def test_proxy_serves_a_synchronous_program_and_books_how_its_block_ended(machine):
    def program(fails):
        with tideover.proxy(provider="lab") as p, openai.OpenAI(base_url=f"{p.url}/v1", api_key=p.token) as client:
            text = client.responses.create(model="m", input="Hi").output_text
            if fails:
                raise KeyError(text)
            return text

    async with machine.provider("eof"):
        assert await asyncio.to_thread(program, False) == ANSWER
        with pytest.raises(KeyError, match=ANSWER):
            await asyncio.to_thread(program, True)
    records = (await machine.tideover("runs", "--json")).record
    assert [(run["outcome"], run["retries"]) for run in records] == [("failed", 0), ("completed", 1)]
    with pytest.raises(tideover.TideoverError, match="unknown provider"), tideover.proxy(provider="nobody"):
        pass
    assert "tideover.proxy" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("calls", "error", "outcome"),
    [
        (1, SystemExit(0), "completed"),
        (1, SystemExit(3), "failed"),
        (1, KeyboardInterrupt(), "stopped"),
        (2, None, "limit_reached"),
        (2, KeyError(), "limit_reached"),
    ],
)
async def test_a_block_is_judged_as_a_command_under_exec_is(machine, calls, error, outcome):
    def program():
        with contextlib.suppress(type(error)), tideover.proxy("lab", max_turns=1) as p:
            with openai.OpenAI(base_url=f"{p.url}/v1", api_key=p.token) as client:
                for _ in range(calls):
                    with contextlib.suppress(openai.BadRequestError):
                        client.responses.create(model="m", input="Hi")
            if error:
                raise error

    async with machine.provider():
        await asyncio.to_thread(program)
    async with open_ledger() as ledger:
        [run] = await ledger.read(history.latest, time.time(), None)
    assert run.outcome == outcome


async def test_run_takes_an_agent_a_check_a_worktree_and_a_command_for_the_end(machine):
    machine.git("init")
    machine.git("commit", "--allow-empty", "-m", "Begin")
    heard = machine.root / "heard"
    async with machine.provider(model=runs(COUNT)):
        record = await tideover.arun(
            "Do it.", agent="pi", until="test -e count", worktree=True, on_end=f"cat > {heard}"
        )
    assert (record.check.passed, machine.git("show", f"{record.branch}:count"), machine.ran()) == (True, "ran", 0)
    assert record.id in heard.read_text()


@pytest.mark.agents
async def test_run_takes_the_options_of_bedtime(machine):
    machine.git("init")
    for message in ("Begin", "Later"):
        machine.git("commit", "--allow-empty", "-m", message)
    (data := machine.home / "data").mkdir()
    deadline = datetime.fromtimestamp(int(time.time()) + 7200, UTC)
    async with machine.provider(model=runs(f"cp made {data}; echo true > check.sh")):
        record = await tideover.arun(
            "Do it.",
            deadline=deadline.isoformat(),
            setup="echo false | tee check.sh > made",
            base="HEAD~",
            branch="night",
            until="sh check.sh",
            may_change="check.sh",
            allow_write=data,
            extra_usage=True,
        )
    assert (record.outcome, record.branch, (data / "made").exists()) == (tideover.Outcome.COMPLETED, "night", True)
    assert record.started_at + record.lease_seconds == pytest.approx(deadline.timestamp(), abs=5)
    assert machine.git("rev-parse", "night~") == machine.git("rev-parse", "HEAD~")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"deadline": "07:00", "lease": "8h"}, "give one of them"),
        ({"deadline": "soon"}, "is not a time"),
        ({"fallback_agents": "codx"}, "did you mean 'codex'"),
        ({"allow_write": ["nowhere"]}, "create it first"),
        ({"setup": ["npm", "ci"]}, "setup must be a string"),
    ],
)
async def test_a_mistake_in_the_options_of_bedtime_raises(options, words):
    with pytest.raises(tideover.TideoverError, match=words):
        await tideover.arun("Do it.", model="ollama/m", **options)
