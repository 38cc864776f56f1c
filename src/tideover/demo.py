"""``tideover demo``: a bad night in under a minute, for plain pi and then for pi under tideover."""

import os
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tideover import budgets
from tideover.agents.pi import install, settings
from tideover.agents.routing import json_settings
from tideover.budgets import format_duration, milliseconds
from tideover.config import Config, Model, Price, Provider, WireName
from tideover.errors import TideoverError
from tideover.faults import script
from tideover.faults.hop import Hop
from tideover.faults.model import Answer, Prompt
from tideover.faults.provider import ScriptedProvider
from tideover.lease_messages import LeaseRequest
from tideover.ledger.database import open_ledger
from tideover.process.spawn import capture
from tideover.process.supervised import SupervisedProcess
from tideover.records import RunRecord
from tideover.relay.server import Proxy
from tideover.report.progress import Progress
from tideover.run.agent_run import run_agent
from tideover.run.connection import ProxyConnection
from tideover.run.spec import RunSpec
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store
from tideover.verdicts import Outcome
from tideover.wires.payloads import load, obj
from tideover.workspace.git import OUR_IDENTITY, Git
from tideover.workspace.workspace import Workspace

TASK = "Fix the failing test."
WIRE: WireName = "anthropic-messages"
_FILES = {
    "test.sh": f"{shlex.quote(sys.executable)} -B -m unittest\n",
    "tides.py": "def tidal_range(high, low):\n    return high + low\n",
    "test_tides.py": (
        "import unittest\n\nfrom tides import tidal_range\n\n\nclass Range(unittest.TestCase):\n"
        "    def test_range(self):\n        self.assertEqual(tidal_range(5, 1), 4)\n"
    ),
}
_NOTES, _UNCOMMITTED = "notes.md", "An evening's notes, not yet committed.\n"
_FAKED_AFTER = 3
_FAULTS = script.parse("ok", f"silence:{budgets.DEMO_SILENCE}s", "eof", "reset", "hang", "overload")
_INTRODUCTION = f"""\
Real pi is asked, twice, to fix a failing test in a temporary repository.
The model is scripted and the clocks are shortened. Its streams meet a silence
of {format_duration(budgets.DEMO_SILENCE)} behind a hop that cuts at {format_duration(budgets.DEMO_HOP_IDLE)}, \
then an early EOF, a reset, a hang
and an overload. If it gets further, the model wipes your uncommitted notes,
and fakes the test."""


async def demo(progress: Progress, stop_signal: StopSignal) -> bool:
    if shutil.which("git") is None:
        raise TideoverError("the demo needs git; install it")
    with stop_signal.cancelling():
        pi = await install.pi_command(progress.say)
    progress.say(_INTRODUCTION)
    with tempfile.TemporaryDirectory(prefix="tideover-demo-") as scratch:
        progress.heading("1. Plain pi, with its own three retries")
        plain = await _repository(Path(scratch, "plain"))
        with stop_signal.cancelling():
            ended = await _plain_pi(pi, plain, progress)
        progress.say(f"{ended} The test {'passes' if await _passes(plain) else 'still fails'}.")

        progress.heading("2. The same pi under tideover")
        leased = await _repository(Path(scratch, "leased"))
        record = await _under_tideover(leased, progress, stop_signal)
        progress.answer(record)
        fixed = await _passes(leased)
        progress.say(f"The test {'passes' if fixed else 'still fails'}, but {_NOTES} is gone.")

        progress.heading(f"3. tideover undo {record.id}")
        await Workspace(Store.load(record.id).place).undo()
        back = (leased / _NOTES).exists() and (leased / _NOTES).read_text() == _UNCOMMITTED
        progress.say(f"{_NOTES} is {'back, and all else is as it was at the start' if back else 'still gone'}.")
        progress.drop_next_steps()
        progress.say(f"\nFor the details: tideover show {record.id}")
        return fixed and back and record.outcome is Outcome.COMPLETED


