"""A user's machine: an empty environment, a throw-away home, made-up keys, and the real command line."""

import asyncio
import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.lab import CHAT, KEY
from tideover import config
from tideover.faults import script
from tideover.faults.provider import ScriptedProvider

BIN = Path(sys.executable).parent
CACHE = config.cache().parent
QUICK = {"keepalive": "200ms", "ladder": ["20ms", "50ms"]}
COUNT = "echo ran >> count"


@dataclass
class Done:
    status: int
    out: str
    err: str
    seconds: float

    @property
    def record(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def causes(self):
        return [attempt["cause"] for attempt in self.record["attempts"]]


class Running:
    def __init__(self, process, stdin):
        self.process, self.pid, self._start = process, process.pid, time.monotonic()
        self.err = bytearray()
        self.output = asyncio.ensure_future(self._communicate(stdin))

    async def _communicate(self, stdin):
        async def read_err():
            while chunk := await self.process.stderr.read(65536):
                self.err += chunk

        self.process.stdin.write(stdin)
        self.process.stdin.close()
        out, *_ = await asyncio.gather(self.process.stdout.read(), read_err(), self.process.wait())
        return out, bytes(self.err)

    async def says(self, words):
        """Wait for these words on its standard error."""
        await until(lambda: words.encode() in self.err or self.output.done())
        assert words.encode() in self.err, self.err.decode()

    async def done(self):
        out, err = await self.output
        assert b"Traceback" not in err or b'File "<string>"' in err, err.decode()
        return Done(self.process.returncode, out.decode(), err.decode(), time.monotonic() - self._start)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def agent(self):
        keepers = [child for child in psutil.Process(self.pid).children() if "reaper" in " ".join(child.cmdline())]
        return min((child for keeper in keepers for child in keeper.children()), key=psutil.Process.create_time)


class Machine:
    def __init__(self, root):
        self.root, self.work, self.home, self.config = root, root / "work", root / "home", root / "config.toml"
        self.work.mkdir()
        self.home.mkdir()
        self.config.touch()
        self.started = []
        self.env = {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.home),
            "XDG_CACHE_HOME": str(CACHE),
            "TIDEOVER_HOME": str(root / "state"),
            "TIDEOVER_CONFIG": str(self.config),
            "LAB_KEY": KEY,
        }

    def configure(self, port, wire=CHAT, *, top="", entry="", **budgets):
        lines = [f"{name} = {json.dumps(value)}" for name, value in (QUICK | budgets).items()]
        self.config.write_text(
            f'model = "lab/m"\n{top}\n[budgets]\n' + "\n".join(lines) + "\n"
            f'[providers.lab]\nbase_url = "http://127.0.0.1:{port}/v1"\nwire = "{wire}"\napi_key_env = "LAB_KEY"\n'
            f"{entry}\n[providers.lab.models.m]\nprice = {{ input = 3.0, output = 15.0, cache_read = 0.3 }}\n"
        )

    @contextlib.asynccontextmanager
    async def provider(self, *faults, model=None, wire=CHAT, **settings):
        provider = ScriptedProvider(script.parse(*faults), model)
        async with provider.listening() as provider.port:
            self.configure(provider.port, wire, **settings)
            yield provider

    async def start(self, *arguments, stdin=b"", env=None):
        process = await asyncio.create_subprocess_exec(
            BIN / "tideover",
            *map(str, arguments),
            env={name: value for name, value in (self.env | (env or {})).items() if value is not None},
            cwd=self.work,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.started.append(running := Running(process, stdin))
        return running

    async def tideover(self, *arguments, **options):
        return await (await self.start(*arguments, **options)).done()

    async def run(self, *arguments, **options):
        return await self.tideover("run", "Do the task.", "--json", *arguments, **options)

    async def latest(self):
        return (await self.tideover("show", "--json")).record

    def attempts_booked(self):
        """How many the ledger has, open ones too. The proxy books an attempt a moment late."""
        with contextlib.closing(sqlite3.connect(self.root / "state/ledger.db")) as ledger:
            return ledger.execute("SELECT count(*) FROM attempts").fetchone()[0]

    def git(self, *arguments, cwd=None):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        done = subprocess.run(
            ["git", *identity, *arguments], cwd=cwd or self.work, env=self.env, capture_output=True, check=True
        )
        return done.stdout.decode().strip()

    def ran(self):
        """How often the ``COUNT`` command has run."""
        file = self.work / "count"
        return len(file.read_text().split()) if file.exists() else 0

    async def pid_in(self, name):
        file = self.work / name
        await until(lambda: file.exists() and file.read_text().strip())
        return int(file.read_text())

    async def close(self):
        for running in self.started:
            if running.process.returncode is None:
                running.process.kill()
            await asyncio.wait([running.output], timeout=10)


async def until(condition, within=60):
    async with asyncio.timeout(within):
        while not condition():
            await asyncio.sleep(0.02)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
