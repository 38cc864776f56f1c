"""Shows the agent's work: the files as they were, against the files as they are, without the user's edits."""

from collections.abc import Collection

from tideover.records import Change
from tideover.workspace.git import Entry, GitError, TreeDiff
from tideover.workspace.history import History
from tideover.workspace.left_out import readable
from tideover.workspace.store import Store


async def changes(store: Store, history: History) -> list[Change]:
    work = await work_alone(store, history)
    counts: dict[str, tuple[int, int]] = {}
    for line in (await show(store, work, "--numstat", "-z")).decode(errors="backslashreplace").split("\0")[:-1]:
        added, removed, path = line.split("\t", 2)
        if added.isdigit():
            counts[path] = int(added), int(removed)
    return [
        Change(
            readable(path),
            "added" if _is_new(old) else "modified" if new else "deleted",
            *counts.get(readable(path), (None, None)),
        )
        for path, (old, new) in work.items()
    ]


async def show(store: Store, work: TreeDiff, *options: str, without: Collection[str] = ()) -> bytes:
    """What ``git diff`` prints with these options, for the files whose content is saved."""
    shown = {
        path: (old, new)
        for path, (old, new) in work.items()
        if path not in without and (_is_new(old) or (old and old.mode)) and (new is None or new.mode)
    }
    if not shown:
        return b""
    trees = [await store.tree_of({path: sides[side] for path, sides in shown.items()}) for side in (0, 1)]
    return (await store.git().run("diff-tree", "-r", *options, *trees)).out


async def work_alone(store: Store, history: History) -> TreeDiff:
    """Where the user edited a file that the agent had changed, the edit is carried to the old side too, if it fits."""
    work = dict(history.work)
    for path in work.keys() & {path for step in history.files if step.by == "user" for path in step.changes}:
        old, new = work[path]
        for edited, edit in history.edits_of_user(path):
            if old and edited and edit and all(each.mode.startswith("100") for each in (old, edited, edit)):
                old = await _merged(store, old, edited, edit) or old
        work[path] = old, new
    return {path: (old, new) for path, (old, new) in work.items() if old != new}


async def content(store: Store, entry: Entry) -> bytes:
    return (await store.git().run("cat-file", "blob", entry.oid)).out


async def _merged(store: Store, ours: Entry, base: Entry, theirs: Entry) -> Entry | None:
    git, folder = store.git(), store.scratch()
    files = {str(folder / name): entry for name, entry in {"ours": ours, "base": base, "theirs": theirs}.items()}
    for name, entry in files.items():
        (folder / name).write_bytes(await content(store, entry))
    try:
        merged = (await git.run("merge-file", "--stdout", *files)).out
    except GitError:
        return None
    return Entry(ours.mode, await git.text("hash-object", "-w", "--stdin", stdin=merged))


def _is_new(old: Entry | None) -> bool:
    """A file that comes out of an ignored folder is new to git."""
    return old is None or old == Entry("", "")
