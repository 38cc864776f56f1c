"""Settings: the built-in providers, the config file, and where tideover keeps things."""

import difflib
import math
import os
import re
import sys
import tomllib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args
from urllib.parse import parse_qsl, urlsplit

import msgspec
import platformdirs
from msgspec import Meta, Struct

from tideover.budgets import Budgets, parse_duration
from tideover.errors import TideoverError

WireName = Literal["openai-chat", "openai-responses", "anthropic-messages", "gemini", "bedrock-invoke"]
Dollars = Annotated[float, Meta(ge=0, le=1e9)]
AnyPath = str | os.PathLike[str]
T = TypeVar("T", bound=Struct)
_CREDENTIAL = re.compile("key|token|auth|secret|password", re.IGNORECASE)
SHORTEST_SECRET = 8


class Price(Struct, frozen=True):
    """Dollars per million tokens. Cached tokens cost ``input`` unless priced apart."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class Model(Struct, frozen=True):
    context_window: Annotated[int, Meta(gt=0)] | None = None
    price: Price | None = None


@dataclass(frozen=True, slots=True, repr=False)
class KeptKey:
    key: str | None
    secrets: list[str]
    """The key, and any credential among the provider's configured headers and query."""


class Provider(Struct, frozen=True, kw_only=True):
    """One ``[providers.NAME]`` table."""

    base_url: str
    wire: WireName = "openai-chat"
    api_key_env: str | None = None
    api_key_header: str | None = None
    headers: dict[str, str] = {}
    query: dict[str, str] = {}
    finish_reason: bool = True
    upstream_idle: float | None = None
    progress_idle: float | None = None
    hedge_after: float | None = None
    """``math.inf`` turns hedging off."""
    models: dict[str, Model] = {}

    def key(self) -> str | None:
        return os.environ.get(self.api_key_env or "", "").strip() or None

    def secrets(self) -> list[str]:
        """Its key, and any credential among its headers and query."""
        extras = self.headers | self.query | dict(parse_qsl(urlsplit(self.base_url).query))
        given = [value.rpartition(" ")[2] for name, value in extras.items() if _CREDENTIAL.search(name)]
        # A very short key is a local server's placeholder. Hiding it would mangle ordinary words.
        return [secret for secret in (self.key(), *given) if secret and len(secret) >= SHORTEST_SECRET]


_BUILT_IN: dict[str, dict[str, Any]] = {
    "anthropic": {
        "base_url": "https://api.anthropic.com/v1",
        "wire": "anthropic-messages",
        "api_key_env": "ANTHROPIC_API_KEY",
    },
    "openai": {
        "base_url": "https://api.openai.com/v1",
        "wire": "openai-responses",
        "api_key_env": "OPENAI_API_KEY",
    },
    "google": {
        "base_url": "https://generativelanguage.googleapis.com/v1beta",
        "wire": "gemini",
        "api_key_env": "GEMINI_API_KEY",
    },
    "openrouter": {"base_url": "https://openrouter.ai/api/v1", "api_key_env": "OPENROUTER_API_KEY"},
    "ollama": {"base_url": "http://127.0.0.1:11434/v1"},
}
_COMMON_WIRES = ("openai-chat", "openai-responses", "anthropic-messages")
_MORE_WIRES = {"openai": ("openai-chat",), "openrouter": _COMMON_WIRES, "ollama": _COMMON_WIRES}
CATALOGUED = ("anthropic", "google", "openai", "openrouter")
"""Providers whose models pi and OpenCode know by themselves."""


class Config(Struct, frozen=True, kw_only=True):
    """The config file, over the defaults."""

    agent: str | None = None
    model: str | None = None
    fallbacks: list[str] = []
    fallback_agents: list[str] = []
    allow_write: list[str] = []
    compaction: bool = True
    on_end: str | None = None
    """The default for ``--on-end``."""
    providers: dict[str, Provider] = {}
    budgets: Budgets = Budgets()

    def provider(self, name: str) -> Provider:
        if name not in self.providers:
            raise TideoverError(
                f"unknown provider {name!r}{suggest(name, self.providers)} "
                f"To add it, write [providers.{name}] with a base_url in the config file."
            )
        return self.providers[name]

    def require_key(self, name: str) -> None:
        """Raise unless this machine has what it needs to call the provider."""
        provider = self.provider(name)
        if name == "ollama":  # a wrong OLLAMA_HOST must stop only those who use it
            check_url(provider.base_url, "OLLAMA_HOST")
        key = provider.key()
        if provider.api_key_env and key is None:
            raise TideoverError(f"provider {name} needs a key: set {provider.api_key_env}")
        if key and not (key.isascii() and key.isprintable()):
            raise TideoverError(f"{provider.api_key_env} holds a character that no key has; set it again")

    def wires(self, name: str) -> set[str]:
        """The wires that a provider is known to speak."""
        return {self.provider(name).wire, *_MORE_WIRES.get(name, ())}

    def kept_keys(self) -> dict[str, KeptKey]:
        """The keys as they are now. A program that uses ``tideover.proxy`` may put its token in their variables."""
        return {name: KeptKey(each.key(), each.secrets()) for name, each in self.providers.items()}

    def secrets(self) -> list[str]:
        return [secret for provider in self.providers.values() for secret in provider.secrets()]


