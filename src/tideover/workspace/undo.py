"""Puts back what a run changed: files, permissions, the index and the branch.

A checkpoint comes first and each file is replaced whole, so an undo can be killed, repeated and undone.
"""

import contextlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tideover.workspace import survey
from tideover.workspace.export import publish
from tideover.workspace.git import GITLINK, OUR_IDENTITY, SYMLINK, Entry, Git, folders_above, joined
from tideover.workspace.history import History, to_put_back
from tideover.workspace.repository import TO_BE_ADDED, Head, Repository, path_in
from tideover.workspace.scan import UNDO_FOLDER, Scanner
from tideover.workspace.store import GitState, Store


@dataclass
class Undo:
    """What an undo does, and what it cannot."""

    files: dict[str, Entry | None]
    permissions: dict[str, int | None]
    index: dict[str, tuple[str, ...] | None]
    head: Head | None
    refs: dict[str, str | None]
    operation: str | None
    """An unfinished git command of the run's, which is given up."""
    edited: set[str]
    """Left alone, since the user changed them after the run."""
    head_moved: bool
    """The user has committed or switched since, so the branch and the index are left alone."""
    unsaved: set[str]
    """Changed by the run, but with a content that no checkpoint has."""
    failed: dict[str, str] = field(default_factory=dict)
    kept_on: str | None = None
    """A new branch, with the commits that are taken off the restored one."""
    before: int | None = None
    """The checkpoint that undoes this undo."""

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.permissions or self.index or self.head or self.refs or self.operation)


def plan(history: History, first_index: set[str], to: int, *, shares_branches: bool) -> Undo:
    """The last snapshot is the present. With ``shares_branches``, the branches of others may have come and gone."""
    now = history.latest
    files, edited = to_put_back(history.files, to)
    unsaved = {
        path
        for path, entry in files.items()
        if (entry and not entry.mode) or ((current := now.extras.entry(path)) and not current.mode)
    }
    permissions, _ = to_put_back(history.steps(lambda each: each.extras.permissions), to)
    heads, moved = to_put_back(history.steps(lambda each: {"": each.git.head} if each.git else {}), to)
    index, _ = to_put_back(history.index_steps(first_index), to)
    tips, moved_tips = to_put_back(history.steps(lambda each: each.git.refs if each.git else {}), to)
    stopped, _ = to_put_back(history.steps(lambda each: {"": each.git.operation or ""} if each.git else {}), to)

    head = heads.get("")
    head_moved = bool(moved) or bool(head and head.branch in moved_tips)
    refs = {
        ref: commit
        for ref, commit in tips.items()
        if (head and ref == head.branch)
        or not (shares_branches or ref.startswith("refs/heads/tideover/") or (now.git and ref in now.git.refs))
    }
    # An undo never removes a repository, not even one that an earlier undo brought back.
    leaves_git = head_moved or ("" in heads and head is None) or not (now.git or head)
    return Undo(
        files={path: entry for path, entry in files.items() if path not in unsaved},
        permissions={path: mode for path, mode in permissions.items() if path not in edited and path not in unsaved},
        index={} if leaves_git else index,
        head=None if leaves_git else head,
        refs={} if leaves_git else refs,
        operation=now.git.operation if now.git and not leaves_git and stopped.get("") == "" else None,
        edited=edited,
        head_moved=head_moved,
        unsaved=unsaved,
    )


async def undo(store: Store, to: int, *, dry_run: bool) -> Undo:
    scanner, state = Scanner(store), store.state
    now = await scanner.scan(state.at_work or "user", thorough=True)
    history = await History.of(store, [*store.snapshots(), now])
    result = plan(history, store.index_lines(), to, shares_branches=state.place.worktree is not None)
    if dry_run or (result.is_empty and state.at_work is None):
        return result
    # An ignored folder stays, and must not be taken for new work once the rule that ignores it is gone.
    state.private = sorted({*state.private, *(path for path in now.extras.ignored_paths() if path.endswith("/"))})
    state.at_work = "undo"
    await scanner.record(now, "before undo")
    result.before = len(state.checkpoints) - 1
    result.failed = await put_back(store, result.files, {**now.extras.permissions, **result.permissions})
    _set_permissions(store, result, now.extras.permissions)
    if state.repository:
        await _restore_git(store, state.repository, result, now.git)
    after = await scanner.scan("undo", thorough=True)
    state.at_work = None
    await scanner.record(after, "undo")
    return result


async def put_back(
    store: Store, files: Mapping[str, Entry | None], permissions: Mapping[str, int | None]
) -> dict[str, str]:
    """Write or delete these files. Return those that something is in the way of, with the reason."""
    top, git, failed = store.top, store.git(), {}
    written = {path: entry for path, entry in files.items() if entry}
    drafts = top / UNDO_FOLDER  # on the same file system, so that a file can be moved into place
    shutil.rmtree(drafts, ignore_errors=True)
    try:
        drafts.mkdir(mode=0o700)
        (drafts / ".gitignore").write_text("*\n")
        await git.set_entries(written)
        await git.run("checkout-index", "--all", f"--prefix={UNDO_FOLDER}files/")
        for path in (*(path for path in files if path not in written), *written):
            try:
                if link := next((each for each in folders_above(path) if (top / each).is_symlink()), None):
                    failed[path] = f"{link[:-1]} is a link now"
                elif path not in written:
                    (top / path).unlink(missing_ok=True)
                else:
                    if (mode := permissions.get(path)) is not None and written[path].mode != SYMLINK:
                        (drafts / "files" / path).chmod(mode)
                    _make_room(top / path)
                    (drafts / "files" / path).replace(top / path)
            except OSError as error:
                failed[path] = str(error.strerror).lower()
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
    return failed


