"""A proxy's life: it listens, runs its background tasks, reports its health, and drains."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from sqlalchemy import Connection, false

from tideover import budgets
from tideover.config import Config, KeptKey
from tideover.errors import TideoverError, UnavailableError
from tideover.leases.http import Admin
from tideover.leases.service import LeaseService
from tideover.ledger import leases
from tideover.ledger.bookkeeper import Bookkeeper
from tideover.ledger.database import Database
from tideover.ledger.schema import runs
from tideover.providers.network import is_loopback
from tideover.records import Booking, RunSummary, Stop
from tideover.relay.call import Call, Shared
from tideover.relay.intake import Intake
from tideover.relay.routes import Routes
from tideover.relay.upstream import Upstream
from tideover.telemetry.observers import Observer
from tideover.verdicts import Cause, Verdict

log = logging.getLogger("tideover")
_server_log = logging.getLogger("tideover.http")
# aiohttp logs a malformed request by quoting it, with any credential that it bears. Its sender gets a 400.
_server_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

_SHUTTING_DOWN = Verdict(Cause.DISCONNECTED, "this proxy is shutting down")
_MAX_HEADER = 64 * budgets.KIB  # a company login's token can pass aiohttp's default of 8 KiB
_HEALTH_WAIT = 2 * budgets.SECOND


class Proxy:
    """Add any further routes to ``app``, then serve with ``async with proxy.listening(...) as url``.

    An ``own_proxy`` serves one run, on loopback. Only such a proxy relays to addresses that its clients give it.
    ``on_failure`` is called with a sentence if a background task dies. The proxy then takes no more calls, and its
    owner should stop it.
    """

    def __init__(
        self,
        config: Config,
        database: Database,
        observers: Sequence[Observer] = (),
        admin_token: str | None = None,
        *,
        own_proxy: bool = True,
        on_failure: Callable[[str], None] = lambda reason: None,
        keys: Mapping[str, KeptKey] | None = None,
    ) -> None:
        self._observers = observers
        self._own_proxy = own_proxy
        self._on_failure = on_failure
        self.failure: str | None = None
        books = Bookkeeper(database, self._attempt_closed)
        self.shared = Shared(config, database, books, Upstream(config, keys))
        self.lease_service = LeaseService(config, database, self.settle, self._run_ended, own_proxy=own_proxy)
        self.admin = Admin(self.lease_service, database, admin_token)
        self._routes = Routes(config, database, self.lease_service, own_proxy)
        self._intake = Intake(self.shared, self._routes)
        self._ledger_check = _LedgerCheck(database)
        self.app = web.Application(client_max_size=budgets.MAX_REQUEST)
        self.app.add_routes(
            [
                *self._intake.routes(),
                web.post("/lease/routes", self._routes.open),
                web.get("/healthz", self._health),
                *self.admin.routes(),
            ]
        )

    @contextlib.asynccontextmanager
    async def listening(
        self, host: str = "127.0.0.1", port: int = 0, listener: socket.socket | None = None
    ) -> AsyncIterator[str]:
        """``listener`` is a socket that is bound already."""
        assert is_loopback(host) or not self._own_proxy
        runner = web.AppRunner(
            self.app,
            access_log=None,
            logger=_server_log,
            handler_cancellation=True,
            keepalive_timeout=budgets.IDLE_CONNECTION,
            shutdown_timeout=budgets.CLOSE_GRACE,
            max_line_size=_MAX_HEADER,
            max_field_size=_MAX_HEADER,
            auto_decompress=False,  # aiohttp would do it on the event loop, even for a request that we have refused
        )
        await runner.setup()
        tasks = [
            asyncio.create_task(self.shared.books.run(), name="books attempts"),
            asyncio.create_task(self._watch_leases(), name="watches leases"),
        ]
        for task in tasks:
            task.add_done_callback(self._task_ended)
        try:
            yield await _bind(runner, host, port, listener)
        finally:
            await self._cut(list(self.shared.calls), _SHUTTING_DOWN)
            await runner.cleanup()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            try:
                await self.shared.books.finish()
            finally:
                await self.shared.upstream.close()

    async def drain(self) -> None:
        """Take no new calls, and give those in flight their time."""
        self._intake.closed = _SHUTTING_DOWN
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.shared.config.budgets.drain):
                while self.shared.calls:
                    await asyncio.sleep(budgets.VERDICT_POLL)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() or self.failure is not None:
            return
        error = task.exception()
        self.failure = f"The proxy's task that {task.get_name()} died of {type(error).__name__}; this is a bug."
        log.error("%s", self.failure, exc_info=error)
        # Without these tasks, neither caps nor revocations would hold.
        self._intake.closed = _SHUTTING_DOWN
        self._on_failure(self.failure)

    async def _health(self, _: web.Request) -> web.Response:
        """200 means that a new call would be taken."""
        if self.failure is not None:
            return web.Response(status=503, text="a background task has died\n")
        if self._intake.closed is not None:
            return web.Response(status=503, text="draining\n")
        if not await self._ledger_check.passes():
            return web.Response(status=503, text="the ledger is out of reach\n")
        return web.Response(text="ok\n")

    async def _watch_leases(self) -> None:
        """Tell calls of leases that were ended or extended elsewhere, and refresh their open attempts' rows."""
        now = asyncio.get_running_loop().time
        beat_at = now()
        while True:
            await asyncio.sleep(budgets.LEASE_CHECK)
            if tokens := {call.lease.token_hash for call in self.shared.calls}:
                with contextlib.suppress(UnavailableError):
                    loop_ends = await self.shared.database.read(leases.loop_ends, tokens)
                    for call in [call for call in self.shared.calls if call.lease.token_hash in tokens]:
                        if (ends_at := loop_ends.get(call.lease.token_hash)) is None:
                            call.cut(leases.ENDED)
                        elif ends_at > call.lease.loop_ends_at:
                            call.extend(ends_at)
            if now() - beat_at >= budgets.HEARTBEAT:
                beat_at = now()
                for call in self.shared.calls:
                    call.heartbeat()

    async def settle(self, run_id: str) -> None:
        """End a run's calls, and book their attempts."""
        await self._cut([call for call in self.shared.calls if call.lease.id == run_id], leases.ENDED)
        await self.shared.books.flush()

    async def _cut(self, calls: list[Call], why: Verdict | Stop) -> None:
        for call in calls:
            call.cut(why)
        while not self.shared.calls.isdisjoint(calls):
            await asyncio.sleep(budgets.REAP_POLL)

    def _attempt_closed(self, booking: Booking) -> None:
        for observer in self._observers:
            observer.attempt(booking)

    def _run_ended(self, run: RunSummary) -> None:
        for observer in self._observers:
            observer.run(run)


class _LedgerCheck:
    """Begins a write, as a call does. Anyone can ask for ``/healthz``, so one answer serves all for a moment."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = asyncio.Lock()
        self._checked_at = -budgets.LEASE_CHECK
        self._passed = False

    async def passes(self) -> bool:
        now = asyncio.get_running_loop().time
        async with self._lock:
            if now() - self._checked_at >= budgets.LEASE_CHECK:
                try:
                    async with asyncio.timeout(_HEALTH_WAIT):
                        await self._database.write(_touch)
                    self._passed = True
                except (UnavailableError, TimeoutError):
                    self._passed = False
                self._checked_at = now()
            return self._passed


def _touch(connection: Connection) -> None:
    """Changes no row, but fails on a database that is read-only, and waits on a table that is locked."""
    connection.execute(runs.update().where(false()).values(seen_at=runs.c.seen_at))


async def _bind(runner: web.AppRunner, host: str, port: int, listener: socket.socket | None) -> str:
    try:
        if listener is None:
            await web.TCPSite(runner, host, port, backlog=budgets.BACKLOG).start()
        else:
            await web.SockSite(runner, listener, backlog=budgets.BACKLOG).start()
    except OSError as error:
        reason = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise TideoverError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None
    return f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
