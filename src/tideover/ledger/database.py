"""The connection to the ledger: transactions on worker threads, bounded in time."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec
from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, func, make_url, select

from tideover import config
from tideover.budgets import LEDGER_WAIT, MINUTE, SECOND, milliseconds
from tideover.errors import TideoverError, UnavailableError
from tideover.ledger import deferred, leases, migrations, schema
from tideover.ledger.workers import Workers

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("tideover")

_READERS = 2
_POSTGRES_WRITERS = 8
_MIGRATION_LOCK = 0x71DE0
# For a report or a migration, whose time grows with the ledger.
_LONG_WAIT = 2 * MINUTE
# PostgreSQL ends a transaction whose process has been silent this long, and so frees its locks. A wait for a lock is a
# little longer, so that those who queued behind such a process get through.
_IDLE_TRANSACTION = 2 * SECOND
_LOCK_WAIT = 3 * SECOND
_DEFERRED_WAIT = 2 * SECOND  # so that an old ending does not hold up a command for long


class Database:
    """Runs each operation whole on a thread, so that neither a slow disk nor a cancelled task can tear it."""

    def __init__(self, url: URL) -> None:
        self.sqlite = url.get_backend_name() == "sqlite"
        self.name = str(url.database) if self.sqlite else str(url.set(drivername="postgresql", query={}))
        self._engine = _sqlite(url) if self.sqlite else _postgres(url)
        self._writers = Workers(1 if self.sqlite else _POSTGRES_WRITERS, "ledger-write")
        self._readers = Workers(_READERS, "ledger-read")
        self._reporters = Workers(_READERS, "ledger-report")

    async def write(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Raises ``UnavailableError``. The write may have landed all the same, so make it repeatable."""
        return await self._run(self._writers, lambda: self._transact(True, work, *args, **kwargs))

    async def read(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(self._readers, lambda: self._transact(False, work, *args, **kwargs))

    async def read_at_length(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For a report, whose time grows with its run. It has a longer bound, and threads that no model call needs."""

        def report(connection: Connection) -> T:
            if not self.sqlite:
                _allow_long_wait(connection)
            return work(connection, *args, **kwargs)

        return await self._run(self._reporters, lambda: self._transact(False, report), _LONG_WAIT)

    async def migrate(self) -> None:
        if await self._run(self._writers, self._revision) != schema.REVISION:
            await self._run(self._writers, self._migrate, _LONG_WAIT)

    async def book_deferred(self) -> None:
        """Book the endings that wait in files. If the ledger cannot be written now, they wait for the next time."""
        for entry in deferred.waiting():
            if await self.read(leases.by_id, entry.run_id) is None:  # it is another ledger's
                continue
            try:
                async with asyncio.timeout(_DEFERRED_WAIT):
                    await self.write(leases.book_deferred, entry)
            except (TideoverError, TimeoutError):
                log.warning("Run %s has ended, but the ledger is busy and does not show that yet.", entry.run_id)
                return
            deferred.forget(entry)

    def close(self) -> None:
        """This does not wait for a call that is stuck."""
        for pool in (self._writers, self._readers, self._reporters):
            pool.shutdown()
        self._engine.dispose()

    async def _run(self, pool: Workers, job: Callable[[], T], bound: float = LEDGER_WAIT) -> T:
        try:
            async with asyncio.timeout(bound):
                return await asyncio.get_running_loop().run_in_executor(pool, job)
        except TimeoutError:
            raise UnavailableError(f"the ledger at {self.name} is locked or too slow") from None
        except (exc.DBAPIError, sqlite3.Error) as error:
            reason = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            raise UnavailableError(f"the ledger at {self.name} cannot be used: {reason}") from None

    def _transact(
        self, writes: bool, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self._engine.begin() as connection:
            if self.sqlite:
                # A reader that turns writer fails at once under contention, so writers lock first.
                connection.connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            return work(connection, *args, **kwargs)

    def _revision(self) -> str | None:
        with self._file_lock():
            return self._transact(False, migrations.revision)

    def _file_lock(self) -> AbstractContextManager[object]:
        """SQLite's switch to WAL does not wait for SQLite's own locks, so processes take turns by this one."""
        return FileLock(f"{self.name}.lock") if self.sqlite else nullcontext()

    def _migrate(self) -> None:
        if not self.sqlite:
            self._transact(True, _migrate_postgres)
            return
        with self._file_lock():
            if self._transact(False, migrations.revision) != schema.REVISION:
                with self._engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                self._transact(True, migrations.migrate)


@asynccontextmanager
async def open_ledger() -> AsyncIterator[Database]:
    """Open the ledger that the environment names, at today's schema."""
    try:
        database = Database(_url())
    except OSError as error:
        raise TideoverError(
            f"cannot keep a ledger in {config.home()}: {error.strerror}; set TIDEOVER_HOME to a writable folder"
        ) from None
    try:
        await database.migrate()
        await database.book_deferred()
        yield database
    finally:
        database.close()


def _url() -> URL:
    text = os.environ.get("TIDEOVER_DATABASE_URL", "").strip()
    if not text:
        config.home().mkdir(mode=0o700, parents=True, exist_ok=True)
        (config.home() / "ledger.db.lock").touch()
        return URL.create("sqlite", database=str(config.home() / "ledger.db"))
    try:
        if text.startswith(("postgresql://", "postgres://", "postgresql+")):
            return make_url(text).set(drivername="postgresql+psycopg")
    except (exc.ArgumentError, ValueError):
        pass
    raise TideoverError("TIDEOVER_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE")


def _sqlite(url: URL) -> Engine:
    options = {"timeout": LEDGER_WAIT, "isolation_level": None}
    engine = create_engine(url, connect_args=options, json_deserializer=msgspec.json.decode)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON")

    return engine


def _postgres(url: URL) -> Engine:
    bounds = {"connect_timeout": round(LEDGER_WAIT), "tcp_user_timeout": milliseconds(LEDGER_WAIT)}
    try:
        engine = create_engine(
            url,
            pool_size=_POSTGRES_WRITERS + 2 * _READERS,
            pool_pre_ping=True,
            json_deserializer=msgspec.json.decode,
            connect_args=bounds,
        )
    except ImportError:
        raise TideoverError(
            "TIDEOVER_DATABASE_URL needs the postgres extra; install tideover again with [postgres]"
        ) from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.execute(_timeouts("SESSION", LEDGER_WAIT, _LOCK_WAIT, _IDLE_TRANSACTION))
        connection.commit()

    return engine


def _timeouts(scope: str, statement: float, lock: float, idle: float) -> str:
    bounds = {"statement": statement, "lock": lock, "idle_in_transaction_session": idle}
    return "; ".join(f"SET {scope} {name}_timeout = {milliseconds(bound)}" for name, bound in bounds.items())


def _allow_long_wait(connection: Connection) -> None:
    connection.exec_driver_sql(_timeouts("LOCAL", _LONG_WAIT, _LONG_WAIT, _LONG_WAIT))


def _migrate_postgres(connection: Connection) -> None:
    _allow_long_wait(connection)
    connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    migrations.migrate(connection)
