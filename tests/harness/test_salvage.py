import pytest

from tideover.harness.salvage import GitError, Workspace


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
    machine.git("restore", f"--source={ref}", ":/")  # the command that we print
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
