"""Checks a KV tier: one worker prefills a prompt, and another must load its KV correctly.

An engine can report a hit and still have loaded garbage. So the first token's logprobs after the
load are compared with those that the first worker gets from its own GPU cache.
"""

import asyncio
import json
import random
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engines.cache.request_params import CHECK_PARAM, bypass
from engines.cache.tier import Tier
from engines.lifecycle.worker import Worker
from engines.versions import Mode
from engines.vllm.client import EngineFault
from engines.vllm.logprobs import FIRST_TOKEN, TOLERANCE, Logprobs, deviation, of_first_token

UNALIGNED_EXTRA = 37
# The pauses between writing a prompt and reading it back. A miss may only mean that the upload had
# not finished, so the check is repeated with each longer pause.
UPLOAD_WAIT_SECONDS = (1.5, 5, 15)
RAM_WAIT_SECONDS = (0.5, 5)
REQUEST_SECONDS = 600
# vLLM can't write a NaN logprob as JSON, so it answers 400 with this message.
_NAN_ERROR = "Out of range float values"
_WORDS = (
    "the a every old quiet red small keeper sailor river garden engine letter bird carries finds "
    "paints hides counts follows under beside without before and but then because today ."
)


@dataclass(frozen=True)
class Probe:
    seconds: float
    cached: int
    logprobs: Logprobs


@dataclass(frozen=True)
class PromptCheck:
    """The result of checking a KV tier with one prompt.

    One worker prefills the prompt, and runs it again from its GPU cache. The prompt's KV cache is
    then loaded from the tier, and the answers are compared.
    """

    tier: str
    tokens: int
    cached_tokens: int
    hit: bool
    deviation: float
    cold_seconds: float
    local_seconds: float
    tier_seconds: float

    @property
    def wrong(self) -> bool:
        return self.cached_tokens > 0 and not self.deviation <= TOLERANCE


@dataclass
class Verification:
    writer: str
    reader: str
    checks: list[PromptCheck] = field(default_factory=list)
    # The TTFT of a new prompt that bypasses the KV tiers, and is as long as that of `checks[0]`.
    recompute_seconds: float = 0.0
    bytes_per_token: int | None = None

    @property
    def is_wrong(self) -> bool:
        return any(check.wrong for check in self.checks)

    @property
    def failure(self) -> str | None:
        for check in sorted(self.checks, key=lambda check: not check.wrong):
            what = f"a prompt of {check.tokens} tokens from the {check.tier} tier"
            if check.wrong:
                return (
                    f"{self.reader} loaded {what} and answered wrongly: its logprobs are off "
                    f"by {check.deviation:.2f}, and {TOLERANCE} is allowed"
                )
            if not check.hit:
                return f"{self.reader} missed {what} (it reports {check.cached_tokens} cached)"
        return None

    def price(self, check: PromptCheck) -> float:
        """Return the TTFT when loading from the KV tier, divided by the TTFT when recomputing."""
        return check.tier_seconds / self.recompute_seconds


