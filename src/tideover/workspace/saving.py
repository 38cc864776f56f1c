"""Puts a run's latest checkpoint where git can reach it: on ``refs/tideover/ID``, or on the worktree's branch."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from tideover.records import shortened
from tideover.workspace import ignored, left_out, worktree
from tideover.workspace.export import Export, git_for, publish
from tideover.workspace.git import OUR_IDENTITY, Git, GitError, TreeDiff, is_among
from tideover.workspace.history import History
from tideover.workspace.left_out import listed
from tideover.workspace.repository import Head, Repository, path_in
from tideover.workspace.store import Store

REFS = "refs/tideover/"

_SUBJECT_LENGTH = 72
_CONFLICT_END = "^>{7} "
_BY_DESIGN = (left_out.TOO_LARGE, left_out.OVER_BUDGET, left_out.OTHER_REPOSITORY, left_out.HISTORY, left_out.LINK_HOME)
_LATE = (left_out.NO_TIME, left_out.SLOW_FILTER)


class Saved(Struct, kw_only=True):
    ref: str | None = None
    """What holds the work of an unfinished run."""
    notes: list[str] = []
    problem: str | None = None
    """Why the work is not saved, or its branch is not fit to merge, and where the files are."""
    is_whole: bool = True
    """False if the time ran out. That alone is no ``problem``, since saving again makes up for it."""

    def lacks(self, reasons: dict[str, str], of: str) -> None:
        self.notes += left_out.notes(reasons, of)
        self.is_whole &= not any(reason in _LATE for reason in reasons.values())


async def keep(store: Store, repository: Repository, export: Export, head: Head, saved: Saved) -> None:
    """Commit the folder on top of HEAD, and touch no branch, index or file. Earlier snapshots become parents."""
    git, ref = git_for(store).using(**OUR_IDENTITY), REFS + store.state.place.run_id
    tree = await export.tree(head.commit, with_untracked=True)
    earlier = await git.commit_of(ref)
    if earlier is None or await git.text("rev-parse", f"{earlier}^{{tree}}") != tree:
        parents = [commit for commit in (head.commit, earlier) if commit]
        commit = await _commit(git, tree, parents, f"Work of tideover run {store.state.place.run_id}\n")
        await publish(store, repository, [commit], parents)
        await repository.git.using(**OUR_IDENTITY).run("update-ref", "--create-reflog", ref, commit)
    saved.ref = ref
    saved.lacks(export.left_out, "the saved work")


async def commit(
    store: Store, repository: Repository, history: History, export: Export, ref: str, body: str, saved: Saved
) -> None:
    """Commit the work to the worktree's branch, and leave the worktree on it."""
    state, git = history.latest.git, git_for(store)
    assert state
    conflicts = {path_in(line) for line in store.index_lines(state) if line[0] in "Mm"}
    if conflicts or state.operation:
        where = f", with conflicts in {listed(conflicts)}" if conflicts else ""
        raise GitError(f"the agent left a git {state.operation or 'merge'} unfinished{where}")
    tip, head = state.refs.get(ref), state.head.commit
    # The agent may have gone on to a branch of its own. Its commits are kept if they follow ours.
    follows = tip in (None, head) or (
        head and await git.answer("merge-base", "--is-ancestor", str(tip), head) is not None
    )
    parent = head if follows else tip
    tree = await export.tree(head)
    began = history.snapshots[history.lease_start].git
    if parent and began and (start := began.head.commit) and start != parent:
        added = await git.fields("log", "-z", "--format=", "--name-only", "--no-renames", f"{start}..{parent}", "--")
        if leaked := export.secrets.intersection(added):
            saved.notes.append(
                f"The agent committed files of yours ({listed(leaked)}), so its commits up to {parent[:12]} "
                "were replaced by one without them."
            )
            parent = start
    if began and began.head.commit and (marked := await _with_conflict_markers(git, began.head.commit, tree)):
        saved.problem = f"The agent left conflict markers in {listed(marked)}, so the branch is not fit to merge."
    before = await git.text("rev-parse", f"{parent}^{{tree}}") if parent else repository.oid_of_empty("tree")
    new = parent
    if before != tree or new is None:
        [diff] = await git.diff_trees([(before, tree)])
        parents = [parent] if parent else []
        new = await _commit(git.using(**await _identity(git)), tree, parents, f"{_subject(diff)}\n\n{body}")
        await publish(store, repository, [new], parents)
    own = (await repository.git.without_filters()).using(**OUR_IDENTITY)
    if new != tip:
        await own.run("update-ref", "-m", "tideover", ref, new, tip or "")
    if state.head.branch != ref:
        await own.run("symbolic-ref", "HEAD", ref)
    await _set_index(own, repository.index, tree)
    worktree.relink(repository)
    saved.lacks(export.left_out, "the branch")
    spared = (*_BY_DESIGN, *_LATE, left_out.WAS_IGNORED)
    if lacking := [path for path, reason in export.left_out.items() if reason not in spared]:
        saved.problem = f"The branch lacks the changes to {listed(lacking)}. The files are in {store.top}."


