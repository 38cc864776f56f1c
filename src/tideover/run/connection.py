"""Gives a harness its proxy: its own on loopback, a shared one, or that of the run that it is inside."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec

from tideover.config import Config
from tideover.errors import TideoverError
from tideover.leases.service import Control, LeaseService
from tideover.ledger.database import open_ledger
from tideover.relay.on_demand import own_proxy
from tideover.telemetry.observers import tracing


class ProxyConnection(msgspec.Struct, frozen=True):
    url: str
    control: Control


def lease_token() -> str | None:
    """The token of the lease that we were started under."""
    return os.environ.get("TIDEOVER_TOKEN", "").strip() or None


def inside_a_run() -> bool:
    return bool(lease_token() and os.environ.get("TIDEOVER_URL"))


@asynccontextmanager
async def connect(
    config: Config, proxy_url: str | None, on_failure: Callable[[str], None]
) -> AsyncIterator[ProxyConnection]:
    """``on_failure`` is told the reason if a proxy of our own stops working."""
    if proxy_url is not None or inside_a_run():
        async with _remote(proxy_url) as link:
            yield link
        return
    with tracing() as observers:
        async with open_ledger() as database, own_proxy(config, database, observers, on_failure) as (url, leases):
            yield ProxyConnection(url, leases)


@asynccontextmanager
async def control_only(config: Config, proxy_url: str | None) -> AsyncIterator[Control]:
    """The same leases as ``connect`` gives, without starting a proxy."""
    if proxy_url is not None or inside_a_run():
        async with _remote(proxy_url) as link:
            yield link.control
    else:
        async with open_ledger() as database:
            yield LeaseService(config, database)


@asynccontextmanager
async def _remote(proxy_url: str | None) -> AsyncIterator[ProxyConnection]:
    from tideover.leases import remote

    url = remote.address(proxy_url or os.environ["TIDEOVER_URL"], "--proxy" if proxy_url else "TIDEOVER_URL")
    admin_token = None if proxy_url is None else os.environ.get("TIDEOVER_ADMIN_TOKEN", "").strip()
    credential = admin_token or lease_token()
    if not credential or not credential.isprintable():
        raise TideoverError("--proxy needs TIDEOVER_ADMIN_TOKEN, or a lease token in TIDEOVER_TOKEN")
    async with remote.connect(url, credential) as control:
        yield ProxyConnection(url, control)
