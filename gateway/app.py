"""The ASGI application. `uvicorn gateway.app:app` serves it; importing it starts nothing."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from gateway import __version__, lifespan
from gateway.api import cache, inference, openapi, routes, sleep, status
from gateway.api.replies import Responder, error_response
from gateway.config import Settings
from gateway.errors import (
    BadRequest,
    ClientLeft,
    InternalError,
    RequestError,
    UnknownRoute,
    WrongMethod,
)
from gateway.service import Service


class Gateway(FastAPI):
    """Checks the key and serves inference itself, ahead of FastAPI's routing."""

    service: Service

    def __init__(self, settings: Settings | None) -> None:
        super().__init__(
            title="kvgate", version=__version__, redoc_url=None, redirect_slashes=False
        )
        self._settings = settings
        self.include_router(status.router)
        self.include_router(cache.router)
        self.include_router(sleep.router)
        self.add_exception_handler(HTTPException, _no_such_route)
        self.add_exception_handler(RequestValidationError, _bad_parameter)
        self.add_exception_handler(RequestError, _refuse)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._serve(scope, receive, Responder(scope, send))
        elif scope["type"] == "lifespan":
            await lifespan.run(self._settings, self._adopt, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _serve(self, scope: Scope, receive: Receive, responder: Responder) -> None:
        # The path that is served, never one rebuilt from the Host header.
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            self.service.guard.check(path, scope["headers"])
            if found := routes.find(path):
                await inference.handle(self.service, *found, scope, receive, responder)
            else:
                await super().__call__(scope, receive, responder)
        except RequestError as error:
            await responder.refuse(error)
        except ClientLeft:
            pass
        except Exception:
            await responder.refuse(InternalError("kvgate failed on this request; see its log."))
            raise

    def _adopt(self, service: Service) -> None:
        self.service = service

    def openapi(self) -> dict[str, Any]:
        return openapi.complete(super().openapi())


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