def split_model(text: str) -> tuple[str, str]:
    """Split ``PROVIDER/MODEL``. The model's own name may hold more slashes."""
    provider, _, model = (part.strip() for part in text.partition("/"))
    if not provider or not model:
        raise TideoverError(f"{text!r} is not PROVIDER/MODEL; write it like anthropic/claude-sonnet-5")
    return provider.lower(), model


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown word."""
    choices = sorted(known)
    close = difflib.get_close_matches(word.strip().lower(), choices, n=1)
    return f"; did you mean {close[0]!r}?" if close else f"; known are {', '.join(choices)}."


def absolute(path: AnyPath) -> Path:
    """A path as the user gave it. Unlike pathlib's, this ``expanduser`` leaves an unknown user's ``~`` alone."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def home() -> Path:
    """Where the ledger and agent sessions are kept."""
    chosen = os.environ.get("TIDEOVER_HOME")
    return absolute(chosen) if chosen else platformdirs.user_state_path("tideover")


def worktrees() -> Path:
    """Where runs' worktrees are kept. On macOS the path of ``home`` has a space, at which a Makefile would split it."""
    if sys.platform == "darwin" and not os.environ.get("TIDEOVER_HOME") and " " in str(home()):
        return Path.home() / ".local" / "state" / "tideover" / "worktrees"
    return home() / "worktrees"


def cache() -> Path:
    """Where Node and pi are installed."""
    return platformdirs.user_cache_path("tideover")


def locate(path: AnyPath | None = None) -> tuple[Path, str | None]:
    """The config file, and the option or variable that chose it. Never a file in the working directory."""
    if path is not None:
        return absolute(path), "--config"
    if chosen := os.environ.get("TIDEOVER_CONFIG"):
        return absolute(chosen), "TIDEOVER_CONFIG"
    return platformdirs.user_config_path("tideover") / "config.toml", None


def chosen_file(path: AnyPath | None) -> str | None:
    file, chosen_by = locate(path)
    return str(file) if chosen_by else None


