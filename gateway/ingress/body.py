"""Reads a request's body, and refuses one that is too large or that stops arriving."""

from starlette.types import Receive

from gateway.errors import BadRequest, BodyTooLarge, ClientLeft, SlowRequest
from gateway.proxy import headers
from gateway.proxy.deadlines import Deadlines
from gateway.proxy.upstream import Headers

MAX_SILENCE_SECONDS = 60


async def read_body(
    request_headers: Headers, receive: Receive, max_bytes: int, deadlines: Deadlines
) -> bytes:
    if headers.value(request_headers, b"content-encoding").lower() not in (b"", b"identity"):
        raise BadRequest("The body has a Content-Encoding, which vLLM can't read. Send it plain.")
    pieces: list[bytes] = []
    size = 0
    declared = int(headers.value(request_headers, b"content-length") or 0)
    while max(size, declared) <= max_bytes:
        try:
            with deadlines.after(MAX_SILENCE_SECONDS):
                message = await receive()
        except TimeoutError:
            raise SlowRequest(f"The body stopped arriving for {MAX_SILENCE_SECONDS} s.") from None
        if message["type"] == "http.disconnect":
            raise ClientLeft
        pieces.append(message.get("body", b""))
        size += len(pieces[-1])
        if size <= max_bytes and not message.get("more_body"):
            return b"".join(pieces)
    raise BodyTooLarge(f"The body is over the limit of {max_bytes} bytes (max_body_size).")
