"""``tideover resume``: one run by its id, one from an ``--output`` folder, or all that were lost."""

import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tideover.cli import options
from tideover.cli.looping import attend, unattended_progress, with_signals
from tideover.cli.prompts import read_prompt
from tideover.errors import TideoverError

if TYPE_CHECKING:
    from tideover.records import RunSummary
    from tideover.report.progress import Progress
    from tideover.run.stop_signal import StopSignal


def resume(
    context: typer.Context,
    run_id: Annotated[str | None, Argument(metavar="[RUN]", help="The run's id, or its first characters.")] = None,
    text: Annotated[
        str | None, Argument(help="A new instruction, or - for standard input. With one, a completed run goes on too.")
    ] = None,
    lost: Annotated[bool, Option("--lost", help="Go on with each lost run whose deadline is still ahead.")] = False,
    source: Annotated[Path | None, Option("--from", metavar="DIR", help="Go on from this --output folder.")] = None,
    directory: Annotated[
        Path | None, Option("-C", "--directory", metavar="DIR", help="With --from, the clone.")
    ] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help="Have this agent take over.")] = None,
    until: options.Until = None,
    may_change: options.MayChange = None,
    setup: Annotated[str | None, Option(metavar="COMMAND", help="In place of a set-up that failed.")] = None,
    deadline: options.Deadline = None,
    lease: options.Lease = None,
    detach: options.Detach = False,
    allow_write: options.AllowWrite = None,
    extra_usage: options.ExtraUsage = False,
    max_turns: options.MaxTurns = None,
    max_cost: options.MaxCost = None,
    output: options.Output = None,
    on_end: options.OnEnd = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Go on with a run, on the same session and under a new lease.

    The lease is as long as the last, unless given. Caps count the whole run.

    \b
    Example:
      tideover resume 3fa9 "now add a test for it" --lease 30m
    """
    from tideover.batch.start import resume_any
    from tideover.budgets import parse_duration
    from tideover.config import absolute, chosen_file
    from tideover.lease_messages import LeaseRequest
    from tideover.run import asking, folders, moving
    from tideover.run import resume as resuming
    from tideover.run.store import Store

    if lost:
        if any(
            value not in (None, False, ()) for name, value in context.params.items() if name not in ("lost", "detach")
        ):
            raise TideoverError("--lost goes on with runs as they were, so it takes no run and no option but --detach")
        with unattended_progress(detach) as progress:
            raise typer.Exit(with_signals(partial(_resume_lost, progress=progress)))
    if source is not None:  # the folder names the run, so the one argument is the instruction
        run_id, text = None, run_id if text is None else text
    elif run_id is None:
        raise TideoverError("give the id of a run, --lost or --from DIR; `tideover runs` lists the runs")
    elif directory is not None:
        raise TideoverError("-C is for --from; a run on this machine goes on in its own folder")

    seconds = None if lease is None else parse_duration(lease, "--lease")
    request = LeaseRequest(lease_seconds=seconds, max_turns=max_turns, max_cost=max_cost)
    ends_at = asking.deadline_of(deadline, lease)
    file = options.config_file(context, config)
    given = {
        "until": until,
        "setup": setup,
        "may_change": may_change or None,
        "allow_write": asking.existing(allow_write) if allow_write else None,
        "extra_usage": extra_usage or None,
        "output": output and str(absolute(output)),
        "on_end": on_end,
        "config": file and chosen_file(file),
    }
    if run_id is not None:
        go_on = partial(resume_any, Store.load(folders.find(run_id)))
    else:
        go_on = partial(moving.resume_from, absolute(source or ""), absolute(directory or ""))
    amendments = resuming.Amendments(
        instruction=None if text is None else read_prompt(text),
        agent=agent,
        options={name: value for name, value in given.items() if value is not None},
    )
    attend(partial(go_on, amendments, request, ends_at=ends_at), as_json=as_json, detach=detach)


async def _resume_lost(stop_signal: "StopSignal", progress: "Progress") -> int:
    """They go on side by side. Return the worst of their exit statuses."""
    import asyncio

    from tideover.batch.start import resume_any
    from tideover.lease_messages import LeaseRequest
    from tideover.ledger import history
    from tideover.ledger.database import open_ledger
    from tideover.records import status_of
    from tideover.report.progress import Progress
    from tideover.run import resume as resuming
    from tideover.run.stop_signal import StoppedError
    from tideover.run.store import Store
    from tideover.verdicts import WRONG_USAGE, Outcome, exit_status

    async def go_on(run: "RunSummary", listener: "Progress") -> int:
        own, ends_at = stop_signal.for_one_run(), run.started_at + run.lease_seconds
        try:
            amendments = resuming.Amendments(by_user=False)
            record = await resume_any(Store.load(run.id), amendments, LeaseRequest(), own, listener, ends_at=ends_at)
        except StoppedError:
            return exit_status(Outcome.STOPPED, own.signal)
        except TideoverError as error:
            progress.warn(f"tideover: run {run.id} cannot go on: {error}")
            return WRONG_USAGE
        listener.answer(record)
        return status_of(record)

    async def in_the_background(run: "RunSummary") -> int:
        with Progress() as listener:
            return await go_on(run, listener)

    with stop_signal.cancelling():
        async with open_ledger() as ledger:
            await asyncio.sleep(await ledger.read(history.undecided_for, time.time()))
            found = [run for run in await ledger.read(history.resumable, time.time()) if run.kind != "exec"]
    if not found:
        progress.say("No lost run has time left.")
        return 0
    return max(await asyncio.gather(go_on(found[0], progress), *map(in_the_background, found[1:])))
