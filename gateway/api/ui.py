"""Serves the dashboard's static files. They hold no data, so they need no key."""

import asyncio
from importlib.resources import files

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, RedirectResponse, Response

from gateway.access.auth import UI_FILES
from gateway.api.dependencies import ServiceDep

routes = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@routes.api_route("/", methods=["GET", "HEAD"])
async def home() -> Response:
    # The address is relative, so that it also works behind a proxy that adds a prefix.
    return RedirectResponse("ui")


@routes.api_route("/ui", methods=["GET", "HEAD"])
async def page() -> Response:
    return await _file("index.html")


@routes.get("/ui/")
async def page_with_a_slash() -> Response:
    return RedirectResponse("../ui")


@routes.get("/ui/auth.json")
async def sign_in_rule(service: ServiceDep) -> Response:
    """Tell the dashboard if it needs a key, so that it need not provoke a 401 to find out."""
    return JSONResponse({"needs_key": not service.settings.no_auth}, headers=_HEADERS)


async def _file(name: str) -> Response:
    content = await asyncio.to_thread(lambda: (files("gateway") / "ui" / name).read_bytes())
    return Response(content, 200, _HEADERS, _TYPES[name.rpartition(".")[2]])


async def _static_file(request: Request) -> Response:
    return await _file(request.scope["path"].rpartition("/")[2])


for _name in UI_FILES:
    routes.get(f"/ui/{_name}")(_static_file)
