"""``tideover batch``, and ``resume`` of a batch or of one of its tasks."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from tideover.agents.plan import plan_routes
from tideover.agents.registry import AGENTS, agent_name
from tideover.batch import branches
from tideover.batch.driver import Driver
from tideover.batch.state import UNFINISHED, BatchState, Plan, batch_of
from tideover.batch.task_file import TaskFile
from tideover.batch.tasks import spec_for
from tideover.budgets import format_duration, format_instant
from tideover.config import Config, load
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest
from tideover.leases import steering
from tideover.records import RunRecord, RunSummary
from tideover.run import asking, check, resume
from tideover.run.lifecycle import Run, new_run, printable
from tideover.run.listener import ProgressListener
from tideover.run.resume import Amendments
from tideover.run.spec import RunSpec, check_prompt
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store
from tideover.verdicts import Outcome
from tideover.workspace import worktree
from tideover.workspace.git import Git, GitError


async def run_batch(
    file: TaskFile,
    spec: RunSpec,
    request: LeaseRequest,
    config: Config,
    stop_signal: StopSignal,
    listener: ProgressListener,
    *,
    separate: bool = False,
    jobs: int = 1,
    only: int | None = None,
    ends_at: float | None = None,
) -> RunRecord:
    """``spec`` has the options for every task. Raises ``TideoverError`` or ``StoppedError`` only before any work."""
    tasks = {number: task for number, task in enumerate(file.tasks, 1) if only in (None, number)}
    store = Store.new(_own_spec(spec, only is not None))
    async with new_run(store, config, stop_signal, listener) as run:
        with stop_signal.cancelling():
            if spec.may_change and not any(task.until or spec.until for task in tasks.values()):
                spec.check()
            branch = None if separate or jobs > 1 or only else spec.branch or f"tideover/{store.state.id}"
            plan = Plan(
                spec=await _with_defaults(spec, config, [task.agent for task in tasks.values()]),
                preamble=file.preamble,
                tasks=tasks,
                base=await _base_of(spec, branch),
                branch=branch,
                jobs=jobs,
                only=only is not None,
                delivery=request.delivery,
                fallbacks=request.fallbacks,
            )
            batch = BatchState(store.state.id, plan)
            await _vet(batch, config, listener)
            await run.connect()
            await run.prepare()
            await _open(run, batch, replace(request, fallbacks=[]), ends_at, len(tasks))
        await _work(run, Driver(batch, run), list(tasks), [])
    return run.record


async def resume_any(
    store: Store,
    amendments: Amendments,
    request: LeaseRequest,
    stop_signal: StopSignal,
    listener: ProgressListener,
    *,
    ends_at: float | None = None,
) -> RunRecord:
    """Go on with a run of any kind. A task goes on under a new lease of its batch, whose branch it may then join."""
    if (batch_id := batch_of(store.state.id)) is None:
        return await resume.resume(store, amendments, request, stop_signal, listener, ends_at=ends_at)
    one = None if batch_id == store.state.id else store.state.id
    if one is None and (amendments.agent or "until" in amendments.options):
        raise TideoverError("--agent and --until are for one task; give that task's id, which `tideover show` has")
    parent = Store.load(batch_id)
    config = load(str(amendments.options.get("config") or parent.spec.config or "") or None)
    async with new_run(parent, config, stop_signal, listener) as run:
        with stop_signal.cancelling():
            await run.take(lambda taken: taken.state.renew(keep_limits=not amendments.by_user))
            batch = BatchState.load(batch_id)
            numbers = [n for n, task in batch.tasks.items() if task.run == one] if one else _to_do(batch, amendments)
            if one is None:
                batch.plan.spec = amendments.changed(batch.plan.spec)
                if amendments.instruction is not None:
                    check_prompt(amendments.instruction)
                    batch.shared.told.append(amendments.instruction)
            own = {name: amendments.options[name] for name in ("on_end", "config") if name in amendments.options}
            run.store.spec = replace(_own_spec(batch.plan.spec, batch.plan.only), **own)
            gives_work = amendments.instruction is not None or "until" in amendments.options
            if one and batch.tasks[numbers[0]].outcome is Outcome.COMPLETED and not gives_work:
                raise TideoverError(f"run {one} completed, so there is nothing to resume; give it a new instruction")
            async with steering.connect(parent.spec.proxy) as runs:
                earlier = (await runs.details(batch_id)).children
            await run.connect()
            await run.prepare()
            await _open(run, batch, replace(request, resume=batch_id, resume_completed=True), ends_at, len(numbers))
        driver = Driver(batch, run, amendments if one else None)
        await _work(run, driver, numbers, earlier)
    return driver.records.get(numbers[0], run.record) if one else run.record


def _to_do(batch: BatchState, amendments: Amendments) -> list[int]:
    """The tasks that have not finished. Only if there are none, those that failed get another try."""
    again = (Outcome.FAILED, Outcome.NEEDS_REVIEW) if amendments.instruction else (Outcome.FAILED,)
    for outcomes in (UNFINISHED, again if amendments.by_user else ()):
        if numbers := [number for number, task in batch.tasks.items() if task.outcome in outcomes]:
            return numbers
    if amendments.by_user:
        raise TideoverError(f"run {batch.id} has no task left to do; to go on with one, give that task's id")
    return []  # it was lost just before its ending


async def _open(run: Run, batch: BatchState, request: LeaseRequest, ends_at: float | None, count: int) -> None:
    plan, folder = batch.plan, printable(batch.plan.spec.directory or "")
    try:
        batch.save_plan()
        batch.save_shared()
    except OSError as error:
        raise TideoverError(f"cannot write to {run.store.folder}: {error.strerror}; make room there") from None
    first, more = next(iter(plan.tasks.values())).title, len(plan.tasks) - 1
    title = f"{first} (and {more} more)" if more else first
    request = replace(request, kind="batch", title=title, branch=plan.branch, origin=folder, agent=plan.spec.agents[0])

    def about(seconds: float) -> str:
        where = f"on the branch {plan.branch}" if plan.branch else "each on a branch of its own"
        until = f"until {format_instant(time.time() + seconds)} ({format_duration(seconds)})"
        return f"{count} task{'s' * (count != 1)} {until}, {where}"

    await run.open(asking.ending_at(request, ends_at), about)
    run.save()
    shared = f" --proxy {plan.spec.proxy}" if plan.spec.proxy else ""
    run.listener.say(f"To follow the batch from another terminal: tideover watch {batch.id}{shared}")


async def _work(run: Run, driver: Driver, numbers: Sequence[int], earlier: Sequence[RunSummary]) -> None:
    run.ending = await driver.drive(numbers)
    run.listener.note_children(list({each.id: each for each in (*earlier, *driver.records.values())}.values()))


def _own_spec(spec: RunSpec, only: bool) -> RunSpec:
    """A batch has no files of its own. Under ``--only``, the output folder is its one task's."""
    output = None if only else spec.output
    return RunSpec(directory=None, output=output, on_end=spec.on_end, proxy=spec.proxy, config=spec.config)


