"""Decides whether a worktree holds anything that would be lost with it."""

import bisect
import os
from pathlib import Path

from tideover.workspace import survey, worktree
from tideover.workspace.git import GITLINK, Git, GitError, is_among
from tideover.workspace.history import History
from tideover.workspace.ignored import is_cache
from tideover.workspace.left_out import listed
from tideover.workspace.repository import Repository, path_in
from tideover.workspace.scan import Scanner
from tideover.workspace.store import Store


async def remove(folder: Path, *, force: bool = False, dry_run: bool = False) -> bool:
    """Remove a worktree, and leave its branch. Return false if there is none.

    Raises ``GitError``, which says why it stays, if it holds anything of which it may have the only copy.
    """
    if not folder.exists():
        return False
    repository = await _repository_of(folder)
    if repository and Path(repository.git_dir, "locked").exists():
        raise GitError("it is locked by `git worktree lock`")
    if not force:
        await check(folder, ignored_too=True)
    if not dry_run:
        await worktree.delete(Git(Path(repository.common_dir) if repository else Path(os.devnull)), folder)
        if folder.exists():
            raise GitError(f"some files in {folder} cannot be deleted")
    return True


async def holder_of(folder: Path) -> Path | None:
    """The store of the run that has this worktree now."""
    repository = await _repository_of(folder)
    return worktree.holder(repository) if repository else None


async def check(folder: Path, *, ignored_too: bool) -> None:
    """Raises ``GitError`` if it has work that no branch has. What the set-up or the check wrote is none."""
    if (repository := await _repository_of(folder)) is None:
        raise GitError("its repository is gone, so these may be the only copies of its files")
    git, history, spare = repository.git, None, set()
    if (holder := worktree.holder(repository)) and (store := Store(holder)).exists and store.state.checkpoints:
        async with store.locked():
            now = await Scanner(store).scan(store.state.at_work or "user")
            history = await History.of(store, [*store.snapshots(), now])
        changed = {path for step in history.files for path in step.changes}
        spare = history.byproducts | (set(store.state.private) - changed)
    asked = ("--porcelain", "-z", "-uall", "--ignored=matching", "--no-renames", "--ignore-submodules=none")
    status = await git.fields("--no-optional-locks", "status", *asked)
    dirty = [line[3:] for line in status if line[0] != "!" and line[3:] not in spare]
    if history:  # the set-up of an earlier task may have left untracked files, which have not changed since
        dirty = [path for path in dirty if path in changed or f"?? {path}" not in status or path.endswith("/")]
    if dirty:
        raise GitError(f"it has uncommitted changes, in {listed(dirty)}")
    submodules = set()
    for line in await git.fields("ls-files", "-svz"):
        # Any tag but H is of a file that `git status` skips. In a sparse checkout, such a file is absent.
        if line[0] != "H" and (folder / path_in(line)).exists():
            raise GitError(f"git is told to overlook changes to {path_in(line)}")
        if line[2:8] == GITLINK:
            submodules.add(path_in(line))
    if await git.text("rev-list", "-1", "HEAD", "--not", "--branches", "--tags", "--remotes"):
        raise GitError("it has commits that are on no branch")
    for name in await git.fields("ls-tree", "-r", "-d", "-z", "--name-only", "HEAD"):
        if (folder / name / ".git").exists():
            inner = Git(folder / name).using(GIT_DIR=".git")
            if name not in submodules or await inner.text("rev-list", "-1", "HEAD", "--branches", "--not", "--remotes"):
                raise GitError(f"it holds another repository, in {name}")
    ignored = survey.as_whole_folders(folder, {line[3:] for line in status if line[0] == "!"})
    if ignored_too and (kept := [path for path in ignored if _is_only_copy(folder, path, history, spare)]):
        raise GitError(f"it may have the only copy of ignored files, in {listed(kept)}")


def _is_only_copy(top: Path, ignored: str, history: History | None, spare: set[str]) -> bool:
    """Of an ignored file or folder. Who wrote a file in such a folder is told by its times."""
    if is_cache(top, ignored) or (top / ignored).is_symlink():
        return False
    if not ignored.endswith("/"):
        return ignored not in spare
    files = [(path, status) for path, status, _ in survey.walk(top, ignored, ()) if not path.endswith("/")]
    files = [(path, status) for path, status in files if status.st_nlink == 1 and not is_cache(top, path)]
    if history is None or is_among(ignored, history.touched):
        return bool(files)
    instants = [snapshot.at for snapshot in history.snapshots]
    writers = [*(snapshot.by for snapshot in history.snapshots), "user"]
    for path, status in files:
        # An unpacked file can have any old mtime, and a `chmod` or a move renews the ctime.
        times = [status.st_ctime, *[status.st_mtime] * (status.st_mtime > instants[0])]
        if path not in spare and any(
            writers[bisect.bisect_left(instants, at)] not in ("check", "setup") for at in times
        ):
            return True
    return False


async def _repository_of(folder: Path) -> Repository | None:
    try:
        return await Repository.around(folder) if (folder / ".git").is_file() else None
    except GitError:
        return None
