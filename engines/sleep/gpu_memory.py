"""Whether a worker has room on its GPUs: by its neighbours' shares, and by what is really free."""

from collections.abc import Callable, Sequence

from engines.host.placement import fit_together
from engines.host.resources import GIB, free_memory
from engines.workers.worker import State, Wish, Worker


def gpus_of(worker: Worker) -> tuple[str, ...]:
    return worker.launch.gpus if worker.launch else ()


def holds_memory(worker: Worker) -> bool:
    return worker.is_up or worker.wish is not Wish.SLEEP


def is_moving(worker: Worker) -> bool:
    """Whether it is taking memory or giving it back."""
    return worker.is_up == (worker.wish is Wish.SLEEP) or worker.wish is Wish.RESTART


class GpuMemory:
    def __init__(
        self, workers: Sequence[Worker], free: Callable[[str], int | None] = free_memory
    ) -> None:
        self._workers = workers
        self._free = free
        self._free_when_awake: dict[Worker, dict[str, int]] = {}
        self._needs: dict[Worker, dict[str, int]] = {}

    def is_quiet(self, worker: Worker) -> bool:
        """vLLM reads the whole GPU's free memory as it starts or sleeps, and fails if a neighbour
        changes that meanwhile."""
        return not any(is_moving(other) for gpu in gpus_of(worker) for other in self._holders(gpu))

    def obstacle(self, worker: Worker) -> tuple[str, list[Worker]] | None:
        """Why it can't start or wake, and which neighbours are in the way."""
        for gpu in gpus_of(worker):
            holders = self._holders(gpu)
            if not fit_together([w.launch.share for w in (worker, *holders) if w.launch]):
                return f"waiting for room on GPU {gpu}", holders
            # A wake that runs out of memory wedges the engine for good.
            needed = self._needs.get(worker, {}).get(gpu, 0) if worker.state is State.ASLEEP else 0
            if needed and (free := self._free(gpu)) is not None and free < needed:
                return f"waiting for {needed / GIB:.1f} GiB to be free on GPU {gpu}", holders
        return None

    def before_sleep(self, worker: Worker) -> None:
        self._free_when_awake[worker] = self._measure(worker)

    def after_sleep(self, worker: Worker) -> None:
        """Waking takes what sleep has freed."""
        if before := self._free_when_awake.pop(worker, None):
            after = self._measure(worker)
            self._needs[worker] = {gpu: after.get(gpu, 0) - before[gpu] for gpu in before}

    def _measure(self, worker: Worker) -> dict[str, int]:
        return {gpu: free for gpu in gpus_of(worker) if (free := self._free(gpu)) is not None}

    def _holders(self, gpu: str) -> list[Worker]:
        return [w for w in self._workers if gpu in gpus_of(w) and holds_memory(w)]
