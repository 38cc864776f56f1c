"""The shell lines that point each agent at a shared proxy."""

import json
import shlex

from tideover.agents.claude import route as claude
from tideover.agents.codex import route as codex
from tideover.agents.opencode import route as opencode
from tideover.agents.pi import settings as pi
from tideover.agents.routing.command_line import sdk_variables
from tideover.budgets import format_instant
from tideover.lease_messages import Grant


def shell_lines(url: str, grant: Grant) -> str:
    """All of it can be pasted or sourced: what is not an ``export`` is a comment."""
    overrides = " ".join(f"-c {shlex.quote(override)}" for override in codex.overrides(url, grant.provider))
    provider = opencode.provider(url, grant, grant.provider, "MODEL", "{env:TIDEOVER_TOKEN}")
    lines = [
        f"# Lease {grant.id} for {grant.provider}, until {format_instant(grant.expires_at)}.",
        "# Its token is shown only this once.",
        *_exports({"TIDEOVER_URL": url, "TIDEOVER_TOKEN": grant.token}),
        "",
        "# With tideover on the agent's machine, that is all:",
        "#   tideover run PROMPT -m PROVIDER/MODEL",
        "#   tideover exec -- AGENT ...",
        "",
        "# Without it. The SDKs, and Claude Code unless its settings.json sets these:",
        *_exports(sdk_variables(url, grant.token)),
        *_exports(claude.STREAM_VARIABLES),
        *(_gemini_lines(url, grant.token) if grant.wire == "gemini" else []),
        "# OpenCode:",
        *_exports({"OPENCODE_CONFIG_CONTENT": json.dumps({"provider": {grant.provider: provider}})}),
        "# Codex:",
        f"#   codex {overrides}",
        "# pi, in its models.json:",
        f"#   {json.dumps({'providers': {grant.provider: pi.provider(url, grant, 'MODEL')}})}",
    ]
    return "\n".join(lines)


def _gemini_lines(url: str, token: str) -> list[str]:
    return [
        '# The Gemini SDKs, and Gemini CLI if its settings have security.auth.selectedType = "gemini-api-key":',
        *_exports({"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": token}),
    ]


def _exports(variables: dict[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
