"""A git worktree and branch of a run's own, so that several runs can work on one repository at once.

The worktree is ``TIDEOVER_HOME/worktrees/ID``, and the branch is ``tideover/ID``.
"""

import asyncio
import contextlib
import fcntl
import os
import shutil
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from tideover.budgets import REAP_POLL
from tideover.config import home
from tideover.errors import TideoverError
from tideover.records import shortened
from tideover.workspace.changes import split
from tideover.workspace.git import OUR_IDENTITY, Git, GitError
from tideover.workspace.snapshot import Workspace

_SUBJECT_LENGTH = 72


@dataclass(frozen=True)
class Worktree:
    run_id: str
    directory: Path
    """Where the agent works: the same subfolder of the repository as ``origin``."""
    origin: Path
    """The user's own folder."""
    notes: list[str] = field(default_factory=list)
    """What the user has in ``origin`` that the agent will not find here."""

    @property
    def branch(self) -> str:
        return f"tideover/{self.run_id}"

    async def commit(self, workspace: Workspace, tree: str, title: str) -> bool:
        """Commit a snapshot's tree to the branch. Return false if there was nothing new. Raises ``GitError``."""
        if not (_folder_of(self.run_id) / ".git").is_file():  # git would find some other repository
            raise GitError("the folder is no longer a worktree")
        git, ref = await Git(_folder_of(self.run_id)).without_filters(), f"refs/heads/{self.branch}"
        tip, head = await git.commit_of(ref), await workspace.head()
        # The agent may have gone on to a branch of its own. Its commits are kept if they follow ours.
        follows = tip is None or (head and await git.answer("merge-base", "--is-ancestor", tip, head) is not None)
        commit = parent = head if follows else tip
        if parent is None or await git.text("rev-parse", f"{parent}^{{tree}}") != tree:
            message = f"{_subject(title)}\n\nWork of tideover run {self.run_id}.\n".encode(errors="replace")
            parents = ["-p", parent] if parent else []
            author = git.using(await _identity(git))
            commit = await author.text("commit-tree", "--no-gpg-sign", *parents, tree, stdin=message)
        assert commit is not None
        await git.using(OUR_IDENTITY).run("update-ref", "-m", "tideover", ref, commit)
        await git.using(OUR_IDENTITY).run("symbolic-ref", "HEAD", ref)
        await _set_index(git, tree)
        return commit != tip

    async def discard(self) -> None:
        """Undo ``create``, for a run that never began."""
        git, folder = Git(self.origin), _folder_of(self.run_id)
        async with _one_at_a_time():
            await git.answer("worktree", "remove", "--force", "--force", str(folder))
            shutil.rmtree(folder, ignore_errors=True)
            await git.answer("update-ref", "-d", f"refs/heads/{self.branch}")


async def create(directory: Path, run_id: str) -> Worktree:
    """Check out HEAD of the repository that ``directory`` is in. Raises ``TideoverError``."""
    git = Git(directory)
    try:
        worktree = await _planned(git, run_id)
        if await git.commit_of("HEAD") is None:
            raise GitError("the repository has no commit to start from")
        if await git.commit_of(f"refs/heads/{worktree.branch}") is not None:
            raise GitError(f"there is a branch {worktree.branch} already")
        try:
            await _check_out(git, worktree, "--no-track", "-b", worktree.branch, str(_folder_of(run_id)), "HEAD")
            worktree.notes.extend(await _not_carried_over(git, _folder_of(run_id)))
        except BaseException:
            await worktree.discard()
            raise
    except (GitError, OSError) as error:
        raise TideoverError(f"cannot make a worktree from {directory}: {error}; leave out --worktree") from None
    return worktree


async def reopen(origin: Path, run_id: str) -> Worktree:
    """A run's worktree as it was left. If its folder is gone, the branch is checked out again."""
    git, folder = Git(origin), _folder_of(run_id)
    try:
        worktree = await _planned(git, run_id)
        if not (folder / ".git").exists():
            if await git.commit_of(f"refs/heads/{worktree.branch}") is None:
                raise GitError(f"its folder and its branch {worktree.branch} are both gone")
            await git.answer("worktree", "remove", str(folder))  # git may still list the folder that is gone
            await _check_out(git, worktree, str(folder), worktree.branch)
        worktree.directory.mkdir(parents=True, exist_ok=True)
    except (GitError, OSError) as error:
        raise TideoverError(f"cannot go on in the worktree of run {run_id}: {error}") from None
    return worktree


