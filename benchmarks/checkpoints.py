"""What checkpoints cost in time and space, beside `git status` in the same repository."""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.results import Results
from tideover.budgets import KIB, MIB
from tideover.process.spawn import capture
from tideover.workspace.git import OUR_IDENTITY
from tideover.workspace.workspace import Place, Workspace

FILE_SIZE = 4 * KIB
FILES_IN_A_FOLDER = 50
CHANGED_EACH_TIME = 3


async def git(folder, *arguments):
    done = await capture(["git", "-c", "gc.auto=0", *arguments], directory=folder, env=os.environ | OUR_IDENTITY)
    assert done.status == 0, done.err


async def timed(work):
    start = time.perf_counter()
    await work
    return time.perf_counter() - start


def own_bytes(folder):
    """On disk, without what is a hard link to the user's objects."""
    statuses = (path.lstat() for path in folder.rglob("*"))
    return sum(status.st_blocks * 512 for status in statuses if status.st_nlink == 1)


async def measure(root, count, options, results):
    chance, folder, store = random.Random(count), root / "work", root / "checkpoints"
    files = [folder / f"{n // FILES_IN_A_FOLDER**2}/{n // FILES_IN_A_FOLDER}/{n}.txt" for n in range(count)]

    def write(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(chance.randbytes(FILE_SIZE // 2).hex())

    for file in files:
        write(file)
    await asyncio.sleep(1)  # git reads a file again if it is as new as the index
    for command in (["init"], ["add", "."], ["commit", "-qm", "First"], *[["gc", "-q"]] * (not options.loose)):
        await git(folder, *command)
    os.sync()

    workspace = Workspace(Place(run_id="bench", origin=str(folder), store=str(store)))
    first = await timed(workspace.prepare())
    at_first, checkpoints, statuses = own_bytes(store), [], []
    for _ in range(options.checkpoints):
        for file in chance.sample(files, CHANGED_EACH_TIME):
            write(file)
        statuses.append(await timed(git(folder, "--no-optional-locks", "status", "--porcelain")))
        checkpoints.append(await timed(workspace.checkpoint("timer")))
    grown = own_bytes(store) - at_first
    last = await timed(workspace.save(completed=False, task="Measure", answer=None, within=600))
    checkpoint, status = statistics.median(checkpoints), statistics.median(statuses)

    name = f"{count:,} files"
    results.figure(f"{name}: the first checkpoint", first, at_most=3, unit="s")
    results.figure(f"{name}: `git status`, median", 1000 * status, unit="ms")
    results.figure(
        f"{name}: a checkpoint after {CHANGED_EACH_TIME} changed files, median", 1000 * checkpoint, unit="ms"
    )
    results.figure(f"{name}: the same, over `git status`", checkpoint / status, at_most=3, unit="×")
    results.figure(f"{name}: the last checkpoint, with the snapshot's ref", last, unit="s")
    results.figure(f"{name}: the store's own disk at first", at_first / MIB, unit="MiB")
    changed = options.checkpoints * CHANGED_EACH_TIME * FILE_SIZE
    results.figure(f"{name}: written between {options.checkpoints} checkpoints", changed / MIB, unit="MiB")
    results.figure(f"{name}: the store's growth over them", grown / MIB, unit="MiB")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[5000, 50_000])
    parser.add_argument("--checkpoints", type=int, default=100)
    parser.add_argument("--loose", action="store_true", help="leave the repository's objects unpacked")
    options, results = parser.parse_args(), Results()
    for count in options.files:
        with tempfile.TemporaryDirectory(prefix="tideover-") as root:
            await measure(Path(root), count, options, results)
    return results.finish()


sys.exit(uvloop.run(main()))
