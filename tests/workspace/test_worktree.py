"""A run's own worktree and branch, on real git."""

import asyncio
import shutil

import pytest

from tests.support.machine import until
from tideover.errors import TideoverError
from tideover.workspace import removal
from tideover.workspace.git import GitError


@pytest.fixture(autouse=True)
def _repository(project):
    project.commit("mkdir sub; echo old > sub/file; echo '.env\nnode_modules/\nresults/\n.husky/_' > .gitignore")


def changed(project, branch="tideover/a"):
    return project.sh(f"git diff --name-only main...{branch}").split()


async def test_five_runs_at_once_each_commit_only_their_own_work(project):
    project.sh("echo mine > sub/file")

    async def run(name):
        workspace, saved = await project.run(f"cp file {name}", name, worktree=True, origin=str(project.folder / "sub"))
        assert (workspace.notes, saved.ref) == (
            ["The worktree lacks your uncommitted changes."],
            f"refs/heads/tideover/{name}",
        )
        assert project.sh(f"git status --porcelain; cat {name}", workspace.directory) == "old"
        assert project.folder not in workspace.writable
        return changed(project, workspace.branch)

    assert await asyncio.gather(*map(run, "abcde")) == [[f"sub/{name}"] for name in "abcde"]
    assert project.sh("git status --porcelain --branch").splitlines() == ["## main", " M sub/file"]


async def test_the_commit_says_what_changed_and_passes_by_hooks_signing_and_a_stale_index_lock(project):
    project.sh(
        "mkdir .git/hooks; cd .git/hooks;"
        "echo 'exit 1' | tee pre-commit commit-msg post-checkout > reference-transaction;"
        "chmod +x *; git config commit.gpgsign true; git config gpg.program false"
    )
    for event in ("reference-transaction", "post-index-change", "post-checkout"):  # git 2.54 reads these
        project.sh(
            f"git config hook.mine.command 'touch {project.folder}/ran'; git config --add hook.mine.event {event}"
        )
    workspace, _ = await project.run("touch work $(git rev-parse --git-dir)/index.lock", worktree=True)
    project.sh("git config user.name Ada; git config user.email ada@example.com")
    await project.run("cd sub; seq 9 | xargs touch; rm file", worktree=True)
    await project.save(workspace)
    log = project.sh("git log --format='%an: %s' main..tideover/a").splitlines()
    assert not (project.folder / "ran").exists()
    assert log == ["Ada: Change 10 files in sub", "tideover: Add work"]
    assert project.sh("git log -1 --format=%b tideover/a") == "Done.\n\nTask: Fix the tides\n\nWork of tideover run a."


async def test_the_agents_own_commits_are_kept_even_on_another_branch_and_without_its_git_file(project):
    script = "git checkout -b feature; git commit --allow-empty -m 'By the agent'; touch work; rm .git"
    workspace, saved = await project.run(script, worktree=True, completed=True)
    assert project.sh("git log --format=%s", workspace.directory).splitlines() == ["Add work", "By the agent", "First"]
    assert (project.sh("git log -1 --format=%s feature"), saved.ref, saved.problem) == ("By the agent", None, None)
    assert (await workspace.undo()).kept_on.startswith("tideover/a-undone")
    assert (changed(project), project.sh("git status -s", workspace.directory)) == ([], "")


async def test_it_has_the_users_small_ignored_files_settings_and_hooks_and_commits_none(project):
    project.sh(
        "mkdir -p .claude .husky/_ node_modules/x .venv/bin; echo '*' > .venv/.gitignore;"
        "git config core.hooksPath .husky/_;"
        "echo secret | tee .env sub/.env .claude/settings.json opencode.json node_modules/x/y .venv/pyvenv.cfg > draft;"
        "echo 'touch hooked' > .husky/_/pre-commit; chmod +x .husky/_/*"
    )
    workspace = await project.start(worktree=True)
    has = {path for path, (_, content) in project.files(workspace.top).items() if content == b"secret\n"}
    assert has == {".env", "sub/.env", ".claude/settings.json", "opencode.json"}
    assert workspace.missing == [".venv/", "node_modules/"]
    project.sh("touch made-by-setup", workspace.top)
    await workspace.checkpoint("set-up", by="setup")
    project.sh(
        f"ln -s {project.folder}/node_modules .; echo more >> opencode.json; git add -Af; git commit -m All",
        workspace.top,
    )

    saved = await project.save(workspace)

    assert project.sh("git log --format= --name-only main..tideover/a").split() == ["hooked"]
    assert (saved.problem, b"secret" in await workspace.patch()) == (None, False)


