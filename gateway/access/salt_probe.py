"""Tests whether an engine lets a request with one `cache_salt` hit the KV cached under another."""

import asyncio
import secrets
from collections.abc import Callable
from typing import NamedTuple

from engines.tasks import now
from engines.text import printable
from engines.vllm.client import EngineClient, EngineFault
from engines.vllm.metrics import EngineMetrics
from gateway.usage.record import find_usage

# Each probe's prompt begins with this, so that the engine's operator can tell what it is.
MARK = "kvgate tests cache_salt"
REPLY_SECONDS = 300
ASSUMED_CONTEXT_TOKENS = 4096
# Only whole KV blocks are cached, and some models' blocks hold thousands of tokens.
_PROMPT_LENGTHS = (2000, 16000)
_TEMPLATE_TOKENS = 200
_MAX_QUOTE_BYTES = 300
# Once a prefill takes this long, a cache hit would be plainly faster, so the prompt need not grow.
_LONG_ENOUGH_SECONDS = 0.2
_NOISE_SECONDS = 0.02
_MAX_TRIALS = 3
# A prompt is repeated only after this long, since a KV connector stores it after the reply.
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
    # At least this many of the prompt's tokens came from a cache.
    hits: float
    is_exact: bool


class _Trial(NamedTuple):
    """One new prompt, sent twice under one salt and then under another."""

    cold: _Reply
    same_salt: _Reply
    other_salt: _Reply


class SaltProbe:
    def __init__(self, client: EngineClient, route: str, model: str, context_tokens: int) -> None:
        self._client = client
        # Any other route is tested as a chat, since all routes use the same caches.
        self._route = route if route in _BODIES else "/v1/chat/completions"
        self._model = model
        # Lengths are in characters. Each is at most one token, so the prompt fits the context.
        longest = max(_TEMPLATE_TOKENS // 2, context_tokens - _TEMPLATE_TOKENS)
        self._lengths = sorted({min(length, longest) for length in _PROMPT_LENGTHS})

    async def finds_leak(self) -> bool:
        """Return whether one salt hits another's KV. May raise EngineFault or ProbeRefused."""
        for length in self._lengths:
            trials = [await self._trial(length)]
            while not trials[-1].other_salt.is_exact and len(trials) < _MAX_TRIALS:
                trials.append(await self._trial(length))
            cold, same_salt, other_salt = trials[-1]
            if other_salt.is_exact:
                if other_salt.hits > cold.hits:
                    return True
                if same_salt.hits > cold.hits:
                    return False
                continue
            # A load balancer may show the metrics of an engine that did not get the prompt, so an
            # inexact count is believed only if every trial agrees.
            if all(trial.other_salt.hits > trial.cold.hits for trial in trials):
                return True
            # Fall back on timing. Other traffic only slows a reply, so compare the fastest ones.
            cold_seconds = min(trial.cold.seconds for trial in trials)
            if cold_seconds > _LONG_ENOUGH_SECONDS or length == self._lengths[-1]:
                other_seconds = min(trial.other_salt.seconds for trial in trials)
                return other_seconds < cold_seconds / 2 - _NOISE_SECONDS
        return False

    async def _trial(self, length: int) -> _Trial:
        text = f"{MARK} {secrets.token_hex(length)}"[:length]
        salt, other_salt = secrets.token_hex(16), secrets.token_hex(16)
        cold = await self._ask(text, salt)
        if (await self._client.stats()).external_queries:
            await asyncio.sleep(_STORE_SECONDS)
        return _Trial(cold, await self._ask(text, salt), await self._ask(text, other_salt))

    async def _ask(self, text: str, salt: str) -> _Reply:
        body = _BODIES[self._route](text) | {"model": self._model, "cache_salt": salt}
        before, began = await self._client.stats(), now()
        status, reply = await self._client.call("POST", self._route, body, REPLY_SECONDS)
        seconds = now() - began
        if status >= 500 or status == 429:
            raise EngineFault(f"it {ProbeRefused(status, reply)}")
        if status != 200:
            raise ProbeRefused(status, reply)
        if not (usage := find_usage(reply)):
            return _Reply(seconds, 0, is_exact=False)
        if usage.cached_tokens is not None:
            return _Reply(seconds, usage.cached_tokens, is_exact=True)
        after = await self._client.stats()
        return _Reply(seconds, *_counted_hits(usage.prompt_tokens, before, after))


def _counted_hits(tokens: int, before: EngineMetrics, after: EngineMetrics) -> tuple[float, bool]:
    """Return the fewest hits that a prompt of `tokens` can have had, and whether that is exact.

    vLLM counts a prompt's tokens and hits in the step that gives its first token, so they are in
    the metrics by the time that the reply has arrived.
    """
    total_before, total = (each.gpu_hits + (each.external_hits or 0) for each in (before, after))
    hits, others_tokens = total - total_before, after.prompt_tokens - before.prompt_tokens - tokens
    # The counters prove nothing if they were reset, missed this prompt, or never show a hit.
    if not after.continues(before) or others_tokens < 0 or (after.has_prefix_cache and not total):
        return 0, False
    return max(0, hits - others_tokens), not (hits and others_tokens)
