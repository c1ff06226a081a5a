"""The simulated engine's connector to the simulated `lmcache server`.

It obeys the options in a request's `kv_transfer_params` that skip loading or limit storing.
"""

from typing import Any

import aiohttp
import xxhash

from engines.cache.plugin.kvgate_lmcache.lookup import Check
from loadtests.engine.batching import TOKEN_BYTES
from loadtests.engine.tiers import CONTENT_BYTES

CHUNK_TOKENS = 256


class CacheClient:
    def __init__(self, model: str, dtype: str, session: aiohttp.ClientSession) -> None:
        self._model = model.replace("/", "_")
        self._dtype = dtype
        self._session = session

    async def load(self, prompt: bytes, body: dict[str, Any], gpu_tokens: int) -> tuple[int, bool]:
        """Return how many of the prompt's tokens are cached, and whether their KV is correct."""
        params = body.get("kv_transfer_params") or {}
        if params.get("lmcache.skip_load"):
            return 0, True
        chunks = self._chunks(prompt, body)
        on_gpu = gpu_tokens // CHUNK_TOKENS
        asked = {"keys": list(chunks), "on_gpu": on_gpu, "params": params}
        loaded = await self._post("/load", asked) or []
        is_correct = loaded == list(chunks.values())[on_gpu : on_gpu + len(loaded)]
        return (on_gpu + len(loaded)) * CHUNK_TOKENS, is_correct

    async def store(self, prompt: bytes, body: dict[str, Any]) -> None:
        params = body.get("kv_transfer_params") or {}
        limit_tokens = params.get("lmcache.max_offload_tokens", len(prompt))
        if chunks := self._chunks(prompt[: limit_tokens * TOKEN_BYTES], body):
            await self._post("/store", {"chunks": chunks, "params": params})

    def _chunks(self, prompt: bytes, body: dict[str, Any]) -> dict[str, str]:
        """Map each chunk's name to its content in hex. As in LMCache, names omit the dtype."""
        check = Check.of(body.get("kv_transfer_params"))
        salt = check.salt if check else body.get("cache_salt")
        suffix = f"@{salt}" if salt else ""
        size = CHUNK_TOKENS * TOKEN_BYTES
        chunks, link = {}, 0
        for end in range(size, len(prompt) + 1, size):
            link = xxhash.xxh64_intdigest(prompt[end - size : end], link)
            content = f"{link:x} {self._dtype} ".encode() * CONTENT_BYTES
            chunks[f"{self._model}@{link:x}{suffix}"] = content[:CONTENT_BYTES].hex()
        return chunks

    async def _post(self, path: str, body: object) -> Any:
        """Return the server's reply, or None if the server is down."""
        try:
            async with self._session.post(f"http://localhost{path}", json=body) as reply:
                return await reply.json()
        except aiohttp.ClientError:
            return None
