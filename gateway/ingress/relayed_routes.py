"""The engine routes that clients may reach. There is no way to any other."""

import re
from dataclasses import dataclass

from gateway.ingress.response_affinity import RESPONSE_ID
from gateway.proxy.sse import Dialect


@dataclass(frozen=True)
class Route:
    path: str
    summary: str
    method: str = "POST"
    dialect: Dialect = Dialect.OPENAI
    multipart: bool = False
    caches: bool = False  # whether its prompt ends up in the engine's prefix cache
    computes: bool = True


ROUTES = (
    Route("/v1/chat/completions", "Chat completions", caches=True),
    Route("/v1/completions", "Completions", caches=True),
    Route("/v1/embeddings", "Embeddings", caches=True),
    Route("/v1/responses", "Responses", dialect=Dialect.RESPONSES, caches=True),
    Route("/v1/messages", "Anthropic's messages", dialect=Dialect.ANTHROPIC, caches=True),
    Route("/v1/messages/count_tokens", "Count the tokens of messages", computes=False),
    *(Route(path, "Rerank") for path in ("/v1/rerank", "/v2/rerank", "/rerank")),
    *(Route(path, "Score") for path in ("/v1/score", "/score")),
    Route("/v1/audio/transcriptions", "Transcribe audio", multipart=True),
    Route("/v1/audio/translations", "Translate audio", multipart=True),
    Route("/tokenize", "Text to token ids", computes=False),
    Route("/detokenize", "Token ids to text", computes=False),
)
GET_RESPONSE = Route("/v1/responses/{id}", "A stored response", "GET", Dialect.RESPONSES)
CANCEL_RESPONSE = Route("/v1/responses/{id}/cancel", "Cancel a background response")

_BY_PATH = {route.path: route for route in ROUTES}
_FOLLOW_UP = re.compile(f"/v1/responses/({RESPONSE_ID})(/cancel)?")


def find(path: str) -> tuple[Route, str | None] | None:
    """The route, and the response id if the path has one."""
    if route := _BY_PATH.get(path):
        return route, None
    if match := _FOLLOW_UP.fullmatch(path):
        return CANCEL_RESPONSE if match[2] else GET_RESPONSE, match[1]
    return None
