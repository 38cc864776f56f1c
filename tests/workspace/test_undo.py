"""``undo`` restores a folder byte for byte, can be undone, and spares later edits."""

import asyncio
import os
import random
import shutil
import signal
import sys

import pytest

from tests.support.machine import until
from tideover.process.spawn import capture

NAMES = ["a", "b.txt", "b.dat", "c.log", ".env", "-dash", ":colon", "*", "with space", "line\nbreak", "潮", 'q"\\']
NAMES += [os.fsdecode(b"latin-\xe9")] if sys.platform == "linux" else []
FOLDERS = ["", "", "a/", "d/", "d/e/", "潮/"]
CONTENTS = [b"", b"one\n", b"one\r\ntwo\r\n", b"mixed\r\nends\n", b"\xef\xbb\xbfbom", b"\0\xff", b"$Id$\n"]
RULES = "echo '*.log\n.env' > .gitignore; echo '*.txt text eol=crlf ident\n*.dat filter=upper' > .gitattributes"
COMMANDS = [
    "git add -A",
    "git add -u",
    "git add -N .",
    "git add -A; git commit -qm Work --allow-empty",
    "git reset -q --hard",
    "git clean -qfdx",
    "git stash -qu",
    "git checkout -qB other",
    "git checkout -q --detach",
    "git ls-files -z | head -z -n 1 | git update-index -z --assume-unchanged --stdin",
    "rm -f .gitignore",
]
SEEDS = range(int(os.environ.get("UNDO_SEEDS", "6")))


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def scramble(project, chance, changes, commands):
    for _ in range(changes):
        path = project.folder / (chance.choice(FOLDERS) + chance.choice(NAMES))
        for parent in reversed(path.relative_to(project.folder).parents[:-1]):
            if (folder := project.folder / parent).is_symlink() or not folder.is_dir():
                remove(folder)
                folder.mkdir()
        kind = chance.choice(["write", "write", "write", "delete", "link", "folder", "chmod", "git"])
        present = [name for name, (mode, _) in sorted(project.files().items()) if not mode.startswith("0o12")]
        if kind == "git" and commands:
            project.sh(f"({chance.choice(commands)}) || :")
        elif kind == "chmod" and present:
            target = project.folder / chance.choice(present)
            target.chmod(chance.choice([0o700, 0o755] + [0o600, 0o644, 0o444] * target.is_file()))
        elif kind == "delete" and present:
            remove(project.folder / chance.choice(present))
        else:
            remove(path)
            if kind == "link":
                path.symlink_to(chance.choice(["d", "nowhere", "../b.txt"]))
            elif kind == "folder" and path.name not in ("c.log", ".env"):  # an ignored folder is in no checkpoint
                path.mkdir()
            else:
                path.write_bytes(chance.choice(CONTENTS) * chance.randint(1, 2))


@pytest.mark.parametrize("seed", SEEDS)
async def test_undo_restores_a_random_folder_can_be_undone_and_spares_later_edits(project, seed):
    chance, commands = random.Random(seed), COMMANDS if seed % 3 else []
    scramble(project, chance, 20, [])
    if commands:
        project.commit(f"{RULES}; git config filter.upper.clean 'tr a-z A-Z'; git config core.autocrlf {seed % 2}")
    scramble(project, chance, 15, commands[:3] + commands[9:10])
    before, first_files = project.everything(), project.files()
    workspace = await project.start()
    for by in ("agent", "check", "agent"):
        scramble(project, chance, 12, commands)
        await workspace.checkpoint("timer", by=by)
    assert (await project.save(workspace)).problem is None
    after = project.everything()
    assert after != before

    undone = await project.workspace().undo()
    assert project.everything() == before
    assert (await project.workspace().undo()).is_empty
    await project.workspace().undo(undone.before)
    assert project.everything() == after

    files = [name for name, (_, content) in sorted(project.files().items()) if isinstance(content, bytes)]
    later = [*chance.sample(files, min(3, len(files))), "new"]
    for name in later:
        remove(project.folder / name)
        (project.folder / name).write_bytes(b"later")
    await project.workspace().undo()
    now = project.files()
    assert {now[name][1] for name in later} == {b"later"}
    for name, file in first_files.items():
        if not any(f"{name}/".startswith(f"{each}/") or each.startswith(f"{name}/") for each in later):
            assert now[name] == file


