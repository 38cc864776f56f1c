"""``make survival``. It takes about 20 minutes, most of them idle, and some 12 GB of memory."""

import argparse
import asyncio
import contextlib
import sys

import uvloop

from benchmarks import programs
from benchmarks.survival.cells import FAULTS, Cell
from tests.support import clients
from tests.support.lab import KEY, MESSAGES
from tideover.agents.pi import install

CLIENTS = [clients.PI, clients.CLAUDE, clients.CODEX, clients.OPENCODE, *clients.SDKS]
AT_ONCE = 60


def litellm_settings(cells):
    """Retries, keepalives and an idle bound are all on. The last two are as tideover's defaults."""

    def deployment(cell):
        maker, suffix = ("anthropic", "") if cell.client.wire == MESSAGES else ("openai", "/v1")
        base = f"http://127.0.0.1:{cell.port}{suffix}"
        parameters = {"model": f"{maker}/m", "api_base": base, "api_key": KEY, "stream_timeout": 300}
        return {"model_name": cell.model, "litellm_params": parameters}

    return {
        "model_list": [deployment(cell) for cell in cells if cell.way == "LiteLLM"],
        "router_settings": {"num_retries": 20, "disable_cooldowns": True},
        "litellm_settings": {"sse_keepalive_ping_interval_seconds": 15},
    }


async def play(cells):
    places, starting = asyncio.Semaphore(AT_ONCE), asyncio.Semaphore(2)

    async def one(cell, litellm):
        async with places:
            async with starting:  # a client needs the CPU to start, and little after that
                playing = asyncio.create_task(cell.play(litellm))
                while not (cell.provider.requests or playing.done()):
                    await asyncio.sleep(0.1)
            await playing
        programs.say(f"{cell.client.name}, {cell.way}, {cell.fault}: {cell.result} after {cell.seconds:.0f} s")
        if cell.result != "pass":
            programs.say(f"    {len(cell.provider.requests)} requests; {cell.output[-300:]!r}")

    async with contextlib.AsyncExitStack() as stack:
        for cell in cells:
            cell.port = await stack.enter_async_context(cell.provider.listening())
        litellm = await stack.enter_async_context(programs.litellm_proxy(litellm_settings(cells)))
        await asyncio.gather(*(one(cell, litellm) for cell in cells))


def report(cells):
    for way in ("alone", "LiteLLM", "tideover"):
        results = {(cell.fault, cell.client.name): cell.result for cell in cells if cell.way == way}
        names, faults = (list(dict.fromkeys(key[side] for key in results)) for side in (1, 0))
        print(f"\n{way}: {list(results.values()).count('pass')} of {len(results)} pass\n")
        print(
            programs.table(["Fault", *names], [[fault, *(results[fault, name] for name in names)] for fault in faults])
        )
    print(f"\n{programs.hardware()}")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", default="", help="only the faults whose name holds this")
    parser.add_argument("--client", default="", help="only the clients whose name holds this")
    chosen = parser.parse_args()
    await install.pi_command(programs.say)
    await clients.install_agents(programs.say)
    programs.install_litellm()
    cells = [
        Cell(client, fault, way)
        for fault in FAULTS
        for client in CLIENTS
        for way in ("alone", "tideover", *["LiteLLM"] * (client in clients.SDKS))
        if chosen.fault.lower() in fault.lower() and chosen.client.lower() in client.name.lower()
    ]
    await play(cells)
    report(cells)
    return any(cell.result != "pass" for cell in cells if cell.way == "tideover")


sys.exit(uvloop.run(main()))
