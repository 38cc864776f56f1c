"""``tideover batch``."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tideover.cli import options
from tideover.cli.looping import attend
from tideover.cli.prompts import PromptCommand
from tideover.cli.running import asked
from tideover.errors import TideoverError

_MAX_JOBS = 64


class BatchCommand(PromptCommand):
    def arguments(self, ctx: Any, before: list[str], after: list[str]) -> list[str]:
        if len(before) > 1 and not ctx.resilient_parsing:
            raise TideoverError("a batch takes one task file; put all the tasks in it")
        return super().arguments(ctx, before, after)


def batch(
    context: typer.Context,
    file: Annotated[Path, Argument(metavar="FILE", help="Markdown: a ## heading or a list item for each task.")],
    separate: Annotated[bool, Option("--separate", help="Start every task from the same commit.")] = False,
    jobs: Annotated[int, Option(metavar="N", min=1, max=_MAX_JOBS, help="Work on N separate tasks at once.")] = 1,
    only: Annotated[int | None, Option(metavar="N", help="Do only this task, counted from 1.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the tasks as they were read, and start nothing.")] = False,
    until: options.Until = None,
    deadline: options.Deadline = None,
    lease: options.Lease = None,
    detach: options.Detach = False,
    agent: options.Agent = None,
    fallback_agents: options.FallbackAgents = None,
    model: options.Model = None,
    thinking: options.Thinking = None,
    follow_up: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A further prompt for each task. Repeatable.")
    ] = None,
    directory: options.Directory = Path(),
    worktree: Annotated[bool, Option("--worktree", hidden=True)] = False,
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
    """Work through a list of tasks under one deadline, onto one branch.

    A line `until: COMMAND` or `agent: NAME` in a task replaces that option for it. Caps count the whole batch.

    \b
    Example:
      tideover batch tonight.md --until "make test" --deadline 07:00
    """
    from msgspec.structs import replace

    from tideover.agents.registry import AGENTS
    from tideover.batch import task_file
    from tideover.batch.start import run_batch
    from tideover.report import terminal, words
    from tideover.run.asking import deadline_of

    spec, request, settings = asked(context)
    ends_at, read = deadline_of(deadline, lease), task_file.read(file.expanduser(), list(AGENTS))
    if only is not None and not 1 <= only <= len(read.tasks):
        raise TideoverError(f"--only counts from 1, and {file} has {words.counted(len(read.tasks), 'task')}")
    if not dry_run:
        start = partial(run_batch, read, replace(spec, prompts=follow_up or []), request, settings)
        attend(partial(start, separate=separate, jobs=jobs, only=only, ends_at=ends_at), as_json=as_json, detach=detach)
        return

    listed = [
        {"number": number, "title": task.title, "until": task.until or until, "agent": task.agent or spec.agent}
        for number, task in enumerate(read.tasks, 1)
        if only in (None, number)
    ]
    if as_json:
        options.print_json(listed)
        return
    lines = [f"For every task: {words.brief(read.preamble)}"] if read.preamble else []
    for task in listed:
        lines.append(f"{task['number']}. {task['title']}")
        lines += [f"   {name}: {task[name]}" for name in ("until", "agent") if task[name]]
    terminal.print_line(words.safe("\n".join(lines)))
