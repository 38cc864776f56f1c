"""Hands a worktree from task to task, so that it is checked out and set up once."""

import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from tideover.batch.state import BatchState
from tideover.files import write_atomic
from tideover.records import new_run_id
from tideover.run import folders
from tideover.run.store import Store
from tideover.workspace import removal, worktree
from tideover.workspace.git import GitError
from tideover.workspace.ignored import is_generated
from tideover.workspace.repository import Repository
from tideover.workspace.workspace import Workspace

_MOVED = "[tideover] Your work is now in the folder {}. Ignored files did not come with it."


def give_spare(batch: BatchState, child: Store) -> None:
    """To a task that is new. Without one, it makes its own."""
    while batch.shared.spare:
        folder, is_set_up = batch.shared.spare.popitem()
        if Path(folder, ".git").exists():
            child.state.place, child.state.is_set_up = replace(child.place, worktree=folder), is_set_up
            return


async def give_back(batch: BatchState, child: Store, branch: str) -> None:
    """To a task that goes on. An agent finds its session by the folder's path, so that is kept if it can be."""
    folder = Path(child.place.worktree or "")
    is_spare = batch.shared.spare.pop(str(folder), None) is not None
    if not (folder / ".git").exists():
        return
    repository = await Repository.around(folder)
    if is_spare or worktree.holder(repository) == Path(child.place.store):
        if (await repository.refs())[0].branch != f"refs/heads/{branch}" and is_spare and await _is_clean(folder):
            await worktree.switch(folder, branch)
            write_atomic(worktree.holder_file(repository), os.fsencode(child.place.store))
        if worktree.holder(repository) == Path(child.place.store):
            return
    folder = folders.worktree_of(new_run_id() if folder.name == child.state.id else child.state.id)
    child.state.place = replace(child.place, worktree=str(folder))
    child.dialogue.say(_MOVED.format(folder))
    child.save()


async def take_back(batch: BatchState, child: Store) -> None:
    """From a task that has ended, unless it holds something that the task's branch lacks."""
    workspace = Workspace(child.place)
    try:
        made = await workspace.ignored_made_by_agent()
    except GitError:
        return
    if all(map(is_generated, made)) and await _is_clean(workspace.top):
        batch.shared.spare[str(child.place.worktree)] = child.state.is_set_up


async def remove_spare(batch: BatchState, say: Callable[[str], None]) -> None:
    for folder in list(batch.shared.spare):
        try:
            await removal.remove(Path(folder))
            del batch.shared.spare[folder]
        except (GitError, OSError) as error:
            say(f"The worktree {folder} stays, since {error}.")


async def _is_clean(folder: Path) -> bool:
    try:
        await removal.check(folder, ignored_too=False)
    except (GitError, OSError):
        return False
    return True
