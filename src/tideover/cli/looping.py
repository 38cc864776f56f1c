"""Runs a command's async work."""

import gc
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tideover.ledger.database import Database

T = TypeVar("T")


def run_loop(work: Coroutine[Any, Any, T]) -> T:
    """What has been imported by now stays for good, so the collector, off until here, need never look at it."""
    import uvloop

    gc.freeze()
    gc.enable()
    return uvloop.run(work)


def with_ledger(work: Callable[["Database"], Awaitable[T]]) -> T:
    from tideover.ledger.database import open_ledger

    async def opened() -> T:
        async with open_ledger() as database:
            return await work(database)

    return run_loop(opened())
