"""The one list of a gateway's workers."""

from collections.abc import Iterator

from engines.lifecycle.worker import Worker, WorkerListener


class WorkerPool:
    """Holds the workers. Only `Roster`, in gateway/fleet/, adds and removes them.

    A part of the gateway that keeps something for each worker subscribes here, so that it can't
    miss a worker that comes or goes.
    """

    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._listeners: list[WorkerListener] = []
        # The launched and attached workers. A joined host controls its own, so those are left out.
        self.local: list[Worker] = []

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    def __len__(self) -> int:
        return len(self._workers)

    def subscribe(self, listener: WorkerListener) -> None:
        self._listeners.append(listener)
        for worker in self._workers:
            listener.worker_added(worker)

    def add(self, worker: Worker) -> None:
        self._workers.append(worker)
        self.local += [] if worker.is_remote else [worker]
        worker.listeners = self._listeners
        for listener in self._listeners:
            listener.worker_added(worker)

    def remove(self, worker: Worker) -> None:
        self._workers.remove(worker)
        self.local = [other for other in self.local if other is not worker]
        for listener in self._listeners:
            listener.worker_removed(worker)
        worker.listeners = ()

    def same_model_as(self, worker: Worker) -> list[Worker]:
        """List the workers that serve this worker's main model, including the worker itself."""
        model = worker.main_model
        return [other for other in self._workers if model in other.models]

    def awake_siblings(self, worker: Worker) -> int:
        """Count the other replicas of the worker's model that take requests."""
        return sum(w.accepts_requests for w in self.same_model_as(worker) if w is not worker)
