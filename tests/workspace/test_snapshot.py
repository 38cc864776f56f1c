import asyncio
import os
import shutil
import sys

import pytest

from tests.support.machine import alive, until
from tideover.budgets import MIB
from tideover.workspace.snapshot import GitError, Workspace, drop_snapshot


@pytest.fixture
def repository(machine, monkeypatch):
    monkeypatch.setattr("os.environ", machine.env)  # with no git identity
    machine.git("init")
    return machine.work


async def salvage(folder, ours=()):
    workspace = Workspace(folder, ours)
    return await workspace.keep(await workspace.snapshot(), "abc")


def everything(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not {"objects", "tideover"} & set(path.parts[-3:])}


async def test_a_snapshot_has_untracked_files_and_touches_nothing(machine, repository):
    for name in ("changed", "deleted", "staged"):
        (repository / name).write_text("old")
    (repository / ".gitignore").write_text("ignored\n")
    machine.git("add", ".")
    machine.git("commit", "-m", "First")
    machine.git("config", "commit.gpgsign", "true")
    (repository / "deleted").unlink()
    (repository / "out").mkdir()
    for name in ("changed", "staged", "ignored", "новый файл", "out/run.json"):
        (repository / name).write_text("new")
    machine.git("add", "staged")
    before = everything(repository)

    ref = await salvage(repository, [repository / "out"])

    assert everything(repository) == before
    changes = machine.git("-c", "core.quotePath=false", "diff", "--name-status", "HEAD", ref)
    assert changes.splitlines() == ["M\tchanged", "D\tdeleted", "M\tstaged", "A\tновый файл"]
    machine.git("reset", "--hard")
    machine.git("clean", "-f")
    machine.git("restore", f"--source={ref}", ":/")
    assert ((repository / "новый файл").read_text(), (repository / "deleted").exists()) == ("new", False)


async def test_with_no_commits_from_a_subfolder_and_beside_an_empty_nested_repository(machine, repository):
    (repository / "sub").mkdir()
    (repository / "top").write_text("work")
    machine.git("init", "nested")
    assert machine.git("ls-tree", "-r", "--name-only", await salvage(repository / "sub")) == "top"


async def test_in_a_linked_worktree(machine, repository):
    machine.git("commit", "--allow-empty", "-m", "First")
    machine.git("worktree", "add", linked := machine.root / "linked")
    (linked / "file").write_text("work")
    assert machine.git("show", f"{await salvage(linked)}:file") == "work"


async def test_the_patch_holds_commits_and_binary_files(machine, repository):
    machine.git("commit", "--allow-empty", "-m", "First")
    machine.git("clone", ".", clone := machine.root / "clone")
    workspace = Workspace(repository)
    base = await workspace.head()
    (repository / "committed").write_text("a")
    machine.git("add", ".")
    machine.git("commit", "-m", "By the agent")
    (repository / "binary").write_bytes(bytes(range(256)))
    (machine.root / "changes.patch").write_bytes(await workspace.patch(base, await workspace.snapshot()))
    machine.git("apply", "../changes.patch", cwd=clone)
    assert ((clone / "committed").read_text(), (clone / "binary").read_bytes()) == ("a", bytes(range(256)))


async def test_outside_a_repository_it_says_so(tmp_path):
    with pytest.raises(GitError, match="this is not a git repository"):
        await salvage(tmp_path)


async def saved(machine, within=None):
    """The names in a snapshot, and its notes."""
    workspace = Workspace(machine.work)
    tree = await workspace.snapshot(within)
    return machine.git("ls-tree", "-r", "--name-only", tree).split(), workspace.notes, tree


def litter(repository):
    """Whatever is in the object store and is not a finished object, and the store's size."""
    objects = repository / ".git/objects"
    size = sum(path.stat().st_size for path in objects.rglob("*") if path.is_file())
    return [path.name for path in objects.rglob("tmp*")], size


