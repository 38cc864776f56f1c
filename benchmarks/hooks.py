"""What ``tideover run`` adds to each tool call of Claude Code: ``python -m benchmarks.hooks``.

CPU is that of every process, from the kernel's count for our children. A run with no tool call is subtracted, so
start-up is left out. Bytes are those that tideover's own process passes to ``write`` (Linux), to files and pipes alike.
"""

import argparse
import asyncio
import contextlib
import resource
import statistics
import sys
import tempfile
from collections import deque
from pathlib import Path

from benchmarks.results import Results
from tests.support import clients, services
from tests.support.driven import driven
from tests.support.machine import Machine
from tideover.faults.model import ANSWER, Answer
from tideover.process.spawn import capture


@contextlib.asynccontextmanager
async def claude(calls, rounds=1):
    """On a subscription, with a model that makes ``calls`` tool calls before each answer."""

    def model(prompt):
        nonlocal made
        made += 1
        return prompt.shell(f"echo {made} > step") if made % (calls + 1) else Answer(ANSWER)

    made = 0
    with tempfile.TemporaryDirectory(prefix="tideover-benchmark-") as folder:
        machine = Machine(Path(folder))
        async with driven(machine, "claude", model=model, direct=True) as agent:
            agent.lab.requests = deque(maxlen=1)  # each holds the whole conversation
            yield agent
    assert made == rounds * (calls + 1), f"the model was called {made} times"


def childrens_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


async def cpu(calls, *, alone):
    async with claude(calls) as agent:
        before = childrens_cpu()
        if alone:
            done = await capture(clients.CLAUDE.command, env=agent.machine.env, directory=agent.machine.work)
        else:
            done = await agent.run()
        assert done.status == 0, done.err
        return childrens_cpu() - before


async def written(rounds, calls):
    async with claude(calls, rounds) as agent:
        running = await agent.start(*["--follow-up", "And again."] * (rounds - 1))
        total = 0
        while not running.output.done():
            with contextlib.suppress(OSError):  # by thread, since a process's count includes its ended children
                threads = Path(f"/proc/{running.pid}/task").glob("*/io")
                total = max(total, sum(int(file.read_text().split()[3]) for file in threads))
            await asyncio.sleep(0.02)
        done = await running.done()
        assert done.status == 0, done.err
        return total


async def main(options):
    await services.install_all()
    results, each = Results(), {}
    for alone in (True, False):
        extra = [await cpu(options.calls, alone=alone) - await cpu(0, alone=alone) for _ in range(options.repeats)]
        each[alone] = 1000 * statistics.median(extra) / options.calls
    results.figure("CPU of one tool call, Claude Code alone", each[True], unit="ms")
    results.figure("The same under `tideover run`", each[False], unit="ms")
    results.figure("CPU added to each tool call", each[False] - each[True], at_most=25, unit="ms")
    results.figure("Under `tideover run`, against alone", each[False] / each[True], at_most=1.5, unit="times")
    sizes = {rounds: await written(rounds, options.round_calls) for rounds in (options.rounds, 10 * options.rounds)}
    for rounds, size in sizes.items():
        results.figure(f"Written in {rounds} rounds of {options.round_calls} tool calls", size / 1e6, unit="MB")
    short, long = sizes.values()
    results.figure("Ten times the rounds, in bytes", long / short, at_most=12, unit="times")
    return results.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50, help="tool calls in each run that is timed")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=10, help="in the shorter of the two runs whose bytes are counted")
    parser.add_argument("--round-calls", type=int, default=20, help="tool calls in each round")
    sys.exit(asyncio.run(main(parser.parse_args())))
