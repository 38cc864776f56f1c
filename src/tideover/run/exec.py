"""``tideover exec``: any command under a lease, in the manner of timeout(1)."""

import asyncio
import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

from tideover.agents.plan import plan_routes
from tideover.budgets import LAST_BOOKING, SECOND, SYNC, format_duration, format_instant
from tideover.config import Config
from tideover.deadline import race
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest, LeaseStatus, Report
from tideover.ledger.leases import SPENT
from tideover.process.supervised import SupervisedProcess
from tideover.records import Ending, Stop, status_of
from tideover.run import notices, terminal
from tideover.run.asking import with_routes
from tideover.run.diagnosis import blamed
from tideover.run.lease_client import LeaseClient
from tideover.run.lifecycle import Run, new_run, printable
from tideover.run.listener import ProgressListener
from tideover.run.spec import RunSpec
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store
from tideover.verdicts import Cause, Outcome, exit_status

AFTER_A_CAP = 10 * SECOND
"""For so long a command may go on making calls that a cap refuses."""
_INTERRUPTED = 128 + signal.SIGINT
_NOT_ROUTED = (
    "warning: no call reached the proxy, so the command was probably not routed through it. "
    "It must read its SDK's variable for the address, such as OPENAI_BASE_URL, or be named with --agent."
)


async def execute(
    command: list[str],
    agent: str | None,
    spec: RunSpec,
    request: LeaseRequest,
    config: Config,
    stop_signal: StopSignal,
    listener: ProgressListener,
) -> int:
    """Return the status to exit with. Raises ``TideoverError`` or ``StoppedError`` only before the command starts."""
    async with new_run(Store.new(spec), config, stop_signal, listener) as run:
        with stop_signal.cancelling():
            await run.connect()
            await run.prepare()
            _require_program(command[0], run)
            plan = await plan_routes(
                command,
                agent=agent,
                directory=run.directory,
                config=config,
                provider=request.provider,
                shared_proxy=spec.proxy is not None,
                origin=Path(spec.directory) if spec.in_worktree and spec.directory else None,
            )
            if plan.direct and (request.max_turns is not None or request.max_cost is not None):
                plan.refuse_caps()
            request = with_routes(request, plan)
            run.add_secrets(plan.secrets)
            request.kind = "exec"
            request.title = printable(request.title or Path(command[0]).name)  # the arguments may hold secrets
            if plan.interactive and request.delivery is None:
                request.delivery = "live"
            await run.open(request)
            launcher = await plan.connect(run.connection.url, run.lease.grant, run.scratch)
            ends_at = format_instant(time.time() + run.lease.deadline.left())
            launch = launcher.start(notice=notices.session_ends(ends_at) if plan.interactive else None)
        listener.say(launcher.line)
        for warning in plan.warnings:
            listener.warn(warning)
        if plan.interactive:
            listener.say(
                f"The lease ends at {ends_at}, in {format_duration(run.lease.seconds)}. "
                f"For more time: tideover extend {run.lease.grant.id} 1h"
            )
        listener.flush()
        # The terminal is ours again only when the command's last process has gone, which is during the closing.
        with contextlib.ExitStack() as screen:
            screen.enter_context(terminal.lent(stop_signal))
            if plan.interactive:
                screen.enter_context(listener.paused())
            process = await run.start(launch.command, launch.env, piped=False)
            lent = screen.pop_all()

        async def end_command(ending: Ending) -> None:
            with lent:
                status = await process.end(stop_signal.signal or signal.SIGTERM)
            ending.exit_status = exit_status(ending.outcome, stop_signal.signal, status)

        run.end_work = end_command
        run.ending = await _ending(process, run, watches_screen=not plan.interactive)
        if run.ending.outcome is Outcome.LEASE_SPENT and plan.agent is not None and not plan.interactive:
            run.ending.notes.append(
                f"With `tideover run --agent {plan.agent}`, the agent is warned before the deadline, "
                "writes up its work, and can be resumed."
            )
    record = run.record
    unseen = run.lease.status.calls or record.attempts or any(route.mode == "direct" for route in record.routes)
    if record.outcome in (Outcome.COMPLETED, Outcome.FAILED) and not unseen:
        listener.warn(_NOT_ROUTED)
    return status_of(record)


def _require_program(program: str, run: Run) -> None:
    if shutil.which(run.directory / program if os.sep in program else program) is None:
        in_worktree = os.sep in program and run.workspace.branch is not None
        hint = "; a worktree has only the files that are committed" if in_worktree else ""
        raise TideoverError(f"cannot run {program}: it is not an executable file, nor on PATH{hint}")


async def _ending(process: SupervisedProcess, run: Run, *, watches_screen: bool) -> Ending:
    lease, stop_signal = run.lease, run.stop_signal
    interruptions = [
        stop_signal.wait(),
        lease.until_loop_end(),
        _keeps_calling_after_a_cap(lease),
        _take_checkpoints(run),
    ]
    if watches_screen:
        interruptions.append(terminal.stay_off_the_screen(run.listener))
    status = await race(process.process.wait(), *interruptions)
    # A command that has failed by now may have been ended by its reaper, while we were suspended or asleep.
    if status is None or (status and (stop_signal.reason or lease.deadline.left() <= 0)):
        stop = stop_signal.reason or lease.cap_reached or SPENT
        await lease.book(stop)
        return Ending.of(blamed(stop, lease.status.attempts))
    await lease.tell(Report(), LAST_BOOKING)
    if status == 0:  # some agents exit so after any error
        trouble = lease.cap_reached or await _every_call_failed(lease)
        return Ending(outcome=Outcome.COMPLETED) if trouble is None else Ending.of(trouble)
    if status == _INTERRUPTED:
        return Ending.of(Stop(Outcome.STOPPED, Cause.STOPPED, "The command was interrupted."))
    failed = Stop(Outcome.FAILED, Cause.AGENT_FAILED, f"The command exited with status {status}.")
    return Ending.of(stop_signal.reason or lease.status.refusal or failed)


async def _take_checkpoints(run: Run) -> None:
    while True:
        await asyncio.sleep(run.config.budgets.checkpoint_every)
        await run.checkpoint("timer")


async def _keeps_calling_after_a_cap(lease: LeaseClient) -> None:
    """Return if calls are still being refused well after the cap was reached. A command that makes none may go on."""
    while lease.cap_reached is None:
        await asyncio.sleep(SYNC)
    await asyncio.sleep(min(AFTER_A_CAP, lease.seconds / 4))
    refused = lease.status.refused_calls
    while lease.status.refused_calls == refused:
        await asyncio.sleep(SYNC)


async def _every_call_failed(lease: LeaseClient) -> Stop | None:
    """A command that got no answer at all has not done its work, whatever its exit status."""
    if lease.answered or not lease.status.calls:
        return None
    # The latest calls may not be in the ledger yet.
    status = await lease.status_when(lambda status: lease.answered or _all_given_up(status))
    if lease.answered or not _all_given_up(status):
        return None
    last = status.attempts[-1]
    return Stop(Outcome.FAILED, last.cause or Cause.REJECTED, "The command exited with 0, but no call was answered.")


def _all_given_up(status: LeaseStatus) -> bool:
    return (
        bool(status.attempts) and status.attempts[-1].turn >= status.calls and status.attempts[-1].gave_up is not None
    )
