"""What Codex may do under ``run``."""

from tideover.agents.routing.command_line import options_among, take_option
from tideover.agents.routing.permissions import MAY_WORK, Permissions, of_flags
from tideover.agents.routing.router import Router
from tideover.wires.payloads import Json

_FLAGS = ("-s", "--sandbox", "--approve-for-me", "--dangerously-bypass-approvals-and-sandbox", "--yolo", "--full-auto")


async def decide(router: Router, settings: Json) -> Permissions:
    command = router.situation.command
    overrides = take_option(command, "-c", "--config")[0]
    if theirs := options_among([*command, *overrides], (*_FLAGS, "sandbox_mode", "default_permissions")):
        return Permissions(summary=of_flags(theirs), own_sandbox=True)
    mode = [] if settings.get("default_permissions") else ["-c", 'sandbox_mode="workspace-write"']
    return Permissions(
        arguments=[*mode, "-c", 'approval_policy="never"'], summary=f"{MAY_WORK} in its sandbox", own_sandbox=True
    )