async def _with_defaults(spec: RunSpec, config: Config, agents: list[str | None]) -> RunSpec:
    if spec.agent is None and spec.model is None and None not in agents:  # there is no default to look for
        spec = replace(spec, agent=agent_name(agents[0] or ""))
    try:
        chosen = await asking.with_defaults(replace(spec, prompts=["TASK", *spec.prompts], may_change=[]), config)
    except TideoverError as error:
        raise TideoverError(str(error).replace("tideover run TASK", "tideover batch FILE")) from None
    return replace(chosen, prompts=spec.prompts, may_change=spec.may_change)


async def _base_of(spec: RunSpec, branch: str | None) -> str:
    git = Git(Path(spec.directory or ""))
    try:
        await worktree.main_checkout(git.folder)
        if branch is not None:
            await branches.require_new(git, branch)
        if base := await git.commit_of(spec.base or "HEAD"):
            return base
        raise GitError(f"there is no commit {spec.base}" if spec.base else "the repository has no commit to start from")
    except GitError as error:
        raise TideoverError(f"a batch works on git branches, and cannot in {git.folder}: {error}") from None


async def _vet(batch: BatchState, config: Config, listener: ProgressListener) -> None:
    """What would fail a later task at night shows now. The first task's own start shows the rest."""
    specs = {number: spec_for(batch, number) for number in batch.tasks}
    directory, first = Path(batch.plan.spec.directory or ""), next(iter(specs.values()))
    checks: set[str | None] = {None}
    agents = {first.agent}
    for number, spec in specs.items():
        try:
            if spec.until not in checks and spec.setup is None:
                await check.vet(spec.until or "", directory, os.environ)
            if spec.agent not in agents:
                name = spec.agents[0]
                await AGENTS[name].driver.find(listener.say)
                words, shared = [name, *spec.arguments], spec.proxy is not None
                routes = await plan_routes(
                    words,
                    agent=spec.agent,
                    directory=directory,
                    config=config,
                    provider=spec.provider,
                    model=spec.model,
                    shared_proxy=shared,
                    driven=True,
                )
                await routes.ready()
        except TideoverError as error:
            raise TideoverError(f"task {number} (line {batch.plan.tasks[number].line}): {error}") from None
        checks.add(spec.until)
        agents.add(spec.agent)
