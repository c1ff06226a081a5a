"""Adds workers to the pool and removes them, without dropping a request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

from engines.lifecycle.controller import WorkerController
from engines.lifecycle.phases import RUNNING, Phase
from engines.lifecycle.runner import WorkerRunner
from engines.lifecycle.traffic import PAUSE_SECONDS
from engines.lifecycle.worker import SleepPolicy, Worker
from engines.supervisor import Supervisor
from engines.tasks import cancel
from gateway.fleet.registry import Fleet
from gateway.scheduler.router import Router

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_SPARES_SECONDS = 0.5


class Roster:
    """The only writer of the worker pool. It also runs each worker's task."""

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
        # This maps each spare in the pool to its owner, and to its index in the owner's `spares`.
        self._spares: dict[Worker, tuple[Worker, int]] = {}
        # The reconciler puts a function here, to be awaited after each removal.
        self.after_removal: Callable[[Worker], Awaitable[None]] = lambda _: asyncio.sleep(0)

    def add(self, worker: Worker) -> None:
        self._workers.add(worker)
        run = self._runner_of(worker).run
        self._worker_tasks[worker] = self._supervisor.start(f"worker {worker.name}", run)

    def retire(self, worker: Worker) -> None:
        """Remove the worker and its spares, each once its requests have ended."""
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
        for spare, (owner, _) in self._spares.items():
            if owner is worker:
                self.retire(spare)

    async def follow_demand(self) -> NoReturn:
        """Give each model that is short of replicas a spare, for the controller to start."""
        while True:
            await asyncio.sleep(_SPARES_SECONDS)
            for spare, (owner, _) in self._spares.items():
                spare.sleep_policy, spare.timeouts = _policy_of_spare(owner), owner.timeouts
                is_stopped = spare.phase is Phase.DORMANT and spare.is_resting
                is_wanted = self._controller.is_short_of_replicas(spare)
                if is_stopped and not (is_wanted or self._router.has_requests_for(spare)):
                    self.retire(spare)
            for owner in [w for w in self._workers if w.spares and w not in self._removal_tasks]:
                if self._needs_spare(owner):
                    self._add_spare(owner)

    async def close(self) -> None:
        await cancel(list(self._removal_tasks.values()))
        await cancel(list(self._worker_tasks.values()))

    def _needs_spare(self, owner: Worker) -> bool:
        if not self._controller.is_short_of_replicas(owner):
            return False
        replicas = self._workers.same_model_as(owner)
        if any(w.desired.drained_by_operator or w.public_failure for w in replicas):
            return False
        running = sum(worker.phase in RUNNING for worker in replicas)
        has_stopped_one = any(w.phase is Phase.DORMANT and w.is_resting for w in replicas)
        # The rush may end during a start, so a model at most doubles at a time.
        return not has_stopped_one and len(replicas) < 2 * running

    def _add_spare(self, owner: Worker) -> None:
        for number, build in enumerate(owner.spares):
            if (owner, number) not in self._spares.values():
                spare = build()
                spare.sleep_policy = _policy_of_spare(owner)
                self._spares[spare] = owner, number
                self.add(spare)
                return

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
            self._spares.pop(worker, None)
            self._workers.remove(worker)
        await self.after_removal(worker)


def _policy_of_spare(owner: Worker) -> SleepPolicy:
    """A spare gives its GPU back soon after the rush, even if its model would otherwise stay up."""
    policy = owner.sleep_policy
    seconds = min(policy.idle_limit_seconds or PAUSE_SECONDS, PAUSE_SECONDS)
    spare = replace(policy, on_demand=True, prewarm=False)
    if policy.allowed:
        return replace(spare, idle_seconds=seconds)
    return replace(spare, idle_stop_seconds=seconds)
