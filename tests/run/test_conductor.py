"""Hours of a run on virtual time: a scripted agent on a direct route, with the real conductor, lease and ledger."""

import asyncio
import contextlib
import signal
import time
from datetime import datetime

import pytest

from tests.support.virtual import virtual
from tideover import config as settings
from tideover.agents.protocol import AgentResult, Transcript
from tideover.budgets import HOUR, MINUTE
from tideover.leases import steering
from tideover.leases.service import LeaseService
from tideover.ledger import history, owners
from tideover.ledger.database import open_ledger
from tideover.records import LeaseRequest, Route
from tideover.run.closing import Closing
from tideover.run.conductor import Conductor
from tideover.run.lease_client import LeaseClient, clock_skew
from tideover.run.listener import ProgressListener
from tideover.run.recovery import Recovery
from tideover.run.stop_signal import StopSignal
from tideover.verdicts import Cause, Sign, Verdict

DONE, WRITE_UP, EMPTY = AgentResult(answer="Done."), AgentResult(answer="My write-up."), AgentResult(answer="")
EOF = AgentResult(error="stream ended early", verdict=Verdict(Cause.TRUNCATED, "early EOF"))
WORKS = "works without end"


def limit(seconds):
    return AgentResult(
        error="Usage limit reached", verdict=Verdict(Cause.RATE_LIMITED, "limit", seconds, Sign.USAGE_LIMIT)
    )


class ScriptedAgent:
    """Settles as its script says, one entry for each launch, and notes when it was told what."""

    def __init__(self, script):
        self.script, self.launches, self.warnings, self.told = list(script), [], [], []
        self.clock = asyncio.get_running_loop().time
        self.began = self.clock()

    def now(self):
        return round(self.clock() - self.began, 1)

    def transcript(self):
        return Transcript(told=self.told, last_said="So far.")

    async def ask(self, text):
        self.told.append(text)
        return await self.again()

    async def again(self):
        self.launches.append(self.now())
        step = self.script.pop(0)
        return await asyncio.Event().wait() if step is WORKS else step

    async def warn(self, text):
        self.warnings.append((self.now(), text))

    async def cut(self, _):
        pass

    async def close(self):
        pass


@pytest.fixture(autouse=True)
def _fewer_reads(monkeypatch):
    monkeypatch.setattr("tideover.run.lease_client.SYNC", 20)


async def play(*script, lease=10 * MINUTE, meanwhile=None):
    """Return the agent and the run's details. ``meanwhile`` is given the run's id and its halt."""
    route = Route("anthropic", "api.example.com", "direct")
    request, halt = (
        LeaseRequest(kind="run", routes=[route], lease_seconds=lease, owner=owners.this_process()),
        StopSignal(),
    )
    async with open_ledger() as database, contextlib.AsyncExitStack() as stack:
        service = LeaseService(settings.parse({}), database)
        grant, agent = await service.open(request), ScriptedAgent(script)
        client = await stack.enter_async_context(LeaseClient(service, grant, halt, ProgressListener()).following())
        recovery = Recovery(agent, client, halt, name="The agent", tags_calls=False, direct=True)
        conductor = Conductor(agent, recovery, client, halt, ["The task."])
        ending, *_ = await asyncio.gather(conductor.conduct(), *([meanwhile(grant.id, halt)] if meanwhile else []))
        await Closing(client, halt, request, None).close(ending, agent.close)
        assert agent.script == []
        return agent, await database.read(history.details, grant.id, time.time())


def after(seconds, verb, *arguments, **options):
    async def steer(run_id, _halt):
        await asyncio.sleep(seconds)
        async with steering.connect(None) as runs:
            await getattr(runs, verb)(run_id, *arguments, **options)

    return steer


def waits(details):
    return [round(mark.ended_at - mark.started_at, 1) for mark in details.marks if mark.kind == "wait"]


@virtual
async def test_an_agent_is_relaunched_on_the_ladder_which_starts_again_after_progress(monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0)
    progressed = AgentResult(error=EOF.error, verdict=EOF.verdict, progressed=True)
    agent, details = await play(*[EOF] * 7, progressed, DONE)
    assert (details.run.outcome, agent.told) == ("completed", ["The task."])
    assert waits(details) == [0.5, 2, 5, 15, 30, 30, 30, 0.5]
    assert details.run.lost_seconds == pytest.approx(113, abs=0.1)


@virtual
async def test_a_usage_limit_is_slept_through():
    agent, details = await play(limit(HOUR), DONE, lease=2 * HOUR)
    assert (details.run.outcome, agent.launches) == ("completed", [0, HOUR])


@virtual
async def test_a_usage_limit_past_the_lease_ends_the_run_at_once_and_names_the_time():
    reset = datetime.fromtimestamp(time.time() + 5 * HOUR).strftime("%Y-%m-%d %H:%M")
    _, details = await play(limit(5 * HOUR), lease=2 * HOUR)
    run = details.run
    assert (run.outcome, run.error.cause, run.answer, run.elapsed_seconds) == (
        "lease_spent",
        "rate_limited",
        "So far.",
        0,
    )
    assert reset in run.error.message


