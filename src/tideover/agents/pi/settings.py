"""pi's settings files, and the entries in them that send its calls to the proxy."""

import os
import re
from pathlib import Path

from tideover.agents.pi import catalogue
from tideover.agents.routing import folders
from tideover.budgets import milliseconds
from tideover.lease_messages import Grant
from tideover.wires.payloads import Json

THINKING_LEVELS = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
QUIET = ["--offline", "--no-approve", "--no-extensions", "--no-skills", "--no-prompt-templates", "--no-themes"]
_APIS = {"openai-chat": "openai-completions", "gemini": "google-generative-ai"}
_PATHS = {"anthropic-messages": "", "gemini": "/v1beta", "google-generative-ai": "/v1beta"}
_RESOURCES = ("packages", "extensions", "skills", "prompts", "themes")


def with_full_paths(settings: Json, folder: Path) -> Json:
    """For a copy of the settings in another folder. ``pi install`` writes a package's path from ``folder``."""

    def full(entry: object) -> object:
        if isinstance(entry, dict) and "source" in entry:
            return entry | {"source": full(entry["source"])}
        outside = isinstance(entry, str) and re.fullmatch(r"([!+-]?)((?:\./)?\.\.(?:/.*)?)", entry)
        return outside[1] + os.path.normpath(folder / outside[2]) if outside else entry

    listed = [name for name in _RESOURCES if isinstance(settings.get(name), list)]
    return settings | {name: list(map(full, settings[name])) for name in listed}


def saved_trust(decisions: Json, directory: Path) -> bool | None:
    """What ``trust.json`` says of the nearest folder. A worktree stands for the checkout that it was made from."""
    places = [directory.resolve(), folders.in_main_checkout(directory).resolve()]
    nearest = (decisions.get(str(folder)) for folder in [*places, *places[1].parents, *places[0].parents])
    return next((decision for decision in nearest if isinstance(decision, bool)), None)


def timeouts(lease_left: float) -> Json:
    return {
        "httpIdleTimeoutMs": milliseconds(lease_left),
        "retry": {"provider": {"timeoutMs": milliseconds(lease_left)}},
    }


def base_url(url: str, api: object) -> str:
    """``api`` is pi's name for a wire, or ours."""
    return url + _PATHS.get(str(api), "/v1")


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
    api = _APIS.get(grant.wire, grant.wire)
    known = catalogue.description(grant.provider, model, api)
    if "compat" in known:
        known["compat"] |= entry.get("compat", {})
    return entry | {"api": api, "models": [{"id": model, "reasoning": thinks, **known, **limits}]}
