"""pi's settings and command line, derived from the lease."""

from pathlib import Path

from tideover.agents import json_settings
from tideover.budgets import milliseconds
from tideover.records import Grant
from tideover.wires.payloads import Json

THINKING_LEVELS = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
EXTENSION = Path(__file__).with_name("extension.js")
QUIET = ["--offline", "--no-approve", "--no-extensions", "--no-skills", "--no-prompt-templates", "--no-themes"]
_APIS = {"openai-chat": "openai-completions"}


def timeouts(lease_left: float) -> Json:
    return {
        "httpIdleTimeoutMs": milliseconds(lease_left),
        "retry": {"provider": {"timeoutMs": milliseconds(lease_left)}},
    }


def for_lease(lease_left: float, *, compaction: bool) -> Json:
    """pi's own retry is off, so that one ladder and one classifier decide."""
    ours = {
        "retry": {"enabled": False, "provider": {"maxRetries": 0}},
        "compaction": {"enabled": compaction},
        "cacheWarming": "off",
    }
    return json_settings.merged(timeouts(lease_left), ours)


def base_url(url: str, api: object) -> str:
    return url if api == "anthropic-messages" else f"{url}/v1"


def provider(url: str, grant: Grant, model: str | None, *, thinks: bool = False) -> Json:
    """An entry for ``models.json``. With no ``models`` in it, a provider that pi knows keeps its catalogue."""
    entry: Json = {"baseUrl": base_url(url, grant.wire), "apiKey": "$TIDEOVER_TOKEN"}
    if not grant.finish_reason:
        entry["compat"] = {"supportsFinishReason": False}
    limits = {"contextWindow": grant.context_window} if grant.context_window else {}
    if model is None:
        return entry
    if grant.catalogued:
        return entry | ({"modelOverrides": {model: limits}} if limits else {})
    return entry | {"api": _APIS.get(grant.wire, grant.wire), "models": [{"id": model, "reasoning": thinks, **limits}]}


def arguments(grant: Grant, session: Path, thinking: str | None) -> list[str]:
    assert grant.model is not None
    chosen = ["--provider", grant.provider, "--model", grant.model, *(["--thinking", thinking] if thinking else [])]
    return ["--mode", "rpc", *QUIET, *chosen, "--session", str(session), "-e", str(EXTENSION)]
