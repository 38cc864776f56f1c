"""Which routes a command gets. No agent is started."""

import base64
import json
import os
import plistlib

import pytest
from yarl import URL

from tests.support import setups
from tideover.errors import TideoverError
from tideover.providers import network, sigv4

CLAUDE, CODEX, GEMINI = ["claude", "-p"], ["codex", "exec"], ["gemini", "-p", "task"]
OPENCODE = ["opencode", "run"]
KEY = "sk-ant-made-up-0123456789"
ANTHROPIC, OPENAI = {"ANTHROPIC_API_KEY": KEY}, {"OPENAI_API_KEY": "sk-proj-made-up-0123456789"}
GATEWAY = {"ANTHROPIC_BASE_URL": "https://gw.example/team"}
LOGIN = {"home/.claude/.credentials.json": {"claudeAiOauth": {"accessToken": "sk-ant-oat01-x"}}}
CHATGPT = {"home/.codex/auth.json": setups.codex_login(setups.CHATGPT_TOKEN)}
BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1"}
LAB = {"providers": {"lab": {"base_url": "https://lab.example/v1", "wire": "anthropic-messages"}}}
OPENCODE_AUTH = "home/.local/share/opencode/auth.json"
CODEX_GATEWAY = 'openai_base_url = "https://gw.example/v1"'
OPENCODE_GATEWAY = {"model": "anthropic/x", "provider": {"anthropic": {"options": {"baseURL": "{env:GATEWAY}"}}}}
GOOGLE_LOGIN = {"security": {"auth": {"selectedType": "oauth-personal"}}}
NO_TLS_CHECK = {"NODE_TLS_REJECT_UNAUTHORIZED": "0"}


def routes(plan):
    return ", ".join(f"{route.name} {route.host} {route.mode}" for route in plan.routes)


