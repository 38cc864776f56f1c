"""``tideover run`` and ``resume``: puts the parts of an agent's run together."""

import asyncio
import dataclasses
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Literal

from msgspec.structs import replace

from tideover.agents import events as agent
from tideover.agents.driver import Setup
from tideover.agents.registry import AGENTS
from tideover.agents.routing.choice import OWN_SET_UP
from tideover.agents.routing.launcher import Launcher
from tideover.agents.session import Session
from tideover.budgets import format_duration, format_instant
from tideover.config import Config
from tideover.lease_messages import LeaseRequest
from tideover.process.supervised import SupervisedProcess
from tideover.providers import prices
from tideover.records import Ending, RunRecord, Usage, Work
from tideover.records import Session as SessionRecord
from tideover.run import asking, check, lineup, notices, verification
from tideover.run.check import CheckResult
from tideover.run.connection import ProxyConnection
from tideover.run.driver import Driver
from tideover.run.events import Checkpointed
from tideover.run.lifecycle import Run, new_run
from tideover.run.lineup import ReadyAgent
from tideover.run.listener import ProgressListener
from tideover.run.machine import Machine
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store
from tideover.run.terms import Terms
from tideover.workspace.workspace import GitError

_TITLE_SENT = 1000


async def run_agent(
    store: Store,
    request: LeaseRequest,
    config: Config,
    stop_signal: StopSignal,
    listener: ProgressListener,
    *,
    ends_at: float | None = None,
    amend: Callable[[Store], None] | None = None,
    arrive: Callable[[Run], Awaitable[None]] | None = None,
    connection: ProxyConnection | None = None,
    limits: Mapping[str, float] | None = None,
) -> RunRecord:
    """Raises ``TideoverError`` or ``StoppedError`` only before the agent has started.

    ``ends_at`` takes the place of the request's length. ``amend`` changes a stored run that the request resumes.
    ``arrive`` brings in the files of a run from another machine. ``connection`` is a proxy that the caller has started.
    A caller that gives the usage ``limits`` it knows of also does the waiting for them.
    """
    is_new = request.resume is None
    request = replace(request, kind="run", title=request.title or store.spec.prompts[0][:_TITLE_SENT])
    async with new_run(store, config, stop_signal, listener) as run:
        with stop_signal.cancelling():
            if is_new:
                await asking.choose_agents(store, config)
            else:
                await run.take(amend)
            spec, state = run.store.spec, run.store.state
            if limits is not None:
                state.limits = {name: at for name, at in limits.items() if at > time.time()}
            AGENTS[spec.agents[0]].driver.check(lineup.options_of(spec, spec.agents[0]))
            check.refuse_a_time(spec.until or "")  # the rest of the check is vetted only after the set-up
            await run.connect(connection)
            if not is_new:
                await run.connection.control.vet(request)  # a refused resume must touch no file
            await run.prepare()
            state.is_set_up &= not run.workspace.is_new_checkout
            if arrive is not None:
                await arrive(run)
            if spec.until is not None and (spec.setup is None or state.is_set_up):
                await check.vet(spec.until, run.directory, os.environ)
            plans = {name: await lineup.plan_for(run, name, is_new=is_new) for name in spec.agents}
            first = plans[spec.agents[0]]
            request = asking.with_routes(request, first)
            await run.connection.control.vet(request)  # a mistake should not have to wait for an install
            agents = {name: await lineup.make_ready(run, name, plan) for name, plan in plans.items()}
            run.add_secrets([secret for plan in plans.values() for secret in plan.secrets])

            state.sessions = state.sessions or [SessionRecord(state.agent, "start")]
            await run.open(asking.ending_at(request, ends_at), partial(_first_line, agents[state.agent]))
            grant = run.lease.grant
            pinned = {"provider": grant.provider, "model": grant.model} if first.choice else {"provider": OWN_SET_UP}
            run.store.spec = replace(spec, **pinned)
            run.save()
            around = _Surroundings(run, agents)
            await around.introduce()
        budgets = replace(config.budgets, ladder=grant.ladder, max_discards=grant.max_discards)
        traits = {name: each.traits for name, each in agents.items()}
        terms = Terms(
            spec=spec, agents=traits, budgets=budgets, write_up=grant.write_up, waits_for_limits=limits is None
        )
        driver = Driver(Machine(terms, state, run.store.dialogue), around, run.lease, stop_signal)

        async def end_agents(ending: Ending) -> None:
            await driver.close()
            ending.reported = run.lease.own_usage()

        run.end_work = end_agents
        run.ending = await driver.drive()
    return run.record


def _first_line(ready: ReadyAgent, seconds: float) -> str:
    until = f"until {format_instant(time.time() + seconds)} ({format_duration(seconds)})"
    unguarded = "" if ready.guard_kind else ", with no write guard: it can change whatever you can"
    return f"{ready.driver.title} works {until}, and {ready.permissions.summary}{unguarded}"


