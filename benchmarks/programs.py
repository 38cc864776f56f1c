"""Starts the programs that the benchmarks compare, and reads their CPU time and memory."""

import asyncio
import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp
import psutil

from tests.support.lab import KEY
from tests.support.machine import BIN
from tests.support.services import free_port
from tideover import config

LITELLM = "1.108.22"
ADMIN = "a-made-up-admin-token"
_LITELLM_HOME = config.cache() / f"litellm-{LITELLM}"


def say(text):
    print(text, file=sys.stderr, flush=True)


def hardware():
    cpu = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = round(psutil.virtual_memory().total / 2**30)
    return f"{os.cpu_count()} cores ({cpu}), {memory} GiB, {platform.system()}, Python {platform.python_version()}"


def table(heads, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [heads, ["---"] * len(heads), *rows])


def install_litellm():
    """In an environment of its own. It is never a dependency."""
    if not (_LITELLM_HOME / "ready").exists():
        say(f"Installing LiteLLM {LITELLM}.")
        subprocess.run([BIN / "uv", "venv", "-q", "--clear", "-p", sys.executable, _LITELLM_HOME], check=True)
        install = ["pip", "install", "-q", "--compile-bytecode", "-p", _LITELLM_HOME, f"litellm[proxy]=={LITELLM}"]
        subprocess.run([BIN / "uv", *install], check=True)
        (_LITELLM_HOME / "ready").touch()


class Program:
    def __init__(self, process, port, folder):
        self.process, self.port, self.folder = process, port, folder
        self.url = f"http://127.0.0.1:{port}"
        self.watched = psutil.Process(process.pid)

    def tree(self):
        return [self.watched, *self.watched.children(recursive=True)]

    def cpu(self):
        return sum(sum(each.cpu_times()[:2]) for each in self.tree())

    def memory(self):
        return sum(each.memory_info().rss for each in self.tree())

    def log(self):
        return (self.folder / "log").read_text()

    async def listening(self):
        async with asyncio.timeout(180):
            while True:
                assert self.process.poll() is None, self.log()
                with contextlib.suppress(OSError):
                    _, writer = await asyncio.open_connection("127.0.0.1", self.port)
                    writer.close()
                    return self
                await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def started(command, files=None, env=None):
    """Run in a throw-away folder with an empty environment. ``{port}`` in the command is filled in."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="tideover-benchmark-") as folder, Path(folder, "log").open("w") as log:
        for name, text in (files or {}).items():
            Path(folder, name).write_text(text)
        base = {"PATH": os.environ["PATH"], "HOME": folder, "PYTHONPATH": str(Path(__file__).parents[1])}
        words = [str(word).replace("{port}", str(port)) for word in command]
        process = subprocess.Popen(words, cwd=folder, env=base | (env or {}), stdout=log, stderr=log)
        try:
            yield await Program(process, port, Path(folder)).listening()
        finally:
            process.terminate()
            try:
                await asyncio.to_thread(process.wait, 30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def tideover_serve(settings, wrapper=()):
    env = {"LAB_KEY": KEY, "TIDEOVER_HOME": ".", "TIDEOVER_ADMIN_TOKEN": ADMIN}
    command = [*wrapper, BIN / "tideover", "serve", "--port", "{port}", "--config", "config.toml"]
    return started(command, {"config.toml": settings}, env)


async def new_lease(url, **terms):
    async with aiohttp.ClientSession(headers={"authorization": f"Bearer {ADMIN}"}, raise_for_status=True) as session:
        response = await session.post(f"{url}/admin/leases", json={"provider": "lab", "lease_seconds": 7200, **terms})
        return await response.json()


def litellm_proxy(settings):
    """With no database, callbacks or telemetry, and its connection limits raised."""
    env = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LITELLM_LOG": "ERROR",
    }
    env |= {"AIOHTTP_CONNECTOR_LIMIT": "5000", "AIOHTTP_CONNECTOR_LIMIT_PER_HOST": "5000"}
    settings.setdefault("general_settings", {})["master_key"] = KEY
    command = [_LITELLM_HOME / "bin/litellm", "--config", "config.yaml", "--host", "127.0.0.1", "--port", "{port}"]
    return started([*command, "--telemetry", "False"], {"config.yaml": json.dumps(settings)}, env)
