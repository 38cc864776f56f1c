"""Sends requests to providers. No aiohttp client exception leaves this module."""

import asyncio
import contextlib
import math
import socket
from collections.abc import AsyncIterator, Mapping
from functools import partial

import aiohttp
from yarl import URL

from tideover.budgets import CONNECT, HOUR, KIB, MAX_HELD, MIB
from tideover.config import Config, KeptKey
from tideover.errors import TideoverError, UnavailableError
from tideover.ledger.workers import Workers
from tideover.providers import credentials, network
from tideover.providers.credentials import Addressed, Outgoing
from tideover.providers.routes import Destination
from tideover.providers.sigv4 import Signer, SigV4
from tideover.relay.reply import FAILURES, BrokenError, Reply, verdict_on
from tideover.verdicts import Cause, Sign, Verdict

__all__ = ["Outgoing", "Upstream", "read_whole"]

# macOS has its own name for the first.
_KEEPALIVE_OPTIONS = [
    getattr(socket, name) for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL") if hasattr(socket, name)
]
_READ_AHEAD = 64 * KIB  # what a provider can get ahead of a slow client, beside the kernel's buffers
_SLICE = 64 * KIB
_SIGNING_THREADS = 4
_NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientResponseError)


class Upstream:
    def __init__(self, config: Config, keys: Mapping[str, KeptKey] | None = None) -> None:
        self._keys = keys or config.kept_keys()
        self._socket_factory = partial(_kept_alive, config.budgets.keepalive)
        self._paths: dict[object, network.Path] = {}
        self._sessions: dict[network.Path, aiohttp.ClientSession] = {}
        self._signers: dict[SigV4, Signer] = {}
        # A credential helper can hang. It must then hold up neither other work on threads nor the process's exit.
        self._signing = Workers(_SIGNING_THREADS, "sigv4")

    async def send(self, destination: Destination, request: Outgoing) -> Reply:
        """Make one request, and return when its headers have come. Raises ``BrokenError``."""
        try:
            path = self._path_to(destination)
            addressed = credentials.address(destination, request, self._keys)
            if destination.sigv4 is not None:
                await self._sign(destination.sigv4, addressed, request)
        except UnavailableError as error:
            raise BrokenError(Verdict(Cause.DISCONNECTED, str(error), sign=Sign.UNREACHED)) from None
        except TideoverError as error:
            raise BrokenError(Verdict(Cause.REJECTED, str(error))) from None
        data: bytes | AsyncIterator[bytes] | None = request.body or None
        if len(request.body) > (_SLICE if addressed.url.scheme == "https" else MIB):
            data, addressed.headers["content-length"] = _in_slices(request.body), str(len(request.body))
        try:
            response = await self._session(path).request(
                request.method,
                addressed.url,
                headers=addressed.headers,
                data=data,
                allow_redirects=False,
                skip_auto_headers=("accept", "user-agent") if destination.relayed else None,
            )
        except FAILURES as error:
            raise BrokenError(_verdict_on(error, path)) from None
        except ValueError:
            raise BrokenError(Verdict(Cause.REJECTED, "a header or the path holds a forbidden character")) from None
        if response.status == 407 and path.forward_proxy is not None:
            response.close()
            raise BrokenError(_refusal_by(path, response.status))
        if response.status in (401, 403) and destination.sigv4 is not None:
            self._signers[destination.sigv4].forget()
        return Reply(response, credentials.returned_headers(destination, response.headers), addressed.secret_bytes())

    async def fetch(
        self, destination: Destination, request: Outgoing, bound: float
    ) -> tuple[int, Mapping[str, str], bytes]:
        """A whole response at once, within ``bound`` seconds."""
        try:
            async with asyncio.timeout(bound):
                with contextlib.closing(await self.send(destination, request)) as reply:
                    return reply.status, reply.headers, await read_whole(reply)
        except TimeoutError:
            raise BrokenError(Verdict(Cause.STALLED, "no answer in time")) from None

    async def close(self) -> None:
        self._signing.shutdown()
        for session in self._sessions.values():
            await session.close()

    def _path_to(self, destination: Destination) -> network.Path:
        key = (destination.settings.base_url, destination.network)
        if key not in self._paths:
            self._paths[key] = network.path_to(URL(destination.settings.base_url), dict(destination.network))
        return self._paths[key]

    def _session(self, path: network.Path) -> aiohttp.ClientSession:
        if path not in self._sessions:
            self._sessions[path] = path.session(
                {"limit": 0, "socket_factory": self._socket_factory},
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=["content-type"],
                read_bufsize=_READ_AHEAD,
            )
        return self._sessions[path]

    async def _sign(self, terms: SigV4, addressed: Addressed, request: Outgoing) -> None:
        signer = self._signers.setdefault(terms, Signer(terms))
        content_type = addressed.headers.get("content-type")
        headers, secrets = await asyncio.get_running_loop().run_in_executor(
            self._signing, signer.sign, request.method, str(addressed.url), content_type, request.body
        )
        addressed.headers.update(headers)
        addressed.secrets.extend(secrets)


async def read_whole(reply: Reply) -> bytes:
    """A response's body, with credentials blanked."""
    body = bytearray()
    while chunk := await reply.read():
        body += chunk
        if len(body) > MAX_HELD:
            raise BrokenError(Verdict(Cause.REJECTED, "the response is too large"))
    return reply.without_key(bytes(body))


async def _in_slices(body: bytes) -> AsyncIterator[bytes]:
    """Given a whole body, or a file that holds it, aiohttp keeps a second copy for as long as the attempt lasts."""
    for start in range(0, len(body), _SLICE):
        yield body[start : start + _SLICE]
        await asyncio.sleep(0)


def _verdict_on(error: BaseException, path: network.Path) -> Verdict:
    """Name the forward proxy where the fault is its own, so that nobody looks for it in the provider's address."""
    if isinstance(error.__cause__, network.SocksError):  # aiohttp has wrapped it
        error = error.__cause__
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return _refusal_by(path, error.status)
    if isinstance(error, aiohttp.ClientProxyConnectionError | network.SocksError) or (
        isinstance(error, aiohttp.ClientConnectorDNSError) and path.forward_proxy is not None
    ):
        reason = f": {error}" if isinstance(error, network.SocksError) else ""
        return Verdict(
            Cause.DISCONNECTED,
            f"no connection through {path.proxy_name}{reason}; check that variable",
            sign=Sign.UNREACHED,
        )
    return verdict_on(error, connected=not isinstance(error, _NEVER_CONNECTED))


def _refusal_by(path: network.Path, status: int) -> Verdict:
    if status == 407:
        advice = "write its URL as http://USER:PASSWORD@HOST:PORT"
        return Verdict(Cause.REJECTED, f"{path.proxy_name} wants a user and password (HTTP 407); {advice}")
    if status >= 500 or status in (408, 429):
        detail = f"{path.proxy_name} could not connect (HTTP {status}); check it and the base URL"
        return Verdict(Cause.DISCONNECTED, detail, sign=Sign.UNREACHED)
    return Verdict(Cause.REJECTED, f"{path.proxy_name} refuses this host (HTTP {status}); NO_PROXY can exempt it")


def _kept_alive(interval: float, address: aiohttp.AddrInfoType) -> socket.socket:
    """Turn TCP keepalives on, so that NATs and network balancers keep a silent connection open."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in _KEEPALIVE_OPTIONS:
        made.setsockopt(socket.IPPROTO_TCP, option, math.ceil(min(interval, HOUR)))
    return made
