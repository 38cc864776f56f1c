"""What Gemini CLI may do under ``run``."""

from tideover.agents.routing.command_line import options_among
from tideover.agents.routing.permissions import Permissions, of_flags
from tideover.agents.routing.router import Router


async def decide(router: Router) -> Permissions:
    if theirs := options_among(router.situation.command, ("-y", "--yolo", "--approval-mode", "--allowed-tools")):
        return Permissions(summary=of_flags(theirs))
    # --allowed-tools looks narrower, but it beats the user's deny rules, and this mode does not.
    return Permissions(
        arguments=["--approval-mode", "yolo"], summary="may read, edit, run commands and use its other tools"
    )