async def _with_conflict_markers(git: Git, start: str, tree: str) -> list[str]:
    """Files that have gained them. A new file is not looked at, since a conflict needs an old one."""
    pickaxe = ("--diff-filter=M", "--pickaxe-regex", f"-S{_CONFLICT_END}")
    changed = await git.fields("diff-tree", "-r", "-z", "--name-only", *pickaxe, start, tree)
    if not changed:
        return []
    search = ("--literal-pathspecs", "grep", "-z", "-l", "-E", _CONFLICT_END)
    now, before = [(await git.answer(*search, each, "--", *changed) or "").split("\0") for each in (tree, start)]
    return [path for path in changed if f"{tree}:{path}" in now and f"{start}:{path}" not in before]


def _remarks_on_ignored(top: Path, lease: History, in_ignored_folders: list[str]) -> Iterator[str]:
    """``in_ignored_folders`` are the files there that are gone, or were written to."""
    theirs = {path: old for path, (old, _) in lease.ignored_changes().items() if old}
    unsaved = {path for path, old in theirs.items() if not old.mode}
    gone = {path for path in unsaved if not os.path.lexists(top / path)}
    changed = {path for path in unsaved - gone if not (path.endswith("/") or ignored.is_generated(path))}
    for path in [path for path in in_ignored_folders if not is_among(path, gone) and path not in lease.touched]:
        (changed if os.path.lexists(top / path) else gone).add(path)
    for verb, paths in (("removed", gone), ("changed", changed)):
        if paths:
            yield f"The run {verb} what git ignores and no checkpoint holds: {listed(paths)}."
    if held := [path for path in theirs.keys() - unsaved if not ignored.is_cache(top, path)]:
        yield f"The run changed or removed ignored files, which `tideover undo` can put back: {listed(held)}."


def remarks(store: Store, history: History, in_ignored_folders: list[str]) -> Iterator[str]:
    """What the agent did under the latest lease that the list of changed files does not show."""
    lease = History(history.snapshots[history.lease_start :], history.files[history.lease_start :])
    yield from _remarks_on_ignored(store.top, lease, in_ignored_folders)
    began, now = lease.snapshots[0].git, lease.latest.git
    if began is None or store.state.place.worktree:
        return
    if now is None:
        yield (
            "The run removed or damaged the git repository."
            + " `tideover undo` puts it back." * store.state.has_history
        )
        return
    if now.head.branch != began.head.branch:
        yield f"The run switched from {_name(began.head)} to {_name(now.head)}."
    if deleted := [ref.removeprefix("refs/").removeprefix("heads/") for ref in began.refs.keys() - now.refs.keys()]:
        yield f"Deleted from the repository during the run: {listed(deleted)}."


async def swept_in(store: Store, history: History) -> list[str]:
    """A note on the user's uncommitted edits that are now in the agent's commits."""
    first, now = history.snapshots[history.lease_start], history.latest.git
    if not (first.git and now and now.head.commit and now.head.commit != first.git.head.commit):
        return []
    assert store.state.repository
    git, old = git_for(store), first.git.head.commit or store.state.repository.oid_of_empty("tree")
    start, end = (await git.text("rev-parse", f"{old}^{{tree}}", f"{now.head.commit}^{{tree}}")).split()
    theirs, committed = await git.diff_trees([(start, first.tree), (start, end)])
    swept = [
        path for path, sides in committed.items() if theirs.get(path) == sides or is_among(path, first.extras.ignored)
    ]
    return [f"The run committed what you had not: {listed(swept)}."] if swept else []


async def drop_snapshot(folder: Path, run_id: str, dry_run: bool = False) -> bool:
    """Delete a run's ref. Return false if it, or the repository, is gone already."""
    git = Git(folder)
    if await git.commit_of(REFS + run_id) is None:
        return False
    if not dry_run:
        await git.run("update-ref", "--no-deref", "-d", REFS + run_id)
    return True


async def _commit(git: Git, tree: str, parents: list[str], message: str) -> str:
    options = [word for parent in parents for word in ("-p", parent)]
    text = message.replace("\0", "").encode(errors="replace")
    return await git.text("commit-tree", "--no-gpg-sign", *options, tree, stdin=text)


def _subject(diff: TreeDiff) -> str:
    verbs = {"Add" if old is None else "Change" if new else "Remove" for old, new in diff.values()}
    verb = verbs.pop() if len(verbs) == 1 else "Change"
    folder = os.path.commonpath([path.rpartition("/")[0] for path in diff] or [""])
    subject = f"{verb} {listed(diff)}"
    if len(diff) != 1 and (len(subject) > _SUBJECT_LENGTH or len(diff) > 4 or not diff):
        subject = f"{verb} {len(diff):,} files" + (f" in {listed([folder])}" if folder else "")
    return shortened("".join(filter(str.isprintable, subject)), _SUBJECT_LENGTH)


def _name(head: Head) -> str:
    return f"branch {listed([head.branch.removeprefix('refs/heads/')])}" if head.branch else "a detached HEAD"


async def _identity(git: Git) -> dict[str, str]:
    """The work is the user's, so it is committed under their name if git has one."""
    for role in ("AUTHOR", "COMMITTER"):
        if await git.answer("-c", "user.useConfigOnly=true", "var", f"GIT_{role}_IDENT") is None:
            return OUR_IDENTITY
    return {}


async def _set_index(git: Git, index: Path, tree: str) -> None:
    """Make the index match the commit. It is replaced whole, since a git that was killed may have left it locked."""
    draft = index.with_name("tideover-index")
    try:
        draft.with_suffix(".lock").unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(index, draft)
        await git.using(GIT_INDEX_FILE=draft).run("read-tree", "--reset", tree)
        draft.replace(index)
    finally:
        draft.unlink(missing_ok=True)
