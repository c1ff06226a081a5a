"""Turns the gateway's errors into HTTP replies."""

import json

from starlette.responses import Response
from starlette.types import Scope

from gateway.errors import RequestError

_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_response(error: RequestError, scope: Scope) -> Response:
    """Render an error in OpenAI's or Anthropic's format. Only an admin's key sees its details."""
    if not ("key" in scope and scope["key"].role == "admin"):
        error = error.without_details()
    body: dict[str, object] = {"error": error.describe()}
    if scope["path"].removeprefix(scope.get("root_path", "")).startswith("/v1/messages"):
        fallback = "invalid_request_error" if error.status < 500 else "api_error"
        kind = _ANTHROPIC_ERROR_TYPES.get(error.status, fallback)
        body = {"type": "error", "error": error.describe() | {"type": kind}}
    return Response(json.dumps(body), error.status, error.headers, "application/json")
