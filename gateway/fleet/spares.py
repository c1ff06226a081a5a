"""Adds extra replicas, called spares, while a model is busy, and removes them afterwards.

A spare is a copy of a worker that the settings ask for, which is its owner. It joins the pool
without a process. The controller then starts it, if another model leaves a GPU idle.
"""

import asyncio
from dataclasses import replace
from typing import NoReturn

from engines.lifecycle.controller import WorkerController
from engines.lifecycle.phases import RUNNING, Phase
from engines.lifecycle.traffic import PAUSE_SECONDS
from engines.lifecycle.worker import SleepPolicy, Worker, WorkerListener
from gateway.fleet.registry import Fleet
from gateway.fleet.roster import Roster
from gateway.scheduler.router import Router

_REVIEW_SECONDS = 0.5


class Spares(WorkerListener):
    def __init__(
        self, fleet: Fleet, roster: Roster, router: Router, controller: WorkerController
    ) -> None:
        self._fleet = fleet
        self._roster = roster
        self._router = router
        self._is_short_of_replicas = controller.is_short_of_replicas
        # This maps each spare in the pool to its owner, and to its index in the owner's `spares`.
        self._owners: dict[Worker, tuple[Worker, int]] = {}
        fleet.workers.subscribe(self)

    def of(self, worker: Worker) -> list[Worker]:
        return [spare for spare, (owner, _) in self._owners.items() if owner is worker]

    async def follow_demand(self) -> NoReturn:
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            for spare, (owner, _) in self._owners.items():
                # A reload may have changed the owner's sleep policy or timeouts.
                spare.sleep_policy, spare.timeouts = _policy_of_spare(owner), owner.timeouts
                if _is_stopped(spare) and not self._is_wanted(spare):
                    self._roster.retire(spare)
            for owner in self._fleet.staying:
                if owner.spares and self._needs_spare(owner):
                    self._add_spare(owner)

    def worker_removed(self, worker: Worker) -> None:
        self._owners.pop(worker, None)

    def _is_wanted(self, spare: Worker) -> bool:
        return self._is_short_of_replicas(spare) or self._router.has_requests_for(spare)

    def _needs_spare(self, owner: Worker) -> bool:
        if not self._is_short_of_replicas(owner):
            return False
        replicas = self._fleet.workers.same_model_as(owner)
        if any(w.desired.drained_by_operator or w.public_failure for w in replicas):
            return False
        running = sum(worker.phase in RUNNING for worker in replicas)
        # The load may fall again while spares start, so at most double the running replicas.
        return not any(map(_is_stopped, replicas)) and len(replicas) < 2 * running

    def _add_spare(self, owner: Worker) -> None:
        for number, build in enumerate(owner.spares):
            if (owner, number) not in self._owners.values():
                spare = build()
                spare.sleep_policy = _policy_of_spare(owner)
                self._owners[spare] = owner, number
                self._roster.add(spare)
                return


def _is_stopped(worker: Worker) -> bool:
    return worker.phase is Phase.DORMANT and worker.is_resting


def _policy_of_spare(owner: Worker) -> SleepPolicy:
    """An idle spare soon sleeps or stops to give its GPU back, even if its owner never does."""
    policy = owner.sleep_policy
    seconds = min(policy.idle_limit_seconds or PAUSE_SECONDS, PAUSE_SECONDS)
    spare = replace(policy, on_demand=True, prewarm=False)
    if policy.allowed:
        return replace(spare, idle_seconds=seconds)
    return replace(spare, idle_stop_seconds=seconds)
