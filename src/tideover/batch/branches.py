"""The git side of a batch. Each function can be repeated after a crash, and raises ``GitError``."""

import os
from pathlib import Path

from tideover.budgets import KIB
from tideover.records import Change, Work, shortened
from tideover.workspace.git import OUR_IDENTITY, Git, GitError
from tideover.workspace.saving import REFS

_SUBJECT_LENGTH = 72
_DIFF_KEPT = 256 * KIB


async def tip_of(git: Git, branch: str) -> str | None:
    return await git.commit_of(f"refs/heads/{branch}")


async def require_new(git: Git, branch: str) -> None:
    if await git.answer("check-ref-format", "--branch", branch) != branch:
        raise GitError(f"{branch!r} cannot be the name of a branch")
    for taken in (await git.text("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads")).splitlines():
        if f"{taken}/".startswith(f"{branch}/") or branch.startswith(f"{taken}/"):
            raise GitError(f"there is a branch {taken} already")


async def differ(git: Git, one: str, other: str) -> bool:
    return len(set(await _trees(git, one, other))) > 1


async def squash(git: Git, branch: str, onto: str, title: str, body: str) -> str:
    """Make the branch one commit on top of ``onto``, with the same files and by the same author."""
    ref = f"refs/heads/{branch}"
    tree, who = (await git.text("show", "-s", "--no-show-signature", "--format=%T%n%an <%ae>", ref)).split("\n")
    message = f"{shortened(title, _SUBJECT_LENGTH)}\n\n{body}\n".replace("\0", "").encode(errors="replace")
    head = os.fsencode(f"commit {ref}\ncommitter {who} now\ndata {len(message)}\n")
    # Unlike commit-tree, this writes a pack. Each loose object would cost every later task's checkpoints a folder.
    importing = _as_us(git).using("fastimport.unpackLimit=0")
    stream = head + message + f'from {onto}\nM 040000 {tree} ""\n'.encode()
    await importing.run("fast-import", "--quiet", "--force", "--date-format=now", stdin=stream)
    return await git.text("rev-parse", ref)


async def advance(git: Git, branch: str, old: str | None, new: str) -> None:
    """With no ``old``, the branch is made."""
    ref = f"refs/heads/{branch}"
    if old and (folder := await git.text("for-each-ref", "--format=%(worktreepath)", ref)):
        raise GitError(f"{branch} is checked out in {folder}")
    await _as_us(git).run("update-ref", "-m", "tideover", ref, new, old or "")


async def merge_into(worktree: Path, commit: str) -> bool:
    """Return false, and change nothing, if it does not merge cleanly."""
    git = _as_us(Git(worktree))
    options = ("--ff", "--no-edit", "--no-gpg-sign", "--no-verify-signatures", "--no-squash", "--commit")
    if await git.using("rerere.enabled=false").answer("merge", *options, commit) is not None:
        return True
    await git.answer("merge", "--abort")
    return False


async def shelve(git: Git, worktree: Path, branch: str, run_id: str) -> None:
    """Take a branch that has nothing of its own out of the user's list. Git still finds it as ``tideover/ID``."""
    if (tip := await tip_of(git, branch)) is not None:
        await _as_us(git).run("update-ref", REFS + run_id, tip)
        if await Git(worktree).answer("symbolic-ref", "HEAD") == f"refs/heads/{branch}":
            await _as_us(Git(worktree)).run("update-ref", "--no-deref", "HEAD", tip)
        await git.run("update-ref", "-d", f"refs/heads/{branch}", tip)


async def unshelve(git: Git, branch: str, run_id: str) -> None:
    if (tip := await git.commit_of(REFS + run_id)) is not None:
        if await tip_of(git, branch) is None:
            await advance(git, branch, None, tip)
        await git.run("update-ref", "-d", REFS + run_id)


async def changes(git: Git, base: str, tip: str) -> Work:
    [files] = await git.diff_trees([await _trees(git, base, tip)])
    found = []
    for line in await git.fields("diff-tree", "-r", "-z", "--numstat", base, tip):
        added, removed, path = line.split("\t", 2)
        old, new = files[path]
        counts = (None, None) if added == "-" else (int(added), int(removed))
        name = path.encode(errors="replace").decode()
        found.append(Change(name, "added" if old is None else "deleted" if new is None else "modified", *counts))
    patch = (await git.run("diff-tree", "-r", "--patch", base, tip)).out
    return Work(changes=found, diff=patch[:_DIFF_KEPT].decode(errors="ignore"))


async def _trees(git: Git, one: str, other: str) -> tuple[str, str]:
    first, second = (await git.text("rev-parse", f"{one}^{{tree}}", f"{other}^{{tree}}")).split()
    return first, second


def _as_us(git: Git) -> Git:
    """A merge, and an entry in a reflog, need a name."""
    return git.using(**OUR_IDENTITY)
