"""``make overhead``. It takes about 6 minutes, and needs a machine that is otherwise idle."""

import argparse
import asyncio
import contextlib
import random
import subprocess
import sys
import time
from statistics import median

import uvloop

from benchmarks import load, programs
from benchmarks.overhead import targets
from benchmarks.provider import Plan
from tests.support import services
from tests.support.machine import BIN

PACED, REQUEST_SIZE, AT_ONCE, CALLS_EACH = Plan(events=200, gap=0.01), 300_000, 20, 3
SHORT = Plan(events=3, gap=0.005)
SILENT_STREAMS = 1000
HEAVY = {"aiohttp", "http", "httpx2", "sqlalchemy", "alembic", "sqlite3", "genai_prices"}


async def cpu_per_call(session, target):
    # The starts are spread over a call's length and are no multiple of its gap, so that events do not bunch.
    work = load.calls(session, target, PACED, size=REQUEST_SIZE, at_once=AT_ONCE, each=CALLS_EACH, over=2.01)
    return await load.cpu_of(target, work) / (AT_ONCE * CALLS_EACH)


async def first_output(session, target):
    return median(
        answer.first_output for answer in await load.calls(session, target, SHORT, size=REQUEST_SIZE, each=30)
    )


async def take_turns(session, direct, everyone, rounds):
    """For each round and target: the CPU per call, and the time that it adds to the first output."""
    cpu, added = ({target.name: [] for target in everyone} for _ in range(2))
    for target in everyone:
        await load.calls(session, target, SHORT, size=REQUEST_SIZE, at_once=AT_ONCE, each=2)
    for number in range(rounds):
        for target in random.Random(number).sample(everyone, len(everyone)):
            cpu[target.name].append(await cpu_per_call(session, target))
            added[target.name].append(await first_output(session, target) - await first_output(session, direct))
        programs.say(f"round {number + 1}: " + ", ".join(f"{name} {ms[-1] * 1000:.1f} ms" for name, ms in cpu.items()))
    return cpu, added


async def cold_start(session, server):
    """The time to the first answered call, and the memory at rest after it."""
    start = time.perf_counter()
    async with server as (target, *_):
        await load.calls(session, target, SHORT)
        seconds = time.perf_counter() - start
        await asyncio.sleep(3)  # the call is priced and booked by now
        return seconds, target.program.memory()


async def memory_per_silent_stream(session, provider):
    async with load.tideover(provider, "hold") as [target], contextlib.AsyncExitStack() as streams:
        await load.calls(session, target, SHORT)
        await asyncio.sleep(3)
        before, body = target.program.memory(), Plan(silence=600).request()
        # The headers come with the first keepalive.
        opened = await asyncio.gather(
            *(streams.enter_async_context(target.post(session, body)) for _ in range(SILENT_STREAMS))
        )
        assert {response.status for response in opened} == {200}
        return (target.program.memory() - before) / SILENT_STREAMS


def heavy_imports():
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", BIN / "tideover", "--help"], capture_output=True, text=True, check=True
    )
    return HEAVY & {line.rpartition("|")[2].strip().partition(".")[0] for line in trace.stderr.splitlines()}


def ratio(ours, theirs):
    return median(mine / other for mine, other in zip(ours, theirs, strict=True))


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    services.install(programs.say, ["nginx"])
    programs.install_litellm()
    async with load.session() as session, load.provider() as provider:
        with targets.nginx(provider) as nginx:
            async with (
                targets.bare(provider) as bare,
                load.tideover(provider, "hold", "live") as ours,
                targets.litellm(provider) as theirs,
            ):
                direct = load.Target("direct", provider, "")
                cpu, added = await take_turns(session, direct, [nginx, bare, *ours, *theirs], rounds)
        starts = [
            (
                await cold_start(session, load.tideover(provider, "hold")),
                await cold_start(session, targets.litellm(provider)),
            )
            for _ in range(3)
        ]
        per_stream = await memory_per_silent_stream(session, provider)

    hold, live, chat, passed = (target.name for target in (*ours, *theirs))
    (our_start, our_memory), (their_start, their_memory) = (
        zip(*side, strict=True) for side in zip(*starts, strict=True)
    )
    rows = [[name, f"{median(cpu[name]) * 1000:.1f} ms", f"{median(added[name]) * 1000:.1f} ms"] for name in cpu]
    print(programs.table(["Proxy", "CPU per call", "Added to first output"], rows), end="\n\n")
    rows = [
        [name, f"{median(memory) / 1e6:.0f} MB", f"{median(start):.2f} s"]
        for name, memory, start in [("tideover", our_memory, our_start), ("LiteLLM", their_memory, their_start)]
    ]
    print(programs.table(["Proxy", "Idle memory", "Start to first answered call"], rows), end="\n\n")
    checks = [
        ("CPU per call, `hold` ÷ nginx", ratio(cpu[hold], cpu["nginx"]), "≤", 1.75),
        ("CPU per call, `live` ÷ nginx", ratio(cpu[live], cpu["nginx"]), "≤", 2.5),
        ("CPU per call, the bare relay ÷ nginx", ratio(cpu[bare.name], cpu["nginx"]), "", ""),
        ("CPU per call, LiteLLM's chat route ÷ `live`", ratio(cpu[chat], cpu[live]), "≥", 8),
        ("CPU per call, LiteLLM's pass-through route ÷ `live`", ratio(cpu[passed], cpu[live]), "", ""),
        ("Added time to first output, `live` ÷ LiteLLM's chat route", ratio(added[live], added[chat]), "≤", 0.25),
        ("Idle memory ÷ LiteLLM's", ratio(our_memory, their_memory), "≤", 0.25),
        ("Start to first answered call ÷ LiteLLM's", ratio(our_start, their_start), "≤", 0.1),
        (f"KB per silent stream, {SILENT_STREAMS:,} open", per_stream / 1000, "≤", 60),
        ("HTTP, database or price libraries that `--help` imports", len(heavy_imports()), "≤", 0),
    ]
    missed = {name for name, value, sign, goal in checks if sign and (value > goal if sign == "≤" else value < goal)}
    rows = [
        [name, f"{value:.3g}", f"{sign} {goal}{' MISSED' * (name in missed)}"] for name, value, sign, goal in checks
    ]
    print(programs.table(["Measure", "Result", "Target"], rows), programs.hardware(), sep="\n\n")
    return bool(missed)


sys.exit(uvloop.run(main()))
