"""Brings the workers in step with the settings, and runs their KV tiers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from engines.cache.checks import check_at_start, keep_checking
from engines.cache.tier import Tier, tier_of
from engines.errors import SetupError
from engines.lifecycle.controller import WorkerController
from engines.lifecycle.worker import Worker
from engines.supervisor import Supervisor
from engines.tasks import background, cancel
from engines.text import one_line
from engines.vllm.client import EngineFault
from gateway.config import Settings
from gateway.errors import Unavailable
from gateway.fleet.attached import Backends
from gateway.fleet.holds import holding_awake
from gateway.fleet.planner import LaunchPlan, LaunchPlanner
from gateway.fleet.registry import Fleet
from gateway.fleet.roster import Roster
from gateway.fleet.spares import Spares
from gateway.fleet.worker_spec import Signature, attached_worker, reconfigure
from gateway.scheduler.router import Router

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class Reconciler:
    def __init__(
        self,
        fleet: Fleet,
        roster: Roster,
        router: Router,
        controller: WorkerController,
        supervisor: Supervisor,
        planner: LaunchPlanner,
        backends: Backends,
    ) -> None:
        self.spares = Spares(fleet, roster, router, controller)
        self._planner = planner
        self._fleet = fleet
        self._roster = roster
        roster.after_removal = lambda worker: self._stop_unused(_tiers_of([worker]))
        self._router = router
        self._controller = controller
        self._supervisor = supervisor
        self._backends = backends
        # The workers, by the settings that they were made from. A worker is dropped from here when
        # its removal begins, but stays in the pool until its requests have ended.
        self._current: dict[Signature, Worker] = {}
        # The latest settings no longer ask for these workers, but they serve until retired.
        self._unwanted: set[Signature] = set()
        self._tier_tasks: dict[Tier, asyncio.Task[None]] = {}

    @property
    def has_tiers(self) -> bool:
        return bool(self._tier_tasks)

    async def open(self, settings: Settings) -> None:
        """Start the first workers, without waiting for them to be ready."""
        for signature, worker in (await self._build(await self.plan(settings))).items():
            self._add(signature, worker)
        await self._attach(settings)

    async def close(self) -> None:
        await self._roster.close()
        await cancel(list(self._tier_tasks.values()))

    async def until_verified(self, workers: Sequence[Worker]) -> None:
        """Wait until the first workers have started, and their KV tiers have passed their check.

        If one model fails, the others still serve. Raise SetupError if every model has failed.
        """
        models = {worker.main_model for worker in workers}
        await self._until_started(workers, needs_all=len(models) < 2)
        self.stop_awaiting()
        await self._check_tiers(workers, needs_all=len(models) < 2)
        for worker in workers:
            if worker.status.error:
                log.error("%s is given up: %s", worker.name, one_line(str(worker.status.error)))
        if self._fleet.is_lost:
            raise await self._fleet.until_lost()

    async def plan(self, settings: Settings) -> LaunchPlan:
        """Plan the launched workers for these settings. This changes nothing, even if it raises."""
        names = {signature: w.name for signature, w in self._current.items() if w.launch}
        return await asyncio.to_thread(self._planner.plan, settings, names)

    async def update_attached(self, settings: Settings) -> None:
        """Add the attached engines that are new, and mark as unwanted those that are gone."""
        await self._fleet.until_started(await self._attach(settings))

    async def update_launched(self, plan: LaunchPlan) -> None:
        """Start the plan's new workers, and mark as unwanted those that it does not keep.

        New workers that need old workers' GPUs replace them one at a time, while the rest serve.
        """
        self._unwanted |= {signature for signature, w in self._current.items() if w.launch}
        self._unwanted -= plan.kept.keys()
        for signature, entry in plan.kept.items():
            reconfigure(self._current[signature], entry)
        added = await self._build(plan)
        try:
            for signature, worker in added.items():
                self._controller.set_awaited(worker, True)
                self._add(signature, worker)
                if in_the_way := [s for s in self._unwanted if _overlap(worker, self._current[s])]:
                    self._retire(in_the_way)
                    await self._until_started([worker], needs_all=True)
        finally:
            await self._stop_unused(_tiers_of(added.values()))
        await self._until_started(list(added.values()), needs_all=True)
        await self._check_tiers(added.values(), needs_all=True)

    def retire_unwanted(self) -> None:
        self._retire(list(self._unwanted))

    def stop_awaiting(self) -> None:
        """Clear `awaited_by_reload`, which let requests queue for a worker whose start failed."""
        for worker in self._current.values():
            self._controller.set_awaited(worker, False)

    async def _attach(self, settings: Settings) -> list[Worker]:
        """Bring the attached workers in step with the settings, and return the new ones."""
        found, added = await self._backends.find(settings), []
        for signature, (endpoint, entry, model) in found.items():
            worker = self._current.get(signature) or attached_worker(endpoint, entry, model)
            reconfigure(worker, entry)
            worker.adapters.is_allowed, worker.is_vouched_for = entry.runtime_lora, bool(model)
            if signature not in self._current:
                added.append(self._add(signature, worker))
        self._unwanted |= {signature for signature, w in self._current.items() if not w.launch}
        self._unwanted -= found.keys()
        return added

    async def _build(self, plan: LaunchPlan) -> dict[Signature, Worker]:
        """Make the plan's new workers, and probe and start the KV tiers that they use."""
        workers = {signature: spec.build() for signature, spec in plan.new.items()}
        tiers = _tiers_of(workers.values())
        for tier in tiers:
            await tier.prepare()
        for tier in tiers:
            name = f"KV tier of {tier.identity.model}"
            self._tier_tasks[tier] = self._supervisor.start(name, partial(self._run_tier, tier))
        return workers

    async def _run_tier(self, tier: Tier) -> None:
        async with background(keep_checking(tier, self._awake)):
            await tier.run()

    def _add(self, signature: Signature, worker: Worker) -> Worker:
        self._current[signature] = worker
        self._roster.add(worker)
        return worker

    def _retire(self, signatures: Iterable[Signature]) -> None:
        for signature in signatures:
            self._unwanted.discard(signature)
            worker = self._current.pop(signature)
            for each in (worker, *self.spares.of(worker)):
                self._roster.retire(each)

    async def _stop_unused(self, tiers: Iterable[Tier]) -> None:
        unused = (self._tier_tasks.keys() & tiers) - set(_tiers_of(self._fleet.workers))
        await cancel([self._tier_tasks.pop(tier) for tier in unused])

    async def _until_started(self, workers: Sequence[Worker], *, needs_all: bool) -> None:
        """Wait until each worker is ready or has failed for good, which raises if `needs_all`."""

        async def watch(tier: Tier) -> None:
            while not tier.gave_up:
                await asyncio.sleep(_POLL_SECONDS)
            await self._give_up(tier, tier.gave_up, needs_all=needs_all)

        async with background(*map(watch, _tiers_to_check(workers))):
            await (self._fleet.until_started if needs_all else self._fleet.until_settled)(workers)

    async def _check_tiers(self, workers: Iterable[Worker], *, needs_all: bool) -> None:
        for tier in _tiers_to_check(workers):
            try:
                await check_at_start(tier, self._awake)
            except SetupError as error:
                await self._give_up(tier, error, needs_all=needs_all)

    async def _give_up(self, tier: Tier, error: SetupError, *, needs_all: bool) -> None:
        """Stop the tier's workers, and leave them in the fleet as failed, with this cause."""
        if needs_all:
            raise error
        for worker in tier.workers:
            self._controller.give_up(worker, error)
        await self._fleet.until(lambda: all(worker.status.error for worker in tier.workers))

    @asynccontextmanager
    async def _awake(self, workers: Sequence[Worker]) -> AsyncIterator[None]:
        try:
            async with holding_awake(workers, self._router.scheduler.limits.wait_seconds):
                yield
        except Unavailable as error:
            raise EngineFault(str(error)) from None


def _overlap(one: Worker, other: Worker) -> bool:
    """Return whether two workers need the same GPUs, here or on their other hosts."""
    both_span_hosts = all(worker.launch and worker.launch.nodes > 1 for worker in (one, other))
    return both_span_hosts or not set(one.gpus).isdisjoint(other.gpus)


def _tiers_to_check(workers: Iterable[Worker]) -> list[Tier]:
    """List the tiers to check now. An on-demand model's are checked when it first starts."""
    return _tiers_of(worker for worker in workers if not worker.sleep_policy.on_demand)


def _tiers_of(workers: Iterable[Worker]) -> list[Tier]:
    return list(dict.fromkeys(filter(None, map(tier_of, workers))))
