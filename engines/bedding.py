"""What a launched model needs in order to sleep: flags, routes, and RAM for its weights."""

import asyncio
from collections.abc import Sequence

from engines import flags as vllm_flags
from engines.control import Report
from engines.errors import SetupError, StartError
from engines.host import GIB
from engines.launch import SLEEP_FLAG, Launch
from engines.launched import Companion, LaunchedWorker
from engines.model import ModelFiles


def with_sleep_flag(arguments: Sequence[str]) -> list[str]:
    if "--no-enable-sleep-mode" in (flag.name for flag in vllm_flags.group(arguments)):
        raise SetupError(
            "idle_sleep and swapping need sleep mode.", "Leave out --no-enable-sleep-mode."
        )
    return [*arguments] if has_sleep_flag(arguments) else [*arguments, SLEEP_FLAG]


def has_sleep_flag(arguments: Sequence[str]) -> bool:
    return any(flag.name == SLEEP_FLAG for flag in vllm_flags.group(arguments))


class Bedding(Companion):
    """Level 1 keeps a worker's weights in the host's RAM, beside the KV cache's RAM tier."""

    def __init__(self, host_bytes: int) -> None:
        self.cache_bytes = 0
        self._host_bytes = host_bytes
        self._sleepers: list[tuple[str, Launch]] = []

    def reserve(self, model: str, launch: Launch) -> None:
        self._sleepers.append((model, launch))

    def require_room(self) -> None:
        """Weights that have yet to be downloaded are counted when their worker has started."""
        weights = sum(_weight_bytes(*sleeper) for sleeper in self._sleepers)
        if weights and weights + self.cache_bytes > self._host_bytes:
            raise StartError(
                f"Sleeping weights take {weights / GIB:.1f} GiB of RAM and the KV cache "
                f"{self.cache_bytes / GIB:.1f} GiB, but this machine or job has "
                f"{self._host_bytes / GIB:.1f} GiB.",
                "Set --sleep-level 2, which keeps no weights; or lower --cache-ram.",
            )

    async def vet(self, worker: LaunchedWorker, report: Report, output: Sequence[str]) -> None:
        await asyncio.to_thread(self.require_room)
        if await worker.sleeper.is_asleep() is not None and not worker.sleeper.has_routes:
            raise StartError(
                "It is meant to sleep, but this vLLM has no sleep routes.",
                "install a newer one; or drop idle_sleep, and choose GPU shares that fit.",
            )


def _weight_bytes(model: str, launch: Launch) -> int:
    files = ModelFiles.as_launched(model, vllm_flags.group(launch.command), launch.environment)
    return files.weight_bytes if files else 0
