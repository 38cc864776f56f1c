"""What tideover costs before it relays anything: time to start, and memory."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import load
from benchmarks.overhead import targets
from benchmarks.overhead.relaying import SHORT, ratio
from benchmarks.provider import Plan
from tests.support.lab import KEY
from tests.support.machine import BIN

SILENT_STREAMS = 1000
HEAVY = {"aiohttp", "http", "httpx2", "sqlalchemy", "alembic", "sqlite3", "genai_prices"}


async def serve_start(session, provider, options, results):
    """The time to the first answered call, and the memory at rest after it."""
    servers = {"tideover": lambda: load.tideover(provider, "hold")}
    if not options.quick:
        servers["LiteLLM"] = lambda: targets.litellm(provider)
    seconds, memory = ({name: [] for name in servers} for _ in range(2))
    for _ in range(min(options.rounds, 3)):
        for name, server in servers.items():
            start = time.perf_counter()
            async with server() as (target, *_):
                await load.calls(session, target, SHORT)
                seconds[name].append(time.perf_counter() - start)
                await asyncio.sleep(3)  # the call is priced and booked by now
                memory[name].append(target.program.memory())
    rows = [[name, f"{median(memory[name]) / 1e6:.0f} MB", f"{median(seconds[name]):.2f} s"] for name in servers]
    results.table(["Proxy", "Idle memory", "Start to first answered call"], rows)
    if not options.quick:
        results.figure("Idle memory ÷ LiteLLM's", ratio(*memory.values()), at_most=0.25)
        results.figure("Start to first answered call ÷ LiteLLM's", ratio(*seconds.values()), at_most=0.1)


async def silent_streams(session, provider, _, results):
    async with load.tideover(provider, "hold") as [target], contextlib.AsyncExitStack() as streams:
        await load.calls(session, target, SHORT)
        await asyncio.sleep(3)
        before, body = target.program.memory(), Plan(silence=600).request()
        # The headers come with the first keepalive.
        opened = await asyncio.gather(
            *(streams.enter_async_context(target.post(session, body)) for _ in range(SILENT_STREAMS))
        )
        assert {response.status for response in opened} == {200}
        each = (target.program.memory() - before) / SILENT_STREAMS
    results.figure(f"Memory per silent stream, {SILENT_STREAMS:,} open", each / 1000, at_most=60, unit="KB")


async def exec_start(_, provider, options, results):
    """A whole run that does nothing, beside the least that a Python web server takes to start."""
    ours, floor = "`tideover exec -- true`", '`python -c "import aiohttp.web"`'
    with tempfile.TemporaryDirectory(prefix="tideover-benchmark-") as home:
        settings = Path(home, "config.toml")
        settings.write_text(f'model = "lab/m"\n{load.provider_table(provider)}')
        env = {"PATH": os.environ["PATH"], "HOME": home, "TIDEOVER_CONFIG": str(settings), "LAB_KEY": KEY}
        commands = {ours: ([BIN / "tideover", "exec", "--", "true"], env)}
        commands[floor] = ([sys.executable, "-c", "import aiohttp.web"], env)

        def timed(command, env):
            start = time.perf_counter()
            done = subprocess.run(command, env=env, cwd=home, stdin=subprocess.DEVNULL, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
            return time.perf_counter() - start

        # The first round is left out, since it creates the ledger.
        _, *rounds = ([timed(*each) for each in commands.values()] for _ in range(1 + 10 * options.rounds))
    times = dict(zip(commands, zip(*rounds, strict=True), strict=True))
    results.table(["Command", "Time"], [[name, f"{median(each):.2f} s"] for name, each in times.items()])
    results.figure(f"{ours} ÷ {floor}", ratio(times[ours], times[floor]), at_most=2)
    results.figure("HTTP, database or price libraries that `--help` imports", len(_heavy_imports()), at_most=0)


def _heavy_imports():
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", BIN / "tideover", "--help"], capture_output=True, text=True, check=True
    )
    return HEAVY & {line.rpartition("|")[2].strip().partition(".")[0] for line in trace.stderr.splitlines()}
