"""``make simulate``: play many more seeds than the test suite does."""

import argparse
import os
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.nights import play_nights
from tests.simulation.promises import play_and_check
from tests.simulation.turns import TURNS_OF_A_LEASE, play_turns
from tests.simulation.world import proxy
from tests.support import virtual

BROKEN = "seeds that broke a promise"
BATCH = 50
SCALE = 50  # long runs, since opening and closing one costs as much as several turns


def play_runs(seeds):
    async def batch():
        seen = Counter()
        async with proxy() as made:
            for seed in seeds:
                try:
                    seen += await play_and_check([seed], made, scale=SCALE)
                except Exception:
                    traceback.print_exc()
                    seen[BROKEN] += 1
        return seen

    with tempfile.TemporaryDirectory() as os.environ["TIDEOVER_HOME"]:
        return virtual.run(batch())


def report(title, play, seeds):
    batches = (range(first, min(first + BATCH, seeds)) for first in range(0, seeds, BATCH))
    with ProcessPoolExecutor() as pool:
        seen = sum(pool.map(play, batches), Counter())
    print(title, *(f"{seen[name]:>10,}  {name}" for name in sorted({*seen, BROKEN})), sep="\n", flush=True)
    return seen[BROKEN]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=1_000_000, help="against the turn machine alone")
    parser.add_argument("--runs", type=int, default=23_500, help="long runs, through the run and the ledger too")
    parser.add_argument("--nights", type=int, default=20_000, help="against the run's machine alone")
    options = parser.parse_args()
    os.environ.pop("TIDEOVER_DATABASE_URL", None)
    broken = report("Single turns", play_turns, options.turns // TURNS_OF_A_LEASE)
    broken += report("Nights", play_nights, options.nights)
    sys.exit(bool(broken + report("Whole runs", play_runs, options.runs)))
