"""How an agent is started: its command line and its environment."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tideover.budgets import MAX_LEASE, milliseconds
from tideover.config import SHORTEST_SECRET, Config
from tideover.lease_messages import Grant

TIMEOUT_MS = milliseconds(MAX_LEASE)
"""For an agent's own stream timeouts. The proxy finds hangs, and a lease can be extended up to this length."""

_OUR_SECRETS = ("TIDEOVER_ADMIN_TOKEN", "TIDEOVER_TOKEN")
_AGENTS_CREDENTIALS = ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CODEX_API_KEY")
_FOLDERS = ("PATH", "HOME", "PWD", "DIR")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True, slots=True)
class CommandLine:
    command: list[str]
    env: dict[str, str] = field(default_factory=dict, repr=False)


def withheld_variables(env: Mapping[str, str], config: Config, providers: Collection[str] | None) -> set[str]:
    """The variables that hold our own secrets or the keys of ``providers``. ``None`` stands for every key."""
    hidden = [provider for name, provider in config.providers.items() if providers is None or name in providers]
    names = {*_OUR_SECRETS, "TIDEOVER_DATABASE_URL", *(provider.api_key_env for provider in hidden)}
    if providers is None:
        names.update(_AGENTS_CREDENTIALS)
    secrets = [secret for provider in hidden for secret in provider.secrets()]
    secrets += [env[name] for name in _OUR_SECRETS if len(env.get(name, "")) >= SHORTEST_SECRET]
    return {
        name
        for name, value in env.items()
        # A placeholder key, such as lm-studio, can also be a folder's name.
        if name in names or (not name.endswith(_FOLDERS) and any(secret in value for secret in secrets))
    }


def without(env: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in names}


def lease_variables(env: Mapping[str, str], url: str, grant: Grant) -> dict[str, str]:
    return {"TIDEOVER_URL": url, "TIDEOVER_TOKEN": grant.token, "TIDEOVER_RUN": grant.id} | no_proxy(env, url)


def no_proxy(env: Mapping[str, str], url: str) -> dict[str, str]:
    """Exempt a loopback proxy from ``HTTP_PROXY``. pi, for one, would send even loopback calls through it."""
    if (host := urlsplit(url).hostname) not in _LOOPBACK:
        return {}
    exempt = env.get("no_proxy") or env.get("NO_PROXY")
    return dict.fromkeys(("NO_PROXY", "no_proxy"), "*" if exempt == "*" else ",".join(filter(None, [exempt, host])))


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


def option(command: Sequence[str], *names: str) -> str | None:
    """The last value of an option."""
    return next(reversed(take_option(command, *names)[0]), None)


def has_option(command: Sequence[str], *names: str) -> bool:
    return bool(take_option(command, *names)[0])


def options_among(words: Sequence[str], names: Collection[str]) -> list[str]:
    """Those of the options that are given, as ``NAME`` or ``NAME=VALUE``."""
    return list(dict.fromkeys(name for word in words if (name := word.partition("=")[0].strip()) in names))


def with_options(command: Sequence[str], options: Sequence[str]) -> list[str]:
    """Add options last, where they beat the user's, but before a ``--`` that ends the options."""
    end = command.index("--") if "--" in command else len(command)
    return [*command[:end], *options, *command[end:]]
