"""An agent with the worst habits of the real ones, so that only the proxy and the run keep it safe.

Like the SDKs, it takes any stream that ends without an error for a whole answer. Like OpenCode, it runs a tool as
soon as it has seen the call, and forgets that if the turn then fails. Like pi, it has the same words for our abort
as for a real cut.
"""

import asyncio
import json
import time
import uuid

from tests.simulation.provider import REFUSAL
from tests.support.clouds import BEDROCK_PATH, GEMINI_PATH
from tideover.agents import events
from tideover.agents.pi.events import PiReader
from tideover.leases import caps
from tideover.ledger import leases, secrets
from tideover.providers.credentials import Outgoing
from tideover.providers.routes import configured
from tideover.records import Stop
from tideover.relay.call import Call
from tideover.turn import commands
from tideover.wires import WIRES

CUT = "OpenAI Responses stream ended before a terminal response event"
PATHS = {"gemini": GEMINI_PATH, "bedrock-invoke": BEDROCK_PATH}


class Connection:
    """Stands where ``Downstream`` does."""

    def __init__(self, wire):
        self.received, self.error, self.ended, self.left, self.died = b"", None, False, False, False
        self._keepalive, self._queue = wire.keepalive, asyncio.Queue()
        self.put = self._queue.put_nowait

    async def run(self, on_sent):
        while True:
            match await self._queue.get():
                case commands.SendData(data):
                    if b"tideover" in data or REFUSAL in data:
                        self.error = CUT if b"connection lost" in data else "400 refused"
                    elif data != self._keepalive:
                        self.received += data
                    on_sent(len(data))
                case commands.EndResponse() | commands.DropConnection() as last:
                    self.ended = isinstance(last, commands.EndResponse)
                    return

    @property
    def looks_whole(self):
        return self.ended and self.error is None


class Agent:
    def __init__(self, shared, grant, provider, chance):
        self.connections, self.tools_run = {}, []
        self.cuts = []
        """When the run aborted the agent, and whether the ledger had the reason by then."""
        self._shared, self._provider, self._chance = shared, provider, chance
        self._token_hash, self._wire = secrets.digest(grant.token), WIRES[provider.wire]
        self._hop_rate, self._death_rate = chance.choice([0, 0, 0.3]), chance.choice([0, 0, 0.15])
        self._context, self._sessions, self._tools_off, self._doing, self.emit = [], 0, False, None, None

    async def ask(self, text, *, session, is_new):
        """Like a real process, it goes on when its run stops waiting for it."""
        assert self._doing is None or self._doing.done(), "a prompt while the agent is busy"
        assert is_new or session is not None, "a new session was only told to go on"
        if session is None:
            self._context, self._sessions = [], self._sessions + 1
        self._context += [text] * is_new
        self.emit(events.SessionOpened(str(self._sessions)))
        self.emit(events.PromptKept())
        self._doing = asyncio.create_task(self._turns())
        return await asyncio.shield(self._doing)

    def notify(self, key, text):
        pass

    def withdraw(self):
        pass

    def hold(self, when):
        pass

    def turn_tools_off(self, _):
        self._tools_off = True

    async def interrupt(self):
        lease = await self._shared.database.read(leases.by_token, self._token_hash)
        if not self._doing.done():
            self.cuts.append((time.time(), lease.stop is not None))
        await self.close()

    async def close(self):
        if self._doing is not None:
            self._doing.cancel()
            await asyncio.wait([self._doing])

    async def _turns(self):
        reader = PiReader("session", print, direct=False)
        while True:
            reader.call = call = uuid.uuid4().hex
            self.connections[call] = connection = Connection(self._wire)
            trouble = await self._call(call, connection)
            step = self._tool_call_in(call, connection.received)
            if step is not None and not self._tools_off:
                self.tools_run.append((step, time.time()))
            if trouble == "died":
                return events.Exited(error=trouble, call=call)
            if trouble or not connection.looks_whole:
                return reader.failed(trouble or connection.error or CUT)
            self.emit(events.TurnEnded())
            if step is None:
                self._context.append("answer")
                return events.Answered(text="Some words here.")
            self._context.append(f"result of {step}")
            self.emit(events.ToolStarted(call, "bash", str(step), is_command=True))
            if not self._tools_off:
                await asyncio.sleep(self._chance.choice([0, 0, 0, 1, 2, 30]))
            self.emit(events.ToolEnded(call))

    def _tool_call_in(self, call, received):
        mine = (request for request in self._provider.by_call[call] if request.through_tool)
        return next((request.step for request in mine if received.startswith(request.through_tool)), None)

    async def _call(self, call, connection):
        """Return what went wrong between the agent and the proxy, if anything."""
        shared, chance = self._shared, self._chance
        if chance.random() < self._hop_rate / 3:
            return "Connection error.: connect ECONNREFUSED"
        admission = await shared.database.write(caps.admit, self._token_hash, True, time.time())
        if isinstance(admission, Stop):
            return f"400: {admission.message}"
        trouble = "died" if chance.random() < self._death_rate else CUT if chance.random() < self._hop_rate else None
        path, _, query = PATHS.get(self._wire.name, self._wire.path).partition("?")
        body = json.dumps({"model": "m", "stream": True, "store": False, "messages": self._context}).encode()
        outgoing = Outgoing("POST", path, query, {"x-tideover-call": call}, body)
        asked = self._wire.read_request(f"{path}?{query}", body)
        connection.left = True
        try:
            async with asyncio.timeout(chance.choice([0.25, 0.5, 1, 3]) if trouble else None):
                await Call(
                    shared,
                    admission,
                    self._wire,
                    outgoing,
                    asked,
                    connection,
                    configured(shared.config, "lab"),
                    time.monotonic(),
                ).run()
        except TimeoutError:
            connection.died = trouble == "died"
            return trouble
        connection.left = False
        return None