async def test_submodules_come_from_the_users_checkout_and_work_in_one_is_a_problem(project):
    project.sh(
        "git init ../lib; echo old > ../lib/file; git -C ../lib add .; git -C ../lib commit -m First;"
        "git -c protocol.file.allow=always submodule add ../lib lib; git commit -m Lib; rm -rf ../lib"
    )
    workspace, saved = await project.run("cp lib/file copy", worktree=True)
    assert (changed(project), saved.problem, saved.notes, workspace.notes) == (["copy"], None, [], [])
    assert await removal.remove(workspace.top, dry_run=True)
    _, saved = await project.run("echo new > lib/file", worktree=True)
    assert saved.problem == f"The branch lacks the changes to lib. The files are in {workspace.top}."


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("touch work $(git rev-parse --git-dir)/HEAD.lock", "HEAD.lock"),
        (
            "echo b > sub/file; git commit -am B; git merge other || :",
            "git merge unfinished, with conflicts in sub/file",
        ),
    ],
)
async def test_a_commit_that_fails_or_would_have_conflict_markers_is_a_problem(project, script, why):
    project.sh("git checkout -b other; echo a > sub/file; git commit -am A; git checkout main")
    workspace, saved = await project.run(script, worktree=True, completed=True)
    assert why in saved.problem and saved.problem.endswith(f"The files are in {workspace.top}.")
    assert "<<<" not in project.sh("git show tideover/a:sub/file")
    assert b"diff --git" in await workspace.patch()


@pytest.mark.parametrize("then", ["git commit -qam Merged", "git add -A; git merge --quit"])
async def test_conflict_markers_that_the_agent_passed_off_as_resolved_are_a_problem(project, then):
    project.sh("git checkout -b other; echo a > sub/file; git commit -am A; git checkout main")
    script = f"echo b > sub/file; git commit -am B; git merge other || :; cp sub/file example-of-a-conflict; {then}"
    _, saved = await project.run(script, worktree=True, completed=True)
    assert saved.problem == "The agent left conflict markers in sub/file, so the branch is not fit to merge."


async def test_a_resume_finds_the_worktree_as_it_was_left_or_checks_it_out_again(project):
    workspace, _ = await project.run("touch committed", worktree=True)
    project.sh("touch mine", workspace.top)
    workspace = await project.start(worktree=True)
    assert ((workspace.top / "mine").exists(), workspace.is_new_checkout) == (True, False)
    project.sh("touch before-a-power-cut", workspace.top)
    await workspace.checkpoint("timer")

    shutil.rmtree(workspace.top)
    workspace, _ = await project.run(":", worktree=True)
    assert (changed(project), workspace.is_new_checkout) == (["before-a-power-cut", "committed"], True)

    await workspace.discard()
    assert workspace.top.exists()
    project.sh(f"git worktree remove {workspace.top}; git branch -D tideover/a")
    with pytest.raises(TideoverError, match="branch tideover/a are both gone"):
        await project.start(worktree=True)


async def test_a_run_of_the_release_is_taken_over_with_its_work(project):
    folder = project.workspace(worktree=True).place.worktree
    project.sh(
        f"git config core.autocrlf true; git worktree add -b tideover/a {folder}; git commit --allow-empty -m Later"
    )
    project.sh("touch committed; git add .; git commit -m Work; touch uncommitted", folder)
    workspace, _ = await project.run("touch new", worktree=True)
    assert list(await project.changes(workspace)) == changed(project) == ["committed", "new", "uncommitted"]