class Verifier:
    """Runs one check of a model's KV tiers.

    `tier` is None for attached engines, so the check can't tell which KV tier served a hit.
    """

    def __init__(self, workers: Sequence[Worker], tier: Tier | None, model: str) -> None:
        self._writer, self._reader = workers[0], workers[-1]
        self._tier = tier
        self._model = model
        # A chunk is at least one of vLLM's blocks. With recurrent layers a block can have thousands
        # of tokens, which is more than the configured chunk size.
        usual_tokens = tier.identity.chunk_tokens if tier else 256
        self._chunk = max(usual_tokens, self._reader.stats.block_tokens or 0)
        # This random text goes into the name of each chunk that the check writes, so that those
        # chunks can be deleted from disk and S3 afterwards.
        self._mark = f"kvgate{secrets.token_hex(8)}"
        # To test disk or S3, a request must miss both the GPU's prefix cache and RAM. kvgate's
        # plugin can force that for one request. Without it, the whole prefix cache is emptied.
        self._has_plugin = tier is not None and tier.connector.has_plugin
        # vLLM's own offload can't be relied on to load the chunk with a prompt's last token. For
        # sliding-window and recurrent layers, it keeps only the chunk that ends before that token.
        self._loads_last_chunk = not (tier and tier.identity.mode is Mode.NATIVE)

    async def run(self, tokens: int, *, ram: bool = False) -> Verification:
        """Check the S3 tier, or else the disk tier, with prompts of about `tokens` tokens.

        With `ram`, also check the RAM tier. Doing so may empty one worker's GPU prefix cache.
        """
        limit = self._writer.models[self._model].get("max_model_len") or tokens + self._chunk
        min_chunks = 1 if self._loads_last_chunk else 2
        aligned = min(max(tokens, min_chunks * self._chunk), limit - UNALIGNED_EXTRA - 1)
        aligned -= aligned % self._chunk
        if aligned < min_chunks * self._chunk:
            raise EngineFault(f"its context of {limit} tokens is too short for a check")
        result = Verification(self._writer.name, self._reader.name)
        result.bytes_per_token = self._tier.bytes_per_token if self._tier else None
        for worker in dict.fromkeys([self._writer, self._reader]):
            # An engine's first request is slow, so warm the engine up before timing it.
            await self._ask(worker, await self._fresh(self._chunk + 1))
        unstored = {"kv_transfer_params": bypass()}
        recomputed = await self._ask(self._writer, await self._fresh(aligned), unstored)
        result.recompute_seconds = recomputed.seconds

        lengths = (aligned, aligned + UNALIGNED_EXTRA)
        if self._tier is None or self._tier.shared:
            for wait in UPLOAD_WAIT_SECONDS:
                result.checks = await self._through_shared(lengths, wait)
                if not result.failure or result.is_wrong:
                    break
        if ram:
            for wait in RAM_WAIT_SECONDS:
                check = await self._through_ram(aligned, wait)
                if check.hit or check.wrong:
                    break
            result.checks.append(check)
        if self._tier:
            await self._tier.stores.remove_marked(self._mark)
        return result

    async def _through_shared(self, lengths: Sequence[int], wait: float) -> list[PromptCheck]:
        written = [await self._write(length) for length in lengths]
        await asyncio.sleep(wait)
        tier = self._tier
        if self._reader is self._writer and not self._has_plugin:
            await self._writer.clear_gpu_cache()
        if tier and tier.disk and tier.s3:
            await tier.stores.remove_marked(self._mark, ["disk"])
        name = tier.shared if tier and tier.shared else "external"
        return [await self._read(name, self._reader, *prompt) for prompt in written]

    async def _through_ram(self, length: int, wait: float) -> PromptCheck:
        prompt = await self._write(length)
        await asyncio.sleep(wait)
        if not self._has_plugin:
            await self._writer.clear_gpu_cache()
        return await self._read("ram", self._writer, *prompt)

    async def _write(self, length: int) -> tuple[list[int], Probe, Probe]:
        prompt = await self._fresh(length)
        return prompt, await self._ask(self._writer, prompt), await self._ask(self._writer, prompt)

    async def _read(
        self, tier: str, reader: Worker, prompt: list[int], cold: Probe, warm: Probe
    ) -> PromptCheck:
        before = await self._counters(reader)
        loaded = await self._ask(reader, prompt, self._fields_to_read(tier), source="loaded")
        chunks = (len(prompt) - (0 if self._loads_last_chunk else 1)) // self._chunk
        # vLLM always computes a prompt's last token, and can recompute that token's whole block.
        block_tokens = reader.stats.block_tokens or 16
        expected = max(
            1, min(chunks * self._chunk, (len(prompt) - 1) // block_tokens * block_tokens)
        )
        hit = loaded.cached >= expected and await self._counters_rise(
            reader, before, expected, 0 if tier == "ram" else chunks
        )
        gap = deviation(warm.logprobs, loaded.logprobs)
        return PromptCheck(
            tier, len(prompt), loaded.cached, hit, gap, cold.seconds, warm.seconds, loaded.seconds
        )

    def _fields_to_read(self, tier_name: str) -> dict[str, Any]:
        """Return the request fields that skip the GPU's cache, and RAM unless RAM is under test."""
        if not self._has_plugin:
            return {}
        check = {"salt": self._mark, "skip_ram": tier_name != "ram"}
        return {"cache_salt": secrets.token_hex(8), "kv_transfer_params": {CHECK_PARAM: check}}

    async def _counters_rise(
        self, reader: Worker, before: tuple[float | None, ...], *amounts: float
    ) -> bool:
        """Return whether vLLM's and LMCache's counters of loaded KV rise by at least `amounts`."""
        for _ in range(20):  # The counters are published a moment after the reply.
            counters = zip(before, await self._counters(reader), amounts, strict=True)
            if all(old is None or (new or 0) - old >= expected for old, new, expected in counters):
                return True
            await asyncio.sleep(0.1)
        return False

    async def _counters(self, reader: Worker) -> tuple[float | None, ...]:
        external = (await reader.client.stats()).external_hits
        return external, await self._tier.connector.chunks_loaded() if self._tier else None

    async def _fresh(self, length: int) -> list[int]:
        words = random.SystemRandom().choices(_WORDS.split(), k=2 * length)
        reply = await self._post(self._writer, "/tokenize", {"prompt": " ".join(words)})
        return list(reply["tokens"][:length])

    async def _ask(
        self,
        worker: Worker,
        prompt: list[int],
        extra: Mapping[str, Any] | None = None,
        *,
        source: str = "gpu",
    ) -> Probe:
        """Ask for one token. The worker's statistics credit any cached tokens to `source`."""
        body = {"prompt": prompt, **FIRST_TOKEN}
        if self._has_plugin:
            body["kv_transfer_params"] = {CHECK_PARAM: {"salt": self._mark}}
        began = time.perf_counter()
        try:
            reply = await self._post(worker, "/v1/completions", {**body, **(extra or {})})
        except EngineFault as fault:
            if source != "loaded" or _NAN_ERROR not in str(fault):
                raise
            # The same prompt gave no NaN when it was prefilled, so the loaded KV is corrupt.
            return Probe(time.perf_counter() - began, cached=len(prompt), logprobs={})
        seconds = time.perf_counter() - began
        cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        worker.activity.check_tokens.update({source: cached, "recomputed": len(prompt) - cached})
        return Probe(seconds, cached, of_first_token(reply))

    async def _post(self, worker: Worker, path: str, body: Mapping[str, Any]) -> Any:
        request = {"model": self._model, **body}
        # Each data-parallel rank has its own caches, so all of a check's requests go to rank 0.
        rank = 0 if worker.ranks > 1 else None
        status, reply = await worker.client.call("POST", path, request, REQUEST_SECONDS, rank)
        if status != 200:
            said = reply[:300].decode(errors="replace")
            raise EngineFault(f"{worker.name} answers {path} with {status}: {said}")
        return json.loads(reply)
