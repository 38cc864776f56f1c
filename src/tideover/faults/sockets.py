"""The rude way to end a connection."""

import asyncio
import socket
import struct


def reset(transport: asyncio.WriteTransport | None) -> None:
    """Close a connection with a TCP reset."""
    if transport is not None and not transport.is_closing():
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        transport.abort()
