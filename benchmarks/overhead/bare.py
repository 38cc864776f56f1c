"""The least that aiohttp can relay a stream for: it reads no event, checks no token and books nothing."""

import sys

import aiohttp
import uvloop
from aiohttp import web


async def application(provider):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def relay(request):
        async with session.post(provider + request.path, data=await request.read()) as upstream:
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            while chunk := await upstream.content.readany():
                await response.write(chunk)
        return response

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", relay)
    app.on_cleanup.append(lambda _: session.close())
    return app


_, port, url = sys.argv
web.run_app(application(url), host="127.0.0.1", port=int(port), loop=uvloop.new_event_loop(), access_log=None)
