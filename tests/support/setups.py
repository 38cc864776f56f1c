"""The ways in which users have set up their agents. Every address is the test's own scripted provider."""

import asyncio
import base64
import json
import os
import signal
import subprocess
import time
from dataclasses import dataclass, field

from aiohttp import web

from tests.support import clients
from tests.support.clients import CLAUDE, CODEX, GEMINI, TASK
from tests.support.machine import Done
from tideover.faults.provider import ScriptedProvider
from tideover.faults.script import Fault

OWN_KEY = "sk-own-made-up-key-9876543210"
AWS_ID, AWS_SECRET = "AKIAMADEUPMADEUP0000", "made-up-aws-secret-9876543210"
URL = "http://127.0.0.1:PORT"


@dataclass(frozen=True)
class SetUp:
    """``PORT`` in any text stands for the provider's. A file's path begins with ``home/`` or ``work/``."""

    name: str
    command: tuple
    env: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    mode: str = "relayed"
    credential: str = OWN_KEY

    def install(self, machine, port):
        """Write the files. Return the command and the variables."""
        for path, content in self.files.items():
            (file := machine.root / path).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            file.write_bytes(text.replace("PORT", str(port)).encode())
        env = {name: value.replace("PORT", str(port)) for name, value in self.env.items()}
        return [word.replace("PORT", str(port)) for word in self.command], environment(port) | env


class Provider(ScriptedProvider):
    """Its faults strike the task's own calls, and not the probes that an agent makes as it starts."""

    region = "NO_CONSTRAINT"
    """Where the ChatGPT workspace keeps its data."""

    before_a_silence = None
    """A coroutine function to await first."""

    def next_fault(self, prompt):
        return super().next_fault(prompt) if prompt.streaming else Fault("ok")

    @property
    def calls(self):
        return [request for request in self.requests if request.streaming]

    async def _answer(self, prompt, fault, *rest):
        if fault.name == "silence" and self.before_a_silence:
            await self.before_a_silence()
        return await super()._answer(prompt, fault, *rest)

    async def _handle(self, request):
        if "upgrade" in request.headers:
            return web.Response(status=426)
        if request.path.endswith("/accounts/check"):
            account = {"id": "made-up-account", "workspace_backend_origin": "https://chatgpt.com"}
            return web.json_response({"accounts": [account | {"account_routing_override": self.region}]})
        return await super()._handle(request)


