"""Runs a command's async work.

The collector is off from the start, since walking what is imported would add a quarter to it. Only a command
that runs for long turns it on.
"""

import gc
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tideover.ledger.database import Database

T = TypeVar("T")


def run_loop(work: Coroutine[Any, Any, T], *, brief: bool = False) -> T:
    import uvloop

    gc.freeze()
    if not brief:
        gc.enable()
    return uvloop.run(work)


def with_ledger(work: Callable[["Database"], Awaitable[T]]) -> T:
    from tideover.ledger.database import open_ledger

    async def opened() -> T:
        async with open_ledger() as database:
            return await work(database)

    return run_loop(opened(), brief=True)