def load(path: AnyPath | None = None) -> Config:
    """Read the config file. Only the default one may be missing."""
    file, chosen_by = locate(path)
    if chosen_by is None and not file.exists():
        return parse({})
    try:
        text = file.read_text(encoding="utf-8-sig")
        return parse(tomllib.loads(text))
    except OSError as error:
        raise TideoverError(f"cannot read the config file {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TideoverError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        pasted = re.search("[\xa0\u2018\u2019\u201c\u201d]", text)
        hint = f"; it holds a {unicodedata.name(pasted[0]).lower()}, as text from a web page may" if pasted else ""
        raise TideoverError(f"{file} is not valid TOML: {error}{hint}") from None
    except TideoverError as error:
        raise TideoverError(f"{file}: {error}") from None


def parse(table: dict[str, Any]) -> Config:
    """Check the tables of a config file."""
    providers = {name: _provider(name, {}) for name in _BUILT_IN}
    for name, entry in _table(table.get("providers", {}), "providers").items():
        name = name.strip().lower()
        providers[name] = _provider(name, _table(entry, f"providers.{name}"))
    budgets = _budgets(_table(table.get("budgets", {}), "budgets"))
    config = _convert({**table, **_run_defaults(table), "providers": providers, "budgets": budgets}, Config, "")

    def tidy(model: str) -> str:
        provider, name = split_model(model)
        config.provider(provider)
        return f"{provider}/{name}"

    model = None if config.model is None else tidy(config.model)
    on_end = (config.on_end or "").strip() or None
    return msgspec.structs.replace(config, model=model, fallbacks=list(map(tidy, config.fallbacks)), on_end=on_end)


def _run_defaults(table: dict[str, Any]) -> dict[str, Any]:
    def texts(key: str, example: str) -> list[str]:
        value = table.get(key, [])
        if not isinstance(value, list) or not all(map(_is_a_line, value)):
            raise TideoverError(f'{key} must be a list with no empty entry; write it like {key} = ["{example}"]')
        return [each.strip() for each in value]

    agent = table.get("agent")
    if agent is not None and not _is_a_line(agent):
        raise TideoverError('agent must be one name; write it like agent = "claude", and others in fallback_agents')
    places = texts("allow_write", "~/datasets")
    if relative := [place for place in places if not place.startswith(("/", "~"))]:
        raise TideoverError(f"allow_write: {relative[0]!r} would depend on where a run starts; begin it with / or ~")
    agents = [name.lower() for name in texts("fallback_agents", "codex")]
    return {"agent": agent and agent.strip().lower(), "fallback_agents": agents, "allow_write": places}


def _is_a_line(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and not re.search("[\0\r\n]", value.strip())


def _budgets(table: dict[str, Any]) -> Budgets:
    durations = [field.name for field in msgspec.structs.fields(Budgets) if field.type is float]
    table = _with_durations(table, durations, "budgets")
    if "ladder" in table:
        if not isinstance(table["ladder"], list) or not table["ladder"]:
            raise TideoverError('budgets.ladder must be a list of durations, like ["500ms", "2s"]')
        table["ladder"] = [parse_duration(rung, "budgets.ladder") for rung in table["ladder"]]
    budgets = _convert(table, Budgets, "budgets")
    for name in ("max_discards", "max_held_mib"):
        if getattr(budgets, name) < 1:
            raise TideoverError(f"budgets.{name} must be at least 1")
    return budgets


def _provider(name: str, table: dict[str, Any]) -> Provider:
    where = f"providers.{name}"
    if not re.fullmatch(r"[\w.-]+", name):
        raise TideoverError(f"{where}: a provider's name may hold letters, digits, '.', '_' and '-' only")
    ollama_host = os.environ.get("OLLAMA_HOST", "").strip("\"' \t\r\n") if "base_url" not in table else ""
    table = _BUILT_IN.get(name, {}) | _with_durations(table, ["upstream_idle", "progress_idle", "hedge_after"], where)
    table = {key: value.strip() if isinstance(value, str) else value for key, value in table.items()}
    if "wire" in table:
        table["wire"] = wire = str(table["wire"]).lower()
        if wire not in get_args(WireName):
            raise TideoverError(f"{where}.wire: unknown wire {wire!r}{suggest(wire, get_args(WireName))}")
    table["models"] = {
        model.strip(): _model(entry, f"{where}.models.{model}")
        for model, entry in _table(table.get("models", {}), f"{where}.models").items()
    }
    provider = _convert(table, Provider, where)
    check_url(provider.base_url, f"{where}.base_url")
    if provider.api_key_env and not re.fullmatch(r"[A-Za-z_]\w*", provider.api_key_env):
        raise TideoverError(f"{where}.api_key_env must name an environment variable, not hold the key")
    for header, value in {provider.api_key_header or "x": "", **provider.headers}.items():
        if not re.fullmatch(r"[A-Za-z0-9_-]+", header) or not value.isprintable():
            raise TideoverError(f"{where}: {header!r} cannot be sent as a header; remove stray characters")
    if name == "ollama" and ollama_host:
        return msgspec.structs.replace(provider, base_url=_ollama_url(ollama_host))
    return provider


def _ollama_url(setting: str) -> str:
    """Read ``OLLAMA_HOST`` as Ollama does: the scheme, host and port are each optional."""
    scheme, _, address = setting.rpartition("://")
    authority, _, path = address.partition("/")
    if authority.count(":") > 1 and "[" not in authority:
        authority = f"[{authority}]"
    host, port = authority.rsplit(":", 1) if re.search(r":[^\]]*$", authority) else (authority, "")
    # The server reads the same variable, and to it these mean "listen everywhere".
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    port = port or ("" if scheme else "11434")
    root = f"{scheme.lower() or 'http'}://{host}{':' * bool(port)}{port}/{path}"
    return root.rstrip("/").removesuffix("/v1") + "/v1"


def _model(entry: object, where: str) -> Model:
    table = _table(entry, where)
    if any(isinstance(value, dict) and key[:1].isdigit() for key, value in table.items()):
        raise TideoverError(f'{where}: write a model\'s name that holds a dot in quotes, as in models."gpt-4.1"')
    if "price" in table:
        table = {
            **table,
            "price": _convert(_table(table["price"], f"{where}.price"), Price, f"{where}.price"),
        }
    return _convert(table, Model, where)


def check_url(url: str, where: str) -> None:
    try:
        parts = urlsplit(url)
        usable = (
            parts.scheme in ("http", "https")
            and (parts.hostname or "").encode("idna")
            and parts.port != 0
            and " " not in url
        )
    except ValueError:
        usable = False
    if not usable:
        raise TideoverError(f'{where}: {url!r} is not a URL; write it like "https://api.example.com/v1"')
    if parts.username is not None:
        raise TideoverError(f"{where} holds credentials; give them through api_key_env or headers")


def _with_durations(table: dict[str, Any], names: list[str], where: str) -> dict[str, Any]:
    return table | {name: _duration(table[name], name, where) for name in names if name in table}


def _duration(written: object, name: str, where: str) -> float:
    if name != "hedge_after":
        return parse_duration(written, f"{where}.{name}")
    if str(written).strip().lower() == "off":
        return math.inf
    try:
        return parse_duration(written, f"{where}.{name}")
    except TideoverError as error:
        raise TideoverError(f'{error}; or write "off"') from None


def _table(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TideoverError(f"{where} must be a table; write it as [{where}]")
    return value


def _convert(table: dict[str, Any], kind: type[T], where: str) -> T:
    prefix = f"{where}." if where else ""
    for key in table:
        if key not in kind.__struct_fields__:
            raise TideoverError(f"unknown key {prefix + key!r}{suggest(key, kind.__struct_fields__)}")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise TideoverError(f"{prefix + key.rstrip('`') if key else where}: {problem}") from None
