"""Adds workers to the pool and removes them, without dropping a request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from engines.lifecycle.controller import WorkerController
from engines.lifecycle.phases import Phase
from engines.lifecycle.runner import WorkerRunner
from engines.lifecycle.worker import Worker
from engines.supervisor import Supervisor
from engines.tasks import cancel
from gateway.fleet.registry import Fleet
from gateway.scheduler.router import Router

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class Roster:
    """Only this changes the `WorkerPool`. It also runs a `WorkerRunner` task for each worker."""

    def __init__(
        self,
        fleet: Fleet,
        router: Router,
        controller: WorkerController,
        supervisor: Supervisor,
        runner_of: Callable[[Worker], WorkerRunner],
    ) -> None:
        self._workers = fleet.workers
        self._fleet = fleet
        self._router = router
        self._controller = controller
        self._supervisor = supervisor
        self._runner_of = runner_of
        self._worker_tasks: dict[Worker, asyncio.Task[None]] = {}
        self._removal_tasks: dict[Worker, asyncio.Task[None]] = {}
        # The reconciler puts a function here, to be awaited after each removal.
        self.after_removal: Callable[[Worker], Awaitable[None]] = lambda _: asyncio.sleep(0)

    def add(self, worker: Worker) -> None:
        self._workers.add(worker)
        run = self._runner_of(worker).run
        self._worker_tasks[worker] = self._supervisor.start(f"worker {worker.name}", run)

    def retire(self, worker: Worker) -> None:
        """Give the worker no new requests, and remove it once those that it has have ended."""
        if worker in self._removal_tasks:
            return
        log.info("%s leaves, once its requests have ended", worker.name)
        self._fleet.withdraw(worker)
        # A worker that is being removed is not started just to serve its queued requests.
        if not worker.has_started or worker.phase is Phase.DORMANT:
            self._router.requeue_waiters_of(worker)
        removal = partial(self._drain_and_remove, worker)
        task = self._supervisor.start(f"removal of {worker.name}", removal)
        self._removal_tasks[worker] = task
        task.add_done_callback(lambda _: self._removal_tasks.pop(worker))

    async def close(self) -> None:
        await cancel(list(self._removal_tasks.values()))
        await cancel(list(self._worker_tasks.values()))

    async def _drain_and_remove(self, worker: Worker) -> None:
        # A request may have picked this worker as a candidate and not be in the queue yet. Give it
        # time to get there before checking whether the worker has requests left.
        await asyncio.sleep(_POLL_SECONDS)
        self._controller.set_awaited(worker, False)
        while self._router.has_requests_for(worker) or worker.activity.is_busy:
            # This worker is about to be removed, so no request may wait for its restart.
            if worker.status.is_down:
                self._router.requeue_waiters_of(worker)
            await asyncio.sleep(_POLL_SECONDS)
        if worker in self._worker_tasks:
            await cancel([self._worker_tasks[worker]])
            del self._worker_tasks[worker]
            self._workers.remove(worker)
        await self.after_removal(worker)
