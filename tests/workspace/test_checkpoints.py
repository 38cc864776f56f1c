"""What a checkpoint holds, and whose change is whose."""

import asyncio
import errno
import os
from pathlib import Path

import pytest

from tideover.budgets import KIB, MIB
from tideover.errors import TideoverError
from tideover.records import Change
from tideover.workspace import left_out, repository, scan
from tideover.workspace.workspace import GitError, Workspace


async def test_the_changes_are_the_agents_alone_over_two_leases(project):
    project.commit("seq 9 > both; echo old | tee gone > theirs")
    project.sh("echo mine >> theirs")
    await project.run("sed -i.bak s/1/one/ both; rm gone both.bak; printf '\\0' > binary")
    project.sh("echo ten >> both; echo mine > notes")

    workspace, _ = await project.run("echo agent >> theirs")

    assert await workspace.changes() == [
        Change("binary", "added", None, None),
        Change("both", "modified", 1, 1),
        Change("gone", "deleted", 0, 1),
        Change("theirs", "modified", 1, 0),
    ]
    assert [(each.number, each.reason) for each in workspace.checkpoints] == [
        *enumerate(("start", "end", "resumed", "end"))
    ]
    assert await workspace.show("--name-only", at=1) == b"binary\nboth\ngone\n"
    originals = [await workspace.original(path) for path in ("theirs", "gone", "notes", "binary", "nothing")]
    assert originals == [(b"old\nmine\n", 0o100644), (b"old\n", 0o100644), (b"mine\n", 0o100644), None, None]


async def test_many_checkpoints_are_all_read_back_and_the_file_that_lists_them_stays_small(project):
    workspace = await project.start()
    store = Path(workspace.place.store)
    for step in range(1, 22):
        (project.folder / "step").write_text("x" * step)
        await workspace.checkpoint(f"step {step}", by="agent")
        assert Workspace.load(store).checkpoints == workspace.checkpoints
    assert [each.reason for each in workspace.checkpoints] == ["start", *(f"step {step}" for step in range(1, 22))]
    assert (store / "state.json").read_text().count('"reason"') == 2


async def test_what_a_lost_run_did_after_its_last_checkpoint_is_the_runs(project):
    workspace = await project.start()
    project.sh("touch late")
    Path(workspace.place.store, "git/index").write_bytes(b"")  # as a power cut can leave it
    assert await Workspace.load(Path(workspace.place.store)).show("--name-only") == b"late\n"
    assert await project.changes(await project.start()) == {"late": "added"}


async def test_a_resume_that_is_refused_removes_nothing_and_leaves_later_edits_the_users(project):
    project.commit()
    workspace = await project.start(worktree=True)
    project.sh("touch before-a-power-cut", workspace.top)
    await project.workspace(worktree=True).discard()
    await project.start(worktree=True)
    await project.workspace(worktree=True).discard()
    project.sh("touch mine", workspace.top)
    assert await project.changes(await project.start(worktree=True)) == {"before-a-power-cut": "added"}


async def test_the_fingerprint_follows_all_but_ignored_files_and_calls_may_overlap(project):
    project.commit("echo '*.log\nbuild/' > .gitignore; mkdir build; echo old > build/tracked; git add -f build")
    workspace = await project.start()
    first = await workspace.fingerprint()
    project.sh("touch a.log build/other .gitignore")
    calls = workspace.checkpoint("timer"), workspace.fingerprint(), project.workspace().fingerprint()
    assert set(await asyncio.gather(*calls)) == {first}
    project.sh("echo new > build/tracked")
    assert first != await workspace.fingerprint() == await workspace.checkpoint("timer")


