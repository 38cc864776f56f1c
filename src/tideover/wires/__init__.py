"""The three wires, without I/O: how their streams are framed, end, report usage and fail."""

from tideover.wires.base import Wire
from tideover.wires.chat import Chat
from tideover.wires.messages import Messages
from tideover.wires.responses import Responses

__all__ = ["WIRES", "Chat", "Messages", "Responses", "Wire"]

WIRES: dict[str, type[Wire]] = {wire.name: wire for wire in (Chat, Responses, Messages)}
