"""Estimates how a model fits on GPUs, from its config and the size of its weights."""

from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from engines.errors import SetupError
from engines.host.gpu_specs import CARDS, Card
from engines.host.placement import USUAL_SHARE
from engines.host.resources import GIB
from engines.models.cache_keys import UnknownLayout
from engines.models.hf_config import CONFIG_ERRORS, DTYPE_BYTES, Config, longest_context
from engines.models.hub import Description
from engines.models.kv_layout import BLOCK_TOKENS, KvLayout
from engines.models.parameters import Parameters, splits_over, widest_activation

# Besides the weights and the KV cache, vLLM needs memory for CUDA and for one batch's activations.
FIXED_BYTES = int(0.7 * GIB)
BATCH_TOKENS = 8192
# On each GPU of a split model, NCCL and vLLM's own all-reduce have buffers of about this size.
COMMUNICATION_BYTES = int(1.5 * GIB)
# vLLM sets about this much aside for encoding images, if the model takes any.
VISION_BYTES = 2 * GIB
# The margin of error of the estimate of how much GPU memory is left for the KV cache.
ERROR_BYTES = 2 * GIB
# Weights that take more than this fraction of a GPU's memory leave too little for the KV cache.
MAX_WEIGHT_SHARE = 0.7
# Prefill reaches about this fraction of a GPU's peak speed.
PREFILL_EFFICIENCY = 0.45
# The scales of a quantized checkpoint add about this many bits to each weight.
_SCALE_BITS = 0.25
_WIDTHS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Choices:
    """The vLLM flags that sizing depends on. `share` is --gpu-memory-utilization."""

    max_model_len: int | None = None
    share: float = USUAL_SHARE
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    max_num_batched_tokens: int | None = None
    block_size: int = BLOCK_TOKENS
    mamba_ssm_cache_dtype: str = "auto"
    # The name of any other flag given that changes the KV cache in a way that kvgate can't
    # estimate.
    unsized: str | None = None
    # One worker spans this many hosts, which all have the same GPUs.
    nodes: int = 1


class Unsizable(SetupError):
    """kvgate can't estimate this model's memory, although vLLM may be able to serve it."""


