"""The client's side of one request: its body, its reply, and whether the client is still there."""

import asyncio
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from random import getrandbits

from msgspec import Struct
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http import h11_impl, httptools_impl

from gateway.config import Settings
from gateway.errors import BadRequest, BodyTooLarge, ClientLeft, SlowRequest
from gateway.http.budget import ByteBudget, MemoryClaim
from gateway.http.cycle import MAX_UNREAD_BYTES, RequestCycle
from gateway.http.headers import Headers
from gateway.http.unsent_reply import MAX_WRITE_BYTES, Cycle, UnsentReply
from gateway.priority import Sender

_CYCLES = (RequestCycle, httptools_impl.RequestResponseCycle, h11_impl.RequestResponseCycle)
# A body that arrives while its request waits is later copied in one piece. Copying more than this
# would block the event loop.
MAX_READ_AHEAD_BYTES = 16 << 20
_LARGE_PIECE_BYTES = 64 << 10
_SAFE_ID = re.compile(rb"[\w.:=+/@-]{1,128}")
_ADDRESS = re.compile(rb"[0-9a-fA-F.:]{2,45}")
_NOBODY = Sender("")
_LOST_TO_UPGRADE = (
    "uvicorn dropped the body, because the request offers an upgrade. Make the client use "
    "HTTP/1.1, or start uvicorn with --http h11, or use `kvgate serve`."
)


class Interruptible(Struct, eq=False):
    """A reusable `with` block that a callback can end, by making it raise an exception.

    Cancellation alone would not say whether the client left, the worker hung or the request was
    requeued.
    """

    _task: asyncio.Task[object] | None = None
    _interruption: type[Exception] | None = None
    _has_client_left: bool = False

    def __enter__(self) -> None:
        if self._has_client_left:
            raise ClientLeft
        self._task = asyncio.current_task()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        if task and (interruption := self._interruption):
            self._interruption = None
            # If other code has cancelled the task too, that cancellation must go on.
            if not task.uncancel() and kind is asyncio.CancelledError:
                raise ClientLeft if self._has_client_left else interruption

    def interrupt(self, interruption: type[Exception]) -> None:
        """Make the running block raise this exception. Between blocks, nothing happens."""
        if self._task and not self._interruption:
            self._interruption = interruption
            self._task.cancel()

    def note_departure(self) -> None:
        """Make the running block, and every later one, raise ClientLeft."""
        self._has_client_left = True
        self.interrupt(ClientLeft)


