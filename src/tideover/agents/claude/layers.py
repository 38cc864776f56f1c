"""Claude Code's own settings. ``env`` in any layer beats the process's environment."""

import json
import os
import re
import sys
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from tideover.agents.routing import folders, json_settings
from tideover.agents.routing.command_line import has_option, option
from tideover.agents.routing.router import Situation
from tideover.errors import TideoverError
from tideover.providers import network
from tideover.wires.payloads import Json, obj

MANAGED = Path("/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code")
_ROUTING_PREFIXES = ("ANTHROPIC_", "CLAUDE_CODE_USE_", "CLAUDE_CODE_SKIP_", "AWS_", "CLOUD_ML_")
_ADDRESS_OR_CREDENTIAL = re.compile(r"^CLAUDE_CODE_USE_|^ANTHROPIC_\w*(BASE_URL|API_KEY|AUTH_TOKEN)$")


@dataclass(frozen=True, slots=True)
class Layers:
    settings: Json
    """Every layer, merged."""
    rules: Json
    """The lists ``allow``, ``ask``, ``deny`` and ``hooks`` of every layer, joined."""
    is_set_up: bool
    """It has any settings at all."""
    sets_route: bool
    """Its settings give an address or a credential."""
    env: dict[str, str]
    """The environment as Claude Code sees it, without the empty variables."""
    managed_env: Json
    """What an administrator has set. It beats ``--settings`` too."""
    state: Json
    """``.claude.json``, where it keeps its account and the user's answers."""
    has_login: bool
    awaits_trust: bool
    """The folder has settings that could move its calls, and the user has not yet said that they trust the folder."""

    def is_on(self, switch: str) -> bool:
        return self.env.get(switch, "").lower() in ("1", "true", "yes", "on")


def read(situation: Situation) -> Layers:
    command, directory = situation.command, situation.directory
    home = situation.folder("CLAUDE_CONFIG_DIR", ".claude")
    files = {
        "user": [home / "settings.json"],
        "project": [directory / ".claude/settings.json"],
        "local": [folder / ".claude/settings.local.json" for folder in (directory, _main_checkout(directory))],
    }
    sources = "" if has_option(command, "--restricted") else option(command, "--setting-sources")
    wanted = files if sources is None else [source.strip() for source in sources.split(",")]
    managed_files = [home / "remote-settings.json", MANAGED / "managed-settings.json"]
    managed_files += sorted((MANAGED / "managed-settings.d").glob("*.json"))
    managed = json_settings.layered(
        [*map(json_settings.read_if_there, managed_files), folders.managed_preferences("com.anthropic.claudecode")]
    )
    older, newer = home / ".config.json", situation.folder("CLAUDE_CONFIG_DIR", "") / ".claude.json"
    state = json_settings.read_if_there(older if older.exists() else newer)
    own = {file: _read_layer(file) for source in files if source in wanted for file in files[source]}
    layers = [*own.values(), given(command, directory), managed]
    settings = json_settings.layered([{"env": obj(state.get("env"))}, *layers])
    env = {name: str(value).strip() for name, value in {**situation.env, **obj(settings.get("env"))}.items()}
    has_login = bool(state.get("oauthAccount") or env.get("CLAUDE_CODE_OAUTH_TOKEN"))
    from_the_folder = json_settings.layered(layer for file, layer in own.items() if file not in files["user"])
    moves_calls = from_the_folder.get("apiKeyHelper") or any(map(is_about_routing, obj(from_the_folder.get("env"))))
    upward = [directory, *directory.parents]
    trusted = any(json_settings.at(state, "projects", str(folder), "hasTrustDialogAccepted") for folder in upward)
    return Layers(
        settings=settings,
        rules=reduce(json_settings.joined, map(_rules, layers)),
        is_set_up=any(layers) or any(json_settings.text_of(file).strip() not in ("", "{}") for file in own),
        sets_route=any(map(_sets_route, layers)),
        env=network.as_node_reads({name: value for name, value in env.items() if value}),
        managed_env=obj(managed.get("env")),
        state=state,
        has_login=has_login or (home / ".credentials.json").exists(),
        awaits_trust=bool(moves_calls) and not trusted,
    )


def _main_checkout(directory: Path) -> Path:
    """The folder whose local settings hold for a whole repository, in each of its worktrees too.

    Claude Code takes none from a repository that is the home folder, or that belongs to another user.
    """
    top = folders.main_checkout((folders.up_to_the_top(directory) or [directory])[-1])
    owners = {path.stat().st_uid for path in (top, top / ".git", top / ".claude") if path.exists()}
    return top if owners == {os.geteuid()} and top.resolve() != Path.home().resolve() else directory


def _read_layer(file: Path, *, required: bool = False) -> Json:
    """Claude Code ignores a whole file that is not strict JSON.

    If the file sets an address or a credential, the calls would go where the user did not mean, so that is an error.
    """
    text = json_settings.text_of(file, required=required)
    settings = json_settings.parse(text, str(file))
    try:
        json.loads(text or "{}")
    except json.JSONDecodeError as error:
        if _sets_route(settings):
            raise TideoverError(
                f"{file} is not strict JSON at line {error.lineno}, so Claude Code ignores all of it, with the "
                "address or credential that it sets. Remove any comments and trailing commas."
            ) from None
        return {}
    return settings


def _sets_route(settings: Json) -> bool:
    return bool(settings.get("apiKeyHelper")) or any(map(_ADDRESS_OR_CREDENTIAL.search, obj(settings.get("env"))))


def _rules(settings: Json) -> Json:
    rules: Json = {kind: json_settings.texts_at(settings, "permissions", kind) for kind in ("allow", "ask", "deny")}
    return rules | {"hooks": [json_settings.at(settings, "hooks", "PreToolUse")]}


def is_about_routing(variable: str) -> bool:
    return variable.upper().startswith(_ROUTING_PREFIXES) or variable.upper().endswith("_PROXY")


def given(command: list[str], directory: Path) -> Json:
    """The settings of the last ``--settings``, which is the only one that Claude Code heeds."""
    text = option(command, "--settings")
    if text is None:
        return {}
    inline = text.lstrip().startswith("{")
    return json_settings.parse(text, "--settings") if inline else _read_layer(directory / text, required=True)
