"""A fixed prompt, whose answer shows whether a woken engine still has the right weights."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass

from engines.vllm.client import BAD_JSON, EngineClient, EngineFault
from engines.vllm.logprobs import FIRST_TOKEN, TOLERANCE, Logprobs, deviation

# The prompt is shorter than one KV block, so it is never answered from the prefix cache.
_PROMPT = "One, two, three,"
# After a wake, a pooling model's vector may differ by this fraction of its norm.
_VECTOR_TOLERANCE = 0.05


@dataclass(frozen=True)
class Canary:
    """An engine's answer to the fixed prompt: logprobs, or a vector from a pooling model."""

    model: str
    # Two tokens are compared, since prefill makes the first and decoding, with other kernels, the
    # second.
    logprobs: list[Logprobs]
    vector: list[float]

    @classmethod
    async def ask(cls, client: EngineClient, model: str) -> "Canary | None":
        """Get the engine's answer to the fixed prompt, or None if the model takes no text."""
        body = {"model": model, "prompt": _PROMPT, **FIRST_TOKEN, "max_tokens": 2}
        _, reply = await client.call("POST", "/v1/completions", body, seconds=None)
        with suppress(*BAD_JSON):
            first, *later = json.loads(reply)["choices"][0]["logprobs"]["top_logprobs"]
            return cls(model, [dict(first), *map(dict, later)], [])
        _, reply = await client.call("POST", "/pooling", {"model": model, "input": _PROMPT}, None)
        with suppress(*BAD_JSON):
            pooled = json.loads(reply)["data"][0]["data"]
            # A model that gives a vector for each token is judged by the last one.
            vector = pooled[-1] if isinstance(pooled[-1], list) else pooled
            return cls(model, [], list(map(float, vector)))
        return None

    async def check(self, client: EngineClient) -> None:
        """Raise EngineFault if the engine now answers differently."""
        again = await self.ask(client, self.model) or Canary(self.model, [], [])
        if self.vector and not again._is_near(self.vector):
            raise EngineFault("its embeddings have changed since its sleep")
        for before, after in zip(self.logprobs, [*again.logprobs, {}], strict=False):
            if (gap := deviation(before, after)) > TOLERANCE:
                raise EngineFault(f"its logprobs are off by {gap:.2f} since its sleep")
            if max(before, key=before.__getitem__) != max(after, key=after.__getitem__):
                return  # Another token won a near tie, so the later tokens are not comparable.

    def _is_near(self, vector: list[float]) -> bool:
        tolerance = _VECTOR_TOLERANCE * math.hypot(*vector)
        return len(self.vector) == len(vector) and math.dist(self.vector, vector) <= tolerance
