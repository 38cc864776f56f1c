"""The commands that start a run."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from tideover.cli import options
from tideover.cli.looping import attend, with_signals
from tideover.cli.prompts import AGENT_ARGUMENTS, read_prompt

if TYPE_CHECKING:
    from tideover.config import Config
    from tideover.lease_messages import LeaseRequest
    from tideover.run.spec import RunSpec

_LEASE_OPTIONS = ("lease", "max_turns", "max_cost", "delivery", "fallbacks")
_PLAIN_OPTIONS = ("model", "until", "worktree", "setup", "base", "branch", "extra_usage", "on_end", "proxy")
_LISTED_OPTIONS = ("fallback_agents", "allow_write", "may_change")


def run(
    context: typer.Context,
    prompt: Annotated[str | None, Argument(help="The task. If it is - or missing, standard input is read.")] = None,
    until: options.Until = None,
    deadline: options.Deadline = None,
    lease: options.Lease = None,
    detach: options.Detach = False,
    agent: options.Agent = None,
    fallback_agents: options.FallbackAgents = None,
    model: options.Model = None,
    thinking: options.Thinking = None,
    follow_up: Annotated[list[str] | None, Option(metavar="TEXT", help="A further prompt. Repeatable.")] = None,
    directory: options.Directory = Path(),
    worktree: options.Worktree = False,
    setup: options.SetUp = None,
    base: options.Base = None,
    branch: options.Branch = None,
    allow_write: options.AllowWrite = None,
    may_change: options.MayChange = None,
    extra_usage: options.ExtraUsage = False,
    max_turns: options.MaxTurns = None,
    max_cost: options.MaxCost = None,
    output: options.Output = None,
    on_end: options.OnEnd = None,
    as_json: options.AsJson = False,
    delivery: options.Delivery = None,
    fallbacks: options.Fallbacks = None,
    proxy: options.ProxyUrl = None,
    config: options.ConfigFile = None,
) -> None:
    """Hand a task to a coding agent, and leave it alone.

    Arguments after -- go to the agent.

    \b
    Example:
      tideover run "fix the failing test" --until "make test" --deadline 07:00
    """
    from msgspec.structs import replace

    from tideover.run.agent_run import run_agent
    from tideover.run.asking import deadline_of
    from tideover.run.store import Store

    spec, request, settings = asked(context)  # a mistake is refused before we wait for a prompt on standard input
    ends_at = deadline_of(deadline, lease)
    store = Store.new(replace(spec, prompts=[read_prompt(prompt), *(follow_up or [])]))
    attend(
        lambda stop_signal, progress: run_agent(store, request, settings, stop_signal, progress, ends_at=ends_at),
        as_json=as_json,
        detach=detach,
    )


def asked(context: typer.Context) -> tuple["RunSpec", "LeaseRequest", "Config"]:
    """Read the options of ``run``, by their names in its signature. The spec has no prompts yet."""
    from tideover.agents.registry import agent_name
    from tideover.config import absolute, chosen_file, load
    from tideover.run.asking import make_request
    from tideover.run.spec import RunSpec

    given: dict[str, Any] = context.params
    file = options.config_file(context, given["config"])
    settings = load(file)
    request = make_request(settings, **{name: given[name] for name in _LEASE_OPTIONS})
    lists: dict[str, Any] = {name: list(given[name] or ()) for name in _LISTED_OPTIONS}
    spec = RunSpec(
        **{name: given[name] for name in _PLAIN_OPTIONS},
        **lists,
        agent=None if given["agent"] is None else agent_name(given["agent"]),
        directory=str(absolute(given["directory"])),
        thinking=given["thinking"] and given["thinking"].strip().lower(),
        arguments=context.meta[AGENT_ARGUMENTS],
        output=given["output"] and str(absolute(given["output"])),
        config=chosen_file(file),
    )
    return spec, request, settings


def execute(
    context: typer.Context,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The agent, or any other command.")],
    provider: options.Provider = None,
    agent: Annotated[
        str | None, Option(metavar="NAME", help=f"{options.AGENTS}, or none. By default, the command's name.")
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
    from tideover.run import exec as run_command
    from tideover.run.asking import make_request
    from tideover.run.spec import RunSpec

    settings = load(options.config_file(context, config))
    request = make_request(
        settings, lease=lease, max_turns=max_turns, max_cost=max_cost, delivery=delivery, fallbacks=fallbacks
    )
    request.provider, request.title = provider, title.strip()
    spec = RunSpec(
        directory=str(absolute(directory)),
        worktree=worktree,
        output=str(absolute(output)) if output else None,
        on_end=on_end,
        proxy=proxy,
        config=chosen_file(options.config_file(context, config)),
    )
    with ExecProgress() as progress:
        status = with_signals(lambda stop: run_command.execute(command, agent, spec, request, settings, stop, progress))
    # All is written and closed. Taking the interpreter apart would add 25 ms to the 550 ms of `exec -- true`.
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

    with Progress() as progress:
        went_well = with_signals(lambda stop_signal: play(progress, stop_signal))
    raise typer.Exit(int(not went_well))
