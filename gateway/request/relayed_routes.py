"""Lists the engine routes that the gateway relays. Clients can reach no other engine route."""

import re
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from gateway.http.sse import Dialect
from gateway.request.field_names import Api
from gateway.request.late_system import MESSAGES, RESPONSES, Shape

# A response id goes into the path of a call to an engine, so it must never be "." or "..".
RESPONSE_ID = r"[A-Za-z0-9_-][A-Za-z0-9_.:-]{0,199}"
# vLLM's /v1/completions stops after this many tokens if `max_tokens` is absent or null.
DEFAULT_COMPLETION_TOKENS = 16


class Route(Struct, frozen=True):
    path: str
    summary: str
    method: str = "POST"
    dialect: Dialect = Dialect.OPENAI
    multipart: bool = False
    # The request's prompt ends up in the engine's prefix cache.
    caches: bool = False
    # The request runs the model. /tokenize does not, so it adds nothing to a worker's load.
    computes: bool = True
    takes_kv_params: bool = False
    # This field limits the output tokens, on a route that generates any.
    limit_field: str | None = None
    # A stream has token counts only if its `stream_options` ask for them.
    has_optional_usage: bool = False
    # vLLM reports an aborted request as a success.
    hides_aborts: bool = False
    # vLLM serves the route only if it is started with this flag or variable.
    needs: str | None = None
    # These fields of the body are lists of media URLs.
    url_lists: tuple[str, ...] = ()
    # This says where the route's messages are, if `late_system.py` must rewrite them.
    conversation: Shape | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the path, since the process that parses large bodies has the same routes."""
        return _route_at, (self.path,)

    @property
    def api(self) -> Api:
        return next((api for api in Api if self.path.startswith(api.value)), Api.CHAT)


class RouteMatch(NamedTuple):
    route: Route
    response_id: str | None = None


_generating = partial(Route, caches=True, takes_kv_params=True, limit_field="max_tokens")
_hiding_aborts = partial(_generating, hides_aborts=True)
_audio = partial(Route, multipart=True, hides_aborts=True)
_scale_out = partial(Route, computes=False, needs="--enable-scale-out")
_COMPLETING = ("/v1/chat/completions", "/v1/completions")
_CONVERSATIONS = {"/v1/messages": MESSAGES, "/v1/responses": RESPONSES}
CHAT = _generating("/v1/chat/completions", "Chat completions", has_optional_usage=True)
ROUTES = (
    CHAT,
    _generating("/v1/completions", "Completions", has_optional_usage=True),
    Route("/v1/embeddings", "Embeddings", caches=True),
    _hiding_aborts(
        "/v1/responses",
        "Responses",
        dialect=Dialect.RESPONSES,
        limit_field="max_output_tokens",
        conversation=RESPONSES,
    ),
    _generating(
        "/v1/messages", "Anthropic's messages", dialect=Dialect.ANTHROPIC, conversation=MESSAGES
    ),
    Route(
        "/v1/messages/count_tokens",
        "Count the tokens of messages",
        computes=False,
        conversation=MESSAGES,
    ),
    _generating("/v1/chat/completions/batch", "Several chat completions"),
    _hiding_aborts("/cohere/v2/chat", "Cohere's chat", needs="VLLM_ENABLE_COHERE_API=1"),
    Route("/pooling", "Pooled hidden states", caches=True),
    Route("/classify", "Classify", caches=True),
    Route("/v2/embed", "Cohere's embeddings", url_lists=("images",)),
    Route("/generative_scoring", "Score with a generative model"),
    Route("/v1/decisions", "Decisions", caches=True),
    Route("/v1/systemone", "Structured decisions", url_lists=("images", "audio", "videos")),
    *(Route(path, "Rerank") for path in ("/v1/rerank", "/v2/rerank", "/rerank")),
    *(Route(path, "Score") for path in ("/v1/score", "/score")),
    _audio("/v1/audio/transcriptions", "Transcribe audio"),
    _audio("/v1/audio/translations", "Translate audio"),
    Route("/tokenize", "Text to token ids", computes=False),
    Route("/detokenize", "Token ids to text", computes=False),
    *(
        _scale_out(f"{api}/render", "A request as token ids", conversation=_CONVERSATIONS.get(api))
        for api in (*_COMPLETING, "/v1/messages", "/v1/responses", "/cohere/v2/chat")
    ),
    *(_scale_out(f"{api}/derender", "Token ids as a reply") for api in _COMPLETING),
)
JSON_PATHS = tuple(route.path for route in ROUTES if not route.multipart)
TOKENIZER_INFO = Route(
    "/tokenizer_info",
    "The tokenizer's settings",
    "GET",
    computes=False,
    needs="--enable-tokenizer-info-endpoint",
)
GET_RESPONSE = Route("/v1/responses/{id}", "A stored response", "GET", Dialect.RESPONSES)
DELETE_RESPONSE = Route("/v1/responses/{id}", "Delete a stored response", "DELETE")
CANCEL_RESPONSE = Route("/v1/responses/{id}/cancel", "Cancel a background response")

_BY_PATH = {route.path: RouteMatch(route) for route in (*ROUTES, TOKENIZER_INFO)}
_FOLLOW_UP = re.compile(f"/v1/responses/({RESPONSE_ID})(/cancel)?")


def _route_at(path: str) -> Route:
    return _BY_PATH[path].route


def with_version(url: object) -> str:
    """Add /v1 to a route's path if it is missing, as it is in Azure's batch files."""
    return f"/v1{url}" if url not in JSON_PATHS and f"/v1{url}" in JSON_PATHS else str(url)


def find(path: str, method: str) -> RouteMatch | None:
    """Return the path's relayed route, with the id of a stored response if the path has one."""
    if known := _BY_PATH.get(path):
        return known
    if match := _FOLLOW_UP.fullmatch(path):
        if match[2]:
            return RouteMatch(CANCEL_RESPONSE, match[1])
        return RouteMatch(DELETE_RESPONSE if method == "DELETE" else GET_RESPONSE, match[1])
    return None
