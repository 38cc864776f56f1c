"""The commands that show and take back what a run changed."""

import contextlib
import io
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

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
    workspace, output = _with_workspace(run_id, "show", lambda it: it.show("--stat" if stat else "--patch", at=at))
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

    workspace, result = _with_workspace(run_id, "undo", lambda it: it.undo(to, dry_run=dry_run), alone=True)
    for line in _told(result, workspace.place.run_id, workspace.top, dry_run):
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


def _with_workspace(
    prefix: str, what: str, work: Callable[["Workspace"], Awaitable[T]], *, alone: bool = False
) -> tuple["Workspace", T]:
    """With ``alone``, a running run is refused, and the run cannot be resumed meanwhile."""
    from tideover.batch.state import BatchState, batch_of
    from tideover.report.words import safe
    from tideover.run import folders, swap
    from tideover.run.store import Store
    from tideover.workspace.workspace import GitError, Workspace

    def say(note: str) -> None:
        print(safe(note), file=sys.stderr)

    async def prepared() -> T:
        with contextlib.ExitStack() as held:
            if alone:
                held.callback(os.close, await store.lock(say))
            for note in swap.restore(store.set_aside):
                say(note)
            return await work(workspace)

    run_id = folders.find(prefix)
    if batch_of(run_id) == run_id:
        plan = BatchState.load(run_id).plan
        whole = f", and `git diff {plan.base[:12]} {plan.branch}` shows them all" if plan.branch else ""
        raise TideoverError(f"run {run_id} is a batch; give a task's id, which `tideover show {run_id}` has{whole}")
    workspace, store = Workspace.load(folders.folder_of(run_id) / "checkpoints"), Store.load(run_id)
    try:
        return workspace, run_loop(prepared())
    except (GitError, OSError) as error:
        raise TideoverError(f"cannot {what} the changes of run {run_id}: {error}") from None
