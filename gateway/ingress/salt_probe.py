"""Measures whether one `cache_salt` can hit another's KV, as a key that snoops would find out."""

import asyncio
import secrets
from collections.abc import Callable
from typing import NamedTuple

from engines.tasks import now
from engines.text import printable
from engines.vllm.client import EngineClient, EngineFault
from gateway.proxy.usage import find_usage

# Each probe's prompt begins with this, so that the engine's operator can tell what it is.
MARK = "kvgate tests cache_salt"
REPLY_SECONDS = 300
ASSUMED_CONTEXT_TOKENS = 4096
# A prompt hits nothing until it fills a block, which has thousands of tokens in some models.
_PROMPT_LENGTHS = (2000, 8000, 32000)
_TEMPLATE_TOKENS = 200
_MAX_QUOTE_BYTES = 300
# If a prompt takes this long, a hit would show in its time, so no longer one is needed.
_LONG_ENOUGH_SECONDS = 0.5
_NOISE_SECONDS = 0.02
# A busy engine's times vary by chance, so they must show a hit this often in a row.
_TIMED_TRIALS = 3
# A KV connector stores a prompt after the reply has been sent.
_STORE_SECONDS = 1.0


def _chat(text: str) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


def _pair(text: str) -> dict[str, object]:
    return {"query": "a", "queries": "a", "documents": [text]}


_BODIES: dict[str, Callable[[str], dict[str, object]]] = {
    "/v1/chat/completions": _chat,
    "/v1/messages": _chat,
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1, "store": False},
    **dict.fromkeys(("/v1/embeddings", "/pooling", "/classify"), lambda text: {"input": text}),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"), _pair),
}


class ProbeRefused(Exception):
    def __init__(self, status: int, reply: bytes) -> None:
        said = printable(reply[:_MAX_QUOTE_BYTES].decode(errors="replace"))
        super().__init__(f"answers a test of `cache_salt` with {status} {said}")
        self.status = status


class _Reply(NamedTuple):
    seconds: float
    cached_tokens: int | None
    # The tokens that the engine's KV connector has supplied to anybody so far, if it has one.
    external_hits: float | None

    def hits(self, cold: "_Reply") -> bool:
        if self.cached_tokens is not None:
            return self.cached_tokens > (cold.cached_tokens or 0)
        is_faster = self.seconds < cold.seconds / 2 - _NOISE_SECONDS
        return is_faster or (self.external_hits or 0) > (cold.external_hits or 0)


class SaltProbe:
    def __init__(self, client: EngineClient, route: str, model: str, context_tokens: int) -> None:
        self._client = client
        # A route that has no probe of its own shares the engine's caches with the chat.
        self._route = route if route in _BODIES else "/v1/chat/completions"
        self._model = model
        # A character of the prompt is at most one token.
        longest = max(_TEMPLATE_TOKENS // 2, context_tokens - _TEMPLATE_TOKENS)
        self._lengths = sorted({min(length, longest) for length in _PROMPT_LENGTHS})

    async def finds_leak(self) -> bool:
        """Raise EngineFault if the engine fails, or ProbeRefused if it refuses the requests."""
        for length in self._lengths:
            for _ in range(_TIMED_TRIALS):
                cold, same_salt, other_salt = await self._trial(length)
                if not other_salt.hits(cold):
                    break
                if other_salt.cached_tokens:
                    return True
            else:
                return True
            if same_salt.hits(cold) or cold.seconds > _LONG_ENOUGH_SECONDS:
                break
        return False

    async def _trial(self, length: int) -> tuple[_Reply, _Reply, _Reply]:
        text, salt = f"{MARK} {secrets.token_hex(length)}"[:length], secrets.token_hex(16)
        cold = await self._ask(text, salt)
        if cold.external_hits is not None:
            await asyncio.sleep(_STORE_SECONDS)
        other_salt = await self._ask(text, secrets.token_hex(16))
        return cold, await self._ask(text, salt), other_salt

    async def _ask(self, text: str, salt: str) -> _Reply:
        body = _BODIES[self._route](text) | {"model": self._model, "cache_salt": salt}
        began = now()
        status, reply = await self._client.call("POST", self._route, body, REPLY_SECONDS)
        seconds = now() - began
        if status >= 500 or status == 429:
            raise EngineFault(f"it {ProbeRefused(status, reply)}")
        if status != 200:
            raise ProbeRefused(status, reply)
        usage, stats = find_usage(reply), await self._client.stats()
        external_hits = (stats.external_hits or 0) if stats.external_queries else None
        return _Reply(seconds, usage.cached_tokens if usage else None, external_hits)
