"""A run's own proxy, which starts with its first connection.

Importing the server takes longer than all else before an agent starts, and a direct route never needs it.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING

from tideover.budgets import BACKLOG
from tideover.config import Config
from tideover.errors import TideoverError
from tideover.leases.service import LeaseService
from tideover.ledger.database import Database
from tideover.records import RunSummary
from tideover.telemetry.observers import Observer

if TYPE_CHECKING:
    from tideover.relay.server import Proxy

log = logging.getLogger("tideover")


@contextlib.asynccontextmanager
async def own_proxy(
    config: Config, database: Database, observers: Sequence[Observer], on_failure: Callable[[str], None]
) -> AsyncIterator[tuple[str, LeaseService]]:
    """Yields its URL, which takes connections at once, and its leases."""
    keys = config.kept_keys()
    proxy: Proxy | None = None

    async def start() -> None:
        nonlocal proxy
        await _first_connection(listener)
        try:
            from tideover.relay.server import Proxy

            proxy = Proxy(config, database, observers, on_failure=on_failure, keys=keys)
            await stack.enter_async_context(proxy.listening(listener=listener))
        except Exception as error:
            log.exception("This is a fault in tideover.")
            on_failure(f"The proxy could not start ({type(error).__name__}).")

    async def settle(run_id: str) -> None:
        if proxy is not None:
            await proxy.settle(run_id)

    def observe(run: RunSummary) -> None:
        for observer in observers:
            observer.run(run)

    async with contextlib.AsyncExitStack() as stack:
        try:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=BACKLOG))
        except OSError as error:
            raise TideoverError(f"cannot listen on 127.0.0.1: {error.strerror}") from None
        starting = asyncio.create_task(start())
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            yield url, LeaseService(config, database, settle, observe, own_proxy=True)
        finally:
            starting.cancel()
            await asyncio.wait([starting])


async def _first_connection(listener: socket.socket) -> None:
    loop, came = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener.fileno(), came.set)
    try:
        await came.wait()
    finally:
        loop.remove_reader(listener.fileno())
