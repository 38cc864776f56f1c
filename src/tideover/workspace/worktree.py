"""A git worktree and branch of a run's own, so that several runs can work on one repository at once."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tideover.files import locked
from tideover.workspace import survey
from tideover.workspace.git import GITLINK, Git, GitError, folders_above, is_among
from tideover.workspace.left_out import listed
from tideover.workspace.repository import Repository, path_in

_HOLDER = "tideover-store"
"""In a worktree's own git folder: names the store of the run that has it now."""
_SETTINGS = (
    *(".claude/", ".codex/", ".gemini/", ".opencode/", ".pi/", ".agents/"),
    *(".env", ".mcp.json", ".geminiignore", "opencode.json", "opencode.jsonc"),
    *("AGENTS.md", "AGENTS.override.md", "CLAUDE.md", "CLAUDE.local.md", "GEMINI.md"),
)
"""What holds the user's rules for a project, whether or not git tracks it."""
_REMOVAL_TRIES = 20
"""The git of a killed tideover goes on checking files out until their folder is gone."""
_NOT_SETTINGS = ("node_modules/", "worktrees/")


def is_agents_setting(path: str) -> bool:
    """Whether an agent can take an address or a command from this file. Its instructions are only text."""
    names = {name.rstrip("/") for name in _SETTINGS if not name.endswith(".md")}
    return not names.isdisjoint(path.lower().split("/"))


@dataclass
class Furnished:
    notes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """The ignored folders and large ignored files that only the user's checkout has."""
    copied: list[str] = field(default_factory=list)


async def main_checkout(origin: Path) -> Repository:
    if variable := next((name for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE") if name in os.environ), None):
        raise GitError(f"{variable} is set, and would send the agent's git back to this checkout")
    return await Repository.around(origin)


async def check_out(git: Git, folder: Path, branch: str, start: str | None = None) -> None:
    """With ``start``, the branch is new."""
    which = ("--no-track", "-b", branch, str(folder), start) if start else (str(folder), branch)
    async with one_at_a_time(folder):
        if not start and not folder.exists():
            await git.answer("worktree", "remove", str(folder))  # git may still list it
        await git.run("worktree", "add", "--quiet", "--no-checkout", *which)
    await Git(folder).run("reset", "--quiet", "--hard", "--no-recurse-submodules")


async def switch(folder: Path, *where: str) -> None:
    """It keeps ignored and untracked files, and drops changes to tracked ones."""
    await Git(folder).run("checkout", "--quiet", "--force", "--no-recurse-submodules", *where, "--")


async def delete(git: Git, folder: Path) -> None:
    """Whatever it holds, also if it is half made."""
    async with one_at_a_time(folder):
        for _ in range(_REMOVAL_TRIES):
            shutil.rmtree(folder, ignore_errors=True)
        await git.answer("worktree", "remove", "--force", "--force", str(folder))


def one_at_a_time(folder: Path) -> contextlib.AbstractAsyncContextManager[None]:
    """Git fails on a worktree that another git has half made or half removed."""
    folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.parent.mkdir(exist_ok=True)
    return locked(folder.parent.with_suffix(".lock"))


def relink(repository: Repository) -> None:
    """Write a worktree's ``.git`` again, if the agent has deleted it."""
    if repository.exists() and not os.path.lexists(link := Path(repository.top, ".git")):
        link.write_bytes(os.fsencode(f"gitdir: {repository.git_dir}\n"))


def holder(repository: Repository) -> Path | None:
    with contextlib.suppress(FileNotFoundError):
        return Path(os.fsdecode(Path(repository.git_dir, _HOLDER).read_bytes()))
    return None


def holder_file(repository: Repository) -> Path:
    return Path(repository.git_dir, _HOLDER)


async def furnish(main: Repository, top: Path, subfolder: str, *, copy: bool) -> Furnished:
    """Give a checkout what git does not: small ignored files, the user's settings and hooks, and submodules."""
    home, result = Path(main.top), Furnished()
    git = await main.git.without_filters()
    asked = ("--porcelain", "-z", "-unormal", "--ignored=matching", "--no-renames", "--ignore-submodules=dirty")
    status = await git.fields("--no-optional-locks", "status", *asked)
    ignored = survey.as_whole_folders(home, {line[3:] for line in status if line[0] == "!"})
    if copy:
        if any(line[0] not in "?!" for line in status):
            result.notes.append("The worktree lacks your uncommitted changes.")
        others = ignored | {line[3:] for line in status if line[0] == "?"}
        chosen = await git.fields("config", "-z", "--get-all", "core.hooksPath")  # the last is our own
        hooks = os.path.normpath(chosen[-2] if len(chosen) > 1 else os.sep)
        rules = [folder + name for folder in ("", *folders_above(subfolder)) for name in _SETTINGS]
        rules += [f"{hooks}/"] * (not hooks.startswith((os.sep, "~", os.pardir, ".git/")))
        plain = [path for path in ignored if (home / path).is_file() and (top / path).parent.is_dir()]
        wanted = [path for rule in rules for path in _files_of(home, rule) if is_among(path, others)]
        for path in (*wanted, *survey.small_ones(await survey.statuses(home, plain))):
            if not os.path.lexists(top / path) and top in (top / path).resolve().parents:
                (top / path).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    shutil.copy2(home / path, top / path)
                    result.copied.append(path)
        if lacking := await _check_out_submodules(home, top):
            result.notes.append(f"The worktree lacks submodules that your checkout cannot give it: {listed(lacking)}.")
    result.missing = sorted(
        path
        for path in ignored
        if not os.path.lexists(top / path) and "__pycache__" not in path and not path.endswith("_cache/")
    )
    return result


def _files_of(home: Path, rule: str) -> Iterator[str]:
    if (home / rule).is_file():
        yield rule
    elif rule.endswith("/"):
        for path, _, _ in survey.walk(home, rule, {rule + name for name in _NOT_SETTINGS}):
            if (home / path).is_file():
                yield path


async def _check_out_submodules(home: Path, top: Path) -> list[str]:
    """Clone each from the user's own, which needs no network and no password. Return those that could not be."""
    if not (top / ".gitmodules").exists():
        return []
    lacking = []
    for line in await Git(top).fields("ls-files", "-sz"):
        if not line.startswith(GITLINK):
            continue
        path, commit = path_in(line), line.split()[1]
        source, inner = home / path, Git(top / path).using(GIT_DIR=".git")
        try:
            if (top / path / ".git").exists():
                await inner.answer("fetch", "--quiet", str(source), commit)
            else:
                url = await Git(source).using(GIT_DIR=".git").answer("config", "remote.origin.url")
                await Git(top).run("clone", "--quiet", "--no-checkout", "--origin=origin", "--", str(source), path)
                if url:
                    await inner.run("remote", "set-url", "--", "origin", url)
            await inner.run("checkout", "--quiet", "--force", "--detach", commit)
            await inner.run("update-ref", "refs/remotes/tideover/start", commit)  # by this, later commits are told
            lacking += [f"{path}/{each}" for each in await _check_out_submodules(source, top / path)]
        except GitError:
            lacking.append(path)
    return lacking
