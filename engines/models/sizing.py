"""How a model fits on GPUs, worked out from its config and the size of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from engines.errors import SetupError
from engines.host.gpu_specs import CARDS, Card
from engines.host.placement import USUAL_SHARE
from engines.host.resources import GIB
from engines.models.hf_config import (
    DTYPE_BYTES,
    embedding_parameters,
    kv_bytes_per_token,
    kv_heads,
    layer_parameters,
    longest_context,
    splits_over,
    unusual_cache,
)
from engines.models.hub import Description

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


def weight_bytes(description: Description, choices: Choices) -> int:
    """As loaded. Estimated from the config if the files' size is unknown; 0 if that fails too."""
    config = description.config
    if config.get("quantization_config"):
        return description.weight_bytes
    stored = DTYPE_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")), 2)
    layers, embeddings = layer_parameters(config, active=False), embedding_parameters(config)
    parameters = description.weight_bytes / stored or (layers and layers + embeddings)
    # Embeddings stay as they are when the rest is quantized at load.
    kept = min(parameters, embeddings) if choices.quantization == "fp8" else parameters
    return int(kept * DTYPE_BYTES.get(choices.dtype, 2) + parameters - kept)


class Unsizable(SetupError):
    pass


class Model:
    def __init__(self, name: str, description: Description, choices: Choices) -> None:
        self.name, self.description, self.choices = name, description, choices
        self._config = config = description.config
        self.weight_bytes = weight_bytes(description, choices)
        if not (token_bytes := kv_bytes_per_token(config, choices.dtype, choices.kv_cache_dtype)):
            kind = (config.get("architectures") or [config.get("model_type", "unnamed")])[0]
            known = f" Its weights take {self.weight_bytes / GIB:.1f} GiB."
            raise Unsizable(
                f"kvgate can't size the KV cache of {name}: its architecture, {kind}, has "
                f"{unusual_cache(config) or 'a config of a form that it does not know'}."
                f"{known if description.weight_bytes else ''}",
                "Start it once, and read the KV cache's size in the worker's log.",
            )
        if not self.weight_bytes:
            raise Unsizable(f"The size of {name}'s weights is unknown.", "Download it first.")
        self.token_bytes = token_bytes
        self.context = choices.max_model_len or longest_context(config) or BATCH_TOKENS

    def kv_tokens(self, card: Card, width: int) -> int:
        config = self._config
        inner = config.get("intermediate_size")
        numbers = (
            2 * config.get("hidden_size", 0) + 3 * (inner if type(inner) is int else 0) / width
        )
        room = card.memory_bytes * self.choices.share - FIXED_BYTES - 2 * BATCH_TOKENS * numbers
        # With more GPUs than KV heads, each keeps a copy of one. A latent cache is never split.
        split = 1 if config.get("kv_lora_rank") else min(width, kv_heads(config)[0])
        return max(0, int((room - self.weight_bytes / width) * split / self.token_bytes))

    def best_width(self, card: Card, gpus: int) -> int | None:
        """The fewest GPUs for a worker, since more workers serve more than wider ones do."""
        fitting = self._fitting_widths(card, gpus)
        roomy = (
            w for w in fitting if self.weight_bytes / w <= COMFORTABLE_WEIGHTS * card.memory_bytes
        )
        return next(roomy, fitting[-1] if fitting else None)

    def break_even(self, card: Card, width: int) -> float | None:
        """Bytes a second at which loading a prompt's cache takes as long as computing it."""
        if not (card.teraflops and (parameters := layer_parameters(self._config, active=True))):
            return None
        return (
            self.token_bytes * PREFILL_EFFICIENCY * card.teraflops * 1e12 * width / (2 * parameters)
        )

    def hints(self, card: Card, gpus: int) -> Iterator[str]:
        """Changes that would each make it fit, where that many GPUs are too few."""
        if (tokens := self.kv_tokens(card, self._widths(gpus)[-1])) >= 1024:
            yield f"lower --max-model-len to {tokens // 1024 * 1024}"
        for width in self._fitting_widths(card, max(_WIDTHS))[:1]:
            yield f"split it over {width} of these GPUs (--tensor-parallel-size {width})"
        if larger := next((c for c in CARDS.values() if self._fitting_widths(c, gpus)), None):
            yield f"use {larger.name}:{self._fitting_widths(larger, gpus)[0]}"
        changes = {
            "--kv-cache-dtype fp8": replace(self.choices, kv_cache_dtype="fp8"),
            "--quantization fp8": replace(self.choices, quantization="fp8"),
        }
        for flag, changed in changes.items() if card.has_fp8 else ():
            if Model(self.name, self.description, changed).best_width(card, gpus):
                yield f"add {flag}"
        yield "choose a smaller or more quantized checkpoint"

    def _widths(self, gpus: int) -> list[int]:
        return [width for width in _WIDTHS if width <= gpus and splits_over(self._config, width)]

    def _fitting_widths(self, card: Card, gpus: int) -> list[int]:
        return [w for w in self._widths(gpus) if self.kv_tokens(card, w) >= self.context]


def require_context(name: str, description: Description, choices: Choices) -> None:
    if (longest := longest_context(description.config)) and (choices.max_model_len or 0) > longest:
        raise SetupError(f"{name} takes at most {longest} tokens.", "Lower --max-model-len.")
