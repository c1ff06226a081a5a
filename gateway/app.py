"""The ASGI application. `uvicorn gateway.app:app` serves it; importing it starts nothing."""

from functools import lru_cache
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway import __version__
from gateway.api import admin, cache, explain, openapi, sleep, status, ui
from gateway.api.inference import InferenceHandler
from gateway.api.responses import Responder, error_response
from gateway.config import Settings
from gateway.errors import (
    BadRequest,
    ClientLeft,
    InternalError,
    RequestError,
    UnknownRoute,
    WrongMethod,
)
from gateway.ingress import relayed_routes
from gateway.ingress.backlog import wire_of
from gateway.proxy.record import CLIENT_LEFT, RequestRecord
from gateway.runtime import lifespan
from gateway.runtime.service import Service


class Gateway(FastAPI):
    """Checks the API key, and serves the relayed routes itself. FastAPI serves all others."""

    service: Service

    def __init__(self, settings: Settings | None) -> None:
        super().__init__(
            title="kvgate", version=__version__, redoc_url=None, redirect_slashes=False
        )
        self._first_settings = settings
        for module in (status, cache, sleep, admin, explain, ui):
            self.include_router(module.routes)
        self.add_exception_handler(HTTPException, _no_such_route)
        self.add_exception_handler(RequestValidationError, _bad_parameter)
        self.add_exception_handler(RequestError, _refuse)

    def attach(self, service: Service) -> None:
        """Start passing requests to `service`, which can't be built until the event loop runs."""
        self.service = service
        self._authenticator = service.authenticator
        self._budget = service.budget
        self._observer = service.observer
        self._tracer = service.tracer
        self._settings = service.live_settings
        self._inference = InferenceHandler(
            settings=service.live_settings,
            admission=service.admission,
            budget=service.budget,
            rate_limiter=service.rate_limiter,
            reader=service.reader,
            fleet=service.fleet,
            response_affinity=service.response_affinity,
            relay=service.relay,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["wire"] = wire_of(send)
            origins = self._settings.current.cors_origins
            serve = _with_cors(self._serve, tuple(origins)) if origins else self._serve
            await serve(scope, receive, send)
        elif scope["type"] == "lifespan":
            await lifespan.run(self._first_settings, self.attach, receive, send)
        else:
            await send({"type": "websocket.close"})

    def openapi(self) -> dict[str, Any]:
        return openapi.complete(super().openapi())

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The key check reads the path from the scope, since a Host header can alter a rebuilt URL.
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        responder = Responder(scope, send, self._budget, self._settings.current.write_timeout)
        match = relayed_routes.find(path)
        record = RequestRecord(responder.request_id, match.route.path if match else "other")
        span = None
        try:
            key = self._authenticator.check(path, scope["headers"], relayed=match is not None)
            scope["key"] = key
            record.key = key.name
            if not match:
                await super().__call__(scope, receive, responder)
                await responder.flush()
                return
            if self._tracer:
                span, scope["headers"] = self._tracer.begin(record, scope["headers"])
            await self._inference.handle(match, record, scope, receive, responder)
        except RequestError as error:
            record.error = error.code
            await responder.refuse(error)
            await responder.flush()
        except ClientLeft:
            responder.status = CLIENT_LEFT
        except Exception:
            record.error = InternalError.code
            await responder.refuse(InternalError("kvgate failed on this request; see its log."))
            raise
        finally:
            if backlog := responder.backlog:
                backlog.close()
                if backlog.has_timed_out:
                    record.error = "write_timeout"
            # Health probes and the dashboard's polling would fill the log, so they are left out.
            if match or record.error:
                record.status = responder.status or CLIENT_LEFT
                self._observer.finish(record)
            if self._tracer and span:
                self._tracer.end(span, record)


@lru_cache(maxsize=4)
def _with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    exposed = ["retry-after", "x-should-retry", "x-request-id"]
    exposed += ["x-kvgate-worker", "x-kvgate-route", "x-kvgate-hint", "x-kvgate-delivered"]
    allowed = [origin.rstrip("/") for origin in origins]
    return CORSMiddleware(app, allowed, ["GET", "POST"], ["*"], expose_headers=exposed)


async def _no_such_route(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == WrongMethod.status:
        return await _refuse(request, WrongMethod(f"This route does not take {request.method}."))
    return await _refuse(request, UnknownRoute("kvgate has no such route; /docs lists its routes."))


async def _bad_parameter(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    name, problem = str(error.errors()[0]["loc"][-1]), error.errors()[0]["msg"]
    return await _refuse(request, BadRequest(f"{name}: {problem}.", name))


async def _refuse(_request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestError)
    return error_response(error)


def create_app(settings: Settings | None = None) -> Gateway:
    """Make the application. Without `settings`, it reads the environment when it starts."""
    return Gateway(settings)


app = create_app()
