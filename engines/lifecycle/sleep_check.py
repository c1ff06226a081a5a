"""Checks that a launched worker is able to sleep, and that the host has RAM for its weights."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress

from engines.errors import StartError
from engines.host.resources import GIB
from engines.lifecycle.launched import LaunchedWorker, WorkerHook
from engines.vllm import flags as vllm_flags
from engines.vllm.client import ProbeResult
from engines.vllm.command import Recipe, model_files


class SleepCheck(WorkerHook):
    """Refuses settings whose sleeping weights and KV tier could never fit in RAM together."""

    def __init__(self, host_bytes: int, cache_bytes: int) -> None:
        self._host_bytes = host_bytes
        self._cache_bytes = cache_bytes
        self._sleepers: list[Recipe] = []

    def reserve(self, recipe: Recipe) -> None:
        """Count the weights of one more worker that sleeps at level 1."""
        self._sleepers.append(recipe)

    def require_room(self) -> None:
        """Raise StartError if the sleeping weights and the RAM tier do not fit in RAM together.

        Weights that are not downloaded yet count as zero, so this runs again after each start.
        """
        weight_bytes = sum(map(_weight_bytes, self._sleepers))
        if weight_bytes and weight_bytes + self._cache_bytes > self._host_bytes:
            raise StartError(
                f"Sleeping weights take {weight_bytes / GIB:.1f} GiB of RAM and the KV cache "
                f"{self._cache_bytes / GIB:.1f} GiB, but this machine or job has "
                f"{self._host_bytes / GIB:.1f} GiB.",
                "Set --sleep-level 2, which keeps no weights; or lower --cache-ram.",
            )

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        await asyncio.to_thread(self.require_room)
        has_answered = await worker.sleeper.is_asleep() is not None
        if has_answered and not worker.sleeper.has_routes:
            raise StartError(
                "It is meant to sleep, but this vLLM has no sleep routes.",
                "install a newer one; or drop idle_sleep, and choose GPU shares that fit.",
            )


def _weight_bytes(recipe: Recipe) -> int:
    environment = {**os.environ, **recipe.environment}
    # If the files can't be read, vLLM says so when it starts.
    with suppress(OSError):
        if files := model_files(recipe.model, vllm_flags.group(recipe.arguments), environment):
            return files.weight_bytes
    return 0
