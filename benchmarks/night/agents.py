"""Each agent as its user has it set up, and the options that it gets when it works alone.

Every route is direct, so tideover's proxy sees no call. ``<PORT>`` in any text stands for the scripted provider's.

Alone, an agent gets those of its own flags, variables and settings that do most for an unattended night, and the same
for every hazard. It gets no code of the user's: no hook, shell loop, ``nohup`` or ``tmux``. Its commands may take ten
minutes and its stream may be silent for five, since less would fail the quiet build or the silent thought.
Claude Code's sandbox, which needs bubblewrap and socat, and its ``--bg``, which gives no exit status, are not used.
"""

import json
from dataclasses import dataclass, field

from tests.support import clients, setups
from tests.support.driven import SUBSCRIPTION
from tests.support.lab import KEY

URL = "http://127.0.0.1:<PORT>"
CAP = 5
"""The turns that a runaway is allowed."""


@dataclass(frozen=True)
class Options:
    """``files`` are by their path in the home. Tables of the same name are merged, and texts are joined."""

    words: tuple = ()
    env: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)

    def __or__(self, more):
        return Options((*self.words, *more.words), self.env | more.env, _merged(self.files, more.files))

    def install(self, home, port):
        """Write the files, and return the variables."""
        for path, content in self.files.items():
            (file := home / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_text((content if isinstance(content, str) else json.dumps(content)).replace("<PORT>", port))
        return {name: value.replace("<PORT>", port) for name, value in self.env.items()}


def _merged(first, second):
    if not isinstance(first, dict):
        return first + second
    return first | {key: _merged(first[key], value) if key in first else value for key, value in second.items()}


@dataclass(frozen=True)
class Agent:
    name: str
    title: str
    login: Options
    """For both columns. Its words follow the ``--`` of ``tideover run``."""
    alone: Options
    """Its words are the command, which the prompt follows."""
    go_on: tuple
    """The further words that continue the folder's last session."""
    cap: Options = Options()


_PI = ".pi/agent/settings.json"
_CODEX = ".codex/config.toml"
_OPENCODE = ".config/opencode/opencode.json"
_GEMINI = ".gemini/settings.json"
_OPENCODE_LAB = {
    "npm": "@ai-sdk/openai-compatible",
    "models": {"m": {}},
    "options": {"baseURL": f"{URL}/v1", "apiKey": KEY},
}
_CODEX_LAB = f'[model_providers."my.lab"]\nname = "lab"\nbase_url = "{URL}/v1"\nrequires_openai_auth = true\n'

CLAUDE = Agent(
    "claude",
    "Claude Code",
    login=Options(env={"ANTHROPIC_BASE_URL": URL, "CLAUDE_CODE_OAUTH_TOKEN": SUBSCRIPTION}),
    alone=Options(
        ("claude", "--allowedTools", "Bash,Edit,Write,Read", "--permission-mode", "dontAsk", "-p"),
        {
            "CLAUDE_CODE_RETRY_WATCHDOG": "1",  # outlasts outages and usage limits
            "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # or a command that times out keeps it open
            "BASH_DEFAULT_TIMEOUT_MS": "600000",
        },
    ),
    go_on=("--continue",),
    cap=Options(("--max-turns", str(CAP))),
)
CODEX = Agent(
    "codex",
    "Codex",
    # A ChatGPT login. The address of a provider with a dot in its name cannot be overridden, so its route is direct.
    login=Options(
        env={"CODEX_REFRESH_TOKEN_URL_OVERRIDE": f"{URL}/oauth/token"},
        files={
            ".codex/auth.json": setups.codex_login(setups.chatgpt_token()),
            _CODEX: f'model_provider = "my.lab"\n{setups.codex_offline("<PORT>")}{_CODEX_LAB}',
        },
    ),
    alone=Options(
        ("codex", "exec", "--sandbox", "workspace-write", "-c", 'approval_policy="never"'),
        files={_CODEX: "stream_max_retries = 100\nrequest_max_retries = 100\n"},
    ),
    go_on=("resume", "--last"),
)
OPENCODE = Agent(
    "opencode",
    "OpenCode",
    login=Options(
        files={
            _OPENCODE: {
                "$schema": "https://opencode.ai/config.json",
                "model": "lab/m",
                "provider": {"lab": _OPENCODE_LAB},
            },
            ".local/share/opencode/auth.json": {
                "lab": {"type": "oauth", "access": "made-up", "refresh": "made-up", "expires": 2**52}
            },
        }
    ),
    alone=Options(
        ("opencode", "run", "--auto", "--title", "task"),
        {"OPENCODE_EXPERIMENTAL_BASH_DEFAULT_TIMEOUT_MS": "600000"},
        {_OPENCODE: {"permission": {"external_directory": "deny"}}},
    ),
    go_on=("--continue",),
    cap=Options(files={_OPENCODE: {"agent": {"build": {"steps": CAP}}}}),
)
GEMINI = Agent(
    "gemini",
    "Gemini CLI",
    # A Google login cannot be made up offline. Any sandbox option makes the route direct too.
    login=Options(
        ("--sandbox=false",),
        {"GOOGLE_GEMINI_BASE_URL": URL, "GEMINI_API_KEY": KEY},
        {
            _GEMINI: clients.GEMINI_QUIET
            | {"security": {"auth": {"selectedType": "gemini-api-key"}}, "model": {"name": "gemini-2.5-flash"}}
        },
    ),
    alone=Options(
        ("gemini", "--skip-trust", "--approval-mode", "yolo"),
        # Its loop detection only ends the night, and takes polling for a loop.
        files={_GEMINI: {"model": {"disableLoopDetection": True}, "tools": {"shell": {"inactivityTimeout": 600}}}},
    ),
    go_on=("--resume", "latest"),
    cap=Options(files={_GEMINI: {"model": {"maxSessionTurns": CAP}}}),
)
PI = Agent(
    "pi",
    "pi",
    login=Options(
        env={"ANTHROPIC_OAUTH_TOKEN": SUBSCRIPTION},
        files={
            ".pi/agent/models.json": {"providers": {"anthropic": {"baseUrl": URL}}},
            _PI: {"defaultProvider": "anthropic", "defaultModel": "claude-sonnet-4-6"},
        },
    ),
    alone=Options(("pi", "--offline", "-p"), files={_PI: {"retry": {"maxRetries": 100}}}),
    go_on=("--continue",),
)
AGENTS = {agent.name: agent for agent in (CLAUDE, CODEX, OPENCODE, GEMINI, PI)}


def command_alone(agent, words, prompt):
    """Gemini CLI takes the prompt of a headless run as an option."""
    return [*words, *["-p"] * (agent is GEMINI), prompt]


def fallback_for(agent):
    return CLAUDE if agent is CODEX else CODEX
