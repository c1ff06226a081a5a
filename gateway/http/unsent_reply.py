"""Holds the part of a reply that its client is not ready for.

The relay can then read the worker's reply to its end, and free the worker, however slowly the
client reads.
"""

import asyncio
import fcntl
import socket
import struct
import termios
from collections import deque
from contextlib import suppress
from typing import Protocol

from starlette.types import Message, Send
from uvicorn.protocols.http.flow_control import FlowControl

from engines.tasks import now
from gateway.http.budget import MemoryClaim

# A longer write would sit in the transport's own buffer, where the budget does not count it.
MAX_WRITE_BYTES = 128 << 10
CHECK_SECONDS = 0.5


class Cycle(Protocol):
    """A server's object for one request. It shows the connection's state, which ASGI does not."""

    disconnected: bool
    more_body: bool
    flow: FlowControl
    transport: asyncio.Transport


class UnsentReply:
    def __init__(
        self, send: Send, cycle: Cycle | None, claim: MemoryClaim, timeout_seconds: float
    ) -> None:
        self.is_writing = self.has_timed_out = False
        self._send = send
        self._cycle = cycle
        self._claim = claim
        self._timeout_seconds = timeout_seconds
        self._head: Message | None = None
        self._pieces: deque[bytes | bytearray] = deque()
        self._has_ended = False
        self._writer: asyncio.Task[None] | None = None

    def put(self, message: Message) -> bool:
        """Queue an ASGI message, and return whether the budget had room for it."""
        body = message.get("body", b"")
        if "status" in message:
            self._head = message
        else:
            self._append(body)
            self._has_ended = not message["more_body"]
        if not self.is_writing:
            self.is_writing = True
            self._writer = asyncio.create_task(self._write())
        has_room = self._claim.has_room(len(body))
        self._claim.add(len(body))
        return has_room

    async def flush(self) -> None:
        if self._writer:
            # A request is interrupted by cancelling its task, and that must not stop the writer.
            await asyncio.shield(self._writer)
        await self._until_writable()

    def close(self) -> None:
        if self._writer:
            self._writer.cancel()
        self._pieces.clear()
        self._claim.add(-self._claim.size)

    def _append(self, body: bytes) -> None:
        # Small events are joined, since an object for each would take more memory than is counted.
        last = self._pieces[-1] if self._pieces else None
        if len(body) >= MAX_WRITE_BYTES:
            self._pieces.append(body)
        elif isinstance(last, bytearray) and len(last) < MAX_WRITE_BYTES:
            last.extend(body)
        else:
            self._pieces.append(bytearray(body))

    async def _write(self) -> None:
        if head := self._head:
            self._head = None
            await self._send_when_writable(head)
        while self._pieces:
            piece = self._pieces.popleft()
            for start in range(0, len(piece), MAX_WRITE_BYTES):
                body = bytes(piece[start : start + MAX_WRITE_BYTES])
                await self._send_when_writable(
                    {"type": "http.response.body", "body": body, "more_body": True}
                )
            self._claim.add(-len(piece))
        if self._has_ended:
            await self._send_when_writable({"type": "http.response.body"})
        self.is_writing = False

    async def _send_when_writable(self, message: Message) -> None:
        await self._until_writable()
        # Some ASGI servers raise OSError from `send` once the client has left.
        with suppress(OSError):
            await (self._send(message) if self._cycle else self._send_in_time(message))

    async def _send_in_time(self, message: Message) -> None:
        """Under an unknown server the socket can't be inspected, so time the `send` itself."""
        try:
            if not self.has_timed_out:
                await asyncio.wait_for(self._send(message), self._timeout_seconds)
        except TimeoutError:
            self.has_timed_out = True

    async def _until_writable(self) -> None:
        """Wait until the connection takes more. Drop a client that reads nothing for too long."""
        cycle, undelivered, read_at = self._cycle, 0, now()
        while cycle and cycle.flow.write_paused:
            # A socket becomes writable only when much of its buffer is free, which can take a slow
            # client minutes. So its progress is judged by the count of unacknowledged bytes.
            before, undelivered = undelivered, undelivered_bytes(cycle.transport)
            if undelivered != before:
                read_at = now()
            elif now() - read_at >= self._timeout_seconds and not self.has_timed_out:
                self.has_timed_out = True
                _reset(cycle.transport)
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    await cycle.flow.drain()


def undelivered_bytes(transport: asyncio.Transport) -> int:
    """Return how many of the bytes that were written the client has yet to acknowledge."""
    # The socket may have been closed a moment ago.
    with suppress(OSError, ValueError):
        if connection := transport.get_extra_info("socket"):
            answer = fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, bytes(4))
            return transport.get_write_buffer_size() + int(struct.unpack("i", answer)[0])
    return 0


def _reset(transport: asyncio.Transport) -> None:
    """Close the connection, and make the kernel discard what it has not delivered."""
    with suppress(OSError, ValueError):
        if connection := transport.get_extra_info("socket"):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()
