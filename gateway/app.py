"""The ASGI application. `uvicorn gateway.app:app` serves it; importing it starts nothing."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial
from traceback import clear_frames
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from engines.tasks import StopRequests, first_of, now
from gateway import __version__
from gateway.access.auth import check_role
from gateway.api import (
    admin,
    batches,
    cache,
    explain,
    inference,
    join,
    keys,
    lora,
    me,
    openapi,
    status,
    ui,
    usage,
)
from gateway.api.error_replies import error_response
from gateway.api.wrong_routes import refuse_websocket, unknown_route
from gateway.config import Settings
from gateway.database import StorageError
from gateway.errors import (
    BadRequest,
    ClientLeft,
    InternalError,
    MissingKey,
    RequestError,
    StorageFailed,
    Unauthorized,
    Unavailable,
    UpgradeRequired,
    WrongMethod,
)
from gateway.http.downstream import Downstream
from gateway.http.server import HttpServer, Listener
from gateway.priority import Sender
from gateway.request import relayed_routes
from gateway.runtime import lifespan
from gateway.runtime.service import Service
from gateway.usage.record import CLIENT_LEFT, RequestRecord

log = logging.getLogger(__name__)

_OWN_ROUTES = (status, cache, admin, lora, explain, usage, keys, me, batches, join, ui)
_CRASHED = "kvgate failed on this request; see its log."


class Gateway(FastAPI):
    """Checks the API key, and serves the relayed routes itself. FastAPI serves all others."""

    service: Service

    def __init__(self, settings: Settings | None) -> None:
        super().__init__(
            title="kvgate", version=__version__, redoc_url=None, redirect_slashes=False
        )
        self._first_settings = settings
        for module in _OWN_ROUTES:
            self.include_router(module.routes)
        for kind in (RequestError, RequestValidationError, StorageError, Exception):
            self.add_exception_handler(kind, _answer_error)
        self.add_exception_handler(WrongMethod.status, _answer_error)

    def attach(self, service: Service) -> None:
        """Start passing requests to `service`, which can't be built until the event loop runs."""
        self.service = service
        service.jobs.send_requests_to(self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            if origins := self.service.live_settings.current.cors_origins:
                with_cors = _with_cors(self._serve, tuple(origins))
                await with_cors({**scope, "server_send": send}, receive, send)
            else:
                await self._serve(scope, receive, send)
        elif scope["type"] == "lifespan":
            await lifespan.run(self._first_settings, self.attach, receive, send)
        else:
            # Only an ASGI server that the user runs passes a WebSocket on.
            await error_response(UpgradeRequired(), scope)(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        return openapi.complete(super().openapi())

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self.service
        client = Downstream(scope, receive, send, service.budget, service.live_settings.current)
        match = relayed_routes.find(client.path, scope["method"])
        record = RequestRecord(client.request_id.decode(), match.route.path if match else "other")
        span = None
        try:
            if scope["method"] == "GET":
                refuse_websocket(scope)
            # `current_key` is called again after a wait, in case the key was revoked meanwhile.
            if "batch_owner" in scope:
                current_key = partial(service.authenticator.by_identity, scope["batch_owner"])
            else:
                current_key = partial(service.authenticator.identify, client.path, client.headers)
            key = scope["key"] = current_key()
            record.key = key.name
            if not match:
                client.sender = Sender(key.name)
                return await self._serve_own_route(client)
            if service.tracer:
                span, client.headers = service.tracer.begin(record, client.headers)
            await inference.serve(service, match, client, record, current_key)
        except RequestError as error:
            # A traceback's frames hold the body, and can keep it until a garbage collection.
            clear_frames(error.__traceback__)
            # Some clients first probe the server with a keyless HEAD, so that is not logged.
            if not (scope["method"] == "HEAD" and isinstance(error, MissingKey)):
                record.error = error.code
            if isinstance(error, Unauthorized):
                record.client, record.forwarded_for = client.address, client.forwarded_for
            await _send_error(client, error)
        except ClientLeft as error:
            clear_frames(error.__traceback__)
            client.status = CLIENT_LEFT
        except asyncio.CancelledError:
            # At a stop, the server cancels the handlers that have outlasted the drain.
            if not service.admission.is_draining:
                raise
            record.error = Unavailable.code
            await _send_error(client, Unavailable("The gateway is shutting down."))
        except Exception:
            record.error = InternalError.code
            await _send_error(client, InternalError(_CRASHED))
            raise
        finally:
            client.close()
            if client.has_timed_out:
                record.error = "write_timeout"
            # Health probes and the dashboard's polling would fill the log, so they are left out.
            if record.error or (match and record.key):
                record.status = client.status or CLIENT_LEFT
                service.observer.finish(record)
            if service.tracer and span:
                service.tracer.end(span, record)

    async def _serve_own_route(self, client: Downstream) -> None:
        scope, path = client.scope, client.path
        if not self._has_route(path):
            error = unknown_route(scope["method"], path, self._has_route)
            # The path is logged here. As a metric label, it would let clients add endless series.
            log.info("Request %s: %s", client.request_id.decode(), error)
            raise error
        check_role(scope["key"], path)
        scope = {**scope, "downstream": client}
        await super().__call__(scope, client.receive, client.send)
        await client.flush()

    def _has_route(self, path: str) -> bool:
        probe = {"type": "http", "method": "GET", "path": path}
        is_own = any(route.matches(probe)[0] is not Match.NONE for route in self.routes)
        return is_own or relayed_routes.find(path, "GET") is not None


async def _send_error(client: Downstream, error: RequestError) -> None:
    # A reply that has begun can't become an error. The server cuts its connection instead.
    if client.status is None:
        await error_response(error, client.scope)(client.scope, client.receive, client.send)
        await client.flush()


@lru_cache(maxsize=4)
def _with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    exposed = ["retry-after", "x-should-retry", "x-request-id"]
    exposed += ["x-kvgate-worker", "x-kvgate-route", "x-kvgate-hint", "x-kvgate-delivered"]
    exposed += ["x-kvgate-output-cap"]
    allowed = [origin.rstrip("/") for origin in origins]
    return CORSMiddleware(
        app, allowed, ["GET", "POST", "PATCH", "DELETE"], ["*"], expose_headers=exposed
    )


async def _answer_error(request: Request, error: Exception) -> Response:
    """Give a failure of one of FastAPI's routes the form of the gateway's own errors."""
    shown: RequestError = InternalError(_CRASHED)
    match error:
        case RequestError():
            shown = error
        case HTTPException(status_code=WrongMethod.status):
            shown = WrongMethod(f"This route does not take {request.method}.")
        case RequestValidationError():
            name, problem = str(error.errors()[0]["loc"][-1]), error.errors()[0]["msg"]
            shown = BadRequest(f"{name}: {problem}.", name)
        case StorageError():
            log.error("%s", error)
            shown = StorageFailed(str(error))
    return error_response(shown, request.scope)


def create_app(settings: Settings | None = None) -> Gateway:
    """Make the application. Without `settings`, it reads the environment when it starts."""
    return Gateway(settings)


@asynccontextmanager
async def serving(
    service: Service, listener: Listener, stop: StopRequests, gateway: Gateway | None = None
) -> AsyncIterator[None]:
    """Serve HTTP for the length of the block, and then let the running requests finish."""

    async def drain() -> None:
        deadline = now() + service.settings.drain_timeout
        await service.drain()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await server.connections.until_delivered()

    gateway = gateway or Gateway(service.settings)
    gateway.attach(service)
    service.capacity.slurm.own_url = listener.url
    server = HttpServer(gateway, listener, service.live_settings, service.authenticator.knows)
    async with server.running():
        try:
            yield
        finally:
            await first_of(drain(), stop.wait())


app = create_app()