class _Surroundings:
    def __init__(self, run: Run, agents: dict[str, ReadyAgent]) -> None:
        self._run = run
        self._agents = agents
        self._launchers: dict[str, Launcher] = {}
        self.blank, self.save, self.has_child_run = run.blank, run.save, run.has_child_run

    async def introduce(self) -> None:
        run, say = self._run, self._run.listener.say
        state, ready = run.store.state, self._agents[run.store.state.agent]
        if run.request.resume is not None:
            say(f"It goes on from where the run stopped, in {run.directory}.")
        if run.workspace.branch is not None and run.request.parent_key is None:
            say(f"Your checkout is left alone. The work goes to the branch {run.workspace.branch}.")
        if ready.guard_kind == "agent":
            say("Its own sandbox decides what it may change.")
        elif ready.guard_kind:
            say(f"It may change {', '.join(self._places())}, and nothing else but temporary files and caches.")
        for note in ready.guard.notes if ready.guard else ():
            run.listener.warn(note)
        await self._launcher(state.agent)
        if others := [each.driver.title for name, each in self._agents.items() if name != state.agent]:
            say(f"If it cannot go on, {', and then '.join(others)} takes over.")
        shared = f" --proxy {run.store.spec.proxy}" if run.store.spec.proxy else ""
        if run.request.parent_key is None:  # a batch is followed as a whole
            say(f"You may close this terminal. To follow the run from any other: tideover watch {state.id}{shared}")

    def started(self) -> None:
        self._run.listener.started(self._run.store.state.id)

    async def session(self, name: str, emit: Callable[[agent.AgentEvent], None]) -> Session:
        run, ready, state = self._run, self._agents[name], self._run.store.state
        ends_at = format_instant(time.time() + run.lease.loop_end.left())
        # A turn that is issued again must be the same request, so its briefing keeps the old time.
        in_mid_turn = state.session and not state.queue.undelivered
        briefed = state.briefed_until = (in_mid_turn and state.briefed_until) or ends_at
        setup = Setup(
            program=ready.program,
            options=ready.options,
            folder=run.store.agents_folder(name),
            directory=run.directory,
            run_id=run.store.state.id,
            route=await self._launcher(name),
            compaction=run.config.compaction,
            tool_timeout=run.config.budgets.tool_timeout,
            briefing=notices.briefing(briefed, self._places() if ready.guard_kind else None, run.workspace.missing),
            permissions=ready.permissions,
            spawn=partial(self._start, ready, guarded=not ready.permissions.own_sandbox),
            log=lambda line: run.store.append_to_transcript(run.blank(line.decode(errors="replace")).encode()),
        )
        if direct := ready.traits.direct:
            # The price table takes 0.2 s to load. On the first event, that would let the agent run ahead of us.
            await asyncio.to_thread(prices.cost_of, run.config, name, Usage(0, 0))
        session = Session(ready.driver, setup, lambda event: emit(self._priced(event) if direct else event))
        if briefed != ends_at:
            session.notify("deadline", notices.new_deadline(ends_at))
        return session

    async def checkpoint(self, reason: str | None, by: Literal["agent", "check", "setup"]) -> Checkpointed:
        return await self._run.checkpoint(reason, by)

    async def fingerprint(self) -> str | None:
        try:
            return await self._run.workspace.fingerprint()
        except (GitError, OSError):
            return None

    async def run_command(self, command: str) -> CheckResult:
        run, name = self._run, self._run.store.state.agent
        env = (await self._launcher(name)).env
        start = partial(self._start, self._agents[name], env=env, guarded=True)
        try:
            result = await check.run_command(command, start, run.config.budgets.tool_timeout)
        except OSError as error:
            return CheckResult(passed=False, problem=f"could not be started ({error.strerror})", output="")
        if result.passed and command == run.store.spec.setup and run.store.spec.until is not None:
            await check.vet(run.store.spec.until, run.directory, env)  # the set-up may have installed its program
        return dataclasses.replace(result, output=run.blank(result.output))

    async def verify(self, command: str) -> verification.Verification | str:
        run, store = self._run, self._run.store

        async def once_more() -> CheckResult:
            with run.lease.timeline.during("check", f"{command} (with its own files as they were at the start)"):
                return await self.run_command(command)

        may_change = store.spec.may_change
        try:
            found = await verification.verify(
                command, run.workspace, may_change=may_change, folder=store.set_aside, run=once_more
            )
        except (GitError, OSError) as error:
            return str(error)
        for note in found.notes:
            run.lease.note(note)
        return found

    def _places(self) -> list[str]:
        return [str(self._run.workspace.top), *self._run.store.spec.allow_write]

    async def _launcher(self, name: str) -> Launcher:
        """An agent's routes are opened, and named in the record, when it is first needed."""
        run, ready = self._run, self._agents[name]
        if name not in self._launchers:
            self._launchers[name] = await ready.plan.connect(run.connection.url, run.lease.grant, run.scratch)
            run.listener.say(self._launchers[name].line)
            for warning in ready.plan.warnings:
                run.listener.warn(warning)
            for note in ready.permissions.notes:
                run.lease.note(note)
            run.report(Work(guard=ready.guard_kind))
        return self._launchers[name]

    def _start(
        self, ready: ReadyAgent, command: list[str], env: dict[str, str], *, guarded: bool
    ) -> Awaitable[SupervisedProcess]:
        env = env | ready.variables(self._run.store.state.id)
        return self._run.start(command, env, guard=ready.guard if guarded else None)

    def _priced(self, event: agent.AgentEvent) -> agent.AgentEvent:
        if not isinstance(event, agent.Spent) or event.spend.cost_usd or event.model is None:
            return event
        spend = event.spend
        usage = Usage(spend.input, spend.output, spend.cache_read, spend.cache_write)
        cost = prices.cost_of(self._run.config, event.model, usage)
        return replace(event, spend=replace(spend, cost_usd=cost or 0))
