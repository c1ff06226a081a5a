"""The gateway's own calls to an engine, on connections that clients' requests never use."""

import asyncio
import errno
import json
import math
import os
import socket
import ssl
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import httpx2

from engines.errors import causes_of
from engines.tasks import now
from engines.text import printable
from engines.transport import Transport
from engines.vllm.endpoint import CONNECT_SECONDS, Endpoint, bearer
from engines.vllm.metrics import EngineMetrics

PROBE_SECONDS = 5
MAX_REPLY_BYTES = 16 << 20
_KEY_REFUSED = (401, 403)
# Reading a field of a reply raises one of these if the reply is not the JSON that was expected.
BAD_JSON = (ValueError, LookupError, TypeError, RecursionError)

ModelCard = dict[str, Any]

# These connection errors mean that the engine is gone. Any other error could be the gateway's own,
# such as a lack of file descriptors.
_ENGINE_IS_GONE = {errno.ECONNREFUSED, errno.ENOENT, errno.EHOSTUNREACH, errno.ENETUNREACH}


class EngineFault(Exception):
    """The engine is not fit for requests. The message says why, for the operator."""


class Unanswered(EngineFault):
    """The engine did not reply in time. A single miss may only mean that it is busy."""


@dataclass(frozen=True)
class ProbeResult:
    """What a healthy engine reports: the models that it serves, and its metrics."""

    models: list[ModelCard]
    stats: EngineMetrics
    # When the engine was asked for its models.
    asked_at: float = math.inf


class EngineClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self.engine_version: str | None = None
        # Whether another kvgate answers at the address.
        self.is_gateway = False
        self._endpoint = endpoint
        # The start time of the process that `engine_version` came from. Each one is asked once.
        self._version_asked_of: float | None = -1.0
        self._transport: Transport | None = None

    async def aclose(self) -> None:
        if transport := self._transport:
            self._transport = None
            await transport.aclose()

    async def probe(self) -> ProbeResult:
        """Fetch the engine's models and metrics. Raise EngineFault if it is not healthy."""
        status, body = await self.call("GET", "/health")
        if status >= 500:
            raise EngineFault(f"its /health answers {status}")
        is_gateway = False
        with suppress(*BAD_JSON):
            if json.loads(body)["ready"] is False:
                raise EngineFault("it is a gateway that is draining, or has no worker ready")
            is_gateway = True
        self.is_gateway = is_gateway
        asked_at = now()
        result = ProbeResult(
            await self._models(is_gateway=is_gateway), await self.stats(), asked_at
        )
        if result.stats.started != self._version_asked_of:
            self.engine_version = await self._version()
            self._version_asked_of = result.stats.started
        return result

    async def stats(self) -> EngineMetrics:
        status, page = await self.call("GET", "/metrics")
        return EngineMetrics.parse(page.decode(errors="replace") if status == 200 else "")

    async def is_sleeping(self, seconds: float = PROBE_SECONDS) -> bool | None:
        """Return whether the engine is asleep, or None if it has no sleep routes.

        vLLM's engine core answers this call between two of its steps, so a busy engine is slow.
        """
        status, body = await self.call("GET", "/is_sleeping", seconds=seconds)
        if status >= 500:
            raise Unanswered(f"its /is_sleeping answers {status}")
        with suppress(*BAD_JSON):
            return json.loads(body)["is_sleeping"] is True
        return None

    async def _version(self) -> str | None:
        # A proxy in front of a healthy engine may block this route.
        with suppress(EngineFault, *BAD_JSON):
            _, body = await self.call("GET", "/version")
            return printable(str(json.loads(body)["version"])[:100])
        return None

    async def _models(self, *, is_gateway: bool) -> list[ModelCard]:
        endpoint = self._endpoint
        status, body = await self.call("GET", "/v1/models")
        if status in _KEY_REFUSED and (shared := endpoint.shared_keys):
            endpoint.key = shared.for_gateway if is_gateway else shared.for_vllm
            status, body = await self.call("GET", "/v1/models")
        if status in _KEY_REFUSED:
            problem = "it refuses the API key" if endpoint.key else "it needs an API key"
            if endpoint.shared_keys:
                endpoint.key = None
            raise EngineFault(f"{problem} ({status}); set KVGATE_BACKEND_API_KEY to its key")
        if status == 200:
            # The engine is content with the key that it gets now, so no other is ever tried.
            # Otherwise a stranger who later listens at this address could get one by answering 401.
            endpoint.shared_keys = None
        try:
            cards = [card for card in json.loads(body)["data"] if isinstance(card["id"], str)]
        except BAD_JSON:
            cards = []
        if status != 200 or not cards:
            raise EngineFault(f"its /v1/models ({status}) lists no model; is it a vLLM server?")
        return cards

    async def compute_one_token(self, model: str) -> bool:
        """Prove that the model computes, which /health does not show.

        Return False if the model has no route for such a test, as with a transcription model.
        """
        requests = {
            "/v1/completions": {"model": model, "prompt": "1", "max_tokens": 1},
            "/pooling": {"model": model, "input": "1"},
        }
        for path, body in requests.items():
            status, _ = await self.call("POST", path, body, seconds=None)
            if status >= 500:
                raise EngineFault(f"it answers a test request with {status}")
            if status == 200:
                return True
        return False

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        seconds: float | None = PROBE_SECONDS,
        rank: int | None = None,
    ) -> tuple[int, bytes]:
        """Send `body` as JSON, to that data-parallel rank if any. Return status and content."""
        try:
            async with asyncio.timeout(seconds):
                return await self._send(method, path, body, rank)
        except httpx2.ConnectError as error:
            raise _fault_of(error) from error
        except (httpx2.TransportError, httpx2.InvalidURL, TimeoutError) as error:
            raise Unanswered(f"it does not answer {path} ({type(error).__name__})") from error

    async def _send(
        self, method: str, path: str, body: object, rank: int | None
    ) -> tuple[int, bytes]:
        headers = {"content-type": "application/json", **bearer(self._endpoint.key)}
        if rank is not None:
            headers["x-data-parallel-rank"] = str(rank)
        request = httpx2.Request(
            method,
            self._endpoint.url + path,
            headers=httpx2.Headers(headers, encoding="utf-8"),
            content=None if body is None else json.dumps(body),
            extensions={"timeout": {"connect": CONNECT_SECONDS}},
        )
        transport = self._transport or await self._open_transport()
        async with aclosing(await transport.handle_async_request(request)) as reply:
            content = bytearray()
            async for chunk in reply.aiter_raw():
                content += chunk
                if len(content) > MAX_REPLY_BYTES:
                    raise EngineFault(f"its reply to {path} is over {MAX_REPLY_BYTES} bytes")
            return reply.status_code, bytes(content)

    async def _open_transport(self) -> Transport:
        """Use a bare transport, as httpx2's client would keep cookies and obey proxy variables."""
        tls = self._endpoint.tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._endpoint.url.startswith("https:") and not self._endpoint.tls:
            tls = await asyncio.to_thread(ssl.create_default_context)
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=self._endpoint.idle_seconds)
        path = str(self._endpoint.socket) if self._endpoint.socket else None
        self._transport = self._transport or Transport(tls, limits=limits, uds=path)
        return self._transport


def _fault_of(error: httpx2.ConnectError) -> EngineFault:
    """Tell an engine that is gone from one that merely can't be reached at the moment."""
    reason = str(error)
    for cause in causes_of(error):
        if isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]  # A host has several addresses, and all have failed.
        if isinstance(cause, ssl.SSLError):
            return EngineFault(f"TLS failed: {cause}")
        if isinstance(cause, socket.gaierror):
            return Unanswered(f"its host name does not resolve ({cause.strerror})")
        if isinstance(cause, OSError) and cause.errno:
            if cause.errno in _ENGINE_IS_GONE:
                return EngineFault("nothing listens at its address")
            reason = os.strerror(cause.errno)
    return Unanswered(f"connecting to it fails ({reason})")
