"""``tideover doctor``: which agents are ready, what is in force, and the fix for what is wrong."""

import asyncio
import shutil
import sys
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from tideover import config as settings
from tideover.agents import readiness
from tideover.agents.pi import install
from tideover.budgets import DOCTOR_WAIT, format_duration
from tideover.config import Config, Provider
from tideover.errors import TideoverError
from tideover.ledger import history, schema
from tideover.ledger.database import open_ledger
from tideover.process import landlock, seatbelt
from tideover.providers import classify
from tideover.providers.network import is_loopback
from tideover.providers.routes import configured, host_of
from tideover.relay.reply import BrokenError
from tideover.relay.upstream import Outgoing, Upstream

_EXAMPLE = 'tideover run "say what this project does" --lease 10m'


@dataclass(frozen=True, slots=True)
class Finding:
    state: Literal["ok", "note", "fix"]
    subject: str
    text: str


async def examine(path: Path | None, call: bool) -> AsyncIterator[Finding]:
    """Nothing is installed, and no provider that takes a key is called unless ``call`` is set."""
    file, chosen_by = settings.locate(path)
    try:
        config = settings.load(path)
    except TideoverError as error:
        yield Finding("fix", "config", str(error))
    else:
        for finding in await _agents(config):
            yield finding
        source = f"from {chosen_by}" if chosen_by else "the default place"
        yield Finding("ok", "config", f"{file} ({source})" if file.exists() else f"the defaults; there is no {file}")
        for finding in _config(config):
            yield finding
        async for finding in _calls(config, everyone=call):
            yield finding
    async for finding in _programs():
        yield finding
    yield await _ledger()


async def _agents(config: Config) -> list[Finding]:
    """Those that are ready come first, and then a command to try."""
    found = await readiness.survey(Path.cwd(), config)
    firsts = await asyncio.gather(*map(_agent, found))
    ready = [finding for finding in firsts if finding.state == "ok"]
    warnings = [Finding("note", each.agent, warning) for each in found if each.plan for warning in each.plan.warnings]
    if ready:
        advice = Finding("ok", "try", f"{_EXAMPLE} --agent {ready[0].subject}")
    elif config.model:
        advice = Finding("ok", "try", _EXAMPLE)
    else:
        advice = Finding("note", "try", f"no agent is ready; with only an API key: {_EXAMPLE} -m PROVIDER/MODEL")
    return [*ready, *(finding for finding in firsts if finding.state != "ok"), advice, *warnings]


async def _agent(found: readiness.Readiness) -> Finding:
    """What ``run`` would say at its start, for a task given to this agent in this folder."""
    if found.plan is None or found.problem:
        return Finding("note" if found.plan else "fix", found.agent, found.problem)
    try:
        await found.plan.permissions([found.program], can_guard=await _can_guard())
    except TideoverError as error:
        return Finding("fix", found.agent, str(error))
    return Finding("ok", found.agent, f"ready. {found.plan.line}")


async def _can_guard() -> bool:
    return await seatbelt.works() if sys.platform == "darwin" else landlock.works()


def _config(config: Config) -> Iterator[Finding]:
    if config.model is not None:
        yield Finding("ok", "model", ", then ".join([config.model, *config.fallbacks]))
    budgets = msgspec.structs.asdict(config.budgets)
    yield Finding("ok", "budgets", ", ".join(f"{name}={_budget(value)}" for name, value in budgets.items()))
    unused = []
    for name, provider in config.providers.items():
        where = f"{urlsplit(provider.base_url)._replace(query='').geturl()} ({provider.wire})"
        if name not in _needed(config) and not provider.key():
            unused.append(f"{name} ({f'set {provider.api_key_env}' if provider.api_key_env else 'not checked'})")
            continue
        try:
            config.require_key(name)
        except TideoverError as error:
            yield Finding("fix", name, f"{where}; {error}")
        else:
            if not _is_local(name, provider):
                key = f"{provider.api_key_env} is set" if provider.api_key_env else "it needs no key"
                yield Finding("ok", name, f"{where}; {key}")
    if unused:
        yield Finding("note", "providers", f"not in use: {', '.join(unused)}")


def _needed(config: Config) -> set[str]:
    return {settings.split_model(model)[0] for model in filter(None, [config.model, *config.fallbacks])}


def _is_local(name: str, provider: Provider) -> bool:
    """A server of the user's own, of which there is nothing to know but whether it runs."""
    return not provider.api_key_env and (name == "ollama" or is_loopback(urlsplit(provider.base_url).hostname or ""))


def _budget(value: object) -> str:
    if isinstance(value, tuple):
        return "/".join(map(format_duration, value))
    return format_duration(value) if isinstance(value, float) else str(value)


async def _calls(config: Config, *, everyone: bool) -> AsyncIterator[Finding]:
    """Ask each local server that is in use a question that costs nothing, or else every provider that is."""
    upstream = Upstream(config)
    try:
        for name, provider in config.providers.items():
            in_use = provider.key() or (name in _needed(config) and not provider.api_key_env)
            if not in_use or not (everyone or _is_local(name, provider)):
                continue
            # OpenRouter lists its models for anyone, so that would pass a wrong key.
            is_openrouter = name == "openrouter" or host_of(provider.base_url).endswith("openrouter.ai")
            request = Outgoing(
                "GET", "/key" if is_openrouter else "/models", "", {"anthropic-version": "2023-06-01"}, b""
            )
            try:
                config.require_key(name)
                status, headers, body = await upstream.fetch(configured(config, name), request, DOCTOR_WAIT)
            except TideoverError:
                continue  # it is among the findings already
            except BrokenError as error:
                fix = (
                    f"start the server at {host_of(provider.base_url)}"
                    if _is_local(name, provider)
                    else "check its base_url and the network"
                )
                yield Finding("fix", name, f"{error.verdict.detail}; {fix}")
                continue
            if status == 200:
                yield Finding("ok", name, "it answered a call")
            else:
                verdict = classify.of_response(status, headers, body, time.time())
                yield Finding("fix", name, f"{verdict.cause} ({verdict.detail}); check its key and base_url")
    finally:
        await upstream.close()


async def _programs() -> AsyncIterator[Finding]:
    later = f"the first run installs it in {settings.cache()}"
    if node := await install.find_node():
        yield Finding("ok", "node", f"{'.'.join(map(str, await install.node_version(node)))} at {node}")
    else:
        needed = ".".join(map(str, install.NODE_NEEDED))
        yield Finding("note", "node", f"pi needs {needed} or newer, with npm; {later}")
    try:
        if chosen := install.chosen_pi():
            yield Finding("ok", "pi", f"{chosen} (from TIDEOVER_PI); tideover is tested with {install.PI_VERSION}")
        elif install.is_installed(install.pi_folder()):
            yield Finding("ok", "pi", f"{install.PI_VERSION} in {install.pi_folder()}")
        else:
            yield Finding("note", "pi", f"{install.PI_VERSION} is not here yet; {later}")
    except TideoverError as error:
        yield Finding("fix", "pi", str(error))
    if git := shutil.which("git"):
        yield Finding("ok", "git", git)
    else:
        yield Finding("note", "git", "not found; install it to get checkpoints")


async def _ledger() -> Finding:
    try:
        async with open_ledger() as database:
            in_force = await database.write(history.in_force, time.time())  # a write, to see that it is not locked
    except TideoverError as error:
        return Finding("fix", "ledger", str(error))
    return Finding("ok", "ledger", f"{database.name}, format {schema.REVISION}; leases in force: {len(in_force)}")
