"""A SIGKILL in the middle of a verification."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tideover.run.swap import File, restore, swapped

STAND_INS = {"bent": File(b"old", 0o100644), "gone/test": File(b"old", 0o100755), "new": None}


def agents_work(root):
    (root / "work/ignored").mkdir(parents=True)
    for name in ("bent", "new", "ignored/data"):
        (root / "work" / name).write_text(f"the agent's {name}")
        (root / "work" / name).chmod(0o640)
    return files(root / "work")


def files(work):
    return {
        path.relative_to(work): (path.stat().st_mode, path.is_file() and path.read_text()) for path in work.rglob("*")
    }


def killed(root, step):
    """Verify in a child that dies before its nth change to a folder, or at 0 while the check runs."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == signal.SIGKILL
    steps = itertools.count(1)

    def die(event, _):
        if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die)
    with swapped(root / "work", STAND_INS, ["ignored"], root / "aside"):
        if step == 0:
            os.kill(os.getpid(), signal.SIGKILL)
    os._exit(0)


def crash(root, *steps):
    """In a process of its own, since this one has threads and must not fork. Gives the steps that killed."""
    done = subprocess.run([sys.executable, __file__, root, *map(str, steps)], capture_output=True, check=True)
    return [int(step) for step in done.stdout.split()]


def test_a_kill_at_any_step_loses_nothing(tmp_path):
    before = [agents_work(tmp_path / str(step)) for step in range(30)]
    assert 10 < len(crash(tmp_path, *range(30))) < 30
    for step in range(30):
        restore(tmp_path / f"{step}/aside")
        assert (restore(tmp_path / f"{step}/aside"), files(tmp_path / f"{step}/work")) == ([], before[step])


@pytest.mark.parametrize("name", ["bent", "new", "ignored"])
def test_an_edit_after_the_kill_stays_and_so_does_the_agents_version(tmp_path, name):
    agents_work(tmp_path / "0")
    crash(tmp_path, 0)
    (tmp_path / "0/work" / name).write_text("the user's")
    _, note = restore(tmp_path / "0/aside")
    kept = Path(note.rpartition(" ")[2])
    assert (tmp_path / "0/work" / name).read_text() == "the user's"
    assert (kept / "data" if kept.is_dir() else kept).read_text().startswith(f"the agent's {name}")


if __name__ == "__main__":
    print(*(step for step in sys.argv[2:] if killed(Path(sys.argv[1], step), int(step))))
