"""The command that removes runs."""

import math
import time
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tideover.budgets import parse_duration
from tideover.cli.looping import with_ledger
from tideover.errors import TideoverError

if TYPE_CHECKING:
    from tideover.ledger.database import Database

_TITLE_LENGTH = 40


def prune(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Ids or their starts, to remove now.")] = None,
    older_than: Annotated[
        str | None, Option(metavar="DURATION", help="Remove all that ended this long ago, such as 30d.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Also delete what only the named runs' worktrees have.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be removed, and remove nothing.")] = False,
) -> None:
    """Remove ended runs for good, with their sessions, checkpoints and worktrees.

    Running runs and branches are never touched. A run stays if its worktree has files that may exist nowhere else.

    \b
    Example:
      tideover prune --older-than 30d --dry-run
      tideover prune 3fa9
    """
    from tideover.report import terminal
    from tideover.report.words import brief, counted, one_line
    from tideover.run import pruning

    if bool(runs) == (older_than is not None):
        raise TideoverError("give either the ids of runs, or --older-than with a duration such as 30d")
    if force and not runs:
        raise TideoverError("--force deletes files that may exist nowhere else, so name each run that it is for")
    now = time.time()
    before = math.inf if older_than is None else now - parse_duration(older_than, "--older-than", longest=math.inf)
    verb = "Would remove" if dry_run else "Removed"

    async def work(ledger: "Database") -> tuple[int, bool]:
        removed, failed = 0, False
        async for each in pruning.prune(ledger, now, before, runs or (), dry_run=dry_run, force=force):
            title = brief(each.run.title, _TITLE_LENGTH)
            name = f"{each.run.id} ({each.run.outcome}{': ' if title else ''}{title})"
            if isinstance(each, pruning.Kept):
                terminal.print_line(f"Kept {name}: {one_line(each.reason)}.")
                failed |= bool(runs)
                continue
            removed, failed = removed + 1, failed or each.problem is not None
            problem = f" The rest could not be removed: {one_line(each.problem)}." if each.problem else ""
            terminal.print_line(f"{verb} {name}: {', '.join(each.parts)}.{problem}")
        return removed, failed

    removed, failed = with_ledger(work)
    if older_than is not None:
        terminal.print_line(f"{verb} {counted(removed, 'run')} that ended over {one_line(older_than)} ago.")
    raise typer.Exit(int(failed))
