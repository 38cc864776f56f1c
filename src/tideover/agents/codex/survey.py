"""Asks Codex's app server for what only Codex knows: the hashes by which it trusts hooks."""

import asyncio
from contextlib import suppress

from tideover.agents.driver import Setup
from tideover.agents.lines import lines
from tideover.budgets import SECOND
from tideover.wires.payloads import Json, dump, load, obj, objects

_WAIT = 30 * SECOND
_REQUESTS = (
    {"id": "start", "method": "initialize", "params": {"clientInfo": {"name": "tideover", "version": "1"}}},
    {"method": "initialized"},
    {"id": "hooks", "method": "hooks/list", "params": {}},
)


async def list_hooks(setup: Setup, options: list[str]) -> list[Json]:
    """``options`` are the ``-c`` overrides that the agent will have."""
    server = await setup.spawn([*setup.program, "app-server", *options], setup.route.env)
    stdin, stdout = server.process.stdin, server.process.stdout
    assert stdin and stdout
    try:
        stdin.write(b"".join(dump(request) + b"\n" for request in _REQUESTS))
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT):
                async for line in lines(stdout):
                    if (reply := obj(load(line))).get("id") == "hooks":
                        folders = objects(obj(reply.get("result")).get("data"))
                        return [hook for folder in folders for hook in objects(folder.get("hooks"))]
        return []
    finally:
        stdin.close()
        await server.end()
