"""A ``Session`` with a real agent that calls the scripted provider directly, with no run around it."""

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import msgspec

from tests.support.driven import driven
from tideover import config
from tideover.agents.driver import Options, Setup
from tideover.agents.events import SessionOpened
from tideover.agents.registry import AGENTS
from tideover.agents.routing.destination import direct
from tideover.agents.routing.launcher import Launcher
from tideover.agents.routing.permissions import Permissions
from tideover.agents.routing.router import Connection, Situation
from tideover.agents.session import Session
from tideover.budgets import HOUR
from tideover.lease_messages import Grant
from tideover.process.supervised import SupervisedProcess

BRIEFING = "Nobody is here before seven."
_MAY_WORK = {
    "claude": ["--allowedTools", "Bash", "--permission-mode", "dontAsk"],
    "codex": ["-c", 'sandbox_mode="danger-full-access"', "-c", 'approval_policy="never"'],
    "opencode": ["--auto"],
    "gemini": ["--approval-mode", "yolo"],
}


@dataclass
class Talk:
    """``events`` has all that the session has emitted."""

    session: Session = None
    lab: object = None
    events: list = field(default_factory=list)
    log: list = field(default_factory=list)

    def only(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def id(self):
        return next((event.id for event in reversed(self.only(SessionOpened))), None)

    async def ask(self, text="Do the task.", session=None, is_new=True):
        return await self.session.ask(text, session=session or self.id, is_new=is_new)


@contextlib.asynccontextmanager
async def talk_to(machine, name, *faults, model=None, settings=None, subscription=False, arguments=(), **changes):
    """``changes`` replace fields of the ``Setup``."""
    async with driven(machine, name, *faults, model=model, settings=settings, direct=subscription) as agent:
        with mock.patch.dict("os.environ", machine.env, clear=True):
            driver, talk = AGENTS[name].driver, Talk(lab=agent.lab)
            setup = await _setup(machine, name, await driver.find(print), Options(arguments), talk.log.append)
            talk.session = Session(driver, msgspec.structs.replace(setup, **changes), talk.events.append)
            try:
                yield talk
            finally:
                await talk.session.close()


async def _setup(machine, name, program, options, log):
    async def spawn(command, env):
        return await SupervisedProcess.start(command, env, machine.work, time.time() + HOUR, piped=True)

    command, scratch = [name, *options.arguments], Path(machine.root, "scratch")
    scratch.mkdir(exist_ok=True)
    situation = Situation(command=command, directory=machine.work, env=machine.env, config=config.load(), driven=True)
    secrets = {"id": "run", "token": "made-up", "harness_key": "made-up", "provider": "", "model": None, "wire": ""}
    facts = {"delivery": "held", "catalogued": False, "finish_reason": True, "context_window": None, "ladder": ()}
    grant = Grant(**secrets, **facts, lease_seconds=HOUR, write_up=1, expires_at=0, max_discards=1)
    routes = [(direct("lab", "", "this is a test"), "")]
    connection = Connection(routes=routes, proxy_url="http://127.0.0.1:1", grant=grant, scratch=scratch, config=None)
    router = AGENTS[name].router(situation)
    await router.prepare()
    return Setup(
        program=program,
        options=options,
        folder=machine.root / name,
        directory=machine.work,
        run_id=grant.id,
        route=Launcher(router, connection, command, [], (), []),
        compaction=True,
        tool_timeout=HOUR,
        briefing=BRIEFING,
        permissions=Permissions(arguments=_MAY_WORK.get(name, []), summary=""),
        spawn=spawn,
        log=log,
    )
