"""A middleware for vLLM that bounds its store of responses, and deletes from it.

vLLM keeps every response of /v1/responses until it exits, and has no route to delete one.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_BYTES = 1 << 30
# Estimates of Python's memory overhead for a stored response, and for each event of its stream.
_RESPONSE_BYTES = 10_000
_EVENT_BYTES = 1000
_ROUTE = "/v1/responses"
# The gateway ends each response's id with a tag for the API key that owns the response.
_OWNER_TAG = re.compile(r"_kv2_\w{16}$")


class _Watched(dict[str, Any]):
    """A dict that reports each assignment."""

    def __init__(self, on_set: Callable[[str], None]) -> None:
        self._on_set = on_set

    def __setitem__(self, response_id: str, value: Any) -> None:
        super().__setitem__(response_id, value)
        self._on_set(response_id)


class ResponseStore:
    """Limits the memory of the dicts in which vLLM's `OpenAIServingResponses` keeps responses."""

    def __init__(self, serving: Any, max_bytes: int = MAX_BYTES) -> None:
        self._serving = serving
        self._max_bytes = max_bytes
        # Each owner's responses with their sizes, the oldest first.
        self._sizes: dict[str, dict[str, int]] = {}
        self._totals: Counter[str] = Counter()
        serving.msg_store = _Watched(self._count)
        serving.response_store = _Watched(self._count)
        self._generate = serving.responses_full_generator
        serving.responses_full_generator = self._generate_and_check

    def delete(self, response_id: str) -> bool:
        serving = self._serving
        self._resize(response_id, 0)
        if task := serving.background_tasks.get(response_id):
            task.cancel()
        serving.event_store.pop(response_id, None)
        serving.response_store.pop(response_id, None)
        return serving.msg_store.pop(response_id, None) is not None

    async def _generate_and_check(
        self, request: Any, params: Any, results: Any, context: Any, *more: Any, **options: Any
    ) -> Any:
        """Mark a response as failed if the engine aborted it. vLLM would store it as completed."""
        response = await self._generate(request, params, results, context, *more, **options)
        stored = self._serving.response_store.get(request.request_id)
        if stored and stored.status == "completed" and _finish_reason(context) == "abort":
            self._serving.response_store[stored.id] = stored.model_copy(update={"status": "failed"})
        return response

    def _count(self, response_id: str) -> None:
        serving = self._serving
        if response_id not in serving.msg_store:
            # vLLM stores the prompt before the response. If the prompt is gone, the response was
            # deleted while it was being generated, and must not come back.
            self.delete(response_id)
            return
        texts = serving.msg_store[response_id], serving.response_store.get(response_id)
        events, _ = serving.event_store.get(response_id, ((), None))
        self._resize(response_id, _RESPONSE_BYTES + len(repr(texts)) + len(events) * _EVENT_BYTES)
        while self._totals.total() > self._max_bytes:
            # Evict from the API key that stores the most, so that no key can push out the others.
            [(owner, _)] = self._totals.most_common(1)
            self.delete(next(iter(self._sizes[owner])))

    def _resize(self, response_id: str, size: int) -> None:
        owner = tag[0] if (tag := _OWNER_TAG.search(response_id)) else ""
        sizes = self._sizes.setdefault(owner, {})
        self._totals[owner] += size - sizes.pop(response_id, 0)
        if size:
            sizes[response_id] = size
        elif not sizes:
            del self._sizes[owner], self._totals[owner]


def _finish_reason(context: Any) -> str | None:
    """Read the finish reason, which vLLM keeps in another place if the model has a parser."""
    if output := getattr(context, "final_output", None):
        context = output.outputs[0]
    return getattr(context, "finish_reason", None)


class BoundedResponses:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._store: ResponseStore | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"].startswith(_ROUTE):
            # This is looked up at each request, since vLLM creates `openai_serving_responses` after
            # the middleware, and only for a model that generates text.
            serving = getattr(scope["app"].state, "openai_serving_responses", None)
            self._store = self._store or (ResponseStore(serving) if serving else None)
            if self._store and scope["method"] == "DELETE":
                existed = self._store.delete(scope["path"].removeprefix(f"{_ROUTE}/"))
                app = JSONResponse({"deleted": existed}, 200 if existed else 404)
        await app(scope, receive, send)