def environment(port):
    """Any call that an agent makes to its vendor's own address ends at the test's server too."""
    proxied = {"HTTPS_PROXY": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1,localhost"}
    return clients.QUIET | proxied | {"PATH": clients.path()}


def no_provider(machine, **budgets):
    budgets = {"keepalive": "200ms", "ladder": ["20ms", "50ms"]} | budgets
    machine.config.write_text("[budgets]\n" + "".join(f"{name} = {json.dumps(budgets[name])}\n" for name in budgets))


async def alone(machine, command, env):
    """Run an agent without tideover."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = {name: value for name, value in (machine.env | env).items() if value is not None}
    process = await asyncio.create_subprocess_exec(*command, env=env, cwd=machine.work, start_new_session=True, **pipes)
    try:
        out, err = await asyncio.wait_for(process.communicate(), 100)
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
    return Done(process.returncode, out.decode(), err.decode(), 0)


def chatgpt_token(plan="pro", serial=1, **account):
    account |= {"chatgpt_plan_type": plan, "chatgpt_account_id": "made-up-account"}
    claims = {"exp": 4_000_000_000 + serial, "email": "user@example.com", "https://api.openai.com/auth": account}
    parts = [base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in ({"alg": "none"}, claims)]
    return b".".join([*parts, b"unsigned"]).decode()


def codex_login(token):
    tokens = {"id_token": token, "access_token": token, "refresh_token": "made-up", "account_id": "made-up-account"}
    return {
        "auth_mode": "chatgpt",
        "tokens": tokens,
        "last_refresh": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    }


def codex_provider(name="corp", more=""):
    return (
        f'model_provider = "{name}"\n[model_providers.{name}]\nname = "Corp"\nbase_url = "{URL}/{name}/v1"\n'
        f'env_key = "CORP_KEY"\nhttp_headers = {{ "X-Team" = "blue" }}\nquery_params = {{ api-version = "7" }}\n{more}'
    )


def codex_offline(port):
    """Settings that send Codex's calls about its account to this port, and turn off its other side calls."""
    # Codex would move model calls at the same origin to the account's own backend, so this one is localhost.
    quiet = "analytics.enabled = false\nfeatures.plugins = false\nfeatures.apps = false\n"
    return f'chatgpt_base_url = "http://localhost:{port}/backend-api"\n{quiet}'


CHATGPT_TOKEN = chatgpt_token()
_GATEWAY = {"ANTHROPIC_BASE_URL": f"{URL}/gateway"}
_WITH_TOKEN = _GATEWAY | {"ANTHROPIC_AUTH_TOKEN": OWN_KEY, "ANTHROPIC_CUSTOM_HEADERS": "X-Team: blue"}
_OVERRULED = {"env": {"ANTHROPIC_BASE_URL": f"{URL}/overruled"}}
_CLAUDE_LOGIN = {
    "accessToken": "sk-ant-oat01-made-up-login",
    "refreshToken": "made-up",
    "expiresAt": 4_000_000_000_000,
    "scopes": ["user:inference"],
}
_AWS = {"AWS_REGION": "us-east-1", "AWS_ACCESS_KEY_ID": AWS_ID, "AWS_SECRET_ACCESS_KEY": AWS_SECRET}
_BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": f"{URL}/bedrock"}
_MANTLE = {"CLAUDE_CODE_USE_MANTLE": "1", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": f"{URL}/anthropic"}
_OPENCODE = ("opencode", "run", "--pure", "--title", "task", TASK)
_OPENCODE_AUTH = "home/.local/share/opencode/auth.json"
_PI = ("pi", "--offline", "-p", TASK)
_PI_CORP = {"baseUrl": f"{URL}/corp/v1", "api": "openai-completions", "headers": {"X-Team": "blue"}}
_PI_LOGIN = {"type": "oauth", "access": CHATGPT_TOKEN, "refresh": "made-up", "expires": 4_000_000_000_000}
_GEMINI_WITH_KEY = clients.GEMINI_QUIET | {"security": {"auth": {"selectedType": "gemini-api-key"}}}

CLAUDE_SUBSCRIPTION = SetUp(
    "claude-subscription",
    CLAUDE.command,
    _GATEWAY,
    {"home/.claude/.credentials.json": {"claudeAiOauth": _CLAUDE_LOGIN}},
    mode="direct",
    credential=_CLAUDE_LOGIN["accessToken"],
)
CLAUDE_GATEWAY = SetUp(
    "claude-user-settings", CLAUDE.command, files={"home/.claude/settings.json": {"env": _WITH_TOKEN}}
)
CODEX_PROVIDER = SetUp(
    "codex-provider", CODEX.command, {"CORP_KEY": OWN_KEY}, {"home/.codex/config.toml": codex_provider()}
)
CODEX_CHATGPT = SetUp(
    "codex-chatgpt",
    CODEX.command,
    {"CODEX_REFRESH_TOKEN_URL_OVERRIDE": f"{URL}/oauth/token"},
    {
        "home/.codex/auth.json": codex_login(CHATGPT_TOKEN),
        "home/.codex/config.toml": f'openai_base_url = "{URL}/backend-api/codex"\n{codex_offline("PORT")}',
    },
    credential=CHATGPT_TOKEN,
)
OPENCODE_PROVIDER = SetUp(
    "opencode-jsonc",
    _OPENCODE,
    files={
        "work/opencode.jsonc": '\ufeff// ours\r\n{"model": "corp/m", "provider": {"corp": {\r\n'
        '"npm": "@ai-sdk/openai-compatible", "models": {"m": {}},\r\n'
        f'"options": {{"baseURL": "{URL}/corp/v1", "headers": {{"X-Team": "blue"}}}},}}}}}}\r\n',
        _OPENCODE_AUTH: {"corp": {"type": "api", "key": OWN_KEY}},
    },
)
CLOUDS = [
    SetUp("claude-bedrock-bearer", CLAUDE.command, _BEDROCK | {"AWS_BEARER_TOKEN_BEDROCK": OWN_KEY}),
    SetUp("claude-bedrock-sigv4", CLAUDE.command, _BEDROCK | _AWS, credential=AWS_ID),
    SetUp("claude-mantle-bearer", CLAUDE.command, _MANTLE | {"AWS_BEARER_TOKEN_BEDROCK": OWN_KEY}),
    SetUp("claude-mantle-sigv4", CLAUDE.command, _MANTLE | _AWS, credential=AWS_ID),
    SetUp(
        "claude-anthropic-aws",
        CLAUDE.command,
        {
            "CLAUDE_CODE_USE_ANTHROPIC_AWS": "1",
            "ANTHROPIC_AWS_BASE_URL": f"{URL}/aws",
            "ANTHROPIC_AWS_API_KEY": OWN_KEY,
            "ANTHROPIC_AWS_WORKSPACE_ID": "made-up",
            "AWS_REGION": "us-east-1",
        },
    ),
    SetUp(
        "claude-vertex",
        CLAUDE.command,
        {
            "CLAUDE_CODE_USE_VERTEX": "1",
            "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
            "ANTHROPIC_VERTEX_BASE_URL": f"{URL}/vertex/v1",
            "ANTHROPIC_VERTEX_PROJECT_ID": "made-up",
            "ANTHROPIC_CUSTOM_HEADERS": f"Authorization: Bearer {OWN_KEY}",
        },
    ),
    SetUp(
        "claude-foundry",
        CLAUDE.command,
        {
            "CLAUDE_CODE_USE_FOUNDRY": "1",
            "ANTHROPIC_FOUNDRY_BASE_URL": f"{URL}/anthropic",
            "ANTHROPIC_FOUNDRY_API_KEY": OWN_KEY,
        },
    ),
]
GEMINI_KEY = SetUp(
    "gemini-key",
    GEMINI.command,
    {"GOOGLE_GEMINI_BASE_URL": f"{URL}/gateway", "GEMINI_API_KEY": OWN_KEY, "GEMINI_CLI_CUSTOM_HEADERS": "X-Team:blue"},
    {"home/.gemini/settings.json": _GEMINI_WITH_KEY},
)
OTHERS = [
    CODEX_PROVIDER,
    OPENCODE_PROVIDER,
    SetUp("claude-environment", CLAUDE.command, _GATEWAY | {"ANTHROPIC_API_KEY": OWN_KEY}),
    SetUp("claude-token", CLAUDE.command, _WITH_TOKEN),
    SetUp(
        "claude-project-settings",
        CLAUDE.command,
        files={"home/.claude/settings.json": _OVERRULED, "work/.claude/settings.json": {"env": _WITH_TOKEN}},
    ),
    SetUp(
        "claude-local-settings",
        CLAUDE.command,
        files={
            "work/.claude/settings.json": _OVERRULED,
            "work/.claude/settings.local.json": "\ufeff"
            + json.dumps({"env": _WITH_TOKEN}, indent=1).replace("\n", "\r\n"),
        },
    ),
    SetUp(
        "claude-settings-option",
        (*CLAUDE.command, "--settings", "mine.json"),
        files={"work/.claude/settings.local.json": _OVERRULED, "work/mine.json": {"env": _WITH_TOKEN}},
    ),
    SetUp(
        "claude-key-helper",
        CLAUDE.command,
        _GATEWAY,
        {"home/.claude/settings.json": {"apiKeyHelper": f"echo {OWN_KEY}"}},
    ),
    SetUp("claude-console-login", CLAUDE.command, _GATEWAY, {"home/.claude.json": {"primaryApiKey": OWN_KEY}}),
    *CLOUDS,
    SetUp(
        "codex-profile",
        (*CODEX.command, "--profile", "work"),
        {"CORP_KEY": OWN_KEY},
        {"home/.codex/config.toml": codex_provider("overruled"), "home/.codex/work.config.toml": codex_provider()},
    ),
    SetUp(
        "codex-base-url",
        CODEX.command,
        {"CODEX_API_KEY": OWN_KEY, "OPENAI_PROJECT": "blue"},
        {"home/.codex/config.toml": f'openai_base_url = "{URL}/gateway/v1"\r\n'},
    ),
    SetUp(
        "codex-stored-key",
        (*CODEX.command, "-c", f"openai_base_url={URL}/gateway/v1"),
        {"OPENAI_API_KEY": "sk-made-up-and-unused"},
        {"home/.codex/auth.json": {"auth_mode": "apikey", "OPENAI_API_KEY": OWN_KEY}},
    ),
    CODEX_CHATGPT,
    SetUp(
        "opencode-anthropic",
        (*_OPENCODE, "-m", "anthropic/claude-sonnet-4-6"),
        files={
            "home/.config/opencode/opencode.json": {
                "provider": {"anthropic": {"options": {"baseURL": f"{URL}/gw/v1"}}}
            },
            _OPENCODE_AUTH: {"anthropic": {"type": "api", "key": OWN_KEY}},
        },
    ),
    SetUp(
        "opencode-environment",
        (*_OPENCODE, "-m", "openai/gpt-5"),
        {"OPENAI_BASE_URL": f"{URL}/gateway/v1", "OPENAI_API_KEY": OWN_KEY},
    ),
    SetUp(
        "opencode-catalogue",
        _OPENCODE,
        {"DEEPSEEK_API_KEY": OWN_KEY},
        {
            "work/opencode.json": {
                "provider": {"deepseek": {"api": f"{URL}/ds", "models": {"deepseek-v4-pro": {}, "deepseek-flash": {}}}}
            }
        },
    ),
    SetUp(
        "opencode-model-address",
        (*_OPENCODE, "-m", "corp/second"),
        files={
            "work/opencode.json": {
                "provider": {
                    "corp": {
                        "api": f"{URL}/1",
                        "models": {
                            "first": {},
                            "second": {"provider": {"npm": "@ai-sdk/anthropic", "api": f"{URL}/2"}},
                        },
                    }
                }
            },
            _OPENCODE_AUTH: {"corp": {"type": "api", "key": OWN_KEY}},
        },
    ),
    SetUp(
        "opencode-google",
        (*_OPENCODE, "-m", "google/gemini-2.5-pro"),
        {"GOOGLE_GENERATIVE_AI_API_KEY": OWN_KEY, "GATEWAY": f"{URL}/gateway/v1beta"},
        {"work/opencode.json": {"provider": {"google": {"options": {"baseURL": "{env:GATEWAY}"}}}}},
    ),
    SetUp(
        "opencode-chatgpt",
        (*_OPENCODE, "-m", "openai/gpt-5.5"),
        {"OPENCODE_DISABLE_DEFAULT_PLUGINS": "0"},
        {
            "work/opencode.json": {"provider": {"openai": {"options": {"baseURL": f"{URL}/backend-api/codex"}}}},
            _OPENCODE_AUTH: {"openai": _PI_LOGIN},
        },
        credential=CHATGPT_TOKEN,
    ),
    SetUp(
        "pi-provider",
        _PI,
        files={
            "home/.pi/agent/models.json": {"providers": {"corp": _PI_CORP | {"models": [{"id": "m"}]}}},
            "home/.pi/agent/auth.json": {"corp": {"type": "api_key", "key": OWN_KEY}},
        },
    ),
    SetUp(
        "pi-catalogue",
        (*_PI, "--model", "deepseek/deepseek-v4-pro"),
        {"DEEPSEEK_API_KEY": OWN_KEY},
        {"home/.pi/agent/models.json": {"providers": {"deepseek": {"baseUrl": f"{URL}/ds"}}}},
    ),
    SetUp(
        "pi-model-address",
        (*_PI, "--model", "second"),
        {"CORP_KEY": OWN_KEY},
        {
            "home/.pi/agent/models.json": {
                "providers": {
                    "corp": _PI_CORP
                    | {
                        "apiKey": "$CORP_KEY",
                        "models": [
                            {"id": "first"},
                            {"id": "second", "api": "anthropic-messages", "baseUrl": f"{URL}/2"},
                        ],
                    }
                }
            }
        },
    ),
    SetUp(
        "pi-google",
        (*_PI, "--model", "google/gemini-2.5-pro"),
        {"GEMINI_API_KEY": OWN_KEY},
        {"home/.pi/agent/models.json": {"providers": {"google": {"baseUrl": f"{URL}/gateway/v1beta"}}}},
    ),
    SetUp(
        "pi-chatgpt",
        _PI,
        files={
            "home/.pi/agent/models.json": {"providers": {"openai-codex": {"baseUrl": f"{URL}/backend-api"}}},
            "home/.pi/agent/auth.json": {"openai-codex": _PI_LOGIN | {"accountId": "made-up-account"}},
        },
        credential=CHATGPT_TOKEN,
    ),
    GEMINI_KEY,
    SetUp(
        "gemini-dotenv",
        GEMINI.command,
        files={
            "home/.gemini/settings.json": _GEMINI_WITH_KEY,
            "home/.gemini/.env": f'# mine\r\nGEMINI_API_KEY="{OWN_KEY}"\r\nGOOGLE_GEMINI_BASE_URL={URL}/gateway\r\n',
        },
    ),
    SetUp(
        "gemini-vertex-key",
        GEMINI.command,
        {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_VERTEX_BASE_URL": f"{URL}/vertex", "GOOGLE_API_KEY": OWN_KEY},
        {"home/.gemini/settings.json": clients.GEMINI_QUIET},
    ),
]