def _make_room(file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.is_dir() and not file.is_symlink():
        for folder, _, _ in os.walk(file, topdown=False):
            Path(folder).rmdir()


def _set_permissions(store: Store, undo: Undo, current: Mapping[str, int]) -> None:
    """This also makes the empty folders that the run removed, and removes those that it made."""
    top, wanted = store.top, {**current, **undo.permissions}
    emptied = {folder for path in (*undo.files, *undo.permissions) for folder in folders_above(path)}
    for path in sorted({*emptied, *undo.permissions} - undo.failed.keys(), reverse=True):
        file, mode, is_folder = top / path, wanted.get(path), path.endswith("/")
        if file.is_symlink() or any((top / folder).is_symlink() for folder in folders_above(path)):
            continue
        with contextlib.suppress(OSError):
            if is_folder and mode is not None:
                file.mkdir(parents=True, exist_ok=True)
            elif is_folder and file != Path(store.state.directory).resolve():
                file.rmdir()
        with contextlib.suppress(OSError):
            if path in undo.permissions and file.is_dir() == is_folder:
                usual = survey.usual_permissions() & (0o777 if is_folder or file.stat().st_mode & 0o100 else 0o666)
                file.chmod(usual if mode is None else mode)


async def _restore_git(store: Store, repository: Repository, undo: Undo, now: GitState | None) -> None:
    if now is None and undo.head and store.state.has_history and store.copy_of_repository.exists():
        await repository.rebuild(store.copy_of_repository, store.objects)
    elif now is None:
        if undo.head:
            undo.failed[".git"] = "the checkpoints have no copy of its history"
            undo.head, undo.refs, undo.index = None, {}, {}
        return
    git = (await repository.git.without_filters()).using(**OUR_IDENTITY)
    lines = [line for lines in undo.index.values() for line in lines or ()]
    staged = store.index_lines(now) if now else set()
    needed = {line.split()[2] for line in (*lines, *staged) if line[2:8] != GITLINK}
    commits = (*undo.refs.values(), undo.head and undo.head.commit, *(now.refs.values() if now else ()))
    needed |= {commit for commit in commits if commit}
    if deleted := await store.git().sizes(needed - (await git.sizes(needed)).keys()):
        await publish(store, repository, deleted)
    if undo.operation:
        await git.run(undo.operation, "--quit")
    # Git takes a file of another size than it last saw for changed, even if that is only its line endings.
    rewritten = undo.files.keys() - undo.index.keys()
    lines += [line for line in staged if path_in(line) in rewritten]
    await _restore_index(git, {*undo.index, *map(path_in, lines)}, lines, store.scratch())
    if undo.head:
        undo.kept_on = await _restore_head(
            git, repository, undo.head, f"{store.state.place.run_id}-undone-{undo.before}"
        )
    for ref, commit in undo.refs.items():
        if commit and not (undo.head and ref == undo.head.branch):
            await git.run("update-ref", "--create-reflog", "-m", "tideover undo", ref, commit)


async def _restore_index(git: Git, paths: set[str], lines: list[str], scratch: Path) -> None:
    def tagged(tags: str) -> bytes:
        return joined(path_in(line) for line in lines if line[0] in tags)

    if paths:  # one command, so that a kill leaves all or none. Mode 0 removes a path's entries
        nothing = await git.text("hash-object", "--stdin")
        entries = [
            *(f"0 {nothing}\t{path}" for path in paths),
            *(line[2:] for line in lines if line[0] not in TO_BE_ADDED),
        ]
        await git.run("update-index", "-z", "--index-info", stdin=joined(entries))
    if intents := tagged(TO_BE_ADDED):
        # Only `git add` makes such an entry, and it takes the mode from a file, which may be gone or changed.
        for line in (line for line in lines if line[0] in TO_BE_ADDED):
            (file := scratch / path_in(line)).parent.mkdir(parents=True, exist_ok=True)
            file.symlink_to("nowhere") if line[2:8] == SYMLINK else file.touch(int(line[5:8], 8))
        options = ("--intent-to-add", "--force", "--pathspec-from-file=-", "--pathspec-file-nul")
        stand_in = replace(git, folder=scratch).using(GIT_WORK_TREE=scratch)
        await stand_in.run("--literal-pathspecs", "add", *options, stdin=intents)
    for tags, flag in (("hsn", "--assume-unchanged"), ("Ss", "--skip-worktree")):
        if marked := tagged(tags):
            await git.run("update-index", "-z", flag, "--stdin", stdin=marked)


async def _restore_head(git: Git, repository: Repository, goal: Head, name: str) -> str | None:
    """Return the branch that keeps the commits which no other would have, if there are any."""
    now, refs = await repository.refs()
    left = {refs.get(goal.branch or ""), None if now.branch else now.commit} - {None, goal.commit}
    others = [commit for ref, commit in refs.items() if ref != goal.branch and ref != "refs/stash"]
    held = "".join(f"^{commit}\n" for commit in (*others, goal.commit) if commit)
    kept: list[str] = []
    for commit in filter(None, left):
        if await git.text("rev-list", "-1", "--stdin", stdin=f"{commit}\n{held}".encode()):
            kept.append(f"tideover/{name}" + "-detached" * bool(kept))
            await git.run("update-ref", f"refs/heads/{kept[-1]}", commit)
    if goal.branch is None:
        await git.run("update-ref", "--no-deref", "-m", "tideover undo", "HEAD", str(goal.commit))
    else:
        await git.run(
            "update-ref", "-m", "tideover undo", *([goal.branch, goal.commit] if goal.commit else ["-d", goal.branch])
        )
        await git.run("symbolic-ref", "-m", "tideover undo", "HEAD", goal.branch)
    return " and ".join(kept) or None
