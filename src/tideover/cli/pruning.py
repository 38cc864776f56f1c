"""The command that removes old runs."""

import math
import time
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tideover.budgets import parse_duration
from tideover.cli.looping import with_ledger

if TYPE_CHECKING:
    from tideover.ledger.database import Database

_TITLE_LENGTH = 40


def prune(
    older_than: Annotated[str, Option(metavar="DURATION", help="How long ago a run must have ended, such as 30d.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be removed, and remove nothing.")] = False,
) -> None:
    """Remove ended runs for good, with their sessions, snapshots and worktrees.

    Running runs, branches, and worktrees with uncommitted changes are never touched.

    \b
    Example:
      tideover prune --older-than 30d --dry-run
    """
    from tideover.report import terminal
    from tideover.report.words import brief, counted, one_line
    from tideover.run import pruning

    now = time.time()
    before = now - parse_duration(older_than, "--older-than", longest=math.inf)
    verb = "Would remove" if dry_run else "Removed"

    async def work(ledger: "Database") -> tuple[int, bool]:
        removed, failed = 0, False
        async for each in pruning.prune(ledger, now, before, dry_run):
            title = brief(each.run.title, _TITLE_LENGTH)
            name = f"{each.run.id} ({each.run.outcome}{': ' if title else ''}{title})"
            if isinstance(each, pruning.Kept):
                terminal.print_line(f"Kept {name}: {one_line(each.reason)}.")
                continue
            removed, failed = removed + 1, failed or each.problem is not None
            problem = f" The rest could not be removed: {one_line(each.problem)}." if each.problem else ""
            terminal.print_line(f"{verb} {name}: {', '.join(each.parts)}.{problem}")
        return removed, failed

    removed, failed = with_ledger(work)
    terminal.print_line(f"{verb} {counted(removed, 'run')} that ended over {one_line(older_than)} ago.")
    raise typer.Exit(int(failed))