async def test_a_worktree_is_handed_on_with_what_its_set_up_made(project):
    project.sh("echo secret > opencode.json")
    first = await project.start(worktree="shared")
    project.sh("mkdir node_modules; touch node_modules/x generated", first.top)
    await first.checkpoint("set-up", by="setup")
    project.sh("echo one > one", first.top)
    with pytest.raises(TideoverError, match="uncommitted changes, in one"):
        await project.start("b", worktree="shared")
    await project.save(first)
    await (await project.start("b", worktree="shared")).discard()
    assert project.sh("git branch --show-current", first.top) == "tideover/a"

    second, _ = await project.run("ls node_modules > two", "b", worktree="shared", base="tideover/a", branch="tides")
    await project.run("touch three", "c", worktree="shared")

    assert (changed(project, "tides"), project.sh("git show tides:two")) == (["one", "two"], "x")
    assert (changed(project, "tideover/c"), second.is_new_checkout) == (["three"], False)
    await project.save(first)
    assert await first.show("--name-only") == b"one\n"
    with pytest.raises(GitError, match="another run has it"):
        await first.undo()
    resumed, _ = await project.run("touch four", worktree=True)
    assert list(await project.changes(resumed)) == changed(project) == ["four", "one"]


async def test_removal_keeps_the_branch_and_anything_that_no_branch_has(project):
    project.sh("echo secret > .env; git config status.showUntrackedFiles no")
    workspace = await project.start(worktree=True)
    folder = workspace.top
    project.sh("mkdir results; touch results/by-setup litter", folder)
    await workspace.checkpoint("set-up", by="setup")
    project.sh("echo work > work; mkdir node_modules; touch node_modules/x", folder)
    await project.save(workspace)
    for do, why, take_back in [
        ("touch new", "uncommitted changes, in new", "rm new"),
        ("git checkout --detach; git commit --allow-empty -m Loose", "on no branch", "git checkout -"),
        ("git init sub", "another repository, in sub", "rm -rf sub/.git"),
        (
            "git update-index --assume-unchanged work",
            "overlook changes to work",
            "git update-index --no-assume-unchanged work",
        ),
        ("touch results/model.bin", "only copy of ignored files, in results/", "rm results/model.bin"),
        ("echo more >> .env", "only copy of ignored files, in .env", "echo secret > .env"),
        ("git worktree lock .", "locked", "git worktree unlock ."),
    ]:
        project.sh(do, folder)
        with pytest.raises(GitError, match=why):
            await removal.remove(folder)
        project.sh(take_back, folder)

    assert (await removal.remove(folder, dry_run=True), folder.exists()) == (True, True)
    assert (await removal.remove(folder), folder.exists(), await removal.remove(folder)) == (True, False, False)
    assert (project.sh("git show tideover/a:work"), len(project.sh("git worktree list").splitlines())) == ("work", 1)


async def test_a_worktree_whose_repository_is_gone_stays_unless_forced(project):
    workspace = await project.start(worktree=True)
    shutil.rmtree(project.folder)
    assert "repository is gone" in (await project.save(workspace)).problem
    with pytest.raises(GitError, match="repository is gone"):
        await removal.remove(workspace.top)
    assert (await removal.remove(workspace.top, force=True), workspace.top.exists()) == (True, False)


async def test_it_is_refused_where_it_cannot_work_and_nothing_is_left(project):
    project.sh("git init ../empty; git branch taken; echo 'file filter=broken' > .git/info/attributes")
    project.sh("git config filter.broken.smudge false; git config filter.broken.required true")
    for place, why in [
        ({"origin": str(project.machine.home)}, "not a git repository"),
        ({"origin": str(project.machine.root / "empty")}, "no commit"),
        ({"base": "--nothing"}, "no commit --nothing"),
        ({"branch": "taken"}, "branch taken already"),
        ({"branch": "-a b"}, "cannot be the name"),
        ({}, "filter"),
    ]:
        workspace = project.workspace(worktree=True, **place)
        with pytest.raises(TideoverError, match=why):
            await workspace.prepare()
        await workspace.discard()
    assert (project.sh("git branch"), len(project.sh("git worktree list").splitlines())) == ("* main\n  taken", 1)


async def test_a_checkout_that_was_cut_short_is_discarded_by_another_process(project):
    started = project.machine.root / "started"
    project.sh(
        f"echo 'file filter=slow' > .git/info/attributes; git config filter.slow.smudge 'touch {started}; sleep 600'"
    )
    preparing = asyncio.create_task(project.start(worktree=True))
    await until(started.exists)
    preparing.cancel()
    await asyncio.wait([preparing])
    assert (await project.save(project.workspace(worktree=True))).ref is None
    await project.workspace(worktree=True).discard()
    assert (project.sh("git branch"), len(project.sh("git worktree list").splitlines())) == ("* main", 1)
