"""How ``run`` starts pi: on a private folder if a provider was chosen, and otherwise on the user's own set-up."""

from pathlib import Path

from tideover.agents.pi import settings
from tideover.agents.protocol import Setup
from tideover.agents.routing import json_settings
from tideover.agents.routing.command_line import CommandLine
from tideover.budgets import MAX_LEASE
from tideover.wires.payloads import Json

_EXTENSION = Path(__file__).with_name("extension.js")
# pi's own retry is off, so that one ladder and one classifier decide.
_SETTINGS: Json = {"retry": {"enabled": False, "provider": {"maxRetries": 0}}, "cacheWarming": "off"}


def launch(setup: Setup, session: Path, *, small_window: bool) -> CommandLine:
    """With ``small_window``, a compaction keeps only the last message as it is."""
    thinking = ["--thinking", setup.options.thinking] if setup.options.thinking else []
    command = [*setup.program, "--mode", "rpc", *thinking, "--session", str(session), "-e", str(_EXTENSION)]
    compaction: Json = {"keepRecentTokens": 1} if small_window else {}
    if setup.route.chosen or not setup.compaction:
        compaction["enabled"] = setup.compaction
    ours = _SETTINGS | {"compaction": compaction}
    if not setup.route.chosen:
        return setup.route.start([*command, "--offline", *setup.options.arguments], ours, {})

    grant, folder = setup.grant, setup.folder / "pi"
    assert grant.model is not None
    folder.mkdir(exist_ok=True)
    json_settings.write(folder / "settings.json", json_settings.merged(settings.timeouts(MAX_LEASE), ours))
    provider = settings.provider(
        setup.route.url, grant, grant.model, thinks=setup.options.thinking not in (None, "off")
    )
    json_settings.write(folder / "models.json", {"providers": {grant.provider: provider}})
    command += [*settings.QUIET, "--provider", grant.provider, "--model", grant.model, *setup.options.arguments]
    return CommandLine(command, setup.route.env | {"PI_CODING_AGENT_DIR": str(folder)})
