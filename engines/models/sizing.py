"""Estimates how a model fits on GPUs, from its config and the size of its weights."""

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

# Besides the weights and the KV cache, vLLM needs memory for CUDA and for one batch's activations.
FIXED_BYTES = int(0.7 * GIB)
BATCH_TOKENS = 8192
# Weights that take more than this fraction of a GPU's memory leave too little for the KV cache.
MAX_WEIGHT_SHARE = 0.7
# Prefill reaches about this fraction of a GPU's peak speed.
PREFILL_EFFICIENCY = 0.45
_WIDTHS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Choices:
    """The vLLM flags that sizing depends on. `share` is --gpu-memory-utilization."""

    max_model_len: int | None = None
    share: float = USUAL_SHARE
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None


def weight_bytes(description: Description, choices: Choices) -> int:
    """Return the size of the weights once vLLM has loaded them, or 0 if it is unknown.

    If the size of the weight files is unknown, the parameters are counted from the config.
    """
    config = description.config
    if config.get("quantization_config"):
        return description.weight_bytes
    stored_bytes = DTYPE_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")), 2)
    embeddings = embedding_parameters(config)
    if description.weight_bytes:
        parameters = description.weight_bytes / stored_bytes
    elif layers := layer_parameters(config, active=False):
        parameters = layers + embeddings
    else:
        return 0
    # Quantizing at load leaves the embeddings alone, and stores other parameters in one byte.
    unquantized = min(parameters, embeddings) if choices.quantization == "fp8" else parameters
    return int(unquantized * DTYPE_BYTES.get(choices.dtype, 2) + parameters - unquantized)


class Unsizable(SetupError):
    """kvgate can't estimate this model's memory, although vLLM may be able to serve it."""


class Model:
    """The memory estimates for one model. A `width` is a tensor-parallel size."""

    def __init__(self, name: str, description: Description, choices: Choices) -> None:
        self.name = name
        self.description = description
        self.choices = choices
        self._config = config = description.config
        self.weight_bytes = weight_bytes(description, choices)
        token_bytes = kv_bytes_per_token(config, choices.dtype, choices.kv_cache_dtype)
        if not token_bytes:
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
        """Estimate the number of tokens that one worker's KV cache holds."""
        config = self._config
        mlp_size = config.get("intermediate_size")
        if type(mlp_size) is not int:
            mlp_size = 0
        activations_per_token = 2 * config.get("hidden_size", 0) + 3 * mlp_size / width
        activation_bytes = 2 * BATCH_TOKENS * activations_per_token
        free_bytes = card.memory_bytes * self.choices.share - FIXED_BYTES - activation_bytes
        # vLLM splits the KV cache over at most as many GPUs as there are KV heads, and copies it
        # beyond that. The latent cache of an MLA model is never split.
        split = 1 if config.get("kv_lora_rank") else min(width, kv_heads(config)[0])
        return max(0, int((free_bytes - self.weight_bytes / width) * split / self.token_bytes))

    def best_tensor_parallel_size(self, card: Card, gpus: int) -> int | None:
        """Return the smallest tensor-parallel size that fits well, or None if no size fits.

        On the same GPUs, many small workers serve more requests than a few large ones.
        """
        fitting = self._fitting_widths(card, gpus)
        for width in fitting:
            if self.weight_bytes / width <= MAX_WEIGHT_SHARE * card.memory_bytes:
                return width
        return max(fitting, default=None)

    def break_even(self, card: Card, width: int) -> float | None:
        """Return the bytes per second at which loading a KV cache is as fast as recomputing it."""
        parameters = layer_parameters(self._config, active=True)
        if not (card.teraflops and parameters):
            return None
        return (
            self.token_bytes * PREFILL_EFFICIENCY * card.teraflops * 1e12 * width / (2 * parameters)
        )

    def hints(self, card: Card, gpus: int) -> Iterator[str]:
        """Suggest changes for a model that does not fit. Any one of the changes is enough."""
        tokens = self.kv_tokens(card, self._widths(gpus)[-1])
        if tokens >= 1024:
            yield f"lower --max-model-len to {tokens // 1024 * 1024}"
        if widths := self._fitting_widths(card, max(_WIDTHS)):
            yield f"split it over {widths[0]} of these GPUs (--tensor-parallel-size {widths[0]})"
        for larger in CARDS.values():
            if widths := self._fitting_widths(larger, gpus):
                yield f"use {larger.name}:{widths[0]}"
                break
        changes = {
            "--kv-cache-dtype fp8": replace(self.choices, kv_cache_dtype="fp8"),
            "--quantization fp8": replace(self.choices, quantization="fp8"),
        }
        if card.has_fp8:
            for flag, changed in changes.items():
                if Model(self.name, self.description, changed).best_tensor_parallel_size(
                    card, gpus
                ):
                    yield f"add {flag}"
        yield "choose a smaller or more quantized checkpoint"

    def _widths(self, gpus: int) -> list[int]:
        return [width for width in _WIDTHS if width <= gpus and splits_over(self._config, width)]

    def _fitting_widths(self, card: Card, gpus: int) -> list[int]:
        return [w for w in self._widths(gpus) if self.kv_tokens(card, w) >= self.context]


def require_context(name: str, description: Description, choices: Choices) -> None:
    """Refuse a --max-model-len that is longer than the model supports."""
    longest = longest_context(description.config)
    if longest and choices.max_model_len and choices.max_model_len > longest:
        raise SetupError(f"{name} takes at most {longest} tokens.", "Lower --max-model-len.")
