"""What a launched model needs in order to sleep: flags, routes, and RAM for its weights."""

import asyncio
import os
from collections.abc import Sequence

from engines.errors import StartError
from engines.host.resources import GIB
from engines.vllm import flags as vllm_flags
from engines.vllm.client import ProbeResult
from engines.vllm.command import Recipe, model_files
from engines.workers.launched import LaunchedWorker, WorkerHook


class HostMemory(WorkerHook):
    """Level 1 keeps a worker's weights in the host's RAM, beside the KV cache's RAM tier."""

    def __init__(self, host_bytes: int, cache_bytes: int) -> None:
        self._host_bytes = host_bytes
        self._cache_bytes = cache_bytes
        self._sleepers: list[Recipe] = []

    def reserve(self, recipe: Recipe) -> None:
        """For one more worker."""
        self._sleepers.append(recipe)

    def require_room(self) -> None:
        """Weights that have yet to be downloaded are counted when their worker has started."""
        weights = sum(map(_weight_bytes, self._sleepers))
        if weights and weights + self._cache_bytes > self._host_bytes:
            raise StartError(
                f"Sleeping weights take {weights / GIB:.1f} GiB of RAM and the KV cache "
                f"{self._cache_bytes / GIB:.1f} GiB, but this machine or job has "
                f"{self._host_bytes / GIB:.1f} GiB.",
                "Set --sleep-level 2, which keeps no weights; or lower --cache-ram.",
            )

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        await asyncio.to_thread(self.require_room)
        if await worker.sleeper.is_asleep() is not None and not worker.sleeper.has_routes:
            raise StartError(
                "It is meant to sleep, but this vLLM has no sleep routes.",
                "install a newer one; or drop idle_sleep, and choose GPU shares that fit.",
            )


def _weight_bytes(recipe: Recipe) -> int:
    flags, environment = vllm_flags.group(recipe.arguments), {**os.environ, **recipe.environment}
    files = model_files(recipe.model, flags, environment)
    return files.weight_bytes if files else 0
