"""The real agents and the SDKs, each as a user would start it unattended, alone or under tideover."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import sdk_client
from tests.support.lab import CHAT, KEY, MESSAGES, RESPONSES
from tideover import config
from tideover.agents.pi import install
from tideover.agents.routing.command_line import sdk_variables

TASK = "Do the task."
PINS = {
    "@anthropic-ai/claude-code": "2.1.358",
    "@openai/codex": "0.177.3",
    "opencode-ai": "1.19.5",
    "@google/gemini-cli": "0.72.0",
}
_FOLDER = config.cache() / f"agents-{'-'.join(PINS.values())}"
_PI_BIN = install.pi_folder() / "node_modules/.bin"
CODEX_QUIET = [
    "analytics.enabled",
    "check_for_update_on_startup",
    "feedback.enabled",
    "features.plugins",
    "features.apps",
]
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_AUTOUPDATER": "1",
    **{f"OPENCODE_DISABLE_{name}": "1" for name in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")},
    "npm_config_offline": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "METADATA_SERVER_DETECTION": "none",
}
GEMINI_QUIET = {
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
}
"""Gemini CLI has no variable for these, so they go into the ``settings.json`` of its home."""


async def install_agents(say):
    node = await install.ensure_node(say)
    await install.npm_install(node, _FOLDER, [f"{name}@{pin}" for name, pin in PINS.items()], "the agents", say)


def path():
    return os.pathsep.join(
        map(str, [_FOLDER / "node_modules/.bin", _PI_BIN, install.node_folder() / "bin", os.environ["PATH"]])
    )


@dataclass(frozen=True)
class Client:
    name: str
    wire: str
    command: tuple

    def alone(self, url, home):
        """The command and variables that point it straight at ``url``, with every other setting at its default."""
        command, env = list(self.command), sdk_variables(url, KEY)
        if self.name == "Codex":
            provider = {"name": "lab", "base_url": f"{url}/v1", "env_key": "OPENAI_API_KEY"}
            overrides = [
                'model_provider="lab"',
                *(f'model_providers.lab.{key}="{text}"' for key, text in provider.items()),
            ]
            command += [word for override in overrides for word in ("-c", override)]
        elif self.name == "OpenCode":
            lab = {
                "npm": "@ai-sdk/openai-compatible",
                "models": {"m": {}},
                "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
            }
            env["OPENCODE_CONFIG_CONTENT"] = json.dumps({"provider": {"lab": lab}})
        elif self.name == "pi":
            lab = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": KEY, "models": [{"id": "m"}]}
            (folder := Path(home, ".pi/agent")).mkdir(parents=True)
            (folder / "models.json").write_text(json.dumps({"providers": {"lab": lab}}))
        elif self.name == "Gemini CLI":
            env = {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": KEY}
            (folder := Path(home, ".gemini")).mkdir(parents=True, exist_ok=True)
            with_key = {"security": {"auth": {"selectedType": "gemini-api-key"}}}
            (folder / "settings.json").write_text(json.dumps(GEMINI_QUIET | with_key))
        return command, env


PI = Client("pi", CHAT, ("pi", "--offline", "--model", "lab/m", "-p", TASK))
CLAUDE = Client(
    "Claude Code", MESSAGES, ("claude", "-p", TASK, "--permission-mode", "dontAsk", "--allowedTools", "Bash")
)
CODEX = Client(
    "Codex",
    RESPONSES,
    (
        *("codex", "exec", "--skip-git-repo-check", "-s", "workspace-write", TASK),
        *(word for name in CODEX_QUIET for word in ("-c", f"{name}=false")),
    ),
)
OPENCODE = Client("OpenCode", CHAT, ("opencode", "run", "--pure", "--title", "task", "-m", "lab/m", TASK))
GEMINI = Client(
    "Gemini CLI", "gemini", ("gemini", "-p", TASK, "-m", "gemini-2.5-pro", "--skip-trust", "--approval-mode", "yolo")
)
SDKS = [
    Client(f"{sdk} SDK, {route}", wire, (sys.executable, sdk_client.__file__, wire))
    for sdk, route, wire in [
        ("openai", "Chat", CHAT),
        ("openai", "Responses", RESPONSES),
        ("anthropic", "Messages", MESSAGES),
    ]
]
