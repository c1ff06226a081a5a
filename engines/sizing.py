"""How a model fits on GPUs, worked out from its config and the size of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from engines.cards import CARDS, Card
from engines.errors import SetupError
from engines.host import GIB
from engines.hub import Description
from engines.model import DTYPE_BYTES, kv_bytes_per_token, kv_heads, unusual_cache
from engines.placement import USUAL_SHARE

# What vLLM keeps back beside the weights: CUDA's own, and one batch's activations.
FIXED_BYTES = int(0.7 * GIB)
BATCH_TOKENS = 8192
COMFORTABLE_WEIGHTS = 0.7  # of the memory; more leaves too little for the KV cache
PREFILL_EFFICIENCY = 0.45  # of a card's peak
_WIDTHS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Choices:
    max_model_len: int | None = None
    share: float = USUAL_SHARE
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None


class Model:
    def __init__(self, name: str, description: Description, choices: Choices) -> None:
        self.name, self.description, self.choices = name, description, choices
        self._config = config = description.config
        dtype = {"float": "float32"}.get(choices.dtype, choices.dtype)
        if not (token_bytes := kv_bytes_per_token(config, dtype, choices.kv_cache_dtype)):
            kind = (config.get("architectures") or [config.get("model_type", "unnamed")])[0]
            raise SetupError(
                f"kvgate can't size the KV cache of {name}: its architecture, {kind}, has "
                f"{unusual_cache(config) or 'a config of a form that it does not know'}.",
                "Start it once, and read the KV cache's size in the worker's log.",
            )
        self.token_bytes = token_bytes
        self.longest: int | None = config.get("max_position_embeddings")
        self.context = choices.max_model_len or self.longest or BATCH_TOKENS
        self.weight_bytes = self._weight_bytes(DTYPE_BYTES.get(dtype, 2))

    def kv_tokens(self, card: Card, width: int) -> int:
        config = self._config
        numbers = (
            2 * config.get("hidden_size", 0) + 3 * (config.get("intermediate_size") or 0) / width
        )
        room = card.memory_bytes * self.choices.share - FIXED_BYTES - 2 * BATCH_TOKENS * numbers
        # With more GPUs than KV heads, each keeps a copy of one. A latent cache is never split.
        split = 1 if config.get("kv_lora_rank") else min(width, kv_heads(config)[0])
        return max(0, int((room - self.weight_bytes / width) * split / self.token_bytes))

    def best_width(self, card: Card, gpus: int) -> int | None:
        """The fewest GPUs for a worker, since more workers serve more than wider ones do."""
        heads = self._config["num_attention_heads"]
        widths = [w for w in _WIDTHS if w <= gpus and not heads % w]
        fitting = [w for w in widths if self.kv_tokens(card, w) >= self.context]
        roomy = (
            w for w in fitting if self.weight_bytes / w <= COMFORTABLE_WEIGHTS * card.memory_bytes
        )
        return next(roomy, fitting[-1] if fitting else None)

    def break_even(self, card: Card, width: int) -> float | None:
        """Bytes a second at which loading a prompt's cache takes as long as computing it."""
        if not (card.teraflops and (parameters := self._parameters(active=True))):
            return None
        return (
            self.token_bytes * PREFILL_EFFICIENCY * card.teraflops * 1e12 * width / (2 * parameters)
        )

    def mends(self, card: Card, gpus: int) -> Iterator[str]:
        """Changes that would each make it fit."""
        heads = self._config["num_attention_heads"]
        widest = max(w for w in _WIDTHS if w <= gpus and not heads % w)
        if (tokens := self.kv_tokens(card, widest)) >= 1024:
            yield f"lower --max-model-len to {tokens // 1024 * 1024}"
        if width := self.best_width(card, max(_WIDTHS)):
            yield f"use {width} of these GPUs"
        if larger := next((c for c in CARDS.values() if self.best_width(c, gpus)), None):
            yield f"use {larger.name}:{self.best_width(larger, gpus)}"
        changes = {
            "--kv-cache-dtype fp8": replace(self.choices, kv_cache_dtype="fp8"),
            "--quantization fp8": replace(self.choices, quantization="fp8"),
        }
        for flag, changed in changes.items() if card.has_fp8 else ():
            if Model(self.name, self.description, changed).best_width(card, gpus):
                yield f"add {flag}"
        yield "choose a smaller or more quantized checkpoint"

    def _weight_bytes(self, width: int) -> int:
        config = self._config
        if config.get("quantization_config"):
            size: float = self.description.weight_bytes
        else:
            stored = DTYPE_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")), 2)
            parameters = self.description.weight_bytes / stored or self._parameters(active=False)
            # Embeddings stay as they are when the rest is quantized at load.
            kept = (
                min(parameters, self._embeddings)
                if self.choices.quantization == "fp8"
                else parameters
            )
            size = kept * width + (parameters - kept)
        if not size:
            raise SetupError(f"The size of {self.name}'s weights is unknown.", "Download it first.")
        return int(size)

    @property
    def _embeddings(self) -> int:
        tables = 1 if self._config.get("tie_word_embeddings") else 2
        return int(tables * self._config.get("vocab_size", 0) * self._config.get("hidden_size", 0))

    def _parameters(self, *, active: bool) -> int:
        """By the usual shape of a decoder; 0 if the config does not give that."""
        config = self._config
        experts = config.get("num_experts") or config.get("num_local_experts")
        experts = experts or config.get("n_routed_experts") or 1
        used = config.get("num_experts_per_tok", 1) if active else experts
        inner = config.get("moe_intermediate_size") or config.get("intermediate_size")
        if not (inner and config.get("hidden_size")):
            return 0
        shared, size = kv_heads(config)
        layer = 2 * (config["num_attention_heads"] + shared) * size + 3 * inner * used
        body = int(config["num_hidden_layers"] * config["hidden_size"] * layer)
        return body if active else body + self._embeddings
