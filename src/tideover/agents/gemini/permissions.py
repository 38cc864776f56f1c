"""What Gemini CLI may do under ``run``. The user's own policies beat its yolo mode, and one that asks refuses."""

from tideover.agents.routing.command_line import options_among
from tideover.agents.routing.json_settings import at, text_at, texts_at
from tideover.agents.routing.permissions import MAY_WORK, Permissions, Right, lifted_by, of_flags, powerless, summary
from tideover.agents.routing.router import Router
from tideover.errors import TideoverError
from tideover.wires.payloads import Json

_FLAGS = ("-y", "--yolo", "--approval-mode", "--allowed-tools")
_SHELL, _EDITORS = ["run_shell_command"], ["write_file", "replace"]
_NARROWING = ("commandPrefix", "commandRegex", "argsPattern", "mcpName", "modes", "subagent", "toolAnnotations")
_LIFT = lifted_by("--approval-mode yolo")
_WITHOUT_COMMANDS = "To run without commands, end the command with: -- --approval-mode auto_edit"


def decide(router: Router, settings: Json, policies: list[Json], *, sandboxed: bool) -> Permissions:
    """``policies`` are the rules in the user's policy files."""
    situation = router.situation
    # Its sandbox has only the folders of its workspace.
    included = [f"--include-directories={path}" for path in situation.allow_write if sandboxed and path.is_dir()]
    if theirs := options_among(situation.command, _FLAGS):
        return Permissions(arguments=included, summary=of_flags(theirs), own_sandbox=sandboxed)
    own_mode = text_at(settings, "general", "defaultApprovalMode")
    if own_mode == "plan":
        raise powerless(router.title, "its settings have defaultApprovalMode plan", _LIFT)

    for setting in ("exclude", "confirmationRequired"):
        if ignored := [name for name in texts_at(settings, "tools", setting) if "(" in name]:
            raise TideoverError(
                f"Gemini CLI would ignore {ignored[0]} in its tools.{setting}, which takes only names of tools. "
                "Write that rule with commandPrefix in a file in ~/.gemini/policies."
            )

    # --allowed-tools looks narrower than yolo, but it beats the user's deny rules, and this mode does not.
    mode, cause, fix = "yolo", f"its settings or policies limit {_SHELL[0]}", f"Change that rule. {_WITHOUT_COMMANDS}"
    if at(settings, "security", "disableYoloMode") or at(settings, "admin", "secureModeEnabled"):
        mode, cause = own_mode or "default", "its settings turn yolo mode off"
        fix = f"List the commands that it may run in tools.allowed. {_WITHOUT_COMMANDS}"
    elif own_mode == "default":
        mode, cause, fix = own_mode, "its settings have defaultApprovalMode default", _LIFT
    edits = _right(settings, policies, _EDITORS, asks=mode == "default")
    commands = _right(settings, policies, _SHELL, asks=mode != "yolo")
    phrase = summary(router.title, edits=edits, commands=commands, cause=cause, fix=fix)
    if mode != "yolo":
        phrase += ", as far as your settings allow"
    elif phrase == MAY_WORK:
        phrase = "may read, edit, run commands and use its other tools"
    return Permissions(arguments=[*included, "--approval-mode", mode], summary=phrase, own_sandbox=sandboxed)


def _right(settings: Json, policies: list[Json], tools: list[str], *, asks: bool) -> Right:
    """``asks`` is set if only the user's own rules allow these tools."""

    def named(decision: str, setting: str) -> set[str]:
        rules = [rule for rule in policies if rule.get("decision") == decision]
        whole = [rule for rule in rules if decision == "allow" or rule.keys().isdisjoint(_NARROWING)]
        names = {
            *texts_at(settings, "tools", setting),
            *(name for rule in whole for name in texts_at(rule, "toolName")),
        }
        return {*names, *(tools if "*" in names else [])}

    denied, asked = named("deny", "exclude"), named("ask_user", "confirmationRequired")
    if any(name.partition("(")[0] in tools for name in named("allow", "allowed")):
        return "allow"
    if denied.issuperset(tools):
        return "deny"
    return "ask" if asks or (denied | asked).issuperset(tools) else "allow"
