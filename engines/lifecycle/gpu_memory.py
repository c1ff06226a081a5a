"""Decides whether a worker fits on its GPUs, by --gpu-memory-utilization and by free memory."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from engines.host.nvml import free_bytes
from engines.host.placement import fit_together
from engines.host.resources import GIB
from engines.lifecycle import depth
from engines.lifecycle.eviction import MemoryObstacle
from engines.lifecycle.footprint import footprint_of
from engines.lifecycle.phases import AWAKE, RESTING, SLEEPING, WITHOUT_PROCESS, Goal, Phase
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.worker import Worker, WorkerListener
from engines.tasks import now

NVML_SECONDS = 5
FRESH_SECONDS = 0.2

FreeBytes = dict[str, int]

# NVML has a thread of its own, so that a stuck driver can't use up the threads of other work.
_nvml_thread = ThreadPoolExecutor(1, "nvml")


async def read_free_bytes(gpus: Collection[str]) -> FreeBytes:
    """Ask NVML for each GPU's free memory. A GPU is left out if NVML can't tell in time."""

    def read() -> FreeBytes:
        return {gpu: free for gpu in gpus if (free := free_bytes(gpu)) is not None}

    with suppress(TimeoutError):
        async with asyncio.timeout(NVML_SECONDS):
            return await asyncio.get_running_loop().run_in_executor(_nvml_thread, read)
    return {}


def _holds_memory(worker: Worker) -> bool:
    """Return whether the worker holds GPU memory, or has been told to take or free some."""
    if worker.phase in RESTING:
        return worker.desired.goal is not Goal.REST
    return worker.phase not in WITHOUT_PROCESS


def _is_steady(worker: Worker) -> bool:
    """Return whether a worker that holds GPU memory is neither taking more nor giving it back."""
    stays_awake = worker.desired.goal in (Goal.SERVE, Goal.DRAIN)
    return worker.phase in AWAKE and stays_awake


def _is_worth_parking(worker: Worker) -> bool:
    return worker.is_resting and depth.is_ready_to_park(worker) and depth.beats_a_stop(worker)


class GpuMemory(WorkerListener):
    def __init__(
        self,
        workers: WorkerPool,
        read_free: Callable[[Collection[str]], Awaitable[FreeBytes]] = read_free_bytes,
    ) -> None:
        self._workers = workers
        self._read_free = read_free
        self._free: FreeBytes = {}
        # When the free memory was last read, and which phases the workers were in then.
        self._read_at = 0.0
        self._read_in: list[tuple[Phase, float]] | None = None
        # For each worker that is falling asleep or being parked: that phase, and the free GPU
        # memory just before.
        self._free_before: dict[Worker, tuple[Phase, FreeBytes]] = {}
        # The GPU memory that each worker freed by sleeping and by parking. A wake needs it back.
        self._freed: dict[Worker, dict[Phase, FreeBytes]] = {}
        workers.subscribe(self)

    def worker_removed(self, worker: Worker) -> None:
        self._free_before.pop(worker, None)
        self._freed.pop(worker, None)

    @property
    def is_stale(self) -> bool:
        return self._read_in != self._phases()

    async def refresh(self) -> None:
        """Read the free memory of the GPUs on which workers can sleep, or may come to start."""
        gpus = {gpu for worker in self._workers if worker.can_sleep for gpu in worker.gpus}
        launches = filter(None, (worker.launch for worker in self._workers))
        gpus.update(gpu for launch in launches for choice in launch.choices for gpu in choice)
        self._read_in = None
        # If a worker changes phase while free GPU memory is being read, the memory is read again.
        while self.is_stale:
            self._read_in = self._phases()
            self._free = await self._read_free(gpus) if gpus else {}
        self._read_at = now()
        for worker, (phase, before) in list(self._free_before.items()):
            if worker.phase is phase:
                freed = {gpu: self._free.get(gpu, 0) - before[gpu] for gpu in before}
                self._freed.setdefault(worker, {})[phase] = freed
                del self._free_before[worker]

    def before_entering(self, phase: Phase, worker: Worker) -> bool:
        """Record the free GPU memory before a worker sleeps or parks, to learn how much that frees.

        Return False if the last reading is too old. The caller then waits for the controller's next
        pass, which reads it again.
        """
        if now() - self._read_at > FRESH_SECONDS:
            self._read_in = None
            return False
        free = {gpu: self._free[gpu] for gpu in worker.gpus if gpu in self._free}
        self._free_before[worker] = phase, free
        return True

    def is_quiet(self, worker: Worker) -> bool:
        """Return whether nothing on the worker's GPUs is starting, stopping, sleeping or waking.

        vLLM reads the whole GPU's free memory when it starts or sleeps, and fails if another
        process changes that meanwhile.
        """
        return all(_is_steady(holder) for gpu in worker.gpus for holder in self._holders(gpu))

    def obstacle(self, worker: Worker, gpus: tuple[str, ...]) -> MemoryObstacle | None:
        """Find what keeps the worker from starting or waking there, or return None if it fits."""
        for gpu in gpus:
            holders = self._holders(gpu)
            if not fit_together([w.launch.share for w in (worker, *holders) if w.launch]):
                return MemoryObstacle(f"waiting for room on GPU {gpu}", holders)
            needed_bytes = self._needed_bytes(worker, gpu)
            if self._free.get(gpu, needed_bytes) >= needed_bytes:
                continue
            reason = f"waiting for {needed_bytes / GIB:.1f} GiB to be free on GPU {gpu}"
            # A sleeping engine keeps its CUDA context, and a few of those fill the spare memory.
            sleepers = [
                other
                for other in self._workers
                if gpu in other.gpus and other is not worker and other.phase is not Phase.PARKED
            ]
            if parkable := list(filter(_is_worth_parking, sleepers)):
                return MemoryObstacle(reason, parkable, Goal.PARK)
            if stoppable := [other for other in sleepers if depth.is_stoppable_sleeper(other)]:
                return MemoryObstacle(reason, stoppable, Goal.STOP)
            # A wake that runs out of memory leaves vLLM unusable, so it waits. A start that runs
            # out merely fails with a clear error, so it is tried, unless another GPU would do.
            if worker.phase in SLEEPING or self._fits_elsewhere(worker, needed_bytes):
                return MemoryObstacle(reason, holders)
        return None

    def crowds_out_parked(self, sleeper: Worker) -> bool:
        """Return whether to park this sleeper now, so that a parked worker has room to wake.

        A sleeping engine keeps its CUDA context on the GPU, and a parked one needs room to restore
        its own. If the sleeper were parked only when that wake is due, requests would wait longer.
        """
        return _is_worth_parking(sleeper) and any(
            self._free.get(gpu, context_bytes) < context_bytes
            for other in self._workers
            if other.phase is Phase.PARKED and other.gpus == sleeper.gpus
            for gpu, context_bytes in self._freed.get(other, {}).get(Phase.PARKED, {}).items()
        )

    def _fits_elsewhere(self, worker: Worker, needed_bytes: int) -> bool:
        """Return whether a GPU that the worker may choose has room, or has a worker to evict."""
        choices = worker.launch.choices if worker.launch and worker.phase is Phase.DORMANT else ()
        return any(
            all(self._free.get(gpu, 0) >= needed_bytes or self._holders(gpu) for gpu in gpus)
            for gpus in choices
        )

    def _needed_bytes(self, worker: Worker, gpu: str) -> int:
        if worker.phase in SLEEPING:
            freed = self._freed.get(worker, {})
            return sum(freed.get(phase, {}).get(gpu, 0) for phase in {Phase.ASLEEP, worker.phase})
        footprint = footprint_of(worker)
        return footprint.gpu_bytes if footprint else 0

    def _phases(self) -> list[tuple[Phase, float]]:
        return [(worker.phase, worker.status.since) for worker in self._workers if worker.gpus]

    def _holders(self, gpu: str) -> list[Worker]:
        return [w for w in self._workers if gpu in w.gpus and _holds_memory(w)]