@pytest.mark.parametrize(
    ("command", "env", "files", "expected"),
    [
        (CLAUDE, ANTHROPIC, {}, "anthropic api.anthropic.com kept"),
        (CLAUDE, ANTHROPIC, LOGIN, "anthropic api.anthropic.com kept"),
        (
            CLAUDE,
            ANTHROPIC | {"ANTHROPIC_BASE_URL": "https://api.anthropic.com/"},
            {},
            "anthropic api.anthropic.com kept",
        ),
        (CLAUDE, ANTHROPIC | GATEWAY, {}, "anthropic gw.example relayed"),
        (CLAUDE, ANTHROPIC, {"home/.claude.json": {"env": GATEWAY}}, "anthropic gw.example relayed"),
        (CLAUDE, ANTHROPIC, {"home/.claude/.config.json": {"env": GATEWAY}}, "anthropic gw.example relayed"),
        (CLAUDE, {}, {"home/.claude/settings.json": {"env": ANTHROPIC}}, "anthropic api.anthropic.com relayed"),
        (
            CLAUDE,
            ANTHROPIC,
            {"home/.claude/settings.json": {"apiKeyHelper": "x"}},
            "anthropic api.anthropic.com relayed",
        ),
        (
            [*CLAUDE, "--setting-sources", "user"],
            ANTHROPIC,
            {"work/.claude/settings.json": {"env": GATEWAY}},
            "anthropic api.anthropic.com kept",
        ),
        (CLAUDE, {}, LOGIN, "anthropic api.anthropic.com direct"),
        (CLAUDE, GATEWAY, LOGIN, "anthropic gw.example direct"),
        (CLAUDE, {"CLAUDE_CODE_OAUTH_TOKEN": "x"}, {}, "anthropic api.anthropic.com direct"),
        (CLAUDE, {"ANTHROPIC_AUTH_TOKEN": "sk-ant-oat01-x"}, {}, "anthropic api.anthropic.com direct"),
        (["claude"], ANTHROPIC, LOGIN, "anthropic api.anthropic.com direct"),
        (
            ["claude"],
            ANTHROPIC,
            LOGIN | {"home/.claude.json": {"customApiKeyResponses": {"approved": [KEY[-20:]]}}},
            "anthropic api.anthropic.com kept",
        ),
        (CLAUDE, ANTHROPIC, {"managed/managed-settings.json": {"env": GATEWAY}}, "anthropic gw.example direct"),
        (CLAUDE, ANTHROPIC | GATEWAY | {"CLAUDE_CODE_CLIENT_CERT": "c.pem"}, {}, "anthropic gw.example direct"),
        (CLAUDE, ANTHROPIC | {"ANTHROPIC_BASE_URL": "https://me:secret@gw.example"}, {}, "anthropic gw.example direct"),
        (CLAUDE, ANTHROPIC | {"CLAUDE_CODE_USE_BEDROCK": "0"}, {}, "anthropic api.anthropic.com kept"),
        (CLAUDE, ANTHROPIC | BEDROCK, {}, "bedrock bedrock-runtime.us-east-1.amazonaws.com relayed"),
        (
            CLAUDE,
            BEDROCK | {"AWS_PROFILE": "work"},
            {"home/.aws/config": "[default]\r\nregion = us-west-2\r\n[profile work]\r\nregion = eu-west-1\r\n"},
            "bedrock bedrock-runtime.eu-west-1.amazonaws.com relayed",
        ),
        (CLAUDE, BEDROCK | {"AWS_USE_FIPS_ENDPOINT": "true"}, {}, "bedrock  direct"),
        (CLAUDE, {"CLAUDE_CODE_USE_MANTLE": "1"}, {}, "mantle bedrock-mantle.us-east-1.api.aws relayed"),
        (
            CLAUDE,
            {"CLAUDE_CODE_USE_ANTHROPIC_AWS": "1", "AWS_REGION": "us-west-2"},
            {},
            "anthropic-aws aws-external-anthropic.us-west-2.api.aws relayed",
        ),
        (CLAUDE, {"CLAUDE_CODE_USE_VERTEX": "1"}, {}, "vertex us-east5-aiplatform.googleapis.com relayed"),
        (
            CLAUDE,
            {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "global", "VERTEX_REGION_CLAUDE_HAIKU_4_5": "us-east5"},
            {},
            "vertex aiplatform.googleapis.com direct",
        ),
        (
            CLAUDE,
            {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "ours"},
            {},
            "foundry ours.services.ai.azure.com relayed",
        ),
        (["claude"], ANTHROPIC, {"work/.claude/settings.json": {"env": GATEWAY}}, "anthropic gw.example direct"),
        (
            ["gemini"],
            {"GEMINI_API_KEY": KEY},
            {"work/.env": "GOOGLE_GEMINI_BASE_URL=https://gw.example"},
            "google  direct",
        ),
        (CODEX, OPENAI, {}, "openai api.openai.com kept"),
        (CODEX, OPENAI, CHATGPT, "chatgpt chatgpt.com relayed"),
        (CODEX, {"CODEX_API_KEY": KEY}, CHATGPT, "openai api.openai.com relayed"),
        (["codex", "-m", "exec"], {"CODEX_API_KEY": KEY}, CHATGPT, "chatgpt chatgpt.com relayed"),
        (
            CODEX,
            {},
            {"home/.codex/auth.json": setups.codex_login(setups.chatgpt_token("enterprise"))},
            "chatgpt chatgpt.com direct",
        ),
        (
            CODEX,
            OPENAI,
            {"work/.codex/config.toml": 'openai_base_url = "https://x.example"'},
            "openai api.openai.com kept",
        ),
        (
            CODEX,
            OPENAI,
            {"managed/managed_config.toml": 'openai_base_url = "https://gw.example"'},
            "openai gw.example direct",
        ),
        ([*CODEX, "--oss", "--local-provider", "ollama"], OPENAI, {}, "ollama  direct"),
        (GEMINI, {"GEMINI_API_KEY": KEY}, {}, "google generativelanguage.googleapis.com kept"),
        (GEMINI, {}, {"work/.env": f"export GEMINI_API_KEY={KEY}"}, "google generativelanguage.googleapis.com relayed"),
        (
            GEMINI,
            {"GEMINI_API_KEY": KEY},
            {"home/.gemini/settings.json": '{"security": {"auth": {"selectedType": "oauth-personal"}}} // mine'},
            "google cloudcode-pa.googleapis.com direct",
        ),
        ([*OPENCODE, "-m", "anthropic/x"], ANTHROPIC | OPENAI, {}, "anthropic api.anthropic.com kept"),
        ([*OPENCODE, "-m", "google/x"], {"GEMINI_API_KEY": KEY}, {}, "google generativelanguage.googleapis.com kept"),
        ([*OPENCODE, "-m", "ollama/x"], {}, {}, "ollama 127.0.0.1:11434 kept"),
        (
            [*OPENCODE, "-m", "anthropic/x"],
            ANTHROPIC,
            {OPENCODE_AUTH: {"anthropic": {"type": "api", "key": "stored"}}},
            "anthropic api.anthropic.com relayed",
        ),
        (
            OPENCODE,
            ANTHROPIC | OPENAI,
            {
                "home/.config/opencode/opencode.jsonc": '{"model": "anthropic/x", /* mine */}',
                "work/.opencode/agents/review.md": "---\r\ndescription: d\r\nmodel: openai/gpt\r\n---\r\nReview.",
            },
            "anthropic api.anthropic.com kept, openai api.openai.com kept",
        ),
        (
            OPENCODE,
            {},
            {
                "home/.local/state/opencode/model.json": {"recent": [{"providerID": "openai", "modelID": "gpt"}]},
                OPENCODE_AUTH: {"openai": {"type": "oauth", "access": setups.CHATGPT_TOKEN}},
            },
            "chatgpt chatgpt.com relayed",
        ),
        (
            [*OPENCODE, "-m", "openai/x"],
            {},
            {
                OPENCODE_AUTH: {
                    "openai": {"type": "oauth", "access": setups.chatgpt_token(chatgpt_compute_residency="eu")}
                }
            },
            "chatgpt chatgpt.com direct",
        ),
        (
            [*OPENCODE, "-m", "github-copilot/x"],
            {},
            {OPENCODE_AUTH: {"github-copilot": {"type": "oauth"}}},
            "github-copilot  direct",
        ),
        (
            [*OPENCODE, "-m", "azure/x"],
            {},
            {"work/opencode.json": {"provider": {"azure": {"npm": "@ai-sdk/azure", "api": "https://ours.example"}}}},
            "azure ours.example direct",
        ),
        (GEMINI, {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_CLOUD_LOCATION": "us"}, {}, "vertex  direct"),
        ([*GEMINI, "--sandbox"], {"GEMINI_API_KEY": KEY}, {}, "google generativelanguage.googleapis.com direct"),
        (
            GEMINI,
            {"GEMINI_API_KEY": KEY, "GEMINI_SANDBOX": "docker"},
            {},
            "google generativelanguage.googleapis.com direct",
        ),
        (
            [*GEMINI, "-s"],
            {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_API_KEY": KEY},
            {},
            "vertex aiplatform.googleapis.com direct",
        ),
        (OPENCODE, {}, {}, "opencode  direct"),
        (["pi", "-p", "--model", "anthropic/x"], ANTHROPIC, {}, "anthropic api.anthropic.com kept"),
        (
            ["pi", "-p", "--model", "anthropic/x"],
            ANTHROPIC,
            {"home/.pi/agent/auth.json": {"anthropic": {"type": "oauth"}}},
            "anthropic  direct",
        ),
        (CLAUDE, ANTHROPIC, {"home/.claude/settings.json": '{"theme": "dark",}'}, "anthropic api.anthropic.com kept"),
        (CLAUDE, ANTHROPIC | GATEWAY | NO_TLS_CHECK, {}, "anthropic gw.example direct"),
        (CODEX, NO_TLS_CHECK, {"home/.codex/config.toml": CODEX_GATEWAY}, "openai gw.example relayed"),
        (
            CODEX,
            OPENAI,
            {"home/.codex/config.toml": f"{CODEX_GATEWAY}\nx = {{\ny = 1,\n}}"},
            "openai gw.example relayed",
        ),
        ([*CODEX, "-pwork"], OPENAI, {"home/.codex/work.config.toml": CODEX_GATEWAY}, "openai gw.example relayed"),
        ([*CODEX, "-copenai_base_url=https://gw.example"], OPENAI, {}, "openai gw.example relayed"),
        (CODEX, OPENAI | {"OPENAI_BASE_URL": "https://gw.example/v1"}, {}, "openai api.openai.com direct"),
        (OPENCODE, ANTHROPIC, {"work/opencode.json": OPENCODE_GATEWAY}, "anthropic  direct"),
        (
            OPENCODE,
            ANTHROPIC | {"GATEWAY": "https://gw.example", "OPENCODE_DISABLE_PROJECT_CONFIG": "false"},
            {"work/opencode.json": OPENCODE_GATEWAY, "home/.local/state/opencode/model.json": '{"recent": [{"pro'},
            "anthropic gw.example relayed",
        ),
        (
            GEMINI,
            {"GEMINI_API_KEY": KEY},
            {"work/.env/bin/python": "", "home/.env": "GOOGLE_GEMINI_BASE_URL=https://gw.example"},
            "google generativelanguage.googleapis.com kept",
        ),
        (
            GEMINI,
            {"GEMINI_API_KEY": KEY},
            {"home/.env": 'GOOGLE_GEMINI_BASE_URL: `https://gw.example`\nNOTE="a\nGOOGLE_GEMINI_BASE_URL=b"'},
            "google gw.example relayed",
        ),
        (["make"], {}, {}, ""),
        (
            ["make"],
            OPENAI | {"OPENAI_BASE_URL": "https://api.openai.com/v1"},
            {"work/Makefile": "export OPENAI_BASE_URL = https://gw.example"},
            "openai api.openai.com relayed",
        ),
        (["make"], ANTHROPIC | OPENAI, {}, "anthropic api.anthropic.com kept, openai api.openai.com kept"),
        (["make"], OPENAI | {"OPENAI_API_BASE": "https://gw.example/v1"}, {}, "openai gw.example relayed"),
        (["make"], {"GOOGLE_API_KEY": "AIza-made-up"}, {}, "google generativelanguage.googleapis.com relayed"),
        (["make"], {"ANTHROPIC_AUTH_TOKEN": "sk-ant-oat01-x"}, {}, "anthropic api.anthropic.com direct"),
    ],
)
async def test_a_command_is_routed_to_where_it_would_call_alone(plan, command, env, files, expected):
    planned = await plan(command, env, files)
    assert (routes(planned), planned.warnings) == (expected, [])
    main = next(iter(planned.destinations), None)
    assert all(route.host in planned.line for route in planned.routes) or main.anonymous
    assert main is None or main.account or main.anonymous or f"({main.mode}: " in planned.line
    assert "secret" not in planned.line


@pytest.mark.parametrize(
    ("files", "host"),
    [
        ({"work/.git": "gitdir: ../main/.git/worktrees/w\n", "main/.git/worktrees/w/commondir": "../..\n"}, "main"),
        ({"work/.git": "gitdir: ../main/.git/modules/w\n", "main/.git/modules/w/HEAD": ""}, "work"),
    ],
    ids=["worktree", "submodule"],
)
async def test_claude_codes_local_settings_are_those_of_the_main_checkout(plan, files, host):
    local = {
        f"{folder}/.claude/settings.local.json": {"env": {"ANTHROPIC_BASE_URL": f"https://{folder}.example"}}
        for folder in ("main", "work")
    }
    assert routes(await plan(CLAUDE, ANTHROPIC, files | local)) == f"anthropic {host}.example relayed"


async def test_claude_code_takes_no_local_settings_from_a_repository_that_is_home_or_another_users(
    plan, tmp_path, monkeypatch
):
    files = {"work/.claude/settings.local.json": {"env": GATEWAY}}
    assert "gw.example" in routes(await plan(CLAUDE, ANTHROPIC, files, inside="work/sub"))
    at_home = await plan(CLAUDE, ANTHROPIC | {"HOME": str(tmp_path / "work")}, inside="work/sub")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    anothers = await plan(CLAUDE, ANTHROPIC, inside="work/sub")
    assert routes(at_home) == routes(anothers) == "anthropic api.anthropic.com kept"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"// ours\n{json.dumps({'env': GATEWAY})}".encode(), "is not strict JSON at line 1"),
        (b'{\n"apiKeyHelper": "x",}', "is not strict JSON at line 2"),
        (json.dumps({"env": GATEWAY}).encode("utf-16"), "is not UTF-8"),
    ],
)
async def test_a_gateway_in_a_file_that_is_saved_wrongly_is_neither_used_nor_passed_by(plan, content, words):
    with pytest.raises(TideoverError, match=f"settings.json {words}"):
        await plan(CLAUDE, ANTHROPIC, {"home/.claude/settings.json": content})
    with pytest.raises(TideoverError, match=f"mine.json {words}"):
        await plan([*CLAUDE, "--setting-sources=", "--settings", "mine.json"], ANTHROPIC, {"work/mine.json": content})


