"""Remembers where a request has failed, to decide where it may go next and what its error is."""

from collections.abc import Iterable

from engines.workers.worker import Worker
from gateway.errors import (
    LastWorkerLost,
    PoisonousRequest,
    RequestError,
    Unavailable,
    WorkerFailed,
)

# A request that crashes engines must not be handed to all of them.
MAX_DELIVERIES = 2


class Failures:
    def __init__(self) -> None:
        self._descriptions: list[str] = []
        self._delivered_to: list[Worker] = []
        # A ruled-out worker is tried again only after a restart, which changes its `ready_at`.
        self._ruled_out: dict[Worker, float | None] = {}

    def __bool__(self) -> bool:
        return bool(self._descriptions)

    def __str__(self) -> str:
        return "; ".join(self._descriptions)

    def __contains__(self, worker: Worker) -> bool:
        return worker in self._delivered_to or worker in self._ruled_out

    @property
    def is_exhausted(self) -> bool:
        return len(self._delivered_to) == MAX_DELIVERIES

    def add(self, worker: Worker, cause: str, *, delivered: bool) -> None:
        self._descriptions.append(f"{worker.name}: {cause}")
        if delivered:
            self._delivered_to.append(worker)

    def rule_out(self, worker: Worker) -> None:
        """Note that the worker would fail again in the same way, unless it restarts."""
        self._ruled_out[worker] = worker.status.ready_at

    def untried(self, workers: Iterable[Worker]) -> tuple[Worker, ...]:
        return tuple(worker for worker in workers if worker.may_queue_for and worker not in self)

    def worth_retrying(self, workers: Iterable[Worker]) -> tuple[Worker, ...]:
        return tuple(w for w in workers if w.may_queue_for and not self._is_ruled_out(w))

    def error(self) -> RequestError:
        """Return the error for a request that no worker has answered."""
        if self.is_exhausted and len(set(self._delivered_to)) > 1:
            return PoisonousRequest(
                f"Two workers failed while running this request, which may be the cause, so it "
                f"was not sent to a third ({self})."
            )
        if self.is_exhausted:
            return WorkerFailed(f"The worker failed twice on this request ({self}).")
        error = LastWorkerLost if self._delivered_to else Unavailable
        return error(f"No worker could take the request ({self}).")

    def _is_ruled_out(self, worker: Worker) -> bool:
        if worker not in self._ruled_out:
            return False
        return worker.accepts_requests and worker.status.ready_at == self._ruled_out[worker]