@virtual
async def test_a_refusal_gets_three_more_tries_only_if_it_is_doubtful_and_the_provider_has_answered():
    def refusal(sign, progressed=False):
        return AgentResult(error="404", verdict=Verdict(Cause.REJECTED, "404", sign=sign), progressed=progressed)

    doubtful = refusal(Sign.DOUBTFUL)
    for script in ([doubtful], [refusal(None, True)], [refusal(Sign.DOUBTFUL, True), *[doubtful] * 3]):
        _, details = await play(*script)
        assert (details.run.outcome, details.run.error.cause) == ("failed", "rejected")


@virtual
async def test_a_wait_that_is_interrupted_is_booked_only_as_far_as_it_went():
    async def sigterm(_run_id, halt):
        await asyncio.sleep(9)
        halt.on_signal(signal.SIGTERM)

    _, details = await play(limit(5 * MINUTE), meanwhile=sigterm)
    assert (details.run.outcome, waits(details)) == ("stopped", [9])


@virtual
async def test_an_empty_turn_is_asked_again_twice_and_a_tool_call_starts_the_count_again():
    agent, details = await play(EMPTY, EMPTY, AgentResult(answer="", progressed=True), EMPTY, DONE)
    assert (details.run.answer, sum("was empty" in text for text in agent.told)) == ("Done.", 4)
    _, details = await play(EMPTY, EMPTY, EMPTY)
    assert (details.run.outcome, details.run.error.message) == (
        "failed",
        "The model's turn was empty 3 times in a row.",
    )


@virtual
async def test_an_extension_takes_the_warning_back_and_moves_it_with_the_loop_end():
    agent, details = await play(WORKS, WRITE_UP, lease=20 * MINUTE, meanwhile=after(15 * MINUTE + 1, "extend", HOUR))
    [(first, _), (taken_back, more_time), (second, _)] = agent.warnings
    assert (first, second, agent.launches) == (14 * MINUTE, 74 * MINUTE, [0, 77 * MINUTE])
    assert (15 * MINUTE < taken_back < 16 * MINUTE, "more time" in more_time) == (True, True)
    assert (details.run.answer, details.run.lease_seconds) == ("My write-up.", 80 * MINUTE)


@virtual
async def test_an_extension_of_the_last_moment_counts():
    agent, _ = await play(WORKS, WRITE_UP, lease=20 * MINUTE, meanwhile=after(17 * MINUTE - 0.01, "extend", MINUTE))
    assert agent.launches == [0, 18 * MINUTE]


@virtual
async def test_stop_gets_a_write_up_unless_it_is_now_or_would_take_hours():
    agent, details = await play(WORKS, WRITE_UP, meanwhile=after(30, "stop", now=False))
    assert (details.run.outcome, details.run.answer) == ("stopped", "My write-up.")
    assert "the user has stopped it" in agent.told[-1]
    for step, now in ((WORKS, True), (limit(HOUR), False)):
        _, details = await play(step, lease=2 * HOUR, meanwhile=after(30, "stop", now=now))
        assert (details.run.outcome, details.run.elapsed_seconds < MINUTE) == ("stopped", True)


def clock_jumps(seconds):
    async def jump(*_):
        await asyncio.sleep(MINUTE)
        before = time.time
        time.time = lambda: before() + seconds  # the virtual clock's own patch undoes this

    return jump


@virtual
async def test_a_clock_that_is_set_back_does_not_lengthen_the_lease():
    agent, details = await play(WORKS, WRITE_UP, meanwhile=clock_jumps(-HOUR))
    assert (details.run.outcome, agent.launches, details.run.elapsed_seconds) == ("lease_spent", [0, 450], 450)
    assert all(mark.ended_at >= mark.started_at for mark in details.marks)


@virtual
async def test_time_asleep_counts_against_the_lease_and_toward_a_reset():
    agent, details = await play(WORKS, WRITE_UP, meanwhile=clock_jumps(5 * MINUTE))
    assert (details.run.answer, agent.launches) == ("My write-up.", [0, 150])
    agent, details = await play(WORKS, meanwhile=clock_jumps(HOUR))
    assert (details.run.outcome, agent.now() < MINUTE + 2) == ("lease_spent", True)
    agent, details = await play(limit(HOUR), DONE, lease=2 * HOUR, meanwhile=clock_jumps(HOUR))
    assert (details.run.outcome, agent.launches[1] < MINUTE + 2) == ("completed", True)


@virtual
async def test_a_grant_that_is_slow_to_arrive_is_not_taken_for_a_clock_that_differs():
    assert [clock_skew(time.time() + ahead, took=3) for ahead in (-2, 0, 60, -63)] == [0, 0, 60, -60]