@pytest.mark.parametrize(
    "script",
    [
        "git reset --hard; git clean -fdx",
        "git checkout -b other; git add -A; git commit -m Theirs; git branch -D main side",
        "git reset --hard HEAD~; git stash clear; git reflog expire --expire=now --all; git gc --prune=now",
        "git stash; git merge side || :",
        "rm -rf .git sub",
        "rm -rf .git/objects/* sub",
        "rm -rf ../work",
    ],
)
async def test_undo_brings_back_the_branch_the_index_and_the_files(project, script):
    project.commit("mkdir sub; echo old | tee sub/file staged > hushed; echo .env > .gitignore")
    project.sh(
        "git checkout -b side; echo side > sub/file; git commit -am Side; git checkout main; git remote add origin x;"
        "echo main > sub/file; git commit -am Main; echo stashed > staged; git stash;"
        "git update-index --assume-unchanged hushed; echo staged > staged; git add staged;"
        "echo mine | tee staged hushed sub/file untracked > .env; chmod 600 .env"
    )
    history = "git fsck --no-dangling; git log main side; git remote -v; git show :staged; test ! -e .git/MERGE_HEAD"
    before = project.everything(), project.sh(history)
    workspace, _ = await project.run(script, completed=True)
    await workspace.undo()
    assert (project.everything(), project.sh(history)) == before
    assert "+stashed" in project.sh("git log -g -p -m refs/stash")
    assert await workspace.changes() == []


async def test_the_agents_commits_stay_on_a_branch_and_a_switch_is_said(project):
    project.commit()
    workspace, saved = await project.run("touch work; git add .; git commit -m Work; git checkout -q --detach HEAD~")
    assert saved.notes == ["The run switched from branch main to a detached HEAD."]
    undone = await workspace.undo()
    assert project.sh(
        f"git branch --show-current; git log --format=%s; git log -1 --format=%s {undone.kept_on}"
    ).split() == ["main", "First", "Work"]


async def test_what_the_user_did_after_the_run_is_left_alone_and_named(project):
    project.commit("echo old | tee one > two")
    workspace, _ = await project.run(
        "echo new | tee one > two; git commit -am Work; mkdir out; touch out/x; echo out > .gitignore"
    )
    project.sh("echo mine > one; git commit -am Mine")
    head, before = project.sh("git rev-parse HEAD"), project.everything()
    assert list((await workspace.undo(dry_run=True)).files) == [".gitignore", "two"]
    assert project.everything() == before
    undone = await workspace.undo()
    assert (undone.edited, undone.head_moved, undone.unsaved) == ({"one"}, True, {"out/"})
    assert project.sh("cat one two out/x; git rev-parse HEAD").split() == ["mine", "old", head]
    assert (await workspace.undo()).is_empty


async def test_undo_stops_at_a_checkpoint(project):
    workspace = await project.start()
    project.sh("echo one > file")
    await workspace.checkpoint("answer")
    project.sh("echo two | tee file > other")
    await workspace.undo(1)
    assert {name: content for name, (_, content) in project.files().items()} == {"file": b"one\n"}


KILLED = """
import asyncio, os, signal, sys
from pathlib import Path
from tideover.workspace.workspace import Workspace

def die_before_a_step(event, arguments):
    global left
    if event in ("subprocess.Popen", "os.rename") and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)

for left in range(0, 200, int(sys.argv[3])):
    if (child := os.fork()) == 0:
        workspace = Workspace.load(Path(sys.argv[1]))
        sys.addaudithook(die_before_a_step)
        asyncio.run(workspace.undo() if sys.argv[2] == "undo" else workspace.checkpoint("timer"))
        os._exit(0)
    print(status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    if status >= 0:
        break
"""


async def test_kills_at_step_after_step_of_a_checkpoint_and_an_undo_lose_nothing(project):
    project.commit("echo old | tee a b c > d; echo .env > .gitignore")
    project.sh("echo mine | tee a .env > untracked")
    before, workspace = project.everything(), await project.start()
    project.sh("git commit -am Work; git clean -fdx; rm a b; mkdir b; echo new | tee b/x c d > e")
    after = project.everything()

    for step, stride in (("checkpoint", 1), ("undo", 2)):
        done = await capture([sys.executable, "-c", KILLED, workspace.place.store, step, str(stride)], env=os.environ)
        *killed, last = map(int, done.out.split())
        assert (set(killed), len(killed) > 5, last) == ({-signal.SIGKILL}, True, 0), done.err

    assert project.everything() == before
    await workspace.undo(1)
    assert project.everything() == after


async def test_an_edit_after_an_undo_that_was_cut_short_survives(project):
    project.commit("echo old > file")
    workspace, _ = await project.run("echo new > file")
    project.wrap_git('case "$*" in *checkout-index*) if mkdir ../stuck; then exec sleep 600; fi; esac; exec $GIT "$@"')
    undoing = asyncio.create_task(workspace.undo())
    await until((project.machine.root / "stuck").exists)
    undoing.cancel()
    await asyncio.wait([undoing])
    project.sh("echo mine > file")
    assert ((await workspace.undo()).edited, project.sh("cat file")) == ({"file"}, "mine")
