"""OpenCode's own settings, merged in the order in which it reads them."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from tideover.agents.routing import folders, json_settings
from tideover.agents.routing.command_line import option
from tideover.agents.routing.json_settings import text_at
from tideover.agents.routing.router import Situation
from tideover.wires.payloads import Json, load, obj, objects

CONTENT = "OPENCODE_CONFIG_CONTENT"
MANAGED = Path("/Library/Application Support/opencode" if sys.platform == "darwin" else "/etc/opencode")
_NAMES = ("opencode.json", "opencode.jsonc")
_MODEL_LINE = re.compile(r"""\A---\n(?:(?!---).*\n)*?model: *["']?([^\s"']+)""")


@dataclass(frozen=True, slots=True)
class Layers:
    settings: Json
    """Every layer, merged. A text may still hold ``{env:NAME}``."""
    managed: Json
    """What an administrator has set. It beats ``OPENCODE_CONFIG_CONTENT`` too."""
    credentials: Json
    """What ``opencode auth login`` has stored, by provider."""
    recent_model: str
    has_plugins: bool
    has_tools: bool
    """The user has written tools of their own."""


def read(situation: Situation) -> Layers:
    directory = (situation.directory / (option(situation.command, "--dir") or "")).resolve()
    upward = folders.up_to_the_top(directory) or [directory, *directory.parents]
    project = [] if situation.get("OPENCODE_DISABLE_PROJECT_CONFIG").lower() in ("1", "true") else upward
    user = situation.folder("XDG_CONFIG_HOME", ".config") / "opencode"
    extra = [*(folder / ".opencode" for folder in project), Path.home() / ".opencode"]
    extra += [situation.directory / given] if (given := situation.get("OPENCODE_CONFIG_DIR")) else []

    files = [user / name for name in ("config.json", *_NAMES)]
    files += [situation.directory / given] if (given := situation.get("OPENCODE_CONFIG")) else []
    files += [folder / name for folder in [*reversed(project), *extra] for name in _NAMES]
    managed = json_settings.layered(
        [*(_read(MANAGED / name) for name in _NAMES), folders.managed_preferences("ai.opencode.managed")]
    )
    layers = [*map(_read, files), *map(_markdown_models, [user, *extra]), content(situation), managed]
    # OpenCode ignores this variable if it is not JSON.
    layers.append({"permission": obj(load(situation.get("OPENCODE_PERMISSION").encode()))})
    layers = [
        layer | {"permission": {"*": rule}} if (rule := text_at(layer, "permission")) else layer for layer in layers
    ]

    auth = situation.folder("XDG_DATA_HOME", ".local/share") / "opencode/auth.json"
    inline_auth = situation.get("OPENCODE_AUTH_CONTENT")
    return Layers(
        settings=json_settings.layered(layers),
        managed=managed,
        credentials=json_settings.parse(
            inline_auth or json_settings.text_of(auth), "OPENCODE_AUTH_CONTENT" if inline_auth else str(auth)
        ),
        recent_model=_recent_model(situation),
        has_plugins=_has_scripts([user, *extra], "plugin") or any(layer.get("plugin") for layer in layers),
        has_tools=_has_scripts([user, *extra], "tool"),
    )


def _has_scripts(places: list[Path], kind: str) -> bool:
    return any(any(folder.glob(f"{name}/*.[jt]s")) for folder in places for name in (kind, f"{kind}s"))


def _recent_model(situation: Situation) -> str:
    """OpenCode writes this file itself, and ignores it if it is damaged."""
    file = situation.folder("XDG_STATE_HOME", ".local/state") / "opencode/model.json"
    recent = objects(obj(load(json_settings.text_of(file).encode())).get("recent"))
    return f"{text_at(recent[0], 'providerID')}/{text_at(recent[0], 'modelID')}" if recent else ""


def content(situation: Situation) -> Json:
    return json_settings.parse(situation.get(CONTENT), CONTENT)


def expand(text: str, situation: Situation) -> str:
    """Fill in ``{env:NAME}``, ``${NAME}`` and ``{file:PATH}``."""
    text = re.sub(r"\{env:([^}]+)\}|\$\{([^}]+)\}", lambda match: situation.get(match[1] or match[2]), text)
    return re.sub(r"\{file:([^}]+)\}", lambda match: json_settings.text_of(Path(match[1]).expanduser()).strip(), text)


def variables_in(entry: object) -> list[str]:
    """The variables that a provider's settings refer to."""
    listed = obj(entry).get("env")
    return [*re.findall(r"\{env:([^}]+)\}", json.dumps(entry)), *map(str, listed if isinstance(listed, list) else [])]


def _read(file: Path) -> Json:
    """A relative ``{file:PATH}`` starts at the file's own folder. ``{env:NAME}`` may stand without quotes."""
    folder = json.dumps(str(file.parent))[1:-1]
    text = re.sub(r"\{file:(?![/~])", lambda _: f"{{file:{folder}/", json_settings.text_of(file))
    return json_settings.parse(re.sub(r'(":\s*)(\{env:\w+\})(?=\s*[,}])', r'\1"\2"', text), str(file))


def _markdown_models(folder: Path) -> Json:
    """The models of the agents and commands that are defined in Markdown files."""
    return {
        kind: {
            file.stem: {"model": match[1]}
            for name in (kind, f"{kind}s")
            for file in sorted((folder / name).rglob("*.md"))
            if file.is_file() and (match := _MODEL_LINE.match(json_settings.text_of(file)))
        }
        for kind in ("agent", "command")
    }
