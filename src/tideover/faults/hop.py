"""A network hop, such as a load balancer, that cuts a connection when no byte has crossed it for a while."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tideover.budgets import KIB
from tideover.faults.sockets import reset

_TICKS = 20


class Hop:
    """Forwards TCP to a loopback port."""

    def __init__(self, port: int, idle: float) -> None:
        self.port = port
        self._idle = idle
        self._connections: dict[asyncio.Task[None], asyncio.Timeout] = {}

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[int]:
        """Serve on loopback, and yield the port."""
        server = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
            self.cut()
            if self._connections:
                await asyncio.wait(self._connections)

    def cut(self) -> None:
        """Cut every connection now."""
        for deadline in self._connections.values():
            _expire(deadline)

    async def _carry(self, near_reader: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        task, writers, crossed = asyncio.current_task(), [near], asyncio.Event()
        assert task is not None
        try:
            async with asyncio.timeout(None) as deadline, asyncio.TaskGroup() as tasks:
                self._connections[task] = deadline
                listener = tasks.create_task(self._cut_when_idle(crossed, deadline))
                far_reader, far = await asyncio.open_connection("127.0.0.1", self.port)
                writers.append(far)
                directions = [(near_reader, far), (far_reader, near)]
                await asyncio.wait([tasks.create_task(_pump(*each, crossed)) for each in directions])
                listener.cancel()
        except* OSError:  # a timeout is one too
            for writer in writers:
                reset(writer.transport)
        finally:
            del self._connections[task]
            for writer in writers:
                writer.close()

    async def _cut_when_idle(self, crossed: asyncio.Event, deadline: asyncio.Timeout) -> None:
        """Silence is counted in ticks, so that a pause of this whole process counts as only one."""
        silent = 0
        while silent < _TICKS:
            await asyncio.sleep(self._idle / _TICKS)
            silent = 0 if crossed.is_set() else silent + 1
            crossed.clear()
        _expire(deadline)


def _expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)


async def _pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter, crossed: asyncio.Event) -> None:
    while (data := await source.read(64 * KIB)) and not sink.is_closing():
        crossed.set()
        sink.write(data)
        await sink.drain()
    sink.close()
