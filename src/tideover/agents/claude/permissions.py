"""What Claude Code may do under ``run``. The user's deny and ask rules beat whatever we allow."""

import os
import shutil
import sys

from tideover.agents.claude.layers import Layers
from tideover.agents.routing.command_line import options_among
from tideover.agents.routing.json_settings import at, text_at, texts_at
from tideover.agents.routing.permissions import Permissions, Right, lifted_by, of_flags, powerless, summary
from tideover.agents.routing.router import Router
from tideover.errors import TideoverError
from tideover.process.spawn import capture
from tideover.wires.payloads import Json

_FLAGS = (
    *("--permission-mode", "--allowedTools", "--allowed-tools"),
    *("--dangerously-skip-permissions", "--permission-prompt-tool"),
)
_ASKING_MODES = ("default", "manual", "dontAsk")
_LOOSER_MODES = ("acceptEdits", "auto", "bypassPermissions")
_LIFT = lifted_by("--permission-mode acceptEdits --allowedTools Bash")


async def decide(router: Router, own: Layers) -> Permissions:
    situation, mode = router.situation, text_at(own.settings, "permissions", "defaultMode")
    sandboxed = await _has_sandbox(own)
    # Its sandbox lets commands write to these too.
    folders = {"permissions": {"additionalDirectories": list(map(str, situation.allow_write))}}
    settings: Json = folders if sandboxed and situation.allow_write else {}
    if theirs := options_among(situation.command, _FLAGS):
        return Permissions(settings=settings, summary=of_flags(theirs), own_sandbox=sandboxed)
    if mode == "plan":
        raise powerless(router.title, "its settings have defaultMode plan", _LIFT)

    asks = mode in _ASKING_MODES or own.settings.get("allowManagedPermissionRulesOnly") is True
    commands = _right(own, ["Bash"], asks=asks and not sandboxed)
    edits = _right(own, ["Edit", "Write"], asks=asks)
    if _right(own, ["Bash"], asks=False) == "allow":
        cause, fix = (
            f"its settings have {f'defaultMode {mode}' if mode else 'only managed rules'} and allow none",
            _LIFT,
        )
    else:
        cause = "Bash is among the ask or deny rules of its settings"
        fix = "Remove that rule. To run without commands, end the command with: -- --permission-mode acceptEdits"
    phrase = summary(router.title, edits=edits, commands=commands, cause=cause, fix=fix)

    # In dontAsk mode, whatever no rule allows is refused.
    tools, our_mode = "Bash,Edit,Write,NotebookEdit,Read", "dontAsk"
    if sandboxed:
        # Its sandbox holds only commands. This mode keeps its edits to the same folders.
        tools, our_mode = "Bash,Read", "acceptEdits"
        settings |= {"sandbox": {"allowUnsandboxedCommands": False}}
        phrase += " in its sandbox"
    if asks:
        arguments = ["--permission-mode", "dontAsk"]
        phrase += ", as far as your settings allow"
    else:
        refuses_root = mode == "bypassPermissions" and os.geteuid() == 0 and not own.is_on("IS_SANDBOX")
        is_kept = mode in _LOOSER_MODES and not refuses_root
        arguments = ["--allowedTools", tools, "--permission-mode", mode if is_kept else our_mode]
    return Permissions(arguments=arguments, settings=settings, summary=phrase, own_sandbox=sandboxed)


def _right(own: Layers, tools: list[str], *, asks: bool) -> Right:
    """``asks`` is set if only the user's own rules allow anything."""
    denied, asked = (
        {rule.removesuffix("(*)").removesuffix("(**)") for rule in texts_at(own.rules, kind)}
        for kind in ("deny", "ask")
    )
    if "*" in denied or denied.issuperset(tools):
        return "deny"
    allowed = {rule.partition("(")[0] for rule in texts_at(own.rules, "allow")}
    is_asked = "*" in asked or (denied | asked).issuperset(tools) or (asks and allowed.isdisjoint(tools))
    return "ask" if is_asked else "allow"


async def _has_sandbox(own: Layers) -> bool:
    """On Linux, it goes without its sandbox if a program that the sandbox needs is missing."""
    if at(own.settings, "sandbox", "enabled") is not True:
        return False
    if sys.platform == "darwin":
        return True
    bwrap, socat = (shutil.which(name, path=own.env.get("PATH")) for name in ("bwrap", "socat"))
    if not bwrap or not socat:
        return False
    tried = await capture([bwrap, "--ro-bind", "/", "/", "--unshare-net", "true"], env=own.env)
    if tried.status:
        raise TideoverError(
            f"Claude Code's sandbox cannot start here ({tried.err.decode(errors='replace').strip()}). To run under "
            """tideover's write guard instead, end the command with: -- --settings '{"sandbox":{"enabled":false}}'"""
        )
    return True
