"""llama.cpp's server from conda-forge, with a small real model. Both are installed once, in tideover's cache."""

import asyncio
import contextlib
import subprocess
from pathlib import Path

import aiohttp

from tests.support.machine import BIN
from tests.support.services import free_port
from tideover import config
from tideover.agents.pi.install import conda_install

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 8192
_PROGRAMS = config.cache() / "test-programs" / "llama.cpp"
WEIGHTS = config.cache() / "test-programs" / "SmolLM2-135M-Instruct-Q8_0.gguf"


def install():
    asyncio.run(conda_install(_PROGRAMS, "llama.cpp * cpu*", "llama.cpp", print))
    if not WEIGHTS.exists():
        subprocess.run(
            [BIN / "uv", "run", "--script", Path(__file__).with_name("convert.py"), MODEL, WEIGHTS], check=True
        )


class Server:
    """It always takes the likeliest token and keeps no prompt, so the same request gets the same text."""

    def __init__(self, folder, session):
        self.port, self._log, self._session, self._process = free_port(), folder / "llama.log", session, None

    async def start(self, weights=WEIGHTS):
        options = f"--host 127.0.0.1 --port {self.port} --ctx-size {CONTEXT} --parallel 1 --threads 1 --offline"
        options += " --temp 0 --repeat-penalty 1.3 --no-cache-prompt --no-warmup --slots"
        with self._log.open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                _PROGRAMS / "bin/llama-server",
                *("--model", weights, *options.split()),
                env={"HOME": str(self._log.parent), "OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )

    async def kill(self):
        if self._process is not None and self._process.returncode is None:
            self._process.kill()
            await self._process.wait()

    async def answers_with(self, status):
        await self._until("/health", lambda got, _: got == status)

    async def has_written(self, tokens):
        """A slot that has just taken a request still shows the count of the last one, so the count must grow."""
        counts = []

        def is_writing(status, slots):
            if status == 200 and slots[0]["is_processing"]:
                counts.append(slots[0]["next_token"][0]["n_decoded"])
            return bool(counts) and counts[-1] >= tokens and counts[-1] > min(counts)

        await self._until("/slots", is_writing)

    async def _until(self, path, holds):
        async with asyncio.timeout(300):
            while True:
                assert self._process.returncode is None, self._log.read_text()
                with contextlib.suppress(aiohttp.ClientError):
                    async with self._session.get(f"http://127.0.0.1:{self.port}{path}") as response:
                        if holds(response.status, await response.json()):
                            return
                await asyncio.sleep(0.02)
