"""What a recipe is given and what it returns, and the environment that every agent starts from."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from tideover.budgets import milliseconds
from tideover.config import SHORTEST_SECRET, Config
from tideover.records import Grant

_NEVER_PASSED = (
    "TIDEOVER_ADMIN_TOKEN",
    "TIDEOVER_DATABASE_URL",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_OAUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_API_KEY",
)
_FOLDERS = ("PATH", "HOME", "PWD", "DIR")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True, slots=True)
class Route:
    """Where an agent must send its calls."""

    url: str
    grant: Grant
    scratch: Path
    """A private folder that lasts as long as the agent. The token may go here, but never on a command line."""
    model: str | None = None
    """The model to use if the agent's command line names none."""

    @property
    def timeout_ms(self) -> int:
        return milliseconds(self.grant.lease_seconds)


@dataclass(frozen=True, slots=True)
class Launch:
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to carry one agent under ``exec``."""

    launch: Callable[[list[str], Route], Launch]
    natural: Callable[[], str | None]
    """The provider that it would use by itself."""
    wire: str | None = None
    """The one wire that it speaks, if it has but one."""
    chosen: Callable[[list[str]], str | None] = lambda command: None
    """The provider that its own command line names."""


def environment(config: Config, url: str, grant: Grant) -> dict[str, str]:
    """Our environment without any key, under whatever name, and with the lease."""
    names = {*_NEVER_PASSED, *(provider.api_key_env for provider in config.providers.values())}
    ours = filter(None, map(os.environ.get, ("TIDEOVER_ADMIN_TOKEN", "TIDEOVER_TOKEN")))
    secrets = [*config.secrets(), *(token for token in ours if len(token) >= SHORTEST_SECRET)]
    env = {
        name: value
        for name, value in os.environ.items()
        # A placeholder key, such as lm-studio, can also be a folder's name.
        if name not in names and (name.endswith(_FOLDERS) or not any(secret in value for secret in secrets))
    }
    env |= {"TIDEOVER_URL": url, "TIDEOVER_TOKEN": grant.token, "TIDEOVER_RUN": grant.id}
    if (host := urlsplit(url).hostname) in _LOOPBACK:
        # pi, for one, sends even loopback through HTTP_PROXY.
        direct = env.get("no_proxy") or env.get("NO_PROXY")
        env["NO_PROXY"] = env["no_proxy"] = direct if direct == "*" else ",".join(filter(None, [direct, host]))
    return env


def sdk_variables(url: str, token: str) -> dict[str, str]:
    """What the official SDKs read, and the many programs that are built on them."""
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": token,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": token,
    }


def take_option(command: Sequence[str], *names: str) -> tuple[list[str], list[str]]:
    """Split a command into the values of one option, written ``NAME VALUE`` or ``NAME=VALUE``, and the rest."""
    values, rest, words = [], list(command[:1]), iter(command[1:])
    for word in words:
        name, equals, value = word.partition("=")
        if word == "--":
            rest += [word, *words]
        elif name in names:
            values.append(value if equals else next(words, ""))
        else:
            rest.append(word)
    return values, rest


def model_option(command: Sequence[str], *names: str) -> tuple[str | None, str | None]:
    """The provider and model in an option whose value is ``PROVIDER/MODEL`` or ``MODEL``."""
    values, _ = take_option(command, *names)
    provider, slash, model = (values[-1] if values else "").partition("/")
    return (provider, model) if slash else (None, provider or None)


def with_options(command: Sequence[str], options: Sequence[str]) -> list[str]:
    """Add options last, where they beat the user's, but before a ``--`` that ends the options."""
    end = command.index("--") if "--" in command else len(command)
    return [*command[:end], *options, *command[end:]]
