"""Does a batch's cost grow faster than its number of tasks? `make batch`

Real pi does each task, on a real repository and with a scripted model: most add a file, and every fifth changes
nothing. CPU time and bytes written are those of tideover and of all the processes that it waited for.
"""

import argparse
import asyncio
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.programs import say
from benchmarks.results import Results
from tests.support import batches
from tests.support.machine import Machine
from tideover.budgets import MIB

MOST_GROWTH = 1.2
"""By which the cost of one task may be greater in the larger batch."""
_FILES = 200
_BLOCK = 512


def disk_used(*folders):
    """A file with several hard links counts once."""
    listing = subprocess.run(["du", "-skc", *folders], capture_output=True, check=True).stdout
    return int(listing.splitlines()[-1].split()[0]) * 1024


async def measure(count):
    with tempfile.TemporaryDirectory(prefix="tideover-benchmark-") as root:
        machine = Machine(Path(root))
        tasks = [(f"Task {n}", f"echo {n} > made-{n}" if n % 5 else "true") for n in range(1, count + 1)]
        batches.project(machine, *tasks, files={f"source-{n}.txt": f"{n}\n" * 100 for n in range(_FILES)})
        machine.git("gc", "--quiet")  # as in a clone
        disk, before = disk_used(root), resource.getrusage(resource.RUSAGE_CHILDREN)
        try:
            async with machine.provider(model=batches.obeys):
                options = "--lease", "8h", "--until", "true", "--setup", "true", "--json"
                done = await machine.tideover("batch", "tasks.md", *options)
        finally:
            await machine.close()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        assert done.status == 0, done.err
        assert len(batches.subjects(machine, done.record["branch"])) == count - count // 5
        return {
            "CPU (s)": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
            "Disk kept (MiB)": (disk_used(root) - disk) / MIB,
            "Written (MiB)": (after.ru_oublock - before.ru_oublock) * _BLOCK / MIB,
        }, len(batches.branches(machine)) - 2 + len(batches.worktrees(machine))


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, nargs=2, default=[10, 100], metavar=("FEW", "MANY"))
    few, many = parser.parse_args().tasks
    results, costs = Results(), {}
    await measure(1)  # installs pi, and fills the caches
    for count in (few, many):
        say(f"{count} tasks.")
        costs[count], litter = await measure(count)
        results.figure(f"Needless branches and worktrees after {count} tasks", litter, at_most=0)
    results.table(["Tasks", *costs[few]], [[n, *(f"{each:.1f}" for each in costs[n].values())] for n in costs])
    for name in (name for name in costs[few] if costs[few][name]):  # some file systems do not count writes
        ratio, most = costs[many][name] / costs[few][name], MOST_GROWTH * many / few
        results.figure(f"{name.partition(' (')[0]}, {many} tasks against {few}", ratio, at_most=most, unit="×")
    return results.finish()


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
