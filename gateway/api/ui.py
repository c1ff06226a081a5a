"""Serves the dashboard's static files. They hold no data, so they need no key."""

import asyncio
from importlib.resources import files

from fastapi import APIRouter, HTTPException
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


@routes.get("/ui")
async def page() -> Response:
    return await _file("index.html")


@routes.get("/ui/")
async def page_with_a_slash() -> Response:
    return RedirectResponse("../ui")


@routes.get("/ui/{name}")
async def asset(name: str) -> Response:
    if name not in _TYPES:
        raise HTTPException(404)
    return await _file(name)


async def _file(name: str) -> Response:
    content = await asyncio.to_thread(lambda: (files("gateway") / "ui" / name).read_bytes())
    return Response(content, 200, _HEADERS, _TYPES[name])
