"""What Claude Code may do under ``run``."""

from tideover.agents.routing.command_line import options_among
from tideover.agents.routing.permissions import MAY_WORK, Permissions, of_flags
from tideover.agents.routing.router import Router

_FLAGS = (
    *("--permission-mode", "--allowedTools", "--allowed-tools"),
    *("--dangerously-skip-permissions", "--permission-prompt-tool"),
)


async def decide(router: Router) -> Permissions:
    if theirs := options_among(router.situation.command, _FLAGS):
        return Permissions(summary=of_flags(theirs))
    arguments = ["--allowedTools", "Bash,Edit,Write,NotebookEdit,Read", "--permission-mode", "dontAsk"]
    return Permissions(arguments=arguments, summary=MAY_WORK)
