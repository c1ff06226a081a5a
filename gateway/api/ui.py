"""The dashboard's static files. They hold no data, so they need no key."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException
from fastapi.responses import RedirectResponse, Response

router = APIRouter(include_in_schema=False)

_TYPES = {"index.html": "text/html", "app.js": "text/javascript", "style.css": "text/css"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.get("/ui")
async def page() -> Response:
    return _file("index.html")


@router.get("/ui/")
async def page_with_a_slash() -> Response:
    return RedirectResponse("../ui")


@router.get("/ui/{name}")
async def asset(name: str) -> Response:
    if name not in _TYPES:
        raise HTTPException(404)
    return _file(name)


def _file(name: str) -> Response:
    return Response((files("gateway") / "ui" / name).read_bytes(), 200, _HEADERS, _TYPES[name])
