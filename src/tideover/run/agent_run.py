"""``tideover run`` and ``resume``: an agent under a lease."""

from pathlib import Path

import msgspec

from tideover.agents.plan import plan_routes
from tideover.agents.protocol import Agent, Driver, Options, Setup
from tideover.agents.registry import driver_for
from tideover.agents.routing.choice import OWN_SET_UP
from tideover.agents.routing.launcher import Launcher
from tideover.config import Config
from tideover.leases import steering
from tideover.records import Ending, LeaseRequest, Reported, RunRecord
from tideover.run.asking import with_routes
from tideover.run.check import Checker
from tideover.run.conductor import Conductor
from tideover.run.connection import ProxyConnection
from tideover.run.job import AgentJob, check_prompt, folder_of, writable
from tideover.run.lifecycle import Run, new_run
from tideover.run.listener import ProgressListener
from tideover.run.recovery import Recovery
from tideover.run.stop_signal import StopSignal
from tideover.verdicts import exit_status

_TITLE_SENT = 1000


async def run_agent(
    job: AgentJob,
    request: LeaseRequest,
    config: Config,
    halt: StopSignal,
    listener: ProgressListener,
    *,
    instruction: str | None = None,
    link: ProxyConnection | None = None,
) -> RunRecord:
    """``instruction`` is a new prompt for a resumed run. ``link`` is a proxy that the caller has started.

    Raises ``TideoverError`` or ``StoppedError`` only before the agent has started.
    """
    driver, options = driver_for(job.agent), Options(arguments=job.arguments, thinking=job.thinking)
    driver.check(options)
    if instruction is not None:
        check_prompt(instruction)
    async with new_run(job, config, halt, listener) as run:
        with halt.cancelling():
            await run.prepare(resume=request.resume, link=link)
            writable(folder_of(""), "set TIDEOVER_HOME to a writable folder")
            if request.resume is not None and job.provider is None:
                await _recall_model(job, request.resume)
            plan = await plan_routes(
                [driver.name, *options.arguments],
                agent=job.agent and driver.name,
                directory=run.directory,
                config=config,
                provider=job.provider,
                model=job.model,
                shared_proxy=job.proxy is not None,
                origin=Path(job.directory) if job.worktree and job.directory and request.resume is None else None,
                driven=True,
            )
            request = msgspec.structs.replace(
                with_routes(request, plan), kind="run", title=job.prompts[0][:_TITLE_SENT]
            )
            await run.link.control.vet(request)  # a mistake should not have to wait for an install
            program = await driver.find(listener.say)
            about = f"{driver.title} {driver.permissions(options)}"
            await run.open(request, about=about, transcript=driver.transcript_file)
            grant = run.lease.grant
            job.provider = OWN_SET_UP
            if plan.choice is not None:
                job.provider, job.model = grant.provider, grant.model
            job.save(grant.id)
            launcher = await plan.connect(run.link.url, grant, run.scratch)
        listener.say(launcher.line)
        for warning in plan.warnings:
            listener.warn(warning)
        setup = Setup(
            program=program,
            options=options,
            folder=folder_of(grant.id),
            directory=run.directory,
            grant=grant,
            route=launcher,
            compaction=config.compaction,
            tool_timeout=config.budgets.tool_timeout,
            spawn=run.start,
            on_tool=run.lease.marks.on_tool,
            on_note=run.lease.note,
        )
        run.ending = await _drive(run, job, driver, driver.start(setup), launcher, instruction)
    return run.record


async def _recall_model(job: AgentJob, run_id: str) -> None:
    """The first release kept a run's provider and model only in the ledger."""
    async with steering.connect(job.proxy) as runs:
        earlier = (await runs.details(run_id)).run
    job.provider, job.model = earlier.provider, earlier.model


async def _drive(
    run: Run, job: AgentJob, driver: Driver, agent: Agent, launcher: Launcher, instruction: str | None
) -> Ending:
    lease, checker = run.lease, None
    if job.until is not None:
        assert run.files is not None
        checker = Checker(
            job.until,
            lambda command: run.start(command, launcher.env),
            run.files.workspace,
            lease.marks,
            timeout=run.config.budgets.tool_timeout,
            rounds=job.check_rounds,
        )

    def own_usage() -> Reported:
        totals = agent.totals()
        return Reported(turns=totals.turns, usage=totals.usage, cost_usd=totals.cost_usd)

    async def end_agent(ending: Ending) -> None:
        await agent.close()
        ending.denied_tools, ending.reported = agent.totals().denied_tools, lease.own_usage()
        ending.exit_status = exit_status(ending.outcome, run.halt.signal)
        if checker is not None:
            ending.check, job.check_rounds = checker.result, checker.result.rounds
            job.save(lease.grant.id)

    if launcher.direct:
        lease.own_usage = own_usage
    run.end_work = end_agent
    recovery = Recovery(agent, lease, run.halt, name=driver.title, tags_calls=driver.tags_calls, direct=launcher.direct)
    conductor = Conductor(agent, recovery, lease, run.halt, job.prompts, instruction=instruction, checker=checker)
    return await conductor.conduct()
