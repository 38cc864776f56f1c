"""Forwards a request that is not a model call, such as a search or a list of models, once."""

import asyncio
import contextlib
from collections.abc import Callable
from urllib.parse import urljoin

from aiohttp import web
from multidict import CIMultiDict

from tideover.providers.credentials import Outgoing
from tideover.providers.routes import Destination
from tideover.relay.call import Shared
from tideover.relay.metered import Metered
from tideover.relay.reply import BrokenError, Reply
from tideover.relay.upstream import read_whole
from tideover.verdicts import Cause, Verdict

Saw = Callable[[Reply, bytes], None]
_CLIENT_GONE = Verdict(Cause.CLIENT_GONE, "the client left")
_STALLED = Verdict(Cause.STALLED, "no answer in time")


async def forward(
    shared: Shared, destination: Destination, outgoing: Outgoing, client: web.Request, meter: Metered | None
) -> web.StreamResponse:
    """Raises ``BrokenError`` if the provider fails before the client has had anything. It closes ``meter``."""
    broken: Verdict | None = _CLIENT_GONE
    try:
        response, broken = await _forward(shared, destination, outgoing, client, meter.saw if meter else _ignore)
        return response
    except BrokenError as error:
        broken = error.verdict
        raise
    finally:
        if meter is not None:
            meter.close(broken)


def _ignore(reply: Reply, chunk: bytes) -> None:
    pass


async def _forward(
    shared: Shared, destination: Destination, outgoing: Outgoing, client: web.Request, saw: Saw
) -> tuple[web.StreamResponse, Verdict | None]:
    # Compaction runs a model and does not stream, so it can be silent for as long as a slow model call.
    idle = destination.settings.progress_idle or shared.config.budgets.progress_idle
    with contextlib.ExitStack() as stack:
        try:
            async with asyncio.timeout(idle):
                reply = stack.enter_context(contextlib.closing(await shared.upstream.send(destination, outgoing)))
                headers = CIMultiDict(reply.headers)
                if not destination.relayed or reply.status >= 400:  # these can quote a credential
                    saw(reply, body := await read_whole(reply))
                    return web.Response(status=reply.status, headers=headers, body=body), None
        except TimeoutError:
            raise BrokenError(_STALLED) from None
        if "location" in headers:  # the client would resolve a relative one against our address
            asked = destination.settings.base_url.partition("?")[0].rstrip("/") + outgoing.path
            with contextlib.suppress(ValueError):
                headers["location"] = urljoin(asked, headers["location"])
        response = web.StreamResponse(status=reply.status, headers=headers)
        return response, await _stream(reply, response, client, idle, saw)


async def _stream(
    reply: Reply, response: web.StreamResponse, client: web.Request, idle: float, saw: Saw
) -> Verdict | None:
    """Return why the answer is not whole."""
    try:
        await response.prepare(client)
        while True:
            async with asyncio.timeout(idle):
                saw(reply, chunk := await reply.read())
                if not chunk:
                    await response.write_eof()
                    return None
                await response.write(chunk)
            await asyncio.sleep(0)
    except (BrokenError, TimeoutError, ConnectionError) as error:
        if client.transport is not None:
            client.transport.abort()  # a proper end would make half an answer look whole
        if isinstance(error, BrokenError):
            return error.verdict
        return _STALLED if isinstance(error, TimeoutError) else _CLIENT_GONE