async def remove(run_id: str, dry_run: bool = False) -> bool:
    """Remove a run's worktree, and leave its branch. Return false if it has none.

    Raises ``GitError``, which says why it stays, if it holds anything that no branch has. Ignored files go with it.
    """
    folder = _folder_of(run_id)
    if not folder.exists():
        return False
    git = Git(folder)
    if not (folder / ".git").exists() or await git.answer("rev-parse", "--git-dir") is None:
        raise GitError("its repository is gone, so these may be the only copies of its files")
    if await git.text("--no-optional-locks", "status", "--porcelain", "-unormal", "--ignore-submodules=none"):
        raise GitError("it has uncommitted changes")
    for entry in split(await git.text("ls-files", "-v", "-z")):
        # Any tag but H is of a file that `git status` skips. In a sparse checkout, such a file is absent.
        if entry[0] != "H" and (folder / entry[2:]).exists():
            raise GitError(f"git is told to overlook changes to {entry[2:]}")
    if await git.text("rev-list", "-1", "HEAD", "--not", "--branches", "--tags", "--remotes"):
        raise GitError("it has commits that are on no branch")
    for name in split(await git.text("ls-tree", "-r", "-d", "-z", "--name-only", "HEAD")):
        if (folder / name / ".git").exists():
            raise GitError(f"it holds another repository, in {name}")
    if (await git.path("locked")).exists():
        raise GitError("it is locked by `git worktree lock`")
    if not dry_run:
        async with _one_at_a_time():
            await git.run("worktree", "remove", str(folder))
    return True


async def _planned(git: Git, run_id: str) -> Worktree:
    if variable := next((name for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE") if name in os.environ), None):
        raise GitError(f"{variable} is set, and would send the agent's git back to this checkout")
    subfolder = await git.text("rev-parse", "--show-prefix")
    return Worktree(run_id, _folder_of(run_id) / subfolder, git.folder)


async def _check_out(git: Git, worktree: Worktree, *arguments: str) -> None:
    async with _one_at_a_time():
        await git.run("worktree", "add", "--quiet", "--no-checkout", *arguments)
    await Git(_folder_of(worktree.run_id)).run("reset", "--quiet", "--hard", "--no-recurse-submodules")
    worktree.directory.mkdir(parents=True, exist_ok=True)  # the user may be in a folder that is not tracked


async def _not_carried_over(git: Git, folder: Path) -> list[str]:
    notes = []
    if await git.answer("--no-optional-locks", "status", "--porcelain", "--untracked-files=no"):
        notes.append("The worktree starts from HEAD, without your uncommitted changes.")
    if (folder / ".gitmodules").exists():
        notes.append("The worktree's submodules are not checked out.")
    return notes


async def _identity(git: Git) -> dict[str, str]:
    """The work is the user's, so it is committed under their name if git has one."""
    for role in ("AUTHOR", "COMMITTER"):
        if await git.answer("-c", "user.useConfigOnly=true", "var", f"GIT_{role}_IDENT") is None:
            return OUR_IDENTITY
    return {}


async def _set_index(git: Git, tree: str) -> None:
    """Make the index match the commit. It is replaced whole, since a git that was killed may have left it locked."""
    index = await git.path("index")
    draft = index.with_name("tideover-index")
    try:
        if index.exists():
            shutil.copy2(index, draft)
        await git.using({"GIT_INDEX_FILE": str(draft)}).run("read-tree", "--reset", tree)
        draft.replace(index)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.asynccontextmanager
async def _one_at_a_time() -> AsyncIterator[None]:
    """Git fails on a worktree that another git has half made or half removed."""
    folder = home() / "worktrees"
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    with (home() / "worktrees.lock").open("w") as lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(REAP_POLL)
        yield


def _subject(title: str) -> str:
    first_line = "".join(filter(str.isprintable, title.strip().partition("\n")[0].expandtabs(1)))
    return shortened(first_line, _SUBJECT_LENGTH) or "Save the agent's work"


def _folder_of(run_id: str) -> Path:
    return home() / "worktrees" / run_id
