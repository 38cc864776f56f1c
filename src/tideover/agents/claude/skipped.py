"""Asks Claude Code which of the user's settings it would skip. One value of the wrong type voids a whole file."""

import re
import tempfile
from pathlib import Path

import msgspec

from tideover.agents.claude import clouds, layers
from tideover.agents.routing import json_settings
from tideover.agents.routing.command_line import option
from tideover.agents.routing.router import Router
from tideover.errors import TideoverError

_WHOLE_FILE = re.compile(r"^These settings did not load.*\n +(.+)", re.MULTILINE)
_ONE_RULE = re.compile(r"^ +(.+ \((?:permissions\.(?:deny|ask)|hooks\.PreToolUse)\b.+)", re.MULTILINE)


async def refuse(router: Router) -> None:
    """Raises ``TideoverError`` if it would skip a file, or a rule that limits it.

    With no prompt, it lists its complaints and exits. ``--bare`` keeps it from its login, hooks and MCP servers.
    """
    command = router.situation.command
    # On a cloud, it would call models to see which are there.
    offline = {"apiKeyHelper": "", "env": dict.fromkeys(clouds.SWITCHES, "")}
    arguments = ["-p", "--bare", "--no-session-persistence", *{"--restricted"} & set(command)]
    if (sources := option(command, "--setting-sources")) is not None:
        arguments.append(f"--setting-sources={sources}")
    with tempfile.TemporaryDirectory() as folder:
        file, given = Path(folder, "settings.json"), layers.given(command, router.situation.directory)
        file.write_bytes(msgspec.json.encode(json_settings.merged(given, offline)))
        said = (await router.ask(*arguments, "--settings", str(file))).replace(str(file), "--settings")
    if found := _WHOLE_FILE.search(said):
        raise TideoverError(f"Claude Code would ignore a whole settings file, with its rules. Fix {found[1]}")
    if found := _ONE_RULE.search(said):
        raise TideoverError(f"Claude Code would ignore one of your rules. Fix {found[1]}")
