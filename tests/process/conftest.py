import os
import sys
import time

import pytest

from tests.support.machine import BIN
from tideover.process.guard import plan_guard
from tideover.process.supervised import SupervisedProcess


class Site:
    """A home, a state folder and a project, side by side in a temporary folder, as in a container."""

    def __init__(self, root):
        self.root, self.home, self.state, self.work = root, root / "home", root / "state", root / "work"
        self.config, self.cache = root / "config.toml", root / "home/.cache/tideover"
        for folder in (self.home / "thesis", self.state, self.work, self.cache):
            folder.mkdir(parents=True)
        for file in (self.home / "thesis/draft", self.state / "ledger.db", self.config, self.cache / "pi"):
            file.write_text("kept")
        self.env = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "HOME": str(self.home), "TMPDIR": str(root)}
        self.env |= {"ROOT": str(root), "PYTHON": sys.executable}

    async def plan(self, *more, work=None, protected=()):
        writable = [work or self.work, *more]
        guard = await plan_guard(
            writable=writable, protected=[self.state, self.config, self.cache, *protected], env=self.env
        )
        if guard is None:
            pytest.skip("this system has no write guard")
        return guard

    async def start(self, script, guard=None, **options):
        command = ["sh", "-ec", script]
        return await SupervisedProcess.start(
            command, self.env, self.work, time.time() + 300, piped=True, guard=guard, **options
        )

    async def run(self, script, guard):
        """The status, and all that was printed."""
        shell = await self.start(f"exec 2>&1\n{script}", guard)
        out, _ = await shell.process.communicate(b"")
        return await shell.end(), out.decode()

    async def does(self, script, guard=None):
        status, out = await self.run(script, guard or await self.plan())
        assert status == 0, out
        return out

    async def permitted(self, guard, *commands):
        """Those of the commands that succeed."""
        lines = [f"if ({command}) >/dev/null 2>&1; then echo {number}; fi" for number, command in enumerate(commands)]
        return [commands[int(number)] for number in (await self.does("\n".join(lines), guard)).split()]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
