"""``tideover prune``, on real repositories."""

import os
import shutil
import time

from tideover import config
from tideover.lease_messages import LeaseRequest
from tideover.leases.service import LeaseService
from tideover.ledger import history, leases
from tideover.ledger.database import open_ledger
from tideover.records import Ending, new_run_id
from tideover.run import folders
from tideover.verdicts import Outcome
from tideover.workspace.workspace import Place, Workspace


async def prepared(machine, run_id, worktree=None):
    store, worktree = folders.folder_of(run_id) / "checkpoints", worktree or folders.worktree_of(run_id)
    workspace = Workspace(Place(run_id=run_id, origin=str(machine.work), store=str(store), worktree=str(worktree)))
    await workspace.prepare()
    return workspace


async def test_prune_removes_what_is_over_and_never_a_running_run_a_branch_or_uncommitted_work(machine, either_ledger):
    machine.env["TIDEOVER_DATABASE_URL"] = os.environ.get("TIDEOVER_DATABASE_URL", "")
    machine.git("init")
    machine.git("commit", "--allow-empty", "-m", "First")
    ids = {name: new_run_id() for name in ("clean", "dirty", "running", "borrowed")}
    trees = {name: await prepared(machine, run_id) for name, run_id in ids.items()}
    (trees["dirty"].directory / "notes").write_text("mine")
    async with open_ledger() as ledger:
        service = LeaseService(config.load(None), ledger)
        for name, tree in trees.items():
            where = {"directory": str(tree.directory), "origin": str(machine.work), "branch": tree.branch}
            grant = await service.open(LeaseRequest(id=ids[name], provider="ollama", title=name, **where))
            machine.git("update-ref", ref := f"refs/tideover/{grant.id}", "HEAD")
            if name != "running":
                await service.finish(grant.harness_key, Ending(outcome=Outcome.STOPPED, salvage=ref))
        await service.open(LeaseRequest(provider="ollama", directory=str(trees["borrowed"].directory)))

        async def left():
            recorded = {run.id for run in await ledger.read(history.latest, time.time(), None)}
            refs = machine.git("for-each-ref", "refs/tideover")
            return {
                name: (
                    run_id in recorded,
                    folders.folder_of(run_id).exists(),
                    run_id in refs,
                    trees[name].directory.exists(),
                )
                for name, run_id in ids.items()
            }

        everything = dict.fromkeys(ids, (True,) * 4)
        assert (await machine.tideover("prune", "--older-than", "30d")).out.startswith("Removed 0 runs")
        dry = await machine.tideover("prune", "--older-than", "1ms", "--dry-run")
        assert await left() == everything
        done = await machine.tideover("prune", "--older-than", "1ms")
        assert await left() == everything | {"clean": (False,) * 4}

    removed, dirty, borrowed, total = done.out.splitlines()
    assert removed == f"Removed {ids['clean']} (stopped: clean): record, session, checkpoints, snapshot, worktree."
    assert ("uncommitted changes" in dirty, "another run is at work" in borrowed) == (True, True)
    assert (done.status, total) == (0, "Removed 1 run that ended over 1ms ago.")
    assert dry.out == done.out.replace("Removed", "Would remove")
    assert len(machine.git("branch", "--list", "tideover/*").splitlines()) == 4


async def test_a_named_run_goes_now_with_its_children_but_not_with_the_only_copy_of_a_file(machine, either_ledger):
    machine.env["TIDEOVER_DATABASE_URL"] = os.environ.get("TIDEOVER_DATABASE_URL", "")
    machine.git("init")
    (machine.work / ".git/info/exclude").write_text("results/")
    machine.git("commit", "--allow-empty", "-m", "First")
    parent, child, other = (new_run_id() for _ in range(3))
    folders.folder_of(parent).mkdir(parents=True)
    ((home := folders.childrens_home(parent)) / "runs" / child).mkdir(parents=True)
    tree = await prepared(machine, child)
    (tree.top / "results").mkdir()
    (tree.top / "results/model.bin").write_text("a night's work")
    await tree.save(completed=True, task="Train", answer=None, within=60)
    async with open_ledger() as ledger:
        service = LeaseService(config.load(None), ledger)
        outer = await service.open(LeaseRequest(id=parent, provider="ollama"))
        within = await ledger.read(leases.by_prefix, parent)
        inner = await service.open(LeaseRequest(id=child, directory=str(tree.top), branch=tree.branch), within)
        await service.open(LeaseRequest(id=other, provider="ollama"))
        for grant in (inner, outer):
            await service.finish(grant.harness_key, Ending(outcome=Outcome.COMPLETED))

        kept = await machine.tideover("prune", parent[:8], other)
        assert (kept.status, "may still be running" in kept.out, "ignored files, in results/" in kept.out) == (
            1,
            True,
            True,
        )
        assert (tree.top / "results/model.bin").exists()
        assert (await machine.tideover("prune", parent, "--force")).status == 0
        assert [run.id for run in await ledger.read(history.latest, time.time(), None)] == [other]
    assert (home.exists(), machine.git("branch", "--list", "tideover/*")) == (False, tree.branch)


async def test_a_snapshot_is_removed_though_the_folder_that_the_run_worked_in_is_gone(machine):
    machine.configure(1)
    machine.git("init")
    (folder := machine.work / "old/part").mkdir(parents=True)
    await machine.tideover("exec", "-C", folder, "--", "sh", "-c", "touch file; exit 1")
    assert machine.git("for-each-ref", "refs/tideover")
    shutil.rmtree(folder.parent)
    assert "snapshot" in (await machine.tideover("prune", "--older-than", "1ms")).out
    assert not machine.git("for-each-ref", "refs/tideover")
