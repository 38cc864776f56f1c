"""What OpenCode may do under ``run``. Without ``--auto``, it refuses whatever it would ask about."""

from fnmatch import fnmatchcase

from tideover.agents.opencode.layers import Layers
from tideover.agents.routing.command_line import option, options_among
from tideover.agents.routing.json_settings import at, text_at
from tideover.agents.routing.permissions import Permissions, Right, lifted_by, of_flags, powerless, summary
from tideover.agents.routing.router import Router
from tideover.wires.payloads import Json, obj

_FLAGS = ("--auto", "--no-auto", "--yolo", "--dangerously-skip-permissions")
# It asks about these unless told otherwise. The write guard bounds the first, and tideover watches for loops itself.
_ASKED_BY_DEFAULT = ("external_directory", "doom_loop")


def decide(router: Router, own: Layers) -> Permissions:
    command, settings = router.situation.command, own.settings
    if theirs := options_among(command, _FLAGS):
        return Permissions(summary=of_flags(theirs))
    named = option(command, "--agent")
    agent = named or text_at(settings, "default_agent") or "build"
    if agent == "plan" and not named:
        raise powerless(router.title, "its settings have default_agent plan", lifted_by("--agent build"))
    rules = [*_rules(settings), *_rules(obj(at(settings, "agent", agent)))]
    edits, commands = _right(rules, "edit"), _right(rules, "bash")
    fix = f"{lifted_by('--auto')}, or to keep it: -- --no-auto" if commands == "ask" else "Change that setting."
    cause = f"its permission for bash is {commands}"
    phrase = summary(router.title, edits=edits, commands=commands, cause=cause, fix=fix)
    unset = [name for name in _ASKED_BY_DEFAULT if not any(fnmatchcase(name, tool) for tool, _, _ in _rules(settings))]
    return Permissions(settings={"permission": dict.fromkeys(unset, "allow")} if unset else {}, summary=phrase)


def _rules(settings: Json) -> list[tuple[str, str, object]]:
    """Each tool, pattern and action, in order. The older ``tools`` come first."""
    switches = {
        "edit" if tool in ("write", "patch") else tool: "allow" if on else "deny"
        for tool, on in obj(settings.get("tools")).items()
    }
    return [
        (tool, pattern, action)
        for tool, entry in (switches | _table(settings.get("permission"))).items()
        for pattern, action in _table(entry).items()
    ]


def _table(entry: object) -> Json:
    return {"*": entry} if isinstance(entry, str) else obj(entry)


def _right(rules: list[tuple[str, str, object]], name: str) -> Right:
    """The last rule that matches wins."""
    for tool, pattern, action in reversed(rules):
        if fnmatchcase(name, tool) and (pattern == "*" or action == "allow"):
            return "allow" if action == "allow" else "ask" if action == "ask" else "deny"
    return "allow"
