"""One cell: a client, a fault, and what stands between them. Every clock is the real one."""

import asyncio
import contextlib
import itertools
import json
import os
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import programs
from tests.support import clients
from tests.support.machine import BIN, COUNT
from tideover.faults import script
from tideover.faults.hop import Hop
from tideover.faults.model import ANSWER, runs
from tideover.faults.provider import ScriptedProvider
from tideover.process.supervised import SupervisedProcess

HOP_IDLE = 20
TIME_LIMIT = 12 * 60  # the longest timer of any client is 10 minutes
SILENCE = "29 s silence, hop cuts at 20 s"
# The task's first turn is a tool call, and its second the answer. The slowest come first.
FAULTS = {
    "Keepalive-only hang": ["ok", "ping-hang"],
    "Silent hang": ["ok", "hang"],
    SILENCE: ["ok", "1000xsilence:29s"],  # the model has to think again on every try
    "8 EOFs": ["ok", "8xeof"],
    "8 resets": ["ok", "8xreset"],
    "90 s outage": ["ok", "outage:90s"],
    "One early EOF": ["ok", "eof"],
    "Cut inside tool arguments": ["cut-args"],
    "Cut after a whole tool call": ["cut-after-tool"],
    "In-band overload": ["ok", "error"],
}


@dataclass
class Cell:
    client: clients.Client
    fault: str
    way: str
    provider: ScriptedProvider = field(init=False)
    requests: list = field(default_factory=list)
    """When each request reached the provider, and the fault that it met."""
    port: int = 0
    result: str = ""
    seconds: float = 0
    output: str = ""

    def __post_init__(self):
        faults = script.parse(*FAULTS[self.fault])
        self.provider = ScriptedProvider(faults, runs(COUNT), lambda p, fault: self.requests.append((p.at, fault.name)))

    @property
    def lost(self):
        """The seconds from the first request that met a fault to the next that met none, or else to the last.

        It is measured at the provider, so that the time a client takes to start does not count.
        """
        (first, _), *later = itertools.dropwhile(lambda request: request[1] == "ok", self.requests)
        return next((at for at, fault in later if fault == "ok"), self.requests[-1][0]) - first

    @property
    def model(self):
        """Its name at LiteLLM, where one server carries every cell."""
        return f"m{self.port}"

    async def play(self, litellm):
        async with contextlib.AsyncExitStack() as stack:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tideover-cell-")))
            (work := root / "work").mkdir()
            command, env = await self._launch(stack, root, litellm)
            env |= clients.QUIET | {"PATH": clients.path(), "HOME": str(root)}
            start = time.monotonic()
            status, out, err = await _run(command, env, work)
            self.seconds, self.output = time.monotonic() - start, (out + err)[-1500:]
            ran = len((work / "count").read_text().split()) if (work / "count").exists() else 0
        self.result = _result(status, out, ran)

    async def _launch(self, stack, root, litellm):
        async def behind_hop(port):
            if self.fault == SILENCE:
                port = await stack.enter_async_context(Hop(port, HOP_IDLE).listening())
            return f"http://127.0.0.1:{port}"

        if self.way == "alone":
            return self.client.alone(await behind_hop(self.port), root)
        if self.way == "LiteLLM":
            command, env = self.client.alone(await behind_hop(litellm.port), root)
            return command, env | {"MODEL": self.model}
        settings = f'[providers.lab]\nbase_url = "http://127.0.0.1:{self.port}/v1"\nwire = "{self.client.wire}"\n'
        if self.client is clients.GEMINI:
            (root / ".gemini").mkdir()
            (root / ".gemini/settings.json").write_text(json.dumps(clients.GEMINI_QUIET))
        (root / "config.toml").write_text(settings)
        options, env = ["--provider", "lab", "--config", str(root / "config.toml")], {}
        if self.fault == SILENCE:  # the hop stands between the client and its proxy, as a balancer does
            server = await stack.enter_async_context(programs.tideover_serve(settings))
            options, env = (
                [*options, "--proxy", await behind_hop(server.port)],
                {"TIDEOVER_ADMIN_TOKEN": programs.ADMIN},
            )
        return [os.fspath(BIN / "tideover"), "exec", *options, "--", *self.client.command], env


async def _run(command, env, work):
    kept = await SupervisedProcess.start(command, env, work, time.time() + TIME_LIMIT, piped=True)
    kept.process.stdin.close()
    output = asyncio.gather(kept.process.stdout.read(), kept.process.stderr.read())
    await asyncio.wait([output], timeout=TIME_LIMIT)
    late = not output.done()
    status = await kept.end()
    out, err = await output
    return None if late else status, out.decode(errors="replace"), err.decode(errors="replace")


def _result(status, out, ran):
    if status is None:
        return "hangs"
    if status != 0:
        return "dies"
    if ran != 1:
        return f"tool ×{ran}"
    if ANSWER not in out:
        return "truncated"
    return "pass" if out.count(ANSWER[:12]) == 1 else "fragment"
