"""A network hop, such as a load balancer, that cuts a connection when no byte has crossed it for a while."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tideover.budgets import KIB
from tideover.faults.sockets import reset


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
        for idle in self._connections.values():
            if not idle.expired():
                idle.reschedule(0)

    async def _carry(self, near_reader: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        task, writers = asyncio.current_task(), [near]
        assert task is not None
        try:
            async with asyncio.timeout(self._idle) as idle:
                self._connections[task] = idle
                far_reader, far = await asyncio.open_connection("127.0.0.1", self.port)
                writers.append(far)
                async with asyncio.TaskGroup() as directions:
                    directions.create_task(self._pump(near_reader, far, idle))
                    directions.create_task(self._pump(far_reader, near, idle))
        except* OSError:  # a timeout is one too
            for writer in writers:
                reset(writer.transport)
        finally:
            del self._connections[task]
            for writer in writers:
                writer.close()

    async def _pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, idle: asyncio.Timeout) -> None:
        while (data := await source.read(64 * KIB)) and not sink.is_closing():
            if idle.when() and not idle.expired():
                idle.reschedule(asyncio.get_running_loop().time() + self._idle)
            sink.write(data)
            await sink.drain()
        sink.close()
