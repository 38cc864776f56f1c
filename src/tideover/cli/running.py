"""The commands that run an agent."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Argument, Option

from tideover.cli import options
from tideover.cli.looping import run_loop
from tideover.cli.prompts import AGENT_ARGUMENTS, read_prompt

if TYPE_CHECKING:
    from tideover.config import Config
    from tideover.records import LeaseRequest, RunRecord
    from tideover.run.job import AgentJob
    from tideover.run.stop_signal import StopSignal

T = TypeVar("T")
_AGENTS = "pi, claude, codex, opencode or gemini"


def run(
    context: typer.Context,
    prompt: Annotated[str | None, Argument(help="The task. If it is - or missing, standard input is read.")] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help=f"{_AGENTS}. The first is the default.")] = None,
    model: Annotated[
        str | None,
        Option("-m", "--model", metavar="MODEL", help="PROVIDER/MODEL, or with --agent a model of its own set-up."),
    ] = None,
    until: Annotated[str | None, Option(metavar="COMMAND", help="Keep the agent working until this passes.")] = None,
    directory: options.Directory = Path(),
    worktree: options.Worktree = False,
    thinking: Annotated[str | None, Option(metavar="LEVEL", help="From off, through low and high, to max.")] = None,
    follow_up: Annotated[list[str] | None, Option(metavar="TEXT", help="A further prompt. Repeatable.")] = None,
    output: options.Output = None,
    on_end: options.OnEnd = None,
    as_json: options.AsJson = False,
    lease: options.Lease = None,
    max_turns: options.MaxTurns = None,
    max_cost: options.MaxCost = None,
    delivery: options.Delivery = None,
    fallbacks: options.Fallbacks = None,
    proxy: options.ProxyUrl = None,
    config: options.ConfigFile = None,
) -> None:
    """Run a coding agent on a task, under a lease.

    Arguments after -- go to the agent.

    \b
    Example:
      tideover run "fix the failing test" --agent claude --until "make test" --lease 8h
    """
    from tideover.agents.registry import driver_for
    from tideover.config import absolute, chosen_file, load
    from tideover.run.asking import make_request
    from tideover.run.job import AgentJob

    settings = load(options.config_file(context, config))
    request = make_request(
        settings, lease=lease, max_turns=max_turns, max_cost=max_cost, delivery=delivery, fallbacks=fallbacks
    )
    driver_for(agent)  # an unknown name is refused before we wait for a prompt on standard input
    job = AgentJob(
        agent=agent,
        prompts=[read_prompt(prompt), *(follow_up or [])],
        model=model,
        until=until,
        directory=str(absolute(directory)),
        worktree=worktree,
        thinking=thinking and thinking.strip().lower(),
        arguments=context.meta[AGENT_ARGUMENTS],
        output=str(absolute(output)) if output else None,
        on_end=on_end,
        proxy=proxy,
        config=chosen_file(options.config_file(context, config)),
    )
    _run_agent(job, request, settings, as_json)


def resume(
    context: typer.Context,
    run_id: Annotated[str, Argument(metavar="RUN", help="The run's id, or its first characters.")],
    text: Annotated[
        str | None, Argument(help="A new instruction, or - for standard input. With one, a completed run goes on too.")
    ] = None,
    lease: options.Lease = None,
    max_turns: options.MaxTurns = None,
    max_cost: options.MaxCost = None,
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
    from tideover.budgets import parse_duration
    from tideover.config import chosen_file, load
    from tideover.records import LeaseRequest
    from tideover.run import job as jobs

    seconds = None if lease is None else parse_duration(lease, "--lease")
    whole_id, job = jobs.load(run_id)
    instruction = None if text is None else read_prompt(text)
    request = LeaseRequest(
        resume=whole_id,
        resume_completed=instruction is not None,
        lease_seconds=seconds,
        max_turns=max_turns,
        max_cost=max_cost,
    )
    if given := options.config_file(context, config):
        job.config = chosen_file(given)
    if on_end is not None:
        job.on_end = on_end
    _run_agent(job, request, load(job.config), as_json, instruction)


def execute(
    context: typer.Context,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The agent, or any other command.")],
    provider: options.Provider = None,
    agent: Annotated[
        str | None, Option(metavar="NAME", help=f"{_AGENTS}, or none. By default, the command's name.")
    ] = None,
    directory: options.Directory = Path(),
    worktree: options.Worktree = False,
    title: Annotated[str, Option(metavar="TEXT", help="What to call the run. By default, the command's name.")] = "",
    output: options.Output = None,
    on_end: options.OnEnd = None,
    lease: options.Lease = None,
    max_turns: options.MaxTurns = None,
    max_cost: options.MaxCost = None,
    delivery: options.Delivery = None,
    fallbacks: options.Fallbacks = None,
    proxy: options.ProxyUrl = None,
    config: options.ConfigFile = None,
) -> None:
    """Run your own agent, or any command, behind the proxy.

    \b
    Example:
      tideover exec --lease 2h -- claude -p "fix the typo" --permission-mode acceptEdits
    """
    from tideover.config import absolute, chosen_file, load
    from tideover.report.progress import ExecProgress
    from tideover.report.stderr import writer
    from tideover.run import exec as harness
    from tideover.run.asking import make_request
    from tideover.run.job import Job

    settings = load(options.config_file(context, config))
    request = make_request(
        settings, lease=lease, max_turns=max_turns, max_cost=max_cost, delivery=delivery, fallbacks=fallbacks
    )
    request.provider, request.title = provider, title.strip()
    job = Job(
        directory=str(absolute(directory)),
        worktree=worktree,
        output=str(absolute(output)) if output else None,
        on_end=on_end,
        proxy=proxy,
        config=chosen_file(options.config_file(context, config)),
    )
    with ExecProgress() as progress:
        status, _ = _with_signals(lambda stop_signal: harness.execute(command, agent, job, request, settings, stop_signal, progress))
    # All is written and closed. Taking the interpreter apart would add a twentieth to a short command's time.
    writer().drain()
    os._exit(status)


def demo() -> None:
    """Watch plain pi die of stream faults, and then finish under tideover.

    It needs no key or config. The model is scripted.

    \b
    Example:
      tideover demo
    """
    from tideover.demo import demo as play
    from tideover.report.progress import Progress
    from tideover.verdicts import exit_status

    with Progress() as progress:
        result, stop_signal = _with_signals(lambda stop_signal: play(progress, stop_signal))
        progress.say(f"The test {'passes' if result.fixed else 'still fails'}. pi's answer:")
    _print_answer(result.record)
    progress.say(f"\nFor the details: tideover show {result.record.id[:8]}")
    raise typer.Exit(exit_status(result.record.outcome, stop_signal.signal) or int(not result.fixed))


def _run_agent(
    job: "AgentJob", request: "LeaseRequest", config: "Config", as_json: bool, instruction: str | None = None
) -> None:
    from tideover.report.progress import Progress
    from tideover.run.agent_run import run_agent
    from tideover.verdicts import exit_status

    with Progress() as progress:
        record, stop_signal = _with_signals(
            lambda stop_signal: run_agent(job, request, config, stop_signal, progress, instruction=instruction)
        )
    if as_json:
        options.print_json(record)
    else:
        _print_answer(record)
    raise typer.Exit(exit_status(record.outcome, stop_signal.signal))


def _with_signals(work: Callable[["StopSignal"], Awaitable[T]]) -> tuple[T, "StopSignal"]:
    """Do the work on an event loop, where a signal asks it to stop."""
    from tideover.run.stop_signal import StoppedError, StopSignal
    from tideover.verdicts import Outcome, exit_status

    stop_signal = StopSignal()

    async def main() -> T:
        with stop_signal.on_signals():
            return await work(stop_signal)

    try:
        return run_loop(main()), stop_signal
    except StoppedError:
        raise typer.Exit(exit_status(Outcome.STOPPED, stop_signal.signal)) from None


def _print_answer(record: "RunRecord") -> None:
    from tideover.report.stderr import print_result
    from tideover.report.words import safe

    if record.answer:
        print_result(safe(record.answer) if os.isatty(1) else record.answer)
