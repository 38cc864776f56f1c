"""What goes onto ``refs/tideover/ID`` and into the patch, on real git."""

import asyncio
import os
import shutil
import sys

import pytest

from tests.support.machine import alive, until
from tideover.budgets import MIB
from tideover.errors import TideoverError
from tideover.workspace.saving import drop_snapshot


def outside_objects(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not {"objects", "tideover"} & set(path.parts[-3:])}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def applied(project, patch, at="main"):
    """The files of a clone after ``git apply``."""
    (project.machine.root / "changes.patch").write_bytes(patch)
    project.sh(
        f"rm -rf ../clone; git clone -q . ../clone; cd ../clone; git checkout -q {at}; git apply ../changes.patch"
    )
    return {path: content for path, (_, content) in project.files(project.machine.root / "clone").items() if content}


async def test_a_snapshot_has_untracked_files_and_touches_nothing(project):
    project.commit("for name in changed deleted staged; do echo old > $name; done; echo ignored > .gitignore")
    project.sh("git config commit.gpgsign true; echo mine > untracked")
    workspace = await project.start(ours=[str(project.folder / "out")])
    project.sh("rm deleted; mkdir out; echo new | tee changed staged ignored 'новый файл' > out/run.json")
    project.sh("git add staged")
    before = outside_objects(project.folder)

    saved = await project.save(workspace)

    assert (saved.ref, saved.notes, saved.problem, saved.is_whole) == ("refs/tideover/a", [], None, True)
    assert outside_objects(project.folder) == before
    changes = project.sh(f"git -c core.quotePath=false diff --name-status HEAD {saved.ref}")
    assert changes.splitlines() == ["M\tchanged", "D\tdeleted", "M\tstaged", "A\tuntracked", "A\tновый файл"]
    shutil.rmtree(workspace.place.store)
    assert project.sh(f"git fsck --strict --no-dangling; git show '{saved.ref}:новый файл'") == "new"


async def test_with_no_commits_from_a_subfolder_and_beside_an_empty_nested_repository(project):
    project.sh("git init; mkdir sub; git init nested")
    workspace, saved = await project.run("echo work > ../top", origin=str(project.folder / "sub"))
    assert (project.names_in(saved.ref), await project.changes(workspace)) == (["top"], {"top": "added"})


async def test_in_a_linked_worktree_of_a_repository_with_sha256(project):
    project.sh("git init --object-format=sha256; git commit --allow-empty -m First; git worktree add ../linked")
    workspace, saved = await project.run("echo work > file", origin=str(linked := project.machine.root / "linked"))
    assert project.sh(f"git show {saved.ref}:file") == "work"
    assert workspace.writable[:2] == [linked, project.folder / ".git"]