@dataclass(frozen=True)
class Model:
    """The memory estimates for one model. A `width` is a tensor-parallel size.

    Any estimate that involves the KV cache may raise Unsizable.
    """

    name: str
    description: Description
    choices: Choices

    @property
    def config(self) -> Config:
        return self.description.config

    @cached_property
    def context(self) -> int:
        return self.choices.max_model_len or longest_context(self.config) or BATCH_TOKENS

    @cached_property
    def weight_bytes(self) -> int:
        """Return the size of the weights once vLLM has loaded them, or 0 if it is unknown.

        If the size of the weight files is unknown, the parameters are counted from the config.
        """
        config, choices, file_bytes = self.config, self.choices, self.description.weight_bytes
        counted = Parameters.of(config)
        if config.get("quantization_config"):
            return file_bytes or _quantized_bytes(config["quantization_config"], counted)
        stored_bytes = DTYPE_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")), 2)
        total = file_bytes / stored_bytes or counted.embeddings + counted.experts + counted.others
        # Quantizing at load leaves the embeddings alone, and stores other parameters in one byte.
        quantized = max(0, total - counted.embeddings) if choices.quantization == "fp8" else 0
        return int((total - quantized) * DTYPE_BYTES.get(choices.dtype, 2) + quantized)

    def with_choices(self, **changes: Any) -> "Model":
        return replace(self, choices=replace(self.choices, **changes))

    def require_context(self) -> None:
        """Refuse a --max-model-len that is longer than the model supports."""
        if (longest := longest_context(self.config)) and self.context > longest:
            cause = f"{self.name} takes at most {longest} tokens."
            raise SetupError(cause, "Lower --max-model-len.")

    def layout(self, card: Card, width: int) -> KvLayout:
        choices = self.choices
        try:
            if choices.unsized:
                raise UnknownLayout(choices.unsized)
            return KvLayout(
                self.config,
                choices.dtype,
                choices.kv_cache_dtype,
                width,
                choices.block_size,
                state_dtype=choices.mamba_ssm_cache_dtype,
                capability=card.capability,
            )
        except UnknownLayout as why:
            cause = f"kvgate can't size the KV cache of {self.name}, because of {why}."
            hint = "Start it once, and read the KV cache's size in the worker's log."
            raise Unsizable(cause, hint) from None

    def request_bytes(self, card: Card, width: int, context: int | None = None) -> int:
        """Return what one request of full length holds on each GPU."""
        # vLLM schedules a batch while the one before it is still running.
        in_flight_tokens = 2 * (self.choices.max_num_batched_tokens or card.batch_tokens)
        return self.layout(card, width).request_bytes(context or self.context, in_flight_tokens)

    def kv_tokens(self, card: Card, width: int) -> int:
        """Estimate the number of tokens that vLLM will report for one worker's KV cache."""
        request_bytes = self.request_bytes(card, width)
        return int(self._cache_bytes(card, width) / request_bytes * self.context)

    def fits_narrowly(self, card: Card, width: int) -> bool:
        """Return whether an error in the estimate could leave no room for a full-length request."""
        return self._cache_bytes(card, width) - self.request_bytes(card, width) < ERROR_BYTES

    def longest_fitting_context(self, card: Card, width: int) -> int:
        bytes_for = partial(self.request_bytes, card, width)
        return bisect(range(1, self.context + 1), self._cache_bytes(card, width), key=bytes_for)

    def max_running(self, card: Card, width: int) -> int | None:
        """Return a --max-num-seqs if vLLM would refuse its default, or else None.

        For a recurrent model, vLLM requires one cache block for each request that may run. Only
        three quarters of the estimated blocks are counted, in case the estimate is too high.
        """
        layout = self.layout(card, width)
        blocks = int(0.75 * self._cache_bytes(card, width) / layout.block_bytes)
        return max(1, blocks) if layout.has_state and blocks < card.batch_requests else None

    def best_tensor_parallel_size(self, card: Card, gpus: int) -> int | None:
        """Return the smallest tensor-parallel size that fits well, or None if no size fits."""
        return self._smallest_with_room(card, self._fitting_widths(card, gpus))

    def width_for_weights(self, card: Card, gpus: int) -> int | None:
        """Choose a tensor-parallel size by the weights alone, if the KV cache can't be sized."""
        room_bytes = card.memory_bytes * self.choices.share - FIXED_BYTES - COMMUNICATION_BYTES
        widths = [w for w in self._widths(gpus) if self.weight_bytes / w < room_bytes]
        return self._smallest_with_room(card, widths)

    def break_even(self, card: Card, width: int) -> float | None:
        """Return the bytes per second at which loading a KV cache is as fast as recomputing it."""
        counted = Parameters.of(self.config)
        parameters = counted.others + counted.active_experts
        layout = self.layout(card, 1)
        if not (card.teraflops and parameters) or layout.has_state:
            return None
        tokens_per_second = PREFILL_EFFICIENCY * card.teraflops * 1e12 * width / (2 * parameters)
        return layout.token_bytes * tokens_per_second

    def hints(self, card: Card, gpus: int) -> Iterator[str]:
        """Suggest changes for a model that does not fit. Any one of the changes is enough."""
        tokens = self.longest_fitting_context(card, max(self._widths(gpus), default=1))
        if tokens >= 1024:
            yield f"lower --max-model-len to {tokens // 1024 * 1024}"
        if widths := self._fitting_widths(card, max(_WIDTHS)):
            yield f"split it over {widths[0]} of these GPUs (--tensor-parallel-size {widths[0]})"
        for larger in CARDS.values():
            if widths := self._fitting_widths(larger, gpus):
                yield f"use {larger.name}:{widths[0]}"
                break
        for name in ("kv_cache_dtype", "quantization") if card.has_fp8 else ():
            if self.with_choices(**{name: "fp8"}).best_tensor_parallel_size(card, gpus):
                yield f"add --{name.replace('_', '-')} fp8"
        yield "choose a smaller or more quantized checkpoint"

    def _cache_bytes(self, card: Card, width: int) -> float:
        """Return the memory that is left for the cache on each GPU."""
        if not self.weight_bytes:
            raise Unsizable(f"The size of {self.name}'s weights is unknown.", "Download it first.")
        config = self.config
        values_per_token = 2 * config.get("hidden_size", 0) + 3 * widest_activation(config) / width
        batch_tokens = self.choices.max_num_batched_tokens or BATCH_TOKENS
        used_bytes = self.weight_bytes / width + FIXED_BYTES + 2 * batch_tokens * values_per_token
        used_bytes += COMMUNICATION_BYTES if width > 1 else 0
        used_bytes += VISION_BYTES if config.get("vision_config") else 0
        return float(max(0, card.memory_bytes * self.choices.share - used_bytes))

    def _widths(self, gpus: int) -> list[int]:
        """List the tensor-parallel sizes that vLLM accepts, with up to `gpus` GPUs on each host."""
        widths = [width * self.choices.nodes for width in _WIDTHS if width <= gpus]
        with suppress(*CONFIG_ERRORS):
            return [width for width in widths if splits_over(self.config, width)]
        return widths

    def _fitting_widths(self, card: Card, gpus: int) -> list[int]:
        return [w for w in self._widths(gpus) if self.kv_tokens(card, w) >= self.context]

    def _smallest_with_room(self, card: Card, widths: list[int]) -> int | None:
        """Return the smallest size at which the weights leave ample room, or else the largest.

        On the same GPUs, many small workers serve more requests than a few large ones.
        """
        roomy = (w for w in widths if self.weight_bytes / w <= MAX_WEIGHT_SHARE * card.memory_bytes)
        return next(roomy, max(widths, default=None))


def _quantized_bytes(quantization: object, counted: Parameters) -> int:
    match quantization:
        case {"quant_method": "fp8"}:
            expert_bits = other_bits = 8.0
        case {"quant_method": "mxfp4"}:
            expert_bits, other_bits = 4 + _SCALE_BITS, 16
        case {"bits": int(bits)}:
            expert_bits = other_bits = bits + _SCALE_BITS
        case _:
            return 0
    layers_bits = expert_bits * counted.experts + other_bits * counted.others
    return int(2 * counted.embeddings + layers_bits / 8)
