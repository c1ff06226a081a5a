"""Runs an operator's slow actions, such as a sleep, in the background, and keeps their errors."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from engines.lifecycle.phases import Phase
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.worker import Worker, WorkerListener
from engines.supervisor import Supervisor
from engines.tasks import cancel
from gateway.errors import RequestError

Work = Callable[[list[Worker]], Awaitable[None]]


@dataclass
class _Action:
    route: str
    task: "asyncio.Task[None]"
    problem: str | None = None
    failed_in: Phase | None = None


class Actions(WorkerListener):
    """A worker has at most one action. A later one takes its place."""

    def __init__(self, workers: WorkerPool, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._latest: dict[Worker, _Action] = {}
        workers.subscribe(self)

    async def perform(self, route: str, workers: list[Worker], work: Work, *, wait: bool) -> None:
        await cancel([self._latest.pop(each).task for each in workers if each in self._latest])
        if wait:
            await work(workers)
            return
        for worker in workers:
            # Cancel any action that another call began while this one awaited `cancel` above.
            self.worker_removed(worker)
            task = self._supervisor.start_once(route, self._run(worker, work))
            self._latest[worker] = _Action(route, task)

    def describe(self, worker: Worker) -> dict[str, str | None] | None:
        action = self._latest.get(worker)
        if action and (action.problem or not action.task.done()):
            return {"route": action.route, "problem": action.problem}
        return None

    def worker_changed(self, worker: Worker) -> None:
        # A failed action is shown only until the worker's phase changes.
        action = self._latest.get(worker)
        if action and action.failed_in not in (None, worker.phase):
            del self._latest[worker]

    def worker_removed(self, worker: Worker) -> None:
        if action := self._latest.pop(worker, None):
            action.task.cancel()

    async def aclose(self) -> None:
        await cancel([action.task for action in self._latest.values()])

    async def _run(self, worker: Worker, work: Work) -> None:
        try:
            await work([worker])
        except RequestError as error:
            if action := self._latest.get(worker):
                action.problem, action.failed_in = str(error), worker.phase