async def test_what_the_agent_ignores_is_no_work_and_is_named_for_the_check(project):
    project.commit("echo '*.log\nresults/' > .gitignore")
    project.sh("mkdir results; touch results/precious old.log")
    workspace = await project.start()
    project.sh("touch fixture")
    await workspace.checkpoint("timer")
    project.sh("mkdir data node_modules; touch data/x node_modules/x; rm -r results old.log")
    project.sh("echo 'fixture\ndata/\nnode_modules/' >> .gitignore")
    saved = await project.save(workspace)
    assert await workspace.ignored_made_by_agent() == ["data/", "fixture"]
    assert list(await project.changes(workspace)) == project.names_in(saved.ref) == [".gitignore"]
    assert [note.rpartition(": ")[2] for note in saved.notes] == ["results/.", "old.log."]


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("rm data/a.csv", {"removed": "data/a.csv"}),
        ("rm -r data/old; echo other > data/a.csv", {"removed": "data/old/b.csv", "changed": "data/a.csv"}),
        ("rm -r data; mkdir data", {"removed": "data/a.csv, data/old/b.csv"}),
        ("rm -r data; mkdir data; touch data/new", {"removed": "data/a.csv, data/old/b.csv"}),
        ("rm -r data", {"removed": "data/"}),
        (": > big.db", {"changed": "big.db"}),
        ("echo more >> big.db", {"changed": "big.db"}),
        ("touch data/new; rm dist/app.js node_modules/x/x.js; echo more >> data/run.log; cat data/a.csv", {}),
    ],
)
async def test_unsaved_files_that_a_run_destroys_are_named_and_build_products_are_not(project, script, named):
    project.commit("printf '%s\\n' data/ dist/ node_modules/ big.db > .gitignore")
    project.sh("mkdir -p data/old dist node_modules/x; touch dist/app.js dist/app.css node_modules/x/x.js")
    project.sh("touch node_modules/y; for each in a.csv old/b.csv run.log; do echo 1 > data/$each; done")
    (project.folder / "big.db").write_bytes(bytes(left_out.LARGE + 1))
    _, saved = await project.run(script)
    said = "The run {} what git ignores and no checkpoint holds: {}."
    assert saved.notes == [said.format(verb, paths) for verb, paths in named.items()]


async def test_what_the_user_removes_from_an_ignored_folder_between_leases_is_not_the_runs(project):
    project.commit("echo data/ > .gitignore")
    project.sh("mkdir data; touch data/a data/b data/c")
    await project.run(":")
    project.sh("rm data/a")
    _, saved = await project.run("rm data/b")
    assert saved.notes == ["The run removed what git ignores and no checkpoint holds: data/b."]


@pytest.mark.parametrize("pattern", ["*", "/w*k/", "work"])
async def test_a_folder_that_an_outer_repository_ignores_is_a_plain_folder(project, pattern):
    project.sh(f"git init ..; echo '{pattern}' > ../.gitignore; echo old > file")
    workspace, saved = await project.run("echo new > file")
    assert (workspace.top, saved.ref, await project.changes(workspace)) == (project.folder, None, {"file": "modified"})
    assert b"-old\n+new" in await workspace.patch()


async def test_a_checkpoint_with_no_change_stores_nothing(project):
    project.commit("echo .env > .gitignore; echo secret > .env")
    workspace = await project.start()
    before = set(Path(workspace.place.store).rglob("*"))
    project.sh("touch .env .gitignore; git status")
    await workspace.checkpoint("timer")
    assert set(Path(workspace.place.store).rglob("*")) == before


@pytest.mark.parametrize("history_is_copied", [True, False])
async def test_the_store_may_be_on_another_file_system(project, monkeypatch, history_is_copied):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    if not history_is_copied:
        monkeypatch.setattr(repository, "_MOST_COPIED", 0)
    project.commit("echo old > file")
    state = project.everything if history_is_copied else project.files
    before = state()
    workspace, _ = await project.run("rm -rf .git file")
    await workspace.undo()
    assert (state(), (project.folder / ".git").exists()) == (before, history_is_copied)


async def test_large_files_are_held_up_to_a_stated_limit_and_the_rest_are_named(project, monkeypatch):
    monkeypatch.setattr(left_out, "LARGE", KIB)
    monkeypatch.setattr(left_out, "LARGE_IN_ALL", 8 * KIB)
    project.sh("seq 1000 > held; seq 2000 > huge")
    workspace, _ = await project.run("touch new")
    assert workspace.notes == [f"Left out of the checkpoints ({left_out.OVER_BUDGET}): huge."]
    assert await project.changes(workspace) == {"new": "added"}
    workspace, _ = await project.run("rm held huge")
    assert ((await workspace.undo()).unsaved, list(project.files())) == ({"huge"}, ["held"])


async def test_a_folder_that_is_too_large_is_refused_before_it_is_read(project):
    for number in range(210):
        with (project.folder / str(number)).open("wb") as file:
            file.truncate(left_out.LARGE)
    assert 210 * left_out.LARGE > scan._MOST_NEW_BYTES
    with pytest.raises(TideoverError, match=r"too large for a checkpoint: .*2,048 MiB.*-C"):
        await project.start()
    assert sum(path.stat().st_size for path in (project.machine.root / "state").rglob("*")) < MIB


async def test_without_git_there_are_no_checkpoints_and_a_note(project):
    project.machine.env["PATH"] = str(project.machine.home)
    workspace = await project.start()
    assert (workspace.directory, workspace.checkpoints, "not installed" in workspace.notes[0]) == (
        project.folder,
        [],
        True,
    )
    assert (await project.save(workspace)).problem is None
    with pytest.raises(GitError, match="no checkpoints"):
        await workspace.changes()
