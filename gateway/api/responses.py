"""Adds the request's id to every reply, and turns the gateway's errors into HTTP replies."""

import json
import re
from random import getrandbits

from starlette.responses import Response
from starlette.types import Message, Scope, Send

from gateway.errors import RequestError
from gateway.proxy import headers

SUCCESS = {"status": "success"}

_SAFE_ID = re.compile(rb"[\w.:=+/@-]{1,128}")


class Responder:
    """Wraps ASGI's `send`, to add the header x-request-id and to remember the reply's status."""

    def __init__(self, scope: Scope, send: Send) -> None:
        offered = headers.value(scope["headers"], b"x-request-id")
        # The client's own id is kept only if it can't be mistaken for anything else in a log.
        self.request_id = (
            offered.decode() if _SAFE_ID.fullmatch(offered) else f"{getrandbits(96):024x}"
        )
        self.status: int | None = None
        self._send = send

    async def __call__(self, message: Message) -> None:
        if self.status is None:
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.request_id.encode())]
        await self._send(message)

    async def refuse(self, error: RequestError) -> None:
        # A reply that has begun can't become an error. The server cuts its connection instead.
        if self.status is None:
            response = error_response(error)
            head = {"status": response.status_code, "headers": response.raw_headers}
            await self({"type": "http.response.start", **head})
            await self({"type": "http.response.body", "body": response.body})


def error_response(error: RequestError) -> Response:
    body = json.dumps({"error": error.describe()})
    return Response(body, error.status, error.headers, "application/json")
