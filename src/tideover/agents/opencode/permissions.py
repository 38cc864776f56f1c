"""What OpenCode may do under ``run``."""

from tideover.agents.routing.command_line import options_among
from tideover.agents.routing.permissions import MAY_WORK, Permissions, of_flags
from tideover.agents.routing.router import Router


async def decide(router: Router) -> Permissions:
    if theirs := options_among(router.situation.command, ("--auto", "--no-auto")):
        return Permissions(summary=of_flags(theirs))
    return Permissions(arguments=["--auto"], summary=MAY_WORK)