async def test_a_large_untracked_file_is_named_and_all_else_is_saved(machine, repository):
    (repository / "tracked.bin").write_text("small")
    machine.git("add", ".")
    machine.git("commit", "-m", "First")
    for name, size in [("tracked.bin", 11 * MIB), ("at-the-limit.bin", 10 * MIB), ("model.bin", 10 * MIB + 1)]:
        with (repository / name).open("wb") as file:
            file.truncate(size)
    (repository / "dump.bin").write_bytes(os.urandom(11 * MIB))
    (repository / "work").write_text("work")

    names, notes, tree = await saved(machine)

    assert names == ["at-the-limit.bin", "tracked.bin", "work"]
    assert machine.git("cat-file", "-s", f"{tree}:tracked.bin") == str(11 * MIB)
    assert notes == ["Left out of the saved work (untracked and over 10 MiB): dump.bin, model.bin."]
    unfinished, size = litter(repository)
    assert (unfinished, size < MIB) == ([], True)


async def test_a_patch_with_no_time_for_a_large_file_names_it_and_holds_the_rest(machine, repository):
    (repository / "large").write_bytes(bytes(11 * MIB))
    (repository / "sub").mkdir()
    (repository / "work").write_text("work\n")
    machine.git("add", "large")
    workspace = Workspace(repository / "sub")
    tree = await workspace.snapshot()

    hurried = await workspace.patch(None, tree, within=0)
    assert (b"+work" in hurried, b"b/large" in hurried) == (True, False)
    assert workspace.notes == ["Left out of the patch (there was no time): large."]
    whole = await workspace.patch(None, tree)
    assert (whole.count(b"+work"), whole.count(b"b/large"), workspace.notes) == (1, 1, [])


async def test_a_git_init_in_a_subfolder_is_saved_and_a_clone_is_named(machine, repository):
    (repository / ".gitignore").write_text("*.log\n")
    for folder in ("app", "app/inner"):
        machine.git("init", folder)
        (repository / folder / "main.py").write_text("work")
        (repository / folder / "debug.log").write_text("noise")
    machine.git("add", "main.py", cwd=repository / "app")
    machine.git("commit", "-m", "First", cwd=repository / "app")
    machine.git("clone", "app", "vendor")

    names, notes, _ = await saved(machine)

    assert names == [".gitignore", "app/inner/main.py", "app/main.py"]
    assert [note.rpartition(": ")[2] for note in notes] == ["app/.git, app/inner/.git.", "vendor/."]
    machine.git("fsck", "--strict")


async def test_changes_inside_a_submodule_are_named(machine, repository):
    machine.git("init", "lib")
    machine.git("commit", "--allow-empty", "-m", "First", cwd=repository / "lib")
    machine.git("add", "lib")
    machine.git("commit", "-m", "First")
    assert (await saved(machine))[1] == []
    (repository / "lib/new").write_text("work")
    assert (await saved(machine))[1] == ["Left out of the saved work (changes inside a submodule): lib."]


@pytest.mark.parametrize("pattern", ["*", "/w*k/", "work"])
async def test_a_folder_that_an_outer_repository_ignores_is_named(machine, pattern):
    machine.git("init", cwd=machine.root)
    (machine.work / "file").write_text("work")
    assert (await saved(machine))[1] == []
    (machine.root / ".gitignore").write_text(pattern)
    [note] = (await saved(machine))[1]
    assert note == "Left out of the saved work (git ignores the folder that the run works in): work/."


async def test_unreadable_files_and_folders_are_named(machine, repository):
    if os.geteuid() == 0:  # root reads everything, so git is run without that power
        if not shutil.which("setpriv"):
            pytest.skip("root can read any file, and setpriv is not installed")
        (folder := machine.root / "bin").mkdir()
        powers = "-dac_override,-dac_read_search"
        (folder / "git").write_text(f'#!/bin/sh\nexec setpriv --bounding-set={powers} {shutil.which("git")} "$@"\n')
        (folder / "git").chmod(0o755)
        machine.env["PATH"] = f"{folder}:{machine.env['PATH']}"
    (repository / "tracked").write_text("old")
    machine.git("add", ".")
    machine.git("commit", "-m", "First")
    (repository / "closed").mkdir()
    for name in ("tracked", "untracked", "closed/file", "work"):
        (repository / name).write_text("newer")
    for name in ("tracked", "untracked", "closed"):
        (repository / name).chmod(0)

    names, notes, _ = await saved(machine)

    (repository / "closed").chmod(0o700)
    assert names == ["tracked", "work"]
    assert notes == ["Left out of the saved work (could not be read): closed/, tracked, untracked."]