class Downstream:
    """Wraps ASGI's `receive` and `send`, and adds what they lack.

    Writing never waits. So a token can be written by the callback that reads it from the worker,
    without waking a task, and a slow client holds up no worker.
    """

    sender = _NOBODY
    # `status` is None until the reply has begun.
    status: int | None = None
    # The budget has no room for more of the reply, so the writer should call `flush`.
    is_full = False
    # After `close`, this says whether the client was dropped because it did not read.
    has_timed_out = False
    _unsent: UnsentReply | None = None
    _listener: asyncio.Task[None] | None = None

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, budget: ByteBudget, settings: Settings
    ) -> None:
        self.scope = scope
        # Starlette's `request.url.path` is not used, because a forged Host header can change it.
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.headers: Headers = scope["headers"]
        # `header(name)` returns the first header with that lower-case name, or None.
        self.header = dict(reversed(self.headers)).get
        # A client's request id goes into the log, so it is kept only if it is short and plain.
        offered = self.header(b"x-request-id")
        is_safe = offered and _SAFE_ID.fullmatch(offered)
        self.request_id = offered if offered and is_safe else b"%024x" % getrandbits(96)
        self.interruptible = Interruptible()
        self.receive = receive
        self._send = send
        self._budget = budget
        self.settings = settings
        # Under kvgate's server and uvicorn, `send` is a method of the request's cycle, which shows
        # whether a write would wait. Without a cycle, every write goes through UnsentReply.
        # kvgate's CORS middleware hides the method, so `app.py` keeps it as `server_send`.
        owner = getattr(scope.get("server_send", send), "__self__", None)
        self._cycle: Cycle | None = owner if isinstance(owner, _CYCLES) else None
        # kvgate's own server calls back when the client leaves. Under others, a task must listen.
        self._own_cycle = owner if isinstance(owner, RequestCycle) else None
        if self._own_cycle:
            self._own_cycle.on_departure = self.interruptible.note_departure

    @property
    def address(self) -> str | None:
        return str(peer[0]) if (peer := self.scope.get("client")) else None

    @property
    def forwarded_for(self) -> str | None:
        """Return the last address in X-Forwarded-For. Without a proxy, a client can forge it."""
        values = b",".join(value for name, value in self.headers if name == b"x-forwarded-for")
        address = _ADDRESS.fullmatch(values.rpartition(b",")[2].strip())
        return address[0].decode() if address else None

    def new_claim(self) -> MemoryClaim:
        return MemoryClaim(self._budget, self.sender)

    @contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """Let the body arrive while the request waits, if there is memory to spare.

        TCP delivers a close only after the data before it. So while a body lies unread, the gateway
        can't see that its client has left.
        """
        cycle, size = self._own_cycle, int(self.header(b"content-length") or 0)
        with self.new_claim() as claim:
            is_worth_it = MAX_UNREAD_BYTES < size <= MAX_READ_AHEAD_BYTES
            if cycle and is_worth_it and claim.has_room_to_spare(size):
                claim.add(size)
                cycle.max_unread_bytes = size
                cycle.flow.resume_reading()
            yield

    async def read_body(self, claim: MemoryClaim, max_bytes: int = sys.maxsize) -> bytes:
        """Return the whole body, counted in `claim`. `max_bytes` can lower `max_body_size`."""
        if self.header(b"content-encoding", b"").lower() not in (b"", b"identity"):
            cause = "The body has a Content-Encoding, which vLLM can't read. Send it plain."
            raise BadRequest(cause)
        max_bytes = min(max_bytes, self.settings.max_body_size)
        # With a Content-Length, a body that does not fit is refused before it is read.
        _grow(claim, int(self.header(b"content-length") or 0), max_bytes)
        body, has_more = await self._read_piece(claim, 0, max_bytes)
        if has_more:
            # BytesIO hands over its buffer without a copy. Joining would need the memory twice.
            buffer, take_turn = io.BytesIO(body), self._budget.copying_time.result_of
            buffer.seek(0, io.SEEK_END)
            while has_more:
                body, has_more = await self._read_piece(claim, buffer.tell(), max_bytes)
                if len(body) < _LARGE_PIECE_BYTES:
                    buffer.write(body)
                else:
                    await take_turn(partial(buffer.write, body), self.sender)
            body = buffer.getvalue()
        if not body and self.header(b"upgrade"):
            raise BadRequest(_LOST_TO_UPGRADE)
        if self._own_cycle:
            # A large body may have paused reading. Resume it, to notice if the client leaves.
            self._own_cycle.flow.resume_reading()
        else:
            self._listener = asyncio.create_task(self._listen_for_departure())
        return body

    async def receive_in_time(self) -> Message:
        """Return the next ASGI message of the body, or raise SlowRequest after `body_timeout`."""
        # A small body has usually arrived with its head, and then needs no timer.
        if self._cycle and not self._cycle.more_body:
            return await self.receive()
        seconds = self.settings.body_timeout
        try:
            async with asyncio.timeout(seconds):
                return await self.receive()
        except TimeoutError:
            cause = f"The body stopped arriving for {seconds:g} s (body_timeout)."
            raise SlowRequest(cause) from None

    def begin(self, status: int, headers: Headers) -> None:
        """Set the reply's head. The server may hold it back until the first `write`."""
        self.status = status
        headers = [*headers, (b"x-request-id", self.request_id)]
        self._put({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, body: bytes, *, is_last: bool = False) -> None:
        """Add to the reply's body. What the client is not ready for is queued."""
        if self._own_cycle and self._is_clear_for(body):
            self._own_cycle.write(body, is_last)
        else:
            self._put({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def send(self, message: Message) -> None:
        """Serve as ASGI's `send`, for the routes that FastAPI answers."""
        if self.status is None:
            self.begin(message["status"], message["headers"])
            return
        self.write(message.get("body", b""), is_last=not message.get("more_body"))
        if self.is_full:
            await self.flush()

    async def flush(self) -> None:
        """Wait until all has been written, or the client has left or been dropped."""
        if self._unsent or (self._cycle and self._cycle.flow.write_paused):
            await self._open_unsent().flush()
            self.is_full = False

    def hang_up(self) -> None:
        """Close the connection before the reply's end, so that the client sees it break off."""
        if self._cycle:
            self._cycle.disconnected = True
            self._cycle.transport.close()

    def close(self) -> None:
        if self._unsent:
            self._unsent.close()
            self.has_timed_out = self._unsent.has_timed_out
        if self._listener:
            self._listener.cancel()
            # The task's traceback refers to this object, which would make a reference cycle.
            self._listener = None

    async def _read_piece(
        self, claim: MemoryClaim, offset: int, max_bytes: int
    ) -> tuple[bytes, bool]:
        """Return the part of the body that follows `offset`, and whether there is more."""
        message = await self.receive_in_time()
        if message["type"] == "http.disconnect":
            raise ClientLeft
        piece = message.get("body", b"")
        if (size := offset + len(piece)) > claim.size:
            _grow(claim, size, max_bytes)
        return piece, message.get("more_body", False)

    def _is_clear_for(self, body: bytes) -> bool:
        """Return whether these bytes can go to the connection now."""
        if not self._cycle or self._cycle.flow.write_paused or len(body) > MAX_WRITE_BYTES:
            return False
        return not (self._unsent and self._unsent.is_writing)

    def _put(self, message: Message) -> None:
        if not self._is_clear_for(message.get("body", b"")):
            self.is_full = not self._open_unsent().put(message)
            return
        # The server's `send` waits only while writing is paused. It is not paused now, so the
        # coroutine can be run to its end right here, without a task.
        for _ in self._send(message).__await__():
            raise RuntimeError("The server's send waited, although writing was not paused")

    def _open_unsent(self) -> UnsentReply:
        if not self._unsent:
            # Without the cycle, a slow client looks like a stuck one, so it gets the longer limit.
            seconds = self.settings.write_timeout if self._cycle else self.settings.request_timeout
            self._unsent = UnsentReply(self._send, self._cycle, self.new_claim(), seconds)
        return self._unsent

    async def _listen_for_departure(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self.interruptible.note_departure()


def _grow(claim: MemoryClaim, size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise BodyTooLarge(f"The body is over the limit of {max_bytes} bytes (max_body_size).")
    claim.require(size_bytes - claim.size)
