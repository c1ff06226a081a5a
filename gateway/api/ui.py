"""Serves the dashboard's static files. They hold no data, so they need no key."""

import asyncio
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import RedirectResponse, Response

routes = APIRouter(include_in_schema=False)

_TYPES = {"index.html": "text/html", "app.js": "text/javascript", "style.css": "text/css"}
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


@routes.get("/ui/app.js")
async def script() -> Response:
    return await _file("app.js")


@routes.get("/ui/style.css")
async def style() -> Response:
    return await _file("style.css")


async def _file(name: str) -> Response:
    content = await asyncio.to_thread(lambda: (files("gateway") / "ui" / name).read_bytes())
    return Response(content, 200, _HEADERS, _TYPES[name])
