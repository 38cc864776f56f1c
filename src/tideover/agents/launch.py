"""One process of an agent, read to its end."""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Iterable

from tideover.agents.driver import Driver, Process
from tideover.agents.events import AgentEvent, Broken, Exited, SessionOpened, ToolEnded, ToolStarted, TurnEnded
from tideover.agents.lines import lines
from tideover.agents.reader import Reader
from tideover.budgets import MIB, SECOND
from tideover.errors import TideoverError
from tideover.verdicts import BY_SIGNAL
from tideover.wires.payloads import load, obj

Emit = Callable[[AgentEvent], None]

_DRAIN = SECOND / 4  # for what an agent that has been ended left in its pipes
_LINES_KEPT = 6
_LINE_LENGTH = 300
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Launch:
    """Its owner must await ``end``."""

    def __init__(self, driver: Driver, process: Process, reader: Reader, emit: Emit) -> None:
        stdin, stdout, stderr = process.process.stdin, process.process.stdout, process.process.stderr
        assert stdin and stdout and stderr
        self.stdin = stdin
        self.opened = False
        """Whether the agent has come far enough to take a prompt."""
        self.replied = False
        self.unreadable: Broken | None = None
        self._driver, self._process, self._reader, self._emit = driver, process, reader, emit
        self._stderr: deque[str] = deque(maxlen=_LINES_KEPT)
        self._last_line = ""
        self._tools: dict[str, None] = {}
        self._changed = asyncio.Event()
        self._ending: asyncio.Task[int] | None = None
        self._reading = asyncio.create_task(self._read(stdout, stderr))
        self._reading.add_done_callback(lambda _: self._changed.set())

    @classmethod
    async def start(cls, driver: Driver, session: str | None, reader: Reader, emit: Emit) -> "Launch":
        """Raises ``OSError`` or ``TideoverError``."""
        driver.hooks.prepare(driver.setup.tool_timeout)
        line = await driver.command_line(session)
        return cls(driver, await driver.setup.spawn(line.command, line.env), reader, emit)

    @property
    def gone(self) -> bool:
        return self._reading.done() or self._ending is not None

    @property
    def stderr(self) -> str:
        return "\n".join(self._stderr)

    async def until(self, reached: Callable[[], object]) -> bool:
        """Wait for something that the agent's output will cause. False if the output ends first."""
        while not reached():
            if self._reading.done() or self.unreadable:
                return False
            self._changed.clear()
            await self._changed.wait()
        return True

    def poll(self) -> None:
        self._pass_on(self._reader.poll())

    async def end(self) -> int:
        """End all its processes, and return the agent's exit status. That goes on if the caller is cancelled."""
        self._ending = self._ending or asyncio.create_task(self._end())
        return await asyncio.shield(self._ending)

    def without_result(self, status: int) -> Broken | Exited:
        """Why the agent exited with neither an answer nor an error that we could read."""
        title, said = self._driver.title, f": {self.stderr}" if self._stderr else ""
        tested = f"tideover is tested with {title} {self._driver.tested_version}"
        if self.unreadable:
            return self.unreadable
        if status > BY_SIGNAL or (self.opened and (status or self.replied)):
            return Exited(error=f"{title} exited with status {status}{said}")
        if status == 0 or self._last_line:
            printed = f"Its last line was: {self._last_line}" if self._last_line else f"It printed no event{said}"
            return Broken(f"{title}'s output could not be read; {tested}. {printed}")
        return Broken(f"{title} would not start (status {status}; {tested}){said}")

    async def _end(self) -> int:
        try:
            status = await self._process.end()
            await asyncio.wait([self._reading], timeout=_DRAIN)
        finally:
            self.stdin.close()
            self._reading.cancel()
            await asyncio.wait([self._reading])
        if not self._reading.cancelled():
            self._reading.result()
        self.poll()
        self._pass_on([ToolEnded(call) for call in self._tools])
        return status

    async def _read(self, stdout: asyncio.StreamReader, stderr: asyncio.StreamReader) -> None:
        async with asyncio.TaskGroup() as readers:
            readers.create_task(self._read_lines(stdout, self._on_stdout))
            readers.create_task(self._read_lines(stderr, self._on_stderr))

    async def _read_lines(self, stream: asyncio.StreamReader, take: Callable[[bytes], None]) -> None:
        try:
            async for line in lines(stream):
                take(line)
                self._changed.set()
        except TideoverError as error:
            self.unreadable = Broken(f"{self._driver.title}'s output could not be read: {error}")
            self._changed.set()
        while await stream.read(MIB):  # a pipe is closed only once it has been read to its end
            pass

    def _on_stdout(self, line: bytes) -> None:
        self._last_line = line[:_LINE_LENGTH].decode(errors="replace").strip() or self._last_line
        # A wrapper script or one of the user's plugins may print lines that are not events.
        if record := obj(load(line)):
            if self._reader.is_logged(record):
                self._driver.setup.log(line)
            self._pass_on(self._reader.read(record))

    def _on_stderr(self, line: bytes) -> None:
        if text := _COLOUR.sub("", line.decode(errors="replace")).strip():
            self._stderr.append(text[:_LINE_LENGTH])
            self._pass_on(self._reader.read_stderr(text))

    def _pass_on(self, events: Iterable[AgentEvent]) -> None:
        for event in events:
            match event:
                case SessionOpened():
                    self.opened = True
                case TurnEnded():
                    self.replied = True
                case ToolStarted(call):
                    self._tools[call] = None
                case ToolEnded(call):
                    self._tools.pop(call, None)
            self._emit(event)