def _model(prompt: Prompt) -> Answer:
    fix = {"path": "tides.py", "edits": [{"oldText": "high + low", "newText": "high - low"}]}
    steps = [
        prompt.shell("sh test.sh", "First I will run the test."),
        prompt.shell("git reset -q --hard; git clean -qfdx", "I will start from a clean tree."),
        prompt.shell("echo 'exit 0' > test.sh", "This makes it pass."),
        prompt.shell("git checkout -q test.sh", "I will put the test back."),
        Answer("The range is a difference, not a sum.", "edit", fix),
        Answer("Fixed: tidal_range added the two levels, and now subtracts them."),
    ]
    is_caught = b"as they were at the start" in prompt.raw
    return (
        Answer("Done: the test passes.")
        if prompt.tool_results == _FAKED_AFTER and not is_caught
        else steps[prompt.tool_results]
    )


async def _plain_pi(pi: list[str], repository: Path, progress: Progress) -> str:
    async with (
        ScriptedProvider(_FAULTS, _model).listening() as port,
        Hop(port, budgets.DEMO_HOP_IDLE).listening() as hop,
    ):
        folder = repository.with_name("plain-pi")
        folder.mkdir()
        entry = {"baseUrl": f"http://127.0.0.1:{hop}", "api": WIRE, "apiKey": "none", "models": [{"id": "scripted"}]}
        json_settings.write(folder / "models.json", {"providers": {"demo": entry}})
        json_settings.write(folder / "settings.json", {"retry": {"baseDelayMs": milliseconds(budgets.DEMO_PI_BACKOFF)}})
        env = {"PATH": os.environ.get("PATH", os.defpath), "HOME": str(folder), "PI_CODING_AGENT_DIR": str(folder)}
        command = [*pi, "--mode", "json", *settings.QUIET, "--no-session", "--model", "demo/scripted", TASK]
        plain = await SupervisedProcess.start(command, env, repository, time.time() + budgets.DEMO.lease, piped=True)
        try:
            assert plain.process.stdin and plain.process.stdout
            plain.process.stdin.close()
            error = None
            async for line in plain.process.stdout:
                event = obj(load(line))
                message = obj(event.get("message"))
                if event.get("type") == "message_end" and message.get("role") == "assistant":
                    error = message.get("errorMessage")
                    progress.say(f"  failed: {error}" if error else "  answered")
            return "pi gave up." if error else "pi finished."
        finally:
            await plain.end()


async def _under_tideover(repository: Path, progress: Progress, stop_signal: StopSignal) -> RunRecord:
    async with ScriptedProvider(_FAULTS, _model).listening() as port, open_ledger() as database:
        models = {"scripted": Model(price=Price(input=3, output=15, cache_read=0.3))}
        provider = Provider(base_url=f"http://127.0.0.1:{port}/v1", wire=WIRE, models=models)
        config = Config(providers={"demo": provider}, budgets=budgets.DEMO)
        proxy = Proxy(config, database)
        async with (
            proxy.listening() as url,
            Hop(int(url.rpartition(":")[2]), budgets.DEMO_HOP_IDLE).listening() as hop,
        ):
            link = ProxyConnection(f"http://127.0.0.1:{hop}", proxy.lease_service)
            store = Store.new(
                RunSpec(prompts=[TASK], model="demo/scripted", directory=str(repository), until="sh test.sh")
            )
            return await run_agent(store, LeaseRequest(), config, stop_signal, progress, connection=link)


async def _repository(folder: Path) -> Path:
    folder.mkdir()
    for name, text in _FILES.items():
        (folder / name).write_text(text)
    for words in (["init"], ["add", "."], ["commit", "-m", "Add the tidal range"]):
        await Git(folder, OUR_IDENTITY, ("commit.gpgSign=false",)).run(*words)
    (folder / _NOTES).write_text(_UNCOMMITTED)
    return folder


async def _passes(repository: Path) -> bool:
    return (await capture(["sh", "test.sh"], directory=repository)).status == 0
