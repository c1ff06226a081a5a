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
from gateway.api.inference import Inference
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
from gateway.proxy.record import CLIENT_LEFT, RequestRecord
from gateway.runtime import lifespan
from gateway.runtime.service import Service


class Gateway(FastAPI):
    """Checks the key and serves inference itself, ahead of FastAPI's routing."""

    service: Service

    def __init__(self, settings: Settings | None) -> None:
        super().__init__(
            title="kvgate", version=__version__, redoc_url=None, redirect_slashes=False
        )
        self._settings = settings
        for routes_of in (status, cache, sleep, admin, explain, ui):
            self.include_router(routes_of.router)
        self.add_exception_handler(HTTPException, _no_such_route)
        self.add_exception_handler(RequestValidationError, _bad_parameter)
        self.add_exception_handler(RequestError, _refuse)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            origins = self.service.settings.cors_origins
            await (_with_cors(self._serve, tuple(origins)) if origins else self._serve)(
                scope, receive, send
            )
        elif scope["type"] == "lifespan":
            await lifespan.run(self._settings, self._adopt, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The path that is served, never one rebuilt from the Host header.
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        service, responder, found = self.service, Responder(scope, send), relayed_routes.find(path)
        record, span = (
            RequestRecord(responder.request_id, found[0].path if found else "other"),
            None,
        )
        tracer = service.observer.tracer
        try:
            key = scope["key"] = service.guard.check(path, scope["headers"], relayed=bool(found))
            record.key = key.name
            if not found:
                await super().__call__(scope, receive, responder)
                return
            if tracer:
                span, scope["headers"] = tracer.begin(record, scope["headers"])
            await Inference(service, key, record, scope).handle(*found, receive, responder)
        except RequestError as error:
            record.error = error.code
            await responder.refuse(error)
        except ClientLeft:
            responder.status = CLIENT_LEFT
        except Exception:
            record.error = InternalError.code
            await responder.refuse(InternalError("kvgate failed on this request; see its log."))
            raise
        finally:
            if found or record.error:  # probes and the dashboard's polling would drown the rest
                record.status = responder.status or CLIENT_LEFT
                service.observer.finish(record)
            if tracer and span:
                tracer.end(span, record)

    def _adopt(self, service: Service) -> None:
        self.service = service

    def openapi(self) -> dict[str, Any]:
        return openapi.complete(super().openapi())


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
    """Without `settings`, they are read from the environment when the server starts."""
    return Gateway(settings)


app = create_app()
