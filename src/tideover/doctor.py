"""``tideover doctor``: what is in force, and the fix for what is wrong."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from tideover import config as settings
from tideover.agents import registry
from tideover.agents.pi import install
from tideover.agents.plan import plan_routes
from tideover.budgets import DOCTOR_WAIT, format_duration
from tideover.config import Config
from tideover.errors import TideoverError
from tideover.ledger import history, schema
from tideover.ledger.database import open_ledger
from tideover.providers import classify
from tideover.providers.routes import configured, host_of
from tideover.relay.reply import BrokenError
from tideover.relay.upstream import Outgoing, Upstream


@dataclass(frozen=True, slots=True)
class Finding:
    state: Literal["ok", "note", "fix"]
    subject: str
    text: str


async def examine(path: Path | None, call: bool) -> AsyncIterator[Finding]:
    """Nothing is installed, and no provider is called unless ``call`` is set."""
    file, chosen_by = settings.locate(path)
    try:
        config = settings.load(path)
    except TideoverError as error:
        yield Finding("fix", "config", str(error))
    else:
        source = f"from {chosen_by}" if chosen_by else "the default place"
        yield Finding("ok", "config", f"{file} ({source})" if file.exists() else f"the defaults; there is no {file}")
        for finding in _config(config):
            yield finding
        if call:
            async for finding in _calls(config):
                yield finding
        for findings in await asyncio.gather(*(_agent(name, config) for name in registry.installed(None))):
            for finding in findings:
                yield finding
    for finding in _programs():
        yield finding
    yield await _ledger()


def _config(config: Config) -> Iterator[Finding]:
    if config.model is None:
        yield Finding("note", "model", "no default; give -m PROVIDER/MODEL, or set model in the config file")
    else:
        yield Finding("ok", "model", ", then ".join([config.model, *config.fallbacks]))
    budgets = msgspec.structs.asdict(config.budgets)
    yield Finding("ok", "budgets", ", ".join(f"{name}={_budget(value)}" for name, value in budgets.items()))
    needed = {settings.split_model(model)[0] for model in filter(None, [config.model, *config.fallbacks])}
    for name, provider in config.providers.items():
        where = f"{urlsplit(provider.base_url)._replace(query='').geturl()} ({provider.wire})"
        try:
            config.require_key(name)
        except TideoverError as error:
            yield Finding("fix" if name in needed or provider.key() else "note", name, f"{where}; {error}")
        else:
            key = f"{provider.api_key_env} is set" if provider.api_key_env else "it needs no key"
            yield Finding("ok", name, f"{where}; {key}")


def _budget(value: object) -> str:
    if isinstance(value, tuple):
        return "/".join(map(format_duration, value))
    return format_duration(value) if isinstance(value, float) else str(value)


async def _agent(name: str, config: Config) -> list[Finding]:
    """What ``exec`` would say at its start, for a task given to this agent in this folder."""
    command = [name, *registry.router_for([name], None).headless]
    try:
        plan = await plan_routes(command, directory=Path.cwd(), config=config)
        line = plan.line
    except TideoverError as error:
        return [Finding("fix", name, str(error))]
    warnings = [Finding("note", name, warning) for warning in plan.warnings]
    return [Finding("note" if plan.direct else "ok", name, line), *warnings]


async def _calls(config: Config) -> AsyncIterator[Finding]:
    """Ask each provider that has a key, or is the default, a question that costs nothing."""
    upstream = Upstream(config)
    default = config.model and settings.split_model(config.model)[0]
    try:
        for name, provider in config.providers.items():
            if not (provider.key() or (name == default and not provider.api_key_env)):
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
                yield Finding("fix", name, f"{error.verdict.detail}; check its base_url and the network")
                continue
            if status == 200:
                yield Finding("ok", name, "it answered a call")
            else:
                verdict = classify.of_response(status, headers, body, time.time())
                yield Finding("fix", name, f"{verdict.cause} ({verdict.detail}); check its key and base_url")
    finally:
        await upstream.close()


def _programs() -> Iterator[Finding]:
    later = f"the first run installs it in {settings.cache()}"
    if node := install.find_node():
        yield Finding("ok", "node", f"{'.'.join(map(str, install.node_version(node)))} at {node}")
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
        yield Finding("note", "git", "not found; install it to get snapshots of unfinished work")


async def _ledger() -> Finding:
    try:
        async with open_ledger() as database:
            in_force = await database.write(history.in_force, time.time())  # a write, to see that it is not locked
    except TideoverError as error:
        return Finding("fix", "ledger", str(error))
    return Finding("ok", "ledger", f"{database.name}, format {schema.REVISION}; leases in force: {len(in_force)}")
