"""``python -m benchmarks.survival.long_hold``: a turn that is held for 15 minutes reaches its agent, unretried."""

import asyncio
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks import programs
from tests.support import clients
from tests.support.lab import sending, serving
from tests.support.machine import Machine
from tideover.faults import render
from tideover.faults.model import Answer

MINUTES = 15
TEXT = " ".join(f"word{number}" for number in range(MINUTES * 6))


async def hold(client):
    requests = []

    async def handler(request):
        requests.append(request.path)
        events = render.stream(client.wire, Answer(TEXT), "m", 1)
        paced = [step for part, event in events for step in (10 * (part is render.Part.TEXT), event)]
        return await sending(*paced)(request)

    with tempfile.TemporaryDirectory() as root:
        async with serving(handler) as port:
            machine = Machine(Path(root))
            machine.configure(port, client.wire, keepalive="15s")
            done = await machine.tideover("exec", "--", *client.command, env=clients.QUIET | {"PATH": clients.path()})
    whole = TEXT in done.out
    print(f"{client.name}: exit {done.status} after {done.seconds:.0f} s, whole: {whole}, requests: {len(requests)}")
    return (done.status, whole, len(requests)) == (0, True, 1)


async def main():
    await clients.install_agents(programs.say)
    return not all(await asyncio.gather(hold(clients.CLAUDE), hold(clients.CODEX)))


sys.exit(uvloop.run(main()))
