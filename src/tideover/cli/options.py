"""The options that several commands share."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="The config file.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Lease = Annotated[str | None, Option("--lease", metavar="DURATION", help="The time allowed, such as 90s or 1h30m.")]
MaxTurns = Annotated[int | None, Option("--max-turns", metavar="N", help="Stop after this many model calls.")]
MaxCost = Annotated[float | None, Option("--max-cost", metavar="USD", help="Stop once this much is spent.")]
Delivery = Annotated[
    str | None,
    Option(
        "--delivery",
        metavar="hold|live",
        help="Release each turn when whole, or as it comes. Interactive agents get live.",
    ),
]
Fallbacks = Annotated[
    list[str] | None,
    Option("--fallback", metavar="PROVIDER/MODEL", help="A model to try when a turn keeps failing. Repeatable."),
]
Provider = Annotated[
    str | None,
    Option("--provider", metavar="NAME", help="The provider that calls go to, or own for the agent's set-up."),
]
ProxyUrl = Annotated[str | None, Option("--proxy", metavar="URL", help="Use a shared `tideover serve`.")]
Directory = Annotated[Path, Option("-C", "--directory", metavar="DIR", help="The folder to work in.")]
Output = Annotated[Path | None, Option("--output", metavar="DIR", help="Write the record, answer and patch here.")]
Worktree = Annotated[bool, Option("--worktree", help="Work in a new git worktree, and commit to a branch of its own.")]
OnEnd = Annotated[
    str | None, Option("--on-end", metavar="COMMAND", help="Run this when the run ends, with the record as its input.")
]

Deadline = Annotated[
    str | None,
    Option("--deadline", metavar="TIME", help="In place of --lease: the next 07:00 or 7am, or a date and time."),
]
Detach = Annotated[bool, Option("--detach", help="Go on in the background, and print the run's id.")]
AGENTS = "claude, codex, opencode, gemini or pi"
Agent = Annotated[
    str | None, Option("--agent", metavar="NAME", help=f"{AGENTS}. By default, the one that is logged in.")
]
Model = Annotated[
    str | None,
    Option("-m", "--model", metavar="MODEL", help="PROVIDER/MODEL, or with --agent a model of its own set-up."),
]
Thinking = Annotated[str | None, Option("--thinking", metavar="LEVEL", help="From off, through low and high, to max.")]
Until = Annotated[str | None, Option("--until", metavar="COMMAND", help="The check: work goes on until this passes.")]
FallbackAgents = Annotated[
    list[str] | None,
    Option("--fallback-agent", metavar="NAME", help="Who takes over if the agent cannot go on. Repeatable."),
]
ExtraUsage = Annotated[bool, Option("--extra-usage", help="Let a subscription go on at paid rates past its limit.")]
AllowWrite = Annotated[
    list[str] | None,
    Option("--allow-write", metavar="PATH", help="One more place that the agent may change; / for all. Repeatable."),
]
MayChange = Annotated[
    list[str] | None,
    Option("--may-change", metavar="GLOB", help="Files of the check that the task is meant to change. Repeatable."),
]
SetUp = Annotated[str | None, Option("--setup", metavar="COMMAND", help="Run this first, in a new worktree.")]
Base = Annotated[str | None, Option("--base", metavar="REF", help="Work in a new worktree that starts here.")]
Branch = Annotated[str | None, Option("--branch", metavar="NAME", help="Work in a new worktree, on this new branch.")]


def config_file(context: typer.Context, given: Path | None) -> Path | None:
    """``--config`` may stand before the command's name or after it."""
    before: Path | None = context.obj
    return given or before


def print_json(value: object) -> None:
    import msgspec

    from tideover.report.stderr import print_result

    # ASCII only, so that no control character reaches a terminal.
    print_result(msgspec.json.format(json.dumps(msgspec.to_builtins(value))))
