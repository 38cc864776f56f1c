"""A run's own worktree and branch, on real git."""

import asyncio
import shutil

import pytest

from tideover.errors import TideoverError
from tideover.workspace import worktree as worktrees
from tideover.workspace.snapshot import GitError, Workspace


@pytest.fixture
def repository(machine, monkeypatch):
    monkeypatch.setattr("os.environ", machine.env)  # with no git identity
    machine.git("init", "-b", "main")
    (machine.work / "sub").mkdir()
    (machine.work / "sub/file").write_text("old")
    machine.git("add", ".")
    machine.git("commit", "-m", "First")
    return machine.work


async def commit(worktree, title="Fix the tides"):
    workspace = Workspace(worktree.directory)
    return await worktree.commit(workspace, await workspace.snapshot(), title)


async def test_five_runs_at_once_each_commit_only_their_own_work(machine, repository):
    (repository / "sub/file").write_text("the user's edit")

    async def run(name):
        worktree = await worktrees.create(repository / "sub", name)
        assert (worktree.directory / "file").read_text() == "old"
        assert worktree.notes == ["The worktree starts from HEAD, without your uncommitted changes."]
        (worktree.directory / name).write_text("work")
        assert [await commit(worktree), await commit(worktree)] == [True, False]
        assert machine.git("status", "--porcelain", cwd=worktree.directory) == ""
        return machine.git("diff", "--name-only", f"main...{worktree.branch}")

    assert await asyncio.gather(*map(run, "abcde")) == [f"sub/{name}" for name in "abcde"]
    assert machine.git("status", "--porcelain", "--branch").splitlines() == ["## main", " M sub/file"]


async def test_the_commit_needs_no_identity_and_passes_by_hooks_signing_and_a_stale_lock(machine, repository):
    for hook in ("pre-commit", "commit-msg", "post-checkout", "reference-transaction"):
        (repository / ".git/hooks" / hook).write_text("#!/bin/sh\nexit 1\n")
        (repository / ".git/hooks" / hook).chmod(0o755)
    machine.git("config", "commit.gpgsign", "true")
    machine.git("config", "gpg.program", "false")
    worktree = await worktrees.create(repository, "a")
    (repository / ".git/worktrees/a/index.lock").touch()
    (worktree.directory / "work").write_text("one")
    await commit(worktree, "Fix\0 it\n\nand more")
    machine.git("config", "user.name", "Ada")
    machine.git("config", "user.email", "ada@example.com")
    (worktree.directory / "work").write_text("two")
    await commit(worktree, "潮" * 100)
    log = machine.git("log", "--format=%an: %s", f"main..{worktree.branch}").splitlines()
    assert log == [f"Ada: {'潮' * 71}…", "tideover: Fix it"]


async def test_the_agents_own_commits_are_kept_even_on_another_branch(machine, repository):
    worktree = await worktrees.create(repository, "a")
    machine.git("checkout", "-b", "feature", cwd=worktree.directory)
    machine.git("commit", "--allow-empty", "-m", "By the agent", cwd=worktree.directory)
    (worktree.directory / "work").write_text("work")
    await commit(worktree)
    assert machine.git("log", "--format=%s", worktree.branch).splitlines() == ["Fix the tides", "By the agent", "First"]
    assert machine.git("log", "-1", "--format=%s", "feature") == "By the agent"


async def test_a_resume_finds_the_worktree_as_it_was_left_or_checks_its_branch_out_again(machine, repository):
    worktree = await worktrees.create(repository / "sub", "a")
    (worktree.directory / "committed").touch()
    await commit(worktree)
    (worktree.directory / "uncommitted").touch()
    assert await worktrees.reopen(repository / "sub", "a") == worktree
    assert (worktree.directory / "uncommitted").exists()

    shutil.rmtree(worktree.directory.parent)
    assert await worktrees.reopen(repository / "sub", "a") == worktree
    assert (worktree.directory / "committed").exists()

    await worktree.discard()
    assert machine.git("branch", "--format=%(refname:short)") == "main"
    with pytest.raises(TideoverError, match="branch tideover/a are both gone"):
        await worktrees.reopen(repository, "a")


async def test_removal_keeps_the_branch_and_anything_that_no_branch_has(machine, repository):
    worktree = await worktrees.create(repository, "a")
    folder = worktree.directory
    machine.git("config", "status.showUntrackedFiles", "no")
    (folder / "work").write_text("work")
    with pytest.raises(GitError, match="uncommitted changes"):
        await worktrees.remove("a")
    machine.git("checkout", "--detach", cwd=folder)
    machine.git("add", ".", cwd=folder)
    machine.git("commit", "-m", "Detached", cwd=folder)
    with pytest.raises(GitError, match="on no branch"):
        await worktrees.remove("a")
    await commit(worktree)
    machine.git("init", cwd=folder / "sub")
    with pytest.raises(GitError, match="another repository, in sub"):
        await worktrees.remove("a")
    shutil.rmtree(folder / "sub/.git")
    for flag in ("assume-unchanged", "skip-worktree"):
        machine.git("update-index", f"--{flag}", "work", cwd=folder)
        with pytest.raises(GitError, match="overlook changes to work"):
            await worktrees.remove("a")
        machine.git("update-index", f"--no-{flag}", "work", cwd=folder)

    assert (await worktrees.remove("a", dry_run=True), folder.exists()) == (True, True)
    assert (await worktrees.remove("a"), folder.exists(), await worktrees.remove("a")) == (True, False, False)
    assert machine.git("show", "tideover/a:work") == "work"


async def test_a_worktree_whose_repository_is_gone_stays(machine, repository):
    await worktrees.create(repository, "a")
    shutil.rmtree(repository)
    with pytest.raises(GitError, match="repository is gone"):
        await worktrees.remove("a")


async def test_it_is_refused_where_it_cannot_work_and_nothing_is_left(machine, repository):
    machine.git("init", empty := machine.root / "empty")
    for folder, why in [(machine.home, "not a git repository"), (empty, "no commit")]:
        with pytest.raises(TideoverError, match=why):
            await worktrees.create(folder, "a")
    (repository / ".git/info/attributes").write_text("file filter=broken\n")
    machine.git("config", "filter.broken.smudge", "false")
    machine.git("config", "filter.broken.required", "true")
    with pytest.raises(TideoverError, match="filter"):
        await worktrees.create(repository, "a")
    assert (machine.git("branch"), len(machine.git("worktree", "list").splitlines())) == ("* main", 1)