def with_filter(machine, command):
    (machine.work / ".gitattributes").write_text("*.dat filter=ours\n")
    (machine.work / "old.dat").write_text("old")
    machine.git("add", ".")
    machine.git("config", "filter.ours.clean", command)
    machine.git("config", "filter.ours.required", "true")
    (machine.work / "new.dat").write_text("data")
    (machine.work / "work").write_text("work")


SLOW = "trap '' TERM; echo $$ > ../filter.pid; exec sleep 600"


async def test_a_slow_filter_costs_only_its_files_and_is_ended(machine, repository):
    with_filter(machine, SLOW)
    names, [note], _ = await saved(machine, within=3)
    assert names == [".gitattributes", "old.dat", "work"]
    assert "a git filter was too slow" in note and "new.dat" in note
    pid = await machine.pid_in("../filter.pid")
    await until(lambda: not alive(pid), 5)
    assert litter(repository)[0] == []


async def test_a_cancelled_snapshot_ends_its_filter_and_leaves_nothing(machine, repository):
    with_filter(machine, SLOW)
    snapshot = asyncio.create_task(saved(machine))
    pid = await machine.pid_in("../filter.pid")
    snapshot.cancel()
    await asyncio.wait([snapshot])
    await until(lambda: not alive(pid), 5)
    assert litter(repository)[0] == []


async def test_a_filter_is_applied_and_a_file_never_goes_in_without_it(machine, repository):
    with_filter(machine, "tr a-z A-Z")
    _, notes, tree = await saved(machine)
    assert (machine.git("show", f"{tree}:new.dat"), notes) == ("DATA", [])
    machine.git("config", "filter.ours.clean", "false")
    names, notes, _ = await saved(machine)
    assert "new.dat" not in names and "work" in names
    assert any(note.endswith("new.dat.") for note in notes)


async def test_with_no_time_many_files_are_named_by_their_folder(machine, repository):
    (repository / "node_modules").mkdir()
    for number in range(1200):
        (repository / f"node_modules/{number}.js").touch()
    (repository / "work").touch()
    assert (await saved(machine, 0))[1] == [
        "Left out of the saved work (there was no time): work, 1,200 files in node_modules/."
    ]
    assert len((await saved(machine))[0]) == 1201


async def test_a_snapshot_equals_git_add_for_swapped_kinds_odd_names_and_a_conflict(machine, repository):
    for name in ("was-folder", "linked"):
        (repository / name).mkdir()
    for name in ("was-file", "was-folder/file", "linked/file", "conflict", "script"):
        (repository / name).write_text("old")
    machine.git("add", ".")
    machine.git("commit", "-m", "First")
    for side in ("theirs", "ours"):
        machine.git("checkout", "-b", side, "HEAD" if side == "theirs" else "HEAD~")
        (repository / "conflict").write_text(side)
        machine.git("commit", "-am", side)
    with pytest.raises(Exception, match="non-zero exit"):
        machine.git("merge", "theirs")
    (repository / "was-file").unlink()
    (repository / "was-file").mkdir()
    shutil.rmtree(repository / "was-folder")
    shutil.rmtree(repository / "linked")
    (repository / "linked").symlink_to("was-file")
    (repository / "script").chmod(0o755)
    odd = [os.fsdecode(b"latin-\xe9")] if sys.platform == "linux" else []
    for name in ("was-file/file", "was-folder", "line\nbreak", ":colon", "-dash", "*", *odd):
        (repository / name).write_text("new")

    _, notes, tree = await saved(machine)

    machine.git("add", "--all")
    assert (tree, notes) == (machine.git("write-tree"), [])


async def test_only_a_snapshots_ref_can_be_dropped(machine, repository):
    machine.git("commit", "--allow-empty", "-m", "First")
    ref, branch = await salvage(repository), machine.git("symbolic-ref", "HEAD")
    assert [await drop_snapshot(repository, each) for each in (branch, ref, ref)] == [False, True, False]
    assert machine.git("for-each-ref", "--format=%(refname)") == branch
    assert not await drop_snapshot(repository / "gone", ref)
