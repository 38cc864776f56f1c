"""Gets a run's folder ready, and takes that back for a run that never began.

The state is written before each change to the user's repository, so that ``discard`` knows what a kill has left.
"""

import os
from pathlib import Path

from tideover.files import write_atomic
from tideover.workspace import removal, worktree
from tideover.workspace.git import Git, GitError
from tideover.workspace.repository import Repository
from tideover.workspace.store import Place, State, Store
from tideover.workspace.worktree import Furnished


def branch_of(place: Place) -> str:
    return place.branch or f"tideover/{place.run_id}"


async def in_place(store: Store, place: Place) -> None:
    """A folder that is no part of the repository around it, such as one that it ignores, counts as a plain folder."""
    if store.exists and store.state.checkpoints:
        return
    directory = Path(place.origin).resolve()
    repository: Repository | None
    try:
        repository = await Repository.around(directory)
    except GitError:
        repository = None
    if repository and repository.top != str(directory):
        git, in_home = Git(directory), Path(repository.top) == Path.home().resolve()
        if await git.answer("check-ignore", "--quiet", ".") is not None or (in_home and not await git.text("ls-files")):
            repository = None
    top = repository.top if repository else str(directory)
    store.write(State(place=place, top=top, directory=place.origin, repository=repository, is_new=True))


async def in_worktree(store: Store, place: Place) -> tuple[Furnished, bool]:
    """Make, take or reopen the worktree. Also return whether it is a new checkout."""
    assert place.worktree
    if store.exists and store.state.is_new and not store.state.checkpoints:
        await discard(store)  # it may be half made
    origin, folder, branch = Path(place.origin).resolve(), Path(place.worktree).resolve(), branch_of(place)
    main = await worktree.main_checkout(origin)
    git, subfolder = Git(Path(main.top)), origin.relative_to(main.top)
    has_branch = await git.commit_of(f"refs/heads/{branch}") is not None
    had_run = store.exists and bool(store.state.checkpoints)
    state = store.state if had_run else State(place=place, top="", directory="")
    if state.repository and state.top == str(folder) and is_ours(store):
        worktree.relink(state.repository)
    state.top, state.directory = str(folder), str(Path(place.worktree, subfolder))
    is_checked_out = (folder / ".git").exists()

    if had_run or (has_branch and place.branch is None):
        if is_checked_out and worktree.holder(await Repository.around(folder)) not in (None, store.folder):
            raise GitError("another run has its worktree now")
        if not is_checked_out:
            if not has_branch:
                raise GitError(f"its folder and its branch {branch} are both gone")
            await worktree.check_out(git, folder, branch)
        if not had_run:  # a run of a release that kept no checkpoints
            state.base_commit = await git.text("merge-base", "HEAD", f"refs/heads/{branch}")
    else:
        if (start := await git.commit_of(place.base or "HEAD")) is None:
            raise GitError(
                f"there is no commit {place.base}" if place.base else "the repository has no commit to start from"
            )
        if has_branch:
            raise GitError(f"there is a branch {branch} already")
        if await git.answer("check-ref-format", "--branch", branch) != branch:
            raise GitError(f"{branch!r} cannot be the name of a branch")
        if is_checked_out:
            state.taken_from = await _given_up(folder, main)
        elif folder.exists() and any(folder.iterdir()):
            raise GitError(f"{folder} is not empty")
        state.is_new = True
        store.write(state)
        if is_checked_out:
            await worktree.switch(folder, "--no-track", "-b", branch, start)
        else:
            await worktree.check_out(git, folder, branch, start)

    state.repository = await Repository.around(folder)
    write_atomic(worktree.holder_file(state.repository), os.fsencode(store.folder))
    Path(state.directory).mkdir(parents=True, exist_ok=True)  # the user may be in a folder that is not tracked
    is_fresh = state.is_new and not had_run
    furnished = await worktree.furnish(
        main, folder, f"{subfolder}/".removeprefix("./"), copy=is_fresh or not is_checked_out
    )
    if state.taken_from and not had_run and (earlier := Store(Path(state.taken_from[1]))).exists:
        furnished.copied += [path for path in earlier.state.private if not path.endswith("/")]
    state.private = sorted({*state.private, *furnished.copied})
    store.write(state)
    return furnished, not is_checked_out


def is_ours(store: Store) -> bool:
    """Whether the run's folder is still there, and has not been handed on to another run."""
    repository = store.state.repository
    if store.state.place.worktree is None or repository is None:
        return store.top.is_dir()
    return store.top.is_dir() and worktree.holder(repository) in (None, store.folder)


async def discard(store: Store) -> None:
    state = store.state
    if state.is_new and state.place.worktree:
        git, branch = Git(Path(state.place.origin)), branch_of(state.place)
        if state.taken_from:
            await worktree.switch(store.top, state.taken_from[0])
            write_atomic(worktree.holder_file(await Repository.around(store.top)), os.fsencode(state.taken_from[1]))
        else:
            await worktree.delete(git, store.top)
        await git.answer("update-ref", "-d", f"refs/heads/{branch}")
    if state.is_new:
        store.clear()


async def _given_up(folder: Path, main: Repository) -> tuple[str, str]:
    """The branch and store of the run that hands its worktree on."""
    repository = await Repository.around(folder)
    if repository.common_dir != main.common_dir or (holder := worktree.holder(repository)) is None:
        raise GitError(f"{folder} is not the worktree of a run in this repository")
    try:
        await removal.check(folder, ignored_too=False)
    except GitError as error:
        raise GitError(f"{folder} cannot be used again, since {error}") from None
    head, _ = await repository.refs()
    return (head.branch or "").removeprefix("refs/heads/") or str(head.commit), str(holder)
