"""A real proxy and ledger in this process, in front of a scripted provider."""

import asyncio
import contextlib
import json
import time
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from tideover import config as settings
from tideover.faults import render, script
from tideover.faults.model import ANSWER, Answer
from tideover.faults.provider import ScriptedProvider
from tideover.lease_messages import LeaseRequest
from tideover.ledger import history
from tideover.ledger.database import open_ledger
from tideover.relay.server import Proxy
from tideover.wires import WIRES, sse
from tideover.wires.base import COMMENT

KEY = "sk-lab-made-up-key-0123456789"
PRICE = {"input": 3.0, "output": 15.0, "cache_read": 0.3}
CALL_COST = (600 * 3 + 500 * 0.3 + 70 * 15) / 1e6
CHAT, RESPONSES, MESSAGES = V1_WIRES = ("openai-chat", "openai-responses", "anthropic-messages")


def whole(wire, serial):
    """The scripted provider's whole answer to its nth request."""
    return b"".join(event for _, event in render.stream(wire, Answer(ANSWER), "m", serial))


@dataclass
class Reply:
    status: int
    headers: dict
    raw: bytes
    seconds: float

    @property
    def body(self):
        return self.raw.replace(COMMENT, b"")

    @property
    def error(self):
        if self.status != 200:
            return json.loads(self.raw)["error"]
        [error] = [json.loads(data)["error"] for *_, name, data in sse.events(self.raw) if name == b"error"]
        return error


class Lab:
    def __init__(self, proxy, url, grant, provider, session):
        self.proxy, self.url, self.grant, self.provider, self.session = proxy, url, grant, provider, session

    def post(self, wire=CHAT, *, stream=True, token=None, headers=None, url=None, data=None, query="", **body):
        return self.session.post(
            f"{url or self.url}/v1{WIRES[wire].path}{query}",
            data=data or json.dumps({"model": "m", "stream": stream, "messages": [], **body}),
            headers={"authorization": f"Bearer {token or self.grant.token}", **(headers or {})},
            allow_redirects=False,
        )

    async def call(self, *args, **kwargs):
        start = time.time()
        async with self.post(*args, **kwargs) as response:
            raw = await response.read()
        return Reply(response.status, response.headers, raw, time.time() - start)

    async def story(self, run_id=None):
        await self.proxy.shared.books.flush()
        return await self.proxy.shared.database.read(history.details, run_id or self.grant.id, time.time())

    async def attempts(self):
        return (await self.story()).bookings

    async def causes(self):
        return [attempt.cause for attempt in await self.attempts()]


@contextlib.asynccontextmanager
async def serving(handler, ssl_context=None):
    """Any handler as a provider. Yields its port."""
    app = web.Application(client_max_size=2**27)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
    try:
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def sending(*pieces, gap=0.0, headers=None):
    """A handler that streams bytes, sleeps for numbers and calls anything else with the request."""

    async def handler(request):
        await request.read()
        response = web.StreamResponse(headers={"content-type": "text/event-stream", **(headers or {})})
        await response.prepare(request)
        for piece in pieces:
            if isinstance(piece, bytes):
                await response.write(piece)
                await asyncio.sleep(gap)
            elif callable(piece):
                piece(request)
            else:
                await asyncio.sleep(piece)
        return response

    return handler


@contextlib.asynccontextmanager
async def lab(*faults, handler=None, budgets=None, entry=None, others=None, observers=(), admin=None, **ask):
    """``entry`` changes the provider's table, ``others`` adds providers, and the rest are the lease's terms."""
    provider = ScriptedProvider(script.parse(*faults))
    async with contextlib.AsyncExitStack() as stack:
        port = await stack.enter_async_context(serving(handler) if handler else provider.listening())
        table = {"base_url": f"http://127.0.0.1:{port}/v1", "api_key_env": "LAB_KEY", "models": {"m": {"price": PRICE}}}
        table |= entry(port) if callable(entry) else entry or {}
        config = settings.parse({"providers": {"lab": table, **(others or {})}, "budgets": budgets or {}})
        proxy = Proxy(config, await stack.enter_async_context(open_ledger()), observers, admin)
        url = await stack.enter_async_context(proxy.listening())
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
        await stack.enter_async_context(session)
        yield Lab(proxy, url, await proxy.lease_service.open(LeaseRequest(provider="lab", **ask)), provider, session)
