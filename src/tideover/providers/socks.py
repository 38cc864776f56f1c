"""Connections through a SOCKS proxy. This is imported only when one is set."""

from typing import Any

import aiohttp
from aiohttp.connector import Connection
from aiohttp_socks import ProxyConnectionError, ProxyConnector, ProxyError, ProxyTimeoutError

from tideover.providers.network import SocksError


class SocksConnector(ProxyConnector):
    """Raises a kind of ``OSError``, which callers already handle."""

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout) -> Connection:
        try:
            return await super().connect(req, traces, timeout)
        except (ProxyConnectionError, ProxyTimeoutError, EOFError):
            raise SocksError("it does not answer") from None
        except ProxyError as error:
            raise SocksError(str(error)) from None
