"""``tideover prune``: removes runs that ended long ago, with their sessions, snapshots and worktrees.

A run's record is the only pointer to its worktree, so a run whose worktree must stay is kept whole. So is the rest of
its family: the run that it was started in, and those started in it. Branches are never touched.
"""

import shutil
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tideover.ledger import history, pruning
from tideover.ledger.database import Database
from tideover.ledger.pruning import Prunable
from tideover.run import job
from tideover.verdicts import Outcome
from tideover.workspace import snapshot, worktree
from tideover.workspace.git import Git, GitError


@dataclass
class Removed:
    run: Prunable
    parts: list[str] = field(default_factory=lambda: ["record"])
    problem: str | None = None
    """Why a part is left behind, though the record is gone."""


@dataclass(frozen=True)
class Kept:
    run: Prunable
    reason: str


async def prune(ledger: Database, now: float, before: float, dry_run: bool) -> AsyncIterator[Removed | Kept]:
    """Go through the runs that ended before that instant. With ``dry_run``, only say what would happen."""
    in_force = await ledger.read_at_length(history.in_force, now)
    busy = {part for run in in_force if run.outcome is Outcome.RUNNING for part in Path(run.directory or "").parts}
    for family in await ledger.read_at_length(pruning.prunable, now, before):
        if kept := await _reason_to_keep(family, busy):
            yield kept
        # The record goes first. That step fails if the run was resumed meanwhile, and then its files must stay.
        elif dry_run or await ledger.write(pruning.delete, family[0].id, now, before):
            for run in family:
                yield await _remove_files(run, dry_run)


async def _reason_to_keep(family: Sequence[Prunable], busy: Collection[str]) -> Kept | None:
    """``busy`` has the names of the folders that running runs are in. A worktree is named after its run."""
    for run in family:
        try:
            if await worktree.remove(run.id, dry_run=True) and run.id in busy:
                return Kept(run, f"another run is at work in its worktree {run.directory}")
        except GitError as error:
            return Kept(run, f"its worktree {run.directory} stays, since {error}")
    return None


async def _remove_files(run: Prunable, dry_run: bool) -> Removed:
    removed, session = Removed(run), job.folder_of(run.id)
    try:
        if session.is_dir():
            if not dry_run:
                shutil.rmtree(session)
            removed.parts.append("session")
        if await _drop_snapshot(run, dry_run):
            removed.parts.append("snapshot")
        if await worktree.remove(run.id, dry_run):
            removed.parts.append("worktree")
    except (GitError, OSError) as error:
        removed.problem = str(error)
    return removed


async def _drop_snapshot(run: Prunable, dry_run: bool) -> bool:
    if (started_in := run.origin or run.directory) is None:
        return False
    # The run's folder may be gone from a repository that is still there.
    folder = next(each for each in (Path(started_in), *Path(started_in).parents) if each.is_dir())
    # A run that was resumed and then completed names no snapshot, but may have one from its first lease.
    ref = f"refs/tideover/{run.id}"
    if dry_run:
        return await Git(folder).commit_of(ref) is not None
    return await snapshot.drop_snapshot(folder, ref)
