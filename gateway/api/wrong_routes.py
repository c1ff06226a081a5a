"""Says what is wrong with a request that no route takes."""

from collections.abc import Callable

from starlette.types import Scope

from gateway.errors import UnknownRoute, UpgradeRequired
from gateway.proxy import headers

_SHOWN_PATH_LENGTH = 200


def refuse_websocket(scope: Scope) -> None:
    """Raise the error on which a client that prefers WebSockets, such as Codex, turns to HTTP."""
    if headers.value(scope["headers"], b"upgrade").lower() == b"websocket":
        raise UpgradeRequired


def unknown_route(method: str, path: str, exists: Callable[[str], bool]) -> UnknownRoute:
    """Make a 404 that names the path, and the usual mistake in a base URL if that is the cause."""
    cause = f"kvgate has no route {method} {path[:_SHOWN_PATH_LENGTH]!a}."
    if exists("/v1" + path):
        return UnknownRoute(f"{cause} It lacks /v1: end the client's base URL with /v1.")
    if path.startswith("/v1/") and exists(path.removeprefix("/v1")):
        return UnknownRoute(f"{cause} It has a /v1 too many: take that off the client's base URL.")
    if path.endswith("/") and exists(path.rstrip("/")):
        return UnknownRoute(f"{cause} Take the slash off its end.")
    return UnknownRoute(f"{cause} /docs lists its routes.")
