"""What an agent may do under ``run``. Each agent's own ``permissions`` module decides it, by the same rules.

Nobody is there to approve a tool, so an agent that would ask by default is allowed to edit and to run commands.
A limit that the user has set is kept, and what the user wants to be asked about is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tideover.errors import TideoverError
from tideover.wires.payloads import Json

MAY_WORK = "may read, edit and run commands"
Right = Literal["allow", "ask", "deny"]
"""What the user's settings say of a whole kind of tool. It is ``allow`` if they allow any use of it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Permissions:
    arguments: list[str] = field(default_factory=list)
    """For each ordinary launch."""
    settings: Json = field(default_factory=dict)
    """For each ordinary launch too, in the agent's own format."""
    summary: str
    """A phrase that follows the agent's name, such as "may read, edit and run commands"."""
    own_sandbox: bool = False
    """The agent's own sandbox is on. It cannot start inside the write guard."""
    without_tmp: Sequence[str] = ()
    """Further arguments that take /tmp out of that sandbox, for where /tmp holds what must stay out of reach."""
    notes: list[str] = field(default_factory=list)


def of_flags(flags: list[str]) -> str:
    """The summary for an agent whose own arguments take the place of our permissions."""
    return f"has the permissions of your {' and '.join(flags)}"


def summary(title: str, *, edits: Right, commands: Right, cause: str, fix: str) -> str:
    """Raises ``TideoverError`` if the agent could do no work, or would have to ask before every command."""
    if commands == "allow":
        return MAY_WORK if edits == "allow" else "may read and run commands, but has no tool to edit with"
    if edits != "allow":
        raise powerless(title, cause, fix)
    if commands == "ask":
        raise TideoverError(f"{title} could run no command, since {cause}, and nobody is there to answer. {fix}")
    return "may read and edit, but not run commands"


def powerless(title: str, cause: str, fix: str) -> TideoverError:
    return TideoverError(f"{title} could not change anything, since {cause}. {fix}")


def lifted_by(arguments: str) -> str:
    return f"To lift that for this run, end the command with: -- {arguments}"
