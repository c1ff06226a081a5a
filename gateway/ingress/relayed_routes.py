"""Lists the engine routes that the gateway relays. Clients can reach no other engine route."""

import re
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gateway.proxy.sse import Dialect

# A response id goes into the path of a call to an engine, so it must never be "." or "..".
RESPONSE_ID = r"[A-Za-z0-9_-][A-Za-z0-9_.:-]{0,199}"


@dataclass(frozen=True)
class Route:
    path: str
    summary: str
    method: str = "POST"
    dialect: Dialect = Dialect.OPENAI
    multipart: bool = False
    # Whether the request's prompt ends up in the engine's prefix cache.
    caches: bool = False
    # Whether the request runs the model. /tokenize does not, so it adds nothing to a worker's load.
    computes: bool = True
    # Whether the engine reads `kv_transfer_params` from the request's body.
    takes_kv_params: bool = False
    # The field that limits the output tokens, on a route that generates any.
    limit_field: str | None = None
    # Whether a stream has token counts only if its `stream_options` ask for them.
    has_optional_usage: bool = False


class RouteMatch(NamedTuple):
    route: Route
    response_id: str | None = None


_generating = partial(Route, caches=True, takes_kv_params=True, limit_field="max_tokens")
CHAT = _generating("/v1/chat/completions", "Chat completions", has_optional_usage=True)
ROUTES = (
    CHAT,
    _generating("/v1/completions", "Completions", has_optional_usage=True),
    Route("/v1/embeddings", "Embeddings", caches=True),
    _generating(
        "/v1/responses", "Responses", dialect=Dialect.RESPONSES, limit_field="max_output_tokens"
    ),
    _generating("/v1/messages", "Anthropic's messages", dialect=Dialect.ANTHROPIC),
    Route("/v1/messages/count_tokens", "Count the tokens of messages", computes=False),
    *(Route(path, "Rerank") for path in ("/v1/rerank", "/v2/rerank", "/rerank")),
    *(Route(path, "Score") for path in ("/v1/score", "/score")),
    Route("/v1/audio/transcriptions", "Transcribe audio", multipart=True),
    Route("/v1/audio/translations", "Translate audio", multipart=True),
    Route("/tokenize", "Text to token ids", computes=False),
    Route("/detokenize", "Token ids to text", computes=False),
)
JSON_PATHS = tuple(route.path for route in ROUTES if not route.multipart)
GET_RESPONSE = Route("/v1/responses/{id}", "A stored response", "GET", Dialect.RESPONSES)
DELETE_RESPONSE = Route("/v1/responses/{id}", "Delete a stored response", "DELETE")
CANCEL_RESPONSE = Route("/v1/responses/{id}/cancel", "Cancel a background response")

_BY_PATH = {route.path: RouteMatch(route) for route in ROUTES}
_FOLLOW_UP = re.compile(f"/v1/responses/({RESPONSE_ID})(/cancel)?")


def find(path: str, method: str) -> RouteMatch | None:
    """Return the path's relayed route, with the id of a stored response if the path has one."""
    if known := _BY_PATH.get(path):
        return known
    if match := _FOLLOW_UP.fullmatch(path):
        if match[2]:
            return RouteMatch(CANCEL_RESPONSE, match[1])
        return RouteMatch(DELETE_RESPONSE if method == "DELETE" else GET_RESPONSE, match[1])
    return None
