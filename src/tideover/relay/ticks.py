"""Lets the streams of a busy proxy be read together.

Most of a stream's cost is that the process wakes and reads once for each event. So the socket of a stream in
mid-answer is muted, and its events gather in the kernel until a tick that all streams share.

A live stream is read at every tick. A held one is read when no byte has come since the last tick, since that may be
its end. Counting the bytes that wait costs far less than reading them.

A socket is muted by raising ``SO_RCVLOWAT``. Unlike pausing its transport, that works beneath TLS too, and a reset or
a large burst still wakes the reader at once. Only Linux reports the waiting bytes when the mark is lowered again, so
other systems read each event as it comes.
"""

import asyncio
import fcntl
import socket
import sys
import termios
from array import array

from tideover.budgets import HOLD_GATHER, HOLD_TICK, KIB, LIVE_GATHER

_MUTED, _NORMAL = 32 * KIB, 1


class Stream(socket.socket):
    """The socket of one response. It still belongs to its transport."""

    def __init__(self, transport: asyncio.BaseTransport) -> None:
        super().__init__(fileno=transport.get_extra_info("socket").fileno())
        self.transport = transport
        self.ticks_left = 0
        self.waiting = 0
        """How many bytes were waiting at the last tick."""

    def __del__(self) -> None:
        self.detach()


class Ticks:
    def __init__(self, period: float, longest: float) -> None:
        self._period, self._most_ticks = period, round(longest / period)
        self._muted: set[Stream] = set()
        self._ticking = False

    def mute(self, stream: Stream) -> None:
        if sys.platform != "linux" or stream in self._muted or stream.transport.is_closing():
            return
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _MUTED)
        stream.ticks_left, stream.waiting = self._most_ticks, 0
        self._muted.add(stream)
        if not self._ticking:
            self._tick_later()

    def unmute(self, stream: Stream) -> None:
        if stream in self._muted:
            self._muted.remove(stream)
            if not stream.transport.is_closing():
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _NORMAL)

    def _tick(self) -> None:
        self._ticking = False
        if self._muted:
            self._tick_later()
        waiting = array("i", [0])  # ioctl takes twice as long to return bytes as to fill this
        for stream in list(self._muted):
            stream.ticks_left -= 1
            if stream.ticks_left and not stream.transport.is_closing():
                fcntl.ioctl(stream.fileno(), termios.FIONREAD, waiting)
                if stream.waiting != waiting[0]:
                    stream.waiting = waiting[0]
                    continue
            self.unmute(stream)

    def _tick_later(self) -> None:
        self._ticking = True
        asyncio.get_running_loop().call_later(self._period, self._tick)


def for_each_delivery() -> dict[bool, Ticks]:
    """By whether the stream is live."""
    return {True: Ticks(LIVE_GATHER, LIVE_GATHER), False: Ticks(HOLD_TICK, HOLD_GATHER)}
