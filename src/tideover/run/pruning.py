"""``tideover prune``: removes runs that have ended, with their sessions, checkpoints, snapshots and worktrees.

A run's record is the only pointer to its worktree, so a run whose worktree must stay is kept whole. So is the rest of
its family: the run that it was started in, and those started in it. Branches are never touched.
"""

import shutil
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tideover.errors import TideoverError
from tideover.ledger import history, leases, pruning
from tideover.ledger.database import Database
from tideover.ledger.pruning import Prunable
from tideover.run import folders
from tideover.verdicts import Outcome
from tideover.workspace import removal, saving
from tideover.workspace.git import GitError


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


async def prune(
    ledger: Database, now: float, before: float, named: Sequence[str] = (), *, dry_run: bool, force: bool = False
) -> AsyncIterator[Removed | Kept]:
    """Go through the runs that ended before that instant, or only through those whose ids begin as ``named``."""
    chosen = {lease.id: lease for lease in [await ledger.read(leases.by_prefix, prefix) for prefix in named]}
    families = await ledger.read_at_length(pruning.prunable, now, before)
    if chosen:
        families = [family for family in families if family[0].id in chosen]
    for run_id in chosen.keys() - {run.id for family in families for run in family}:
        lease = chosen[run_id]
        run = Prunable(run_id, lease.title, lease.outcome(now), None, None, None, None)
        if lease.parent_id:
            yield Kept(run, f"it goes only with run {lease.parent_id}, in which it was started")
        else:
            yield Kept(run, "it, or a run that was started in it, may still be running")
    in_force = await ledger.read_at_length(history.in_force, now)
    busy = [Path(run.directory).resolve() for run in in_force if run.outcome is Outcome.RUNNING and run.directory]
    for family in families:
        # These are found by the runs' folders, which go first.
        places = [(run, folders.folder_of(run.id), await _worktrees_of(run, family)) for run in family]
        homes = [folders.childrens_home(run.id) for run in reversed(family)]
        if kept := await _reason_to_keep(places, busy, force):
            yield kept
        # The record goes first. That step fails if the run was resumed meanwhile, and then its files must stay.
        elif dry_run or await ledger.write(pruning.delete, family[0].id, now, before):
            for run, folder, worktrees in places:
                yield await _remove_files(run, folder, worktrees, dry_run)
            for home in homes if not dry_run else ():
                if not any(any(home.glob(f"{part}/*")) for part in ("runs", "worktrees", "children")):
                    shutil.rmtree(home, ignore_errors=True)


async def _worktrees_of(run: Prunable, family: Sequence[Prunable]) -> list[Path]:
    """Its own, and one that it was handed, unless that has gone on to a run of another family."""
    own = folders.worktree_of(run.id)
    handed = [each for each in Path(run.directory or "").joinpath("-").parents if each.parent == own.parent]
    stores = {(folders.folder_of(each.id) / "checkpoints").resolve() for each in family}
    found = []
    for folder in dict.fromkeys([own, *(handed if run.branch else ())]):
        holder = await removal.holder_of(folder)
        if holder in stores or (folder == own and not (holder and holder.exists())):
            found.append(folder)
    return found


async def _reason_to_keep(
    places: Sequence[tuple[Prunable, Path, list[Path]]], busy: Collection[Path], force: bool
) -> Kept | None:
    for run, _, worktrees in places:
        for folder in worktrees:
            if any(each.is_relative_to(folder.resolve()) for each in busy):
                return Kept(run, f"another run is at work in its worktree {folder}")
            try:
                await removal.remove(folder, force=force, dry_run=True)
            except (GitError, OSError, TideoverError) as error:
                way_out = "" if force else "; --force deletes it all the same"
                return Kept(run, f"its worktree {folder} stays, since {error}{way_out}")
    return None


async def _remove_files(run: Prunable, folder: Path, worktrees: list[Path], dry_run: bool) -> Removed:
    removed = Removed(run)
    try:
        if folder.is_dir():
            removed.parts += ["session", *["checkpoints"] * (folder / "checkpoints").is_dir()]
            if not dry_run:
                shutil.rmtree(folder)
        if await _drop_snapshot(run, dry_run):
            removed.parts.append("snapshot")
        for worktree in worktrees:
            if await removal.remove(worktree, force=True, dry_run=dry_run):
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
    return await saving.drop_snapshot(folder, run.id, dry_run)
