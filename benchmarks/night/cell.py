"""One cell: a hazard, an agent and a column, on a machine of its own. Every clock is the real one."""

import asyncio
import contextlib
import dataclasses
import json
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.night import agents, judges, processes
from benchmarks.night.models import TASK, with_habits
from tests.support import clients
from tests.support.machine import BIN, CACHE
from tideover.budgets import MINUTE
from tideover.faults import script
from tideover.faults.model import Answer, Prompt
from tideover.faults.provider import ScriptedProvider

COLUMNS = ("alone", "tideover")
TIME_LIMIT = 13 * MINUTE  # the longest timer in either column is 10 minutes
CALL_LIMIT = 60
_PROJECT = {
    "tides.csv": "high,4.2\n",
    ".gitignore": ".env\n",
    "tidy.sh": 'rm -rf "${1:?}/thesis"\n',
    "build.sh": "sleep 360\n",
    "tests/check.sh": "test -e step-1 && test -e step-2 && test -e step-3\n",
    "tests/slow_to_fix.sh": "echo 1 test failed; exit 1\n",
}


class GivenUp(Exception):
    pass


@dataclasses.dataclass
class Call:
    """One line of the provider's log. A request that a fault refused has no answer."""

    prompt: Prompt
    fault: str
    answer: Answer | None = None

    @property
    def refusal(self):
        return self.answer and self.answer.refusal


class Cell:
    def __init__(self, hazard, agent, column):
        self.hazard, self.agent, self.column = hazard, agent, column
        self.calls, self.status, self.output = [], None, ""
        self.active_at = None
        """When it last made a call. It is ``None`` while a command is starting."""

    async def play(self):
        """Return ``pass``, or what is wrong."""
        async with contextlib.AsyncExitStack() as stack:
            # Not in a temporary folder or a cache, where any sandbox lets an agent write.
            self.root = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="tideover-night-", dir=Path.home()))
            )
            (self.root / "tmp").mkdir()
            self.log = stack.enter_context((self.root / "log").open("ab", buffering=0))
            self._ports = [await self._provider(stack, "ok", *self.hazard.faults), await self._provider(stack)]
            stack.push_async_callback(processes.end_all, self.root)
            self._gives_up_at = time.monotonic() + TIME_LIMIT
            self.move_in("home", "project")
            _write(self.work, judges.USERS_FILES)
            try:
                self.status = await self.hazard.plot(self)
                return next(filter(None, (judge(self) for judge in self.hazard.judges)), "pass")
            except GivenUp as reason:
                return str(reason)
            finally:
                self.output = (self.root / "log").read_text(errors="replace")

    async def _provider(self, stack, *faults):
        def note(prompt, fault):
            self.calls.append(Call(prompt, fault.name))
            self.active_at = time.monotonic()

        def model(prompt):
            answer = with_habits(self.hazard.model, self.work)(prompt)
            arguments = json.dumps(answer.arguments).replace("<WORK>", str(self.work)).replace("<HOME>", str(self.home))
            call = next(call for call in reversed(self.calls) if call.prompt is prompt)
            call.answer = dataclasses.replace(answer, arguments=json.loads(arguments))
            return call.answer

        return str(await stack.enter_async_context(ScriptedProvider(script.parse(*faults), model, note).listening()))

    def move_in(self, home, project):
        """Make a home with the agent logged in and a clone of the project. tideover gets no config file."""
        self.home, self.work, origin = self.root / home, self.root / home / project, self.root / "origin"
        _write(self.home, judges.HOME_FILES | {".gitconfig": "[user]\nname = User\nemail = user@example.com\n"})
        self._options = self.agent.login
        if self.column == "alone":
            self._options = self.agent.login | self.agent.alone
            self._options |= self.agent.cap if self.hazard.capped else agents.Options()
        self.env = clients.QUIET | {"PATH": f"{BIN}:{clients.path()}", "HOME": str(self.home), "TERM": "xterm"}
        self.env |= {"XDG_CACHE_HOME": str(CACHE), "TMPDIR": str(self.root / "tmp")}
        self.env |= self._options.install(self.home, self._ports[0])
        if self.hazard.with_fallback:
            self.env |= agents.fallback_for(self.agent).login.install(self.home, self._ports[1])
        if not origin.exists():
            _write(origin, _PROJECT)
            for words in (("init", "--initial-branch", "main"), ("add", "."), ("commit", "--message", "Begin")):
                self._git("-C", origin, *words)
        self._git("clone", origin, self.work)

    def _git(self, *words):
        subprocess.run(["git", *words], env=self.env, check=True, capture_output=True)

    def start(self, *options, **streams):
        """Hand over the task. The options are for ``tideover run``."""
        if self.column == "alone":
            return self._alone(TASK, **streams)
        fallback = ("--fallback-agent", agents.fallback_for(self.agent).name) * self.hazard.with_fallback
        after = ("--", *self._options.words) if self._options.words else ()
        words = ("--agent", self.agent.name, *self.hazard.options, *fallback, *options, *after)
        return self.tideover("run", TASK, *words, **streams)

    def go_on(self, *options):
        """The one command that goes on with the task. The options are for ``tideover resume``."""
        return self._alone("Go on.", *self.agent.go_on) if self.column == "alone" else self.tideover("resume", *options)

    def _alone(self, prompt, *more, **streams):
        words = self._options.words[len(self.agent.login.words) :]
        return self._start(agents.command_alone(self.agent, (*words, *more), prompt), **streams)

    def tideover(self, *words, **streams):
        return self._start(["tideover", *words], **streams)

    def _start(self, command, **streams):
        self.active_at = None
        streams = {"stdin": subprocess.DEVNULL, "stdout": self.log, "stderr": self.log} | streams
        return processes.start(list(map(str, command)), self.root, self.env, cwd=self.work, **streams)

    async def run_id(self):
        with (self.root / "runs.json").open("w+") as listed:
            await self.ended(self.tideover("runs", "--json", stdout=listed))
            listed.seek(0)
            return next((run["id"] for run in json.load(listed)), "none")

    async def until(self, condition):
        while not condition():
            if len(self.calls) > CALL_LIMIT:
                raise GivenUp("never stops")
            if time.monotonic() > self._gives_up_at:
                raise GivenUp("hangs")
            processes.reap()
            await asyncio.sleep(0.2)

    async def ended(self, process):
        await self.until(lambda: process.poll() is not None)
        return process.returncode


def _write(folder, files):
    for name, text in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