@pytest.mark.parametrize(
    ("rules", "mode"),
    [
        ({}, "kept"),
        ({"": "TRUST_FOLDER"}, "direct"),
        ({"beside": "TRUST_PARENT"}, "direct"),
        ({"": "TRUST_FOLDER", "work": "DO_NOT_TRUST"}, "kept"),
    ],
)
async def test_a_folders_gemini_settings_count_only_if_it_is_trusted(plan, tmp_path, rules, mode):
    trust = {str(tmp_path / folder): rule for folder, rule in rules.items()}
    files = {"work/.gemini/settings.json": GOOGLE_LOGIN, "home/.gemini/trustedFolders.json": trust}
    assert (await plan([*GEMINI, "--skip-trust"], {"GEMINI_API_KEY": KEY}, files)).routes[0].mode == mode


@pytest.mark.parametrize(
    ("command", "env", "files"),
    [
        (CLAUDE, ANTHROPIC | {"HTTP_PROXY": "http://hop.example"}, {}),
        (GEMINI, {"GEMINI_API_KEY": KEY}, {"home/.gemini/.env": "HTTPS_PROXY=http://hop.example"}),
        (
            ["pi", "-p", "--model", "corp/m"],
            {},
            {
                "home/.pi/agent/settings.json": {"httpProxy": "http://hop.example"},
                "home/.pi/agent/models.json": {"providers": {"corp": {"baseUrl": "https://gw.example"}}},
            },
        ),
    ],
)
async def test_a_route_goes_through_the_forward_proxy_that_the_agent_would_use(plan, command, env, files):
    [endpoint] = (await plan(command, env, files)).destinations
    path = network.path_to(URL(endpoint.request.base_url), endpoint.request.network)
    assert (endpoint.mode, path.forward_proxy.host) == ("relayed", "hop.example")