async def test_rounds_leave_nothing_in_the_users_repository_and_every_leases_snapshot_is_kept(project):
    project.commit()
    workspace, before = await project.start(), size_of(project.folder / ".git")
    for _ in range(3):
        (project.folder / "data").write_bytes(os.urandom(MIB // 4))
        await workspace.checkpoint("answer")
    assert (await project.save(workspace, completed=True)).ref is None
    assert size_of(project.folder / ".git") == before

    await project.run("echo one > data")
    first = project.sh("git rev-parse refs/tideover/a; git checkout -q --orphan other; rm data")
    workspace, saved = await project.run("echo two > second")
    await project.save(project.workspace())
    assert project.sh(f"git rev-parse {saved.ref}^@") == first
    assert size_of(project.folder / ".git") - before < MIB // 8


async def test_the_patch_has_the_work_and_nothing_of_the_users_own_or_the_checks(project):
    project.commit("echo '.env\ncache/' > .gitignore; echo old | tee edited formatted lock > hushed")
    project.sh("git tag base; git update-index --assume-unchanged hushed; mkdir cache")
    project.sh("echo secret | tee .env cache/key untouched > touched; echo mine > edited")
    workspace = await project.start()
    project.sh("git stash -uq")
    await workspace.checkpoint("timer")
    project.sh("git stash pop -q; echo new | tee touched formatted > hushed; echo other >> .env; rm .gitignore")
    (project.folder / "binary").write_bytes(bytes(range(256)))
    await workspace.checkpoint("answer")
    project.sh("echo NEW | tee formatted lock > litter.pyc")
    await workspace.checkpoint("check", by="check")
    project.sh("git add . ':!cache'; git commit -qm 'By the agent'")

    saved = await project.save(workspace)

    assert applied(project, await workspace.patch(), "base") == {
        "binary": bytes(range(256)),
        "edited": b"mine\n",
        "formatted": b"NEW\n",
        "hushed": b"new\n",
        "lock": b"old\n",
        "touched": b"new\n",
    }
    assert project.names_in(saved.ref) == ["binary", "edited", "formatted", "hushed", "lock", "touched", "untouched"]
    assert list(await project.changes(workspace)) == [".gitignore", "binary", "formatted", "hushed", "touched"]
    assert "other" not in await workspace.diff(MIB)
    assert "The run committed what you had not: .env, edited, untouched." in saved.notes


async def test_the_patch_outlives_the_repository_and_goes_on_in_another_folder(project):
    project.commit("echo old > file")
    project.sh("git clone -q . ../other")
    workspace, _ = await project.run("echo new > file; rm -rf .git")
    other = await project.start("b", origin=str(project.machine.root / "other"))
    await other.apply(await workspace.patch())
    assert ((other.directory / "file").read_text(), await project.changes(other)) == ("new\n", {"file": "modified"})


@pytest.mark.parametrize("in_repository", [True, False])
async def test_a_patch_cannot_reach_outside_the_folder_or_into_git(project, in_repository):
    project.commit() if in_repository else None
    project.sh("mkdir ../outside out; echo secret > ../outside/key; ln -s ../outside link")
    workspace = await project.start(ours=[str(project.folder / "out")])
    before = project.files(), project.files(project.machine.root / "outside")
    new = "diff --git a/{0} b/{0}\nnew file mode 100644\n--- /dev/null\n+++ b/{0}\n@@ -0,0 +1 @@\n+x\n"
    copy = "diff --git a/../outside/key b/key\nsimilarity index 100%\ncopy from ../outside/key\ncopy to key\n"
    for patch in (*map(new.format, ("../outside/new", ".git/new", "link/new", "out/run.json")), copy, "no patch"):
        with pytest.raises(TideoverError, match="cannot apply the patch"):
            await workspace.apply(patch.encode())
    assert (project.files(), project.files(project.machine.root / "outside")) == before
    assert not (project.folder / ".git/new").exists()


async def test_a_large_untracked_file_is_named_and_all_else_is_saved(project):
    project.commit("echo small > tracked.bin")
    workspace = await project.start()
    for name, size in [("tracked.bin", 10 * MIB + 1), ("at-the-limit.bin", 10 * MIB), ("model.bin", 10 * MIB + 1)]:
        with (project.folder / name).open("wb") as file:
            file.truncate(size)
    project.sh("echo work > work")

    saved = await project.save(workspace)

    assert project.names_in(saved.ref) == ["at-the-limit.bin", "tracked.bin", "work"]
    assert project.sh(f"git cat-file -s {saved.ref}:tracked.bin") == str(10 * MIB + 1)
    assert saved.notes == ["Left out of the saved work (untracked and over 10 MiB): model.bin."]
    project.sh("rm at-the-limit.bin model.bin")
    await workspace.checkpoint("answer")
    hurried = await workspace.patch(within=0)
    assert (b"+work" in hurried, b"b/tracked.bin" in hurried) == (True, False)
    assert workspace.patch_notes == ["Left out of the patch (there was no time): tracked.bin."]
    assert (b"b/tracked.bin" in await workspace.patch(), workspace.patch_notes) == (True, [])


async def test_a_patch_that_must_be_short_drops_whole_files(project):
    project.commit()
    workspace, _ = await project.run("seq 1000 > long; echo a > a; echo z > z")
    assert applied(project, await workspace.patch(most=1000)) == {"a": b"a\n", "z": b"z\n"}
    assert workspace.patch_notes == ["Left out of the patch (too large): long."]
    assert len(await workspace.diff(100)) == 100


async def test_a_git_init_in_a_subfolder_is_saved_and_a_clone_is_named(project):
    project.commit("echo '*.log' > .gitignore")
    _, saved = await project.run(
        "for folder in app app/inner; do git init $folder; echo work | tee $folder/main.py > $folder/debug.log; done;"
        "git -C app add main.py; git -C app commit -m First; git clone app vendor"
    )
    assert project.names_in(saved.ref) == [".gitignore", "app/inner/main.py", "app/main.py"]
    assert [note.rpartition(": ")[2] for note in saved.notes] == ["app/.git, app/inner/.git.", "vendor/."]
    project.sh("git fsck --strict")


async def test_changes_inside_a_submodule_are_named_and_can_be_undone(project):
    project.commit("git init lib; echo old > lib/file; git -C lib add .; git -C lib commit -m First")
    project.sh("echo mine > lib/file")
    workspace = await project.start()
    before = await workspace.fingerprint()
    project.sh("echo work > lib/file")
    assert await workspace.fingerprint() != before
    saved = await project.save(workspace)
    assert saved.notes == ["Left out of the saved work (changes inside a submodule): lib."]
    assert project.sh(f"git diff HEAD {saved.ref}") == ""
    await workspace.undo()
    assert project.sh("cat lib/file") == "mine"


async def test_unreadable_files_and_folders_are_named(project):
    if os.geteuid() == 0:  # root reads everything, so git is run without that power
        if not shutil.which("setpriv"):
            pytest.skip("root can read any file, and setpriv is not installed")
        project.wrap_git('exec setpriv --bounding-set=-dac_override,-dac_read_search $GIT "$@"')
    project.commit("echo old > tracked")
    _, saved = await project.run("mkdir closed; echo newer | tee tracked untracked closed/file > work; chmod 0 *[d]")
    project.sh("chmod 700 closed")
    assert (project.names_in(saved.ref), project.sh(f"git show {saved.ref}:tracked")) == (["tracked", "work"], "old")
    assert saved.notes == ["Left out of the saved work (could not be read): closed/, tracked, untracked."]


async def with_filter(project, command, name="ours"):
    project.commit(f"echo '*.dat filter={name}' > .gitattributes; echo old > old.dat")
    project.machine.git("config", f"filter.{name}.clean", command)
    project.machine.git("config", f"filter.{name}.required", "true")
    workspace = await project.start()
    project.sh("echo data > new.dat; echo work > work")
    return workspace


SLOW = "trap '' TERM; echo $$ > ../filter.pid; exec sleep 600"


async def test_a_slow_filter_costs_only_its_files_and_is_ended(project):
    saved = await project.save(await with_filter(project, SLOW), within=10)
    assert (project.names_in(saved.ref), saved.is_whole) == ([".gitattributes", "old.dat", "work"], False)
    assert saved.notes == ["Left out of the saved work (a git filter was too slow): new.dat."]
    pid = await project.machine.pid_in("../filter.pid")
    await until(lambda: not alive(pid), 5)


async def test_a_cancelled_save_ends_its_filter_and_leaves_nothing(project):
    workspace, before = await with_filter(project, SLOW), size_of(project.folder / ".git")
    saving = asyncio.create_task(project.save(workspace))
    pid = await project.machine.pid_in("../filter.pid")
    saving.cancel()
    await asyncio.wait([saving])
    await until(lambda: not alive(pid), 5)
    assert (size_of(project.folder / ".git"), len(await workspace.changes())) == (before, 2)


async def test_a_filter_is_applied_and_a_file_never_goes_out_without_it(project):
    workspace = await with_filter(project, "tr a-z A-Z")
    saved = await project.save(workspace)
    assert (project.sh(f"git show {saved.ref}:new.dat"), saved.notes) == ("DATA", [])
    assert (b"+DATA" in await workspace.patch(), "data" in await workspace.diff(MIB)) == (True, False)
    project.sh("git config filter.ours.clean false")
    saved = await project.save(workspace)
    assert "new.dat" not in project.names_in(saved.ref) and "work" in project.names_in(saved.ref)
    assert saved.notes[0].endswith("new.dat.")
    project.sh("rm -rf .git")
    await workspace.checkpoint("answer")
    assert b"+data" not in await workspace.patch()


@pytest.mark.parametrize("script", ["rm .gitattributes", "git config --remove-section filter.ours"])
async def test_a_file_stays_in_if_the_agent_removes_its_filter(project, script):
    workspace = await with_filter(project, "tr a-z A-Z")
    project.sh(script)
    saved = await project.save(workspace)
    assert "new.dat" not in project.names_in(saved.ref) and saved.notes[0].endswith("was removed): new.dat.")
    assert (b"+data" in await workspace.patch(), "+data" in await workspace.diff(MIB)) == (False, False)


async def test_the_patch_has_the_content_of_an_lfs_file(project):
    workspace = await with_filter(project, "sed s/^/pointer-to-/", "lfs")
    saved = await project.save(workspace)
    assert project.sh(f"git show {saved.ref}:new.dat") == "pointer-to-data"
    assert b"+data" in await workspace.patch()


async def test_what_there_was_no_time_for_is_saved_later_and_stays_the_agents(project):
    project.commit()
    workspace = await project.start()
    project.sh("mkdir many; cd many; seq 30 | xargs touch")
    await workspace.checkpoint("answer", within=0)
    assert await workspace.patch() == b""
    assert workspace.patch_notes == ["Left out of the patch (there was no time): 30 files in many/."]
    await workspace.checkpoint("check", by="check")
    assert not (await project.save(workspace, within=0)).is_whole
    assert len(project.names_in((await project.save(project.workspace())).ref)) == 30


@pytest.mark.parametrize("setting", ["core.autocrlf false", "core.autocrlf true", "core.splitIndex true"])
async def test_a_snapshot_equals_git_add_for_swapped_kinds_odd_names_and_a_conflict(project, setting):
    project.commit(
        f"git config {setting}; mkdir was-folder linked; printf 'old\r\n' | tee was-file was-folder/file linked/file "
        "conflict script untouched > crlf"
    )
    project.sh(
        "git checkout -b theirs; echo a > conflict; git commit -am A;"
        "git checkout main; echo b > conflict; git commit -am B"
    )
    workspace = await project.start()
    project.sh("git merge theirs || :; rm -r was-* linked; mkdir was-file; ln -s was-file linked; chmod +x script")
    odd = [os.fsdecode(b"latin-\xe9")] if sys.platform == "linux" else []
    for name in ("was-file/file", "was-folder", "crlf", "line\nbreak", ":colon", "-dash", "*", *odd):
        (project.folder / name).write_bytes(b"new\r\n")

    saved = await project.save(workspace)

    assert (project.sh(f"git rev-parse {saved.ref}^{{tree}}"), saved.notes) == (
        project.sh("git add -A; git write-tree"),
        [],
    )
    assert all(change.path.encode() and change.added is not None for change in await workspace.changes())


async def test_a_sparse_checkout_keeps_what_it_lacks(project):
    project.commit("mkdir in out; echo old | tee in/file > out/file")
    project.sh("git sparse-checkout set --sparse-index in")
    _, saved = await project.run("echo new > in/file")
    assert project.sh(f"git diff --name-status HEAD {saved.ref}") == "M\tin/file"


async def test_a_snapshots_ref_can_be_dropped(project):
    project.commit()
    await project.run("touch file")
    assert [await drop_snapshot(project.folder, "a") for _ in range(2)] == [True, False]
    assert project.sh("git for-each-ref --format='%(refname)'") == "refs/heads/main"
    assert not await drop_snapshot(project.folder / "gone", "a")
