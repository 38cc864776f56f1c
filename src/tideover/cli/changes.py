"""The commands that show and take back what a run changed."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from tideover.cli.looping import run_loop, with_ledger
from tideover.errors import TideoverError

if TYPE_CHECKING:
    from tideover.workspace.undo import Undo
    from tideover.workspace.workspace import Workspace

T = TypeVar("T")


def diff(
    run_id: Annotated[str | None, Argument(metavar="[RUN]", help="An id or its start. By default, the latest.")] = None,
    stat: Annotated[bool, Option("--stat", help="List the files, with counts of lines.")] = False,
    at: Annotated[int | None, Option(metavar="N", help="Stop at this checkpoint.")] = None,
) -> None:
    """Show what a run changed, without your own edits.

    \b
    Example:
      tideover diff 3fa9 --stat
    """
    from tideover.report import terminal, words

    if run_id is None:
        from tideover.ledger import leases

        run_id = with_ledger(lambda ledger: ledger.read(leases.by_prefix, None, Path(os.curdir))).id
    workspace = _workspace_of(run_id)
    output = _done(workspace.show("--stat" if stat else "--patch", at=at), "show the changes", workspace)
    if not output:
        print(
            f"Run {workspace.place.run_id} changed nothing{'' if at is None else f' up to checkpoint {at}'}.",
            file=sys.stderr,
        )
    elif sys.stdout.isatty():
        terminal.print_line(words.safe(output.decode(errors="backslashreplace").replace("\r", "^M")), end="")
    else:
        assert isinstance(sys.stdout, io.TextIOWrapper)
        sys.stdout.reconfigure(errors="surrogateescape")  # a file or a pipe gets the very bytes
        terminal.print_line(output.decode(errors="surrogateescape"), end="")


def undo(
    run_id: Annotated[str, Argument(metavar="RUN", help="An id or its start.")],
    to: Annotated[int, Option(metavar="N", help="Go back to this checkpoint, and not to the start.")] = 0,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be put back, and change nothing.")] = False,
) -> None:
    """Put back what a run changed: its files, the index and the branch.

    A file that you edited after the run is left alone. No commit is deleted, and an undo can be undone.

    \b
    Example:
      tideover undo 3fa9 --dry-run
    """
    from tideover.report import terminal, words

    workspace = _workspace_of(run_id)
    run_id = workspace.place.run_id
    if workspace.is_in_use or _is_running(run_id):
        raise TideoverError(f"run {run_id} is still running; end it first with `tideover stop {run_id}`")
    result = _done(workspace.undo(to, dry_run=dry_run), "undo the changes", workspace)
    for line in _told(result, run_id, workspace.top, dry_run):
        terminal.print_line(words.safe(line.replace("\n", "\\n")))
    raise typer.Exit(int(bool(result.failed)))


def _told(result: "Undo", run_id: str, top: Path, dry_run: bool) -> Iterator[str]:
    from tideover.workspace.left_out import listed

    files = {path: entry for path, entry in result.files.items() if path not in result.failed}
    put_back, removed = ("Would put back", "Would remove") if dry_run else ("Put back", "Removed")
    restored = [path for path, entry in files.items() if entry]
    if result.is_empty:
        yield f"There is nothing of run {run_id} to undo in {top}."
    else:
        yield f"In {top}:"
    if restored:
        yield f"{put_back}: {listed(restored)}."
    if len(files) > len(restored):
        yield f"{removed}: {listed(files.keys() - restored)}."
    if others := result.permissions.keys() - result.files.keys():
        yield f"{put_back} empty folders and permissions: {listed(others)}."
    if head := result.head:
        name = f"branch {head.branch.removeprefix('refs/heads/')}" if head.branch else "a detached HEAD"
        yield f"{put_back} {name}, at {head.commit[:12] if head.commit else 'no commit'}."
    if refs := [ref for ref, commit in result.refs.items() if commit and not (head and ref == head.branch)]:
        yield f"{put_back}: {listed(refs)}."
    if result.index:
        yield f"{put_back} what was staged."
    if result.operation:
        yield f"{'Would give' if dry_run else 'Gave'} up the unfinished git {result.operation}."
    if result.kept_on:
        yield f"The run's commits are on {result.kept_on}."
    if result.head_moved:
        yield "Left the branch and the index alone, since you have committed or switched after the run."
    if result.edited:
        yield f"Left alone, since you changed them after the run: {listed(result.edited)}."
    if result.unsaved:
        yield f"Left alone, since no checkpoint holds them: {listed(result.unsaved)}."
    for path, why in result.failed.items():
        yield f"Could not put back {listed([path])}: {why}."
    if result.before is not None and not result.is_empty:
        yield f"To undo this: tideover undo {run_id} --to {result.before}"


def _workspace_of(prefix: str) -> "Workspace":
    from tideover.run import folders
    from tideover.workspace.workspace import Workspace

    return Workspace.load(folders.folder_of(folders.find(prefix)) / "checkpoints")


def _is_running(run_id: str) -> bool:
    """The ledger also knows of a run in another container. It lacks one that used a shared proxy."""
    from tideover.ledger import leases
    from tideover.verdicts import Outcome

    with contextlib.suppress(TideoverError):
        lease = with_ledger(lambda ledger: ledger.read(leases.by_prefix, run_id))
        return lease.outcome(time.time()) is Outcome.RUNNING
    return False


def _done(work: Coroutine[Any, Any, T], what: str, workspace: "Workspace") -> T:
    from tideover.workspace.git import GitError

    try:
        return run_loop(work, brief=True)
    except (GitError, OSError) as error:
        raise TideoverError(f"cannot {what} of run {workspace.place.run_id}: {error}") from None