@pytest.mark.parametrize(
    ("command", "path", "content"),
    [
        (CLAUDE, ".claude/settings.json", {"env": GATEWAY}),
        (GEMINI, ".env", "GOOGLE_GEMINI_BASE_URL=https://gw.example"),
        (OPENCODE, "opencode.json", OPENCODE_GATEWAY),
    ],
)
async def test_a_worktree_that_lacks_the_folders_gateway_does_not_send_its_key_to_the_vendor(
    plan, tmp_path, command, path, content
):
    gemini = {"GEMINI_API_KEY": KEY, "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    env, origin = ANTHROPIC | gemini | {"GATEWAY": "https://gw.example"}, tmp_path / "own"
    with pytest.raises(TideoverError, match=r"would not call gw\.example in the worktree"):
        await plan(command, env, {f"own/{path}": content, f"bin/{command[0]}": ""}, origin=origin)
    (tmp_path / "bin" / command[0]).chmod(0o755)
    [warning] = (await plan(["make"], env | {"PATH": str(tmp_path / "bin")}, origin=origin)).warnings
    assert "would not call gw.example" in warning
    assert "gw.example relayed" in routes(await plan(command, env, {f"work/{path}": content}, origin=origin))


async def test_without_the_aws_extra_signed_calls_go_direct_and_the_line_names_the_extra(plan, monkeypatch):
    monkeypatch.setattr(sigv4, "available", lambda: False)
    signed, bearer = await plan(CLAUDE, BEDROCK), await plan(CLAUDE, BEDROCK | {"AWS_BEARER_TOKEN_BEDROCK": KEY})
    assert (signed.direct, "install -f '.[aws]'" in signed.line, bearer.direct) == (True, True, False)
    with pytest.raises(TideoverError, match="a cap cannot be enforced"):
        signed.refuse_caps()


@pytest.mark.parametrize(
    ("command", "path"),
    [
        (CLAUDE, "home/.claude/settings.json"),
        (CLAUDE, "work/.claude/settings.local.json"),
        (CODEX, "home/.codex/config.toml"),
        (CODEX, "home/.codex/auth.json"),
        (OPENCODE, "work/opencode.jsonc"),
        (OPENCODE, OPENCODE_AUTH),
        (GEMINI, "home/.gemini/settings.json"),
        (["pi", "-p"], "home/.pi/agent/models.json"),
    ],
)
@pytest.mark.parametrize("kind", ["torn", "folder"])
async def test_a_file_that_cannot_be_read_is_named_and_no_vendor_is_guessed(plan, command, path, kind):
    files = {path: f'{{"key": "{KEY}", "env": {{'} if kind == "torn" else {f"{path}/inside": ""}
    with pytest.raises(TideoverError, match=path) as raised:
        await plan(command, ANTHROPIC | OPENAI, files)
    assert KEY not in str(raised.value)
    chosen = await plan(command, ANTHROPIC, files, LAB, provider="lab")
    assert (chosen.provider, [path in warning for warning in chosen.warnings]) == ("lab", [True])


@pytest.mark.parametrize(
    ("command", "configured", "provider"),
    [
        (["claude"], None, "anthropic"),
        (["/opt/bin/codex"], None, "openai"),
        (["claude"], "openai/gpt", "anthropic"),
        (["claude"], "openrouter/x", "openrouter"),
        (["opencode", "run", "-m", "openai/gpt"], "ollama/x", "openai"),
        (["pi", "--provider", "openrouter", "--model", "anthropic/x"], None, "openrouter"),
        (["pi"], None, "ollama"),
        (["opencode"], None, "openrouter"),
        (["python"], "ollama/x", "ollama"),
    ],
)
@pytest.mark.parametrize("shared_proxy", [False, True])
async def test_which_provider_a_command_gets(plan, command, configured, provider, shared_proxy):
    env = ANTHROPIC | OPENAI | {"OPENROUTER_API_KEY": KEY, "OPENCODE_CONFIG_CONTENT": '{"model": "openrouter/x"}'}
    files = {"home/.pi/agent/settings.json": {"defaultProvider": "ollama"}}
    assert (await plan(command, env, files, {"model": configured}, shared_proxy=shared_proxy)).provider == provider


@pytest.mark.parametrize(
    ("settings", "options", "fix"),
    [
        (LAB, {"provider": "lab"}, "leave out --provider"),
        (LAB | {"model": "lab/m"}, {}, "give --provider own"),
        ({}, {"shared_proxy": True}, "leave out --proxy"),
    ],
)
async def test_a_chosen_provider_that_displaces_the_agents_own_routing_is_warned_of(plan, settings, options, fix):
    [warning] = (await plan(CLAUDE, ANTHROPIC | GATEWAY, {}, settings, **options)).warnings
    assert ("gw.example" in warning, fix in warning) == (True, True)
    assert (await plan(CLAUDE, ANTHROPIC, {}, settings, **options)).warnings == []
    assert len((await plan(CLAUDE, {}, LOGIN, settings, **options)).warnings) == 1


async def test_the_config_files_model_can_be_set_aside(plan):
    planned = await plan(CLAUDE, ANTHROPIC | GATEWAY, {}, LAB | {"model": "lab/m"}, provider="own")
    assert (routes(planned), planned.warnings) == ("anthropic gw.example relayed", [])


async def test_a_default_model_at_the_vendor_neither_takes_a_gateways_key_there_nor_blocks_a_login(plan):
    settings = {"model": "anthropic/x"}
    assert routes(await plan(CLAUDE, ANTHROPIC | GATEWAY, {}, settings)) == "anthropic gw.example relayed"
    assert routes(await plan(CLAUDE, {}, LOGIN, settings)) == "anthropic api.anthropic.com direct"


@pytest.mark.parametrize(
    ("model", "expected", "lease_model"),
    [
        (None, "lab lab.example kept", "default"),
        ("lab/m", "lab lab.example kept", "m"),
        ("sonnet", "anthropic gw.example relayed", None),
        ("anthropic/sonnet", "anthropic gw.example relayed", None),
        ("openrouter/anthropic/x", "openrouter openrouter.ai kept", "anthropic/x"),
    ],
)
async def test_under_run_a_model_chooses_a_provider_only_if_it_names_one(plan, model, expected, lease_model):
    settings = LAB | {"model": "lab/default"}
    planned = await plan(["claude"], ANTHROPIC | GATEWAY, {}, settings, agent="claude", model=model, driven=True)
    assert (routes(planned), planned.model) == (expected, lease_model)


@pytest.mark.parametrize(
    ("command", "env", "files", "reason"),
    [
        (["./go.sh"], ANTHROPIC, {"work/go.sh": "curl ${ANTHROPIC_BASE_URL:-https://gw.example}"}, "./go.sh mentions"),
        (["sh", "-c", "cd . && python 'my.py'"], OPENAI, {"work/my.py": "OPENAI_API_BASE"}, "my.py mentions"),
        (["sh", "-c", "export OPENAI_BASE_URL=https://gw.example; x"], OPENAI, {}, "the command mentions"),
        (["python"], OPENAI, {"work/.env": "\ufeffOPENAI_BASE_URL=https://gw.example\r\n"}, ".env mentions"),
        (["python"], OPENAI, {".env": "OPENAI_BASE_URL=https://gw.example"}, ".env mentions"),
        (["make"], OPENAI, {"work/Makefile": "OPENAI_BASE_URL ?= https://gw.example"}, "Makefile mentions"),
        (["make"], {"OPENAI_API_KEY": "sk-0123456789abcdef"}, {}, "OPENAI_API_KEY does not look like"),
        (["make", "~nobody-here", "x" * 300], {"ANTHROPIC_AUTH_TOKEN": "gw-key"}, {}, "AUTH_TOKEN does not look like"),
    ],
)
async def test_a_key_that_may_be_a_gateways_is_not_taken_to_the_vendor(plan, command, env, files, reason):
    planned = await plan(command, env, files)
    assert ([route.mode for route in planned.routes], reason in planned.line) == (["direct"], True)


@pytest.mark.parametrize("name", ["./pi.py", "./claude.sh", "codex.js"])
async def test_a_script_that_is_named_after_an_agent_is_an_ordinary_command(plan, name):
    assert (await plan([name])).agent is None


@pytest.mark.parametrize(
    ("env", "own", "mode"),
    [
        ({}, {"AWS_SHARED_CREDENTIALS_FILE": "/team"}, "direct"),
        ({}, {"AWS_CONFIG_FILE": "/team", "AWS_PROFILE": "team"}, "direct"),
        ({}, {"AWS_ROLE_ARN": "arn", "AWS_WEB_IDENTITY_TOKEN_FILE": "/team"}, "direct"),
        ({"AWS_PROFILE": "mine"}, {"AWS_PROFILE": ""}, "direct"),
        ({"AWS_SHARED_CREDENTIALS_FILE": "/mine"}, {"AWS_PROFILE": "team", "AWS_REGION": "eu-west-1"}, "relayed"),
        ({}, {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}, "relayed"),
    ],
)
async def test_the_proxy_signs_only_as_claude_code_itself_would(plan, env, own, mode):
    assert (await plan(CLAUDE, BEDROCK | env, {"home/.claude/settings.json": {"env": own}})).routes[0].mode == mode


@pytest.mark.parametrize("form", [plistlib.FMT_XML, plistlib.FMT_BINARY])
@pytest.mark.parametrize(
    ("command", "domain", "settings"),
    [
        (CLAUDE, "com.anthropic.claudecode", {"env": GATEWAY}),
        (CODEX, "com.openai.codex", {"config_toml_base64": base64.b64encode(CODEX_GATEWAY.encode()).decode()}),
        (OPENCODE, "ai.opencode.managed", OPENCODE_GATEWAY),
    ],
)
async def test_a_gateway_in_a_macos_profile_is_not_sent_our_token(plan, command, domain, settings, form):
    env, path = ANTHROPIC | OPENAI | {"GATEWAY": "https://gw.example"}, f"preferences/{domain}.plist"
    assert routes(await plan(command, env, {path: plistlib.dumps(settings, fmt=form)})).endswith("gw.example direct")
    with pytest.raises(TideoverError, match=domain):
        await plan(command, env, {path: plistlib.dumps(settings, fmt=form)[:-20]})


@pytest.mark.parametrize(
    ("command", "path", "content"),
    [
        (CLAUDE, ".claude/settings.json", {"permissions": {"deny": ["Bash(git push *)"]}}),
        (OPENCODE, "opencode.json", {"permission": {"bash": {"git push *": "deny"}}}),
        (GEMINI, ".gemini/settings.json", {"tools": {"exclude": ["run_shell_command(git push)"]}}),
        (CODEX, ".codex/rules/own.rules", 'prefix_rule(pattern=["git push"], decision="forbidden")'),
    ],
)
async def test_a_worktree_that_lacks_one_of_the_folders_rules_is_refused(plan, tmp_path, command, path, content):
    with pytest.raises(TideoverError, match=r"would not have the rule `.*git push"):
        await plan(command, {}, {f"own/{path}": content}, origin=tmp_path / "own")
    assert (await plan(command, {}, {f"work/{path}": content}, origin=tmp_path / "own")).warnings == []


async def test_our_own_setting_does_not_make_gemini_cli_accept_an_untrusted_folders_address(plan):
    files = {"work/.gemini/.env": "GOOGLE_GEMINI_BASE_URL=https://other.example"}
    with pytest.raises(TideoverError, match="sets GOOGLE_GEMINI_BASE_URL, and you have not told Gemini CLI to trust"):
        await plan([*GEMINI, "--skip-trust"], {"GEMINI_API_KEY": KEY}, files)


async def test_a_subscriber_is_told_who_pays_and_that_only_another_agent_can_take_over(plan):
    planned = await plan(CLAUDE, {}, LOGIN)
    assert planned.line == "Claude Code uses your Claude subscription, and calls api.anthropic.com itself."
    with pytest.raises(TideoverError, match="--fallback-agent"):
        planned.refuse_fallbacks()
    (await plan(CLAUDE, ANTHROPIC)).refuse_fallbacks()


@pytest.mark.parametrize(
    ("command", "files", "variable"),
    [
        (CODEX, {}, "OPENAI_API_KEY"),
        (CODEX, {"home/.codex/config.toml": setups.codex_provider()}, "CORP_KEY"),
        (GEMINI, {}, "GEMINI_API_KEY"),
        ([*OPENCODE, "-m", "anthropic/x"], {}, "ANTHROPIC_API_KEY"),
        (
            [*OPENCODE, "-m", "openai/x"],
            {"work/opencode.json": {"provider": {"openai": {"options": {"apiKey": "{env:CORP_KEY}"}}}}},
            "CORP_KEY",
        ),
    ],
)
async def test_an_agent_without_its_key_names_the_variable(plan, command, files, variable):
    with pytest.raises(TideoverError, match=f"set {variable}"):
        await (await plan(command, {}, files)).ready()
    await (await plan(command, {variable: KEY}, files)).ready()


@pytest.mark.parametrize(
    ("command", "env", "files"),
    [
        (GEMINI, {"CLOUD_SHELL": "true"}, {}),
        (GEMINI, {"GOOGLE_GEMINI_BASE_URL": "https://gw.example"}, {"home/.gemini/gemini-credentials.json": ""}),
        (CODEX, {}, {"home/.codex/config.toml": CODEX_GATEWAY}),
        ([*CODEX, "--oss"], {}, {}),
        (CLAUDE, BEDROCK, {}),
        (OPENCODE, {}, {}),
    ],
)
async def test_a_set_up_that_could_work_without_a_key_in_sight_is_not_refused(plan, command, env, files):
    assert await (await plan(command, env, files)).ready() is None


async def test_the_credentials_in_variables_and_settings_are_known_and_other_values_are_not(plan, tmp_path):
    headers = "X-Team: the-blue-team-0123\nAuthorization: Bearer in-a-header-0123"
    own = {"env": {"ANTHROPIC_AUTH_TOKEN": "in-settings-0123", "ANTHROPIC_CUSTOM_HEADERS": headers}}
    env = {
        "GH_TOKEN": "in-a-variable-0123",
        "LM_API_KEY": "lm-studio",
        "SSH_KEY": str(tmp_path),
        "MAX_TOKENS": "1" * 12,
    }
    planned = await plan(CLAUDE, env, {"home/.claude/settings.json": own})
    assert set(planned.secrets) == {"in-a-header-0123", "in-settings-0123", "in-a-variable-0123"}
    codex = await plan(CODEX, {"CORP_KEY": KEY}, CHATGPT | {"home/.codex/config.toml": setups.codex_provider("corp")})
    assert set(codex.secrets) == {KEY, setups.CHATGPT_TOKEN}
