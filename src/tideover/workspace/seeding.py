"""Starts a store from what the user's repository has already, so that the first checkpoint reads few files."""

import asyncio
import contextlib
import shutil
from pathlib import Path

from msgspec.structs import replace

from tideover.workspace import survey
from tideover.workspace.export import Export, git_for
from tideover.workspace.git import GITLINK, GitError
from tideover.workspace.history import History
from tideover.workspace.repository import Repository, link_objects, path_in
from tideover.workspace.scan import Scanner
from tideover.workspace.store import Snapshot, Store


async def seed(store: Store) -> None:
    """Make the store's repository, with all that the user's has of the files already."""
    store.create_repository()
    if (repository := store.state.repository) is None:
        return
    if Path(repository.common_dir).is_relative_to(store.top):
        repository.copy_to(store.copy_of_repository)
    store.state.excludes_file = await repository.git.answer("config", "--path", "core.excludesFile")
    store.state.filters = await repository.git.filters()
    linking = link_objects(repository.objects, store.objects)
    has_objects, unlike = await asyncio.gather(linking, _stored_otherwise(repository), return_exceptions=True)
    if isinstance(has_objects, BaseException):
        raise has_objects
    store.state.has_history = has_objects
    # The user's index spares reading each file that is unchanged. Without it, each is read, as in a plain folder.
    if has_objects and isinstance(unlike, list):
        with contextlib.suppress(GitError, FileNotFoundError):
            shutil.copy2(repository.index, draft := store.scratch() / "index")
            for shared in Path(repository.git_dir).glob("sharedindex.*"):
                shutil.copy2(shared, store.git_dir)
            await store.git(draft).set_entries(dict.fromkeys(unlike))
            draft.replace(store.index)


async def take_over(store: Store, scanner: Scanner, now: Snapshot) -> None:
    """For a worktree that has work and no checkpoints, make up the first from the commit where it began."""
    base = store.state.base_commit
    assert now.git and base
    tree = await Export(store, History([now], [])).tree(now.git.head.commit, with_untracked=True)
    git = store.git()
    [work] = await git_for(store).diff_trees([(tree, await git_for(store).text("rev-parse", f"{base}^{{tree}}"))])
    await git.run("read-tree", now.tree)
    await git.set_entries({path: old for path, (_, old) in work.items() if not old or old.mode != GITLINK})
    await scanner.record(replace(now, tree=await git.text("write-tree", "--missing-ok")), "start")
    store.record(replace(now, by="agent"), "found on resuming")
    store.record(now, "resumed")


async def _stored_otherwise(repository: Repository) -> list[str]:
    """The entries of the index whose object may not be the file's own bytes, though git finds the file unchanged."""
    git = repository.git
    entries = [(*line.split(maxsplit=3)[:3], path_in(line)) for line in await git.fields("ls-files", "-svz")]
    filtered = set(await git.fields("ls-files", "-z", ":(exclude,attr:!filter !working-tree-encoding)"))
    plain = {path: oid for tag, mode, oid, path in entries if tag == "H" and mode != GITLINK and path not in filtered}
    sizes = await git.sizes(plain.values())
    files = await survey.statuses(Path(repository.top), plain)
    # Other line endings give another size. An empty object may only stand for a file that is to be added.
    return [path for *_, path in entries if not (path in files and 0 < files[path].st_size == sizes.get(plain[path]))]
