"""``tideover serve``: one replica of a shared proxy, with its metrics, log and pages."""

import contextlib
import os
import resource
from collections.abc import Callable

from aiohttp import web

from tideover.budgets import format_duration
from tideover.config import Config
from tideover.ledger.database import open_ledger
from tideover.records import Stop
from tideover.relay.server import Proxy
from tideover.report import web as pages
from tideover.run.stop_signal import StopSignal
from tideover.telemetry.metrics import Metrics
from tideover.telemetry.observers import AttemptLog, tracing
from tideover.verdicts import Cause, Outcome

_OPEN_FILES = 65_536


async def serve(config: Config, host: str, port: int, say: Callable[[str], None]) -> bool:
    """Serve until a signal comes or the proxy fails, then drain. Return whether it was a signal."""
    _allow_many_sockets()
    admin_token = os.environ.get("TIDEOVER_ADMIN_TOKEN", "").strip() or None
    metrics, halt = Metrics(), StopSignal()

    def stop_on_failure(reason: str) -> None:
        halt.request(Stop(Outcome.FAILED, Cause.STOPPED, reason))

    with tracing() as traces, halt.on_signals():
        async with open_ledger() as database:
            observers = [metrics, AttemptLog(), *traces]
            proxy = Proxy(config, database, observers, admin_token, own_proxy=False, on_failure=stop_on_failure)
            metrics.watch(lambda: len(proxy.shared.calls), lambda: proxy.shared.held)
            proxy.app.add_routes([web.get("/metrics", proxy.admin.guarded(metrics.page))])
            proxy.app.add_routes(pages.routes(proxy.admin, database))
            async with proxy.listening(host, port) as url:
                say(f"tideover: listening on {url}, with the ledger at {database.name}")
                if admin_token is None:
                    say("tideover: the admin routes and pages are closed, since TIDEOVER_ADMIN_TOKEN is not set")
                await halt.wait()
                say(f"tideover: draining, for {format_duration(config.budgets.drain)} at most")
                await proxy.drain()
    return proxy.failure is None


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
