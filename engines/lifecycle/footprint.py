"""Estimates how much memory a launched worker takes, from its flags and its model's files."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from engines.host.resources import GIB
from engines.lifecycle.launched import LaunchedWorker, WorkerHook, hook_of
from engines.lifecycle.worker import Worker
from engines.models.hf_config import resolve_dtype
from engines.vllm import flags as vllm_flags
from engines.vllm.client import ProbeResult
from engines.vllm.command import Launch, model_files

# vLLM's processes take about this much RAM, not counting weights and caches.
CPU_PROCESS_BYTES = 2 * GIB
# On GPUs they take this much for each GPU, including room for a parked engine's CUDA state.
GPU_PROCESS_BYTES = 9 * GIB // 2
# PyTorch rounds each block of pinned RAM up to a power of two, which adds to the weights.
PINNED_FACTOR = 1.4


class Footprint(WorkerHook):
    """One worker's use of memory.

    `host_bytes` is all the RAM that this machine or job has, and `tier_bytes` is the worker's part
    of the RAM tier. The worker can start only when each of its GPUs has `gpu_bytes` free.
    """

    def __init__(self, *, host_bytes: int, tier_bytes: int = 0, gpu_bytes: int = 0) -> None:
        self.host_bytes = host_bytes
        self.gpu_bytes = gpu_bytes
        self.process_bytes = 0
        # What a sleep at level 1 adds to the RAM of the worker's processes.
        self.sleeping_weight_bytes = 0
        # A KV tier in RAM with no set size shrinks when RAM is needed, so it is normally not
        # counted. But it can't shrink while its worker is parked, and then it takes this much.
        self.parked_tier_bytes = 0
        self._tier_bytes = tier_bytes

    def measure(self, launch: Launch) -> None:
        """Read the size of the weights, which is 0 until they are downloaded. This blocks."""
        flags = launch.flags
        weight_bytes, config = 0, {}
        # If the files can't be read, vLLM says so when it starts.
        with suppress(OSError):
            if files := model_files(launch.model, flags, launch.environment):
                weight_bytes, config = files.weight_bytes, files.config
        if launch.gpus:
            self.process_bytes = len(launch.gpus) * GPU_PROCESS_BYTES + self._tier_bytes
            self.sleeping_weight_bytes = int(PINNED_FACTOR * weight_bytes)
            return
        is_stored_in_16_bits = resolve_dtype(None, config) in ("float16", "bfloat16")
        if is_stored_in_16_bits and vllm_flags.value_of(flags, "--dtype") in ("float32", "float"):
            weight_bytes *= 2
        self.process_bytes = (
            CPU_PROCESS_BYTES + weight_bytes + _cpu_cache_bytes(launch) + self._tier_bytes
        )

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        await asyncio.to_thread(self.measure, worker.launch)


def footprint_of(worker: Worker) -> Footprint | None:
    return hook_of(worker, Footprint)


def _cpu_cache_bytes(launch: Launch) -> int:
    gibibytes = launch.environment.get("VLLM_CPU_KVCACHE_SPACE", "")
    if gibibytes.isdecimal():
        return int(gibibytes) * GIB
    given = vllm_flags.value_of(launch.flags, "--kv-cache-memory-bytes")
    return vllm_flags.human_number(given or "") or 0
