"""Wires the real router, controller and roster to simulated engines that share GPUs and RAM."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from engines.host.placement import Placement
from engines.lifecycle.controller import WorkerController
from engines.lifecycle.footprint import Footprint
from engines.lifecycle.gpu_memory import GpuMemory
from engines.lifecycle.launched import LaunchedWorker
from engines.lifecycle.peers import Peers
from engines.lifecycle.phases import WITHOUT_PROCESS, Phase
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.process_runner import ProcessRunner
from engines.lifecycle.worker import SleepPolicy, Timeouts, Worker, WorkerListener
from engines.process.tree import ProcessTree
from engines.supervisor import Supervisor
from engines.tasks import background, now
from engines.vllm.client import ProbeResult
from engines.vllm.command import Launch
from gateway.fleet.names import ModelNames
from gateway.fleet.registry import Fleet
from gateway.fleet.roster import Roster
from gateway.fleet.spares import Spares
from gateway.routing_logic import RoutingLogic
from gateway.scheduler.router import Router
from gateway.scheduler.scheduler import QueueLimits, Scheduler
from loadtests.host.engine import MEMORY, Costs, Engine

PROCESS_RAM, WEIGHTS_RAM = 10, 30


class Seat(NamedTuple):
    model: str
    placement: Placement
    policy: SleepPolicy


class Machine(WorkerListener):
    def __init__(
        self,
        seats: Sequence[Seat],
        *,
        ram: int = 10_000,
        has_plugin: bool = False,
        costs: Costs | None = None,
        queue_seconds: float = 200,
    ) -> None:
        """Without kvgate's plugin, an engine can only sleep or stop."""
        self.ram, self.misuse = ram, list[str]()
        # Another program holds this much of each GPU's memory.
        self.foreign: Counter[str] = Counter()
        self.engines: dict[Worker, Engine] = {}
        self._has_plugin, self._costs = has_plugin, costs or Costs()
        pool, self._supervisor = WorkerPool(), Supervisor()
        scheduler = Scheduler(RoutingLogic.KVAWARE, QueueLimits(wait_seconds=queue_seconds))
        self.router = Router(pool, scheduler, on_need=lambda: self.controller.review_soon())
        self.fleet = Fleet(pool, ModelNames())
        self.controller: WorkerController = WorkerController(
            pool, self.router.needs, GpuMemory(pool, self._read_free), Peers()
        )
        pool.subscribe(self)
        self._roster = Roster(
            self.fleet, self.router, self.controller, self._supervisor, self._runner_of
        )
        self._spares = Spares(self.fleet, self._roster, self.router, self.controller)
        self.workers = [self._build(seat, f"{seat.model}-{n}") for n, seat in enumerate(seats)]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enter the block once the workers have started. Raise at its end if one was misused."""
        try:
            for worker in self.workers:
                self._roster.add(worker)
            async with background(self.controller.run(), self._spares.follow_demand()):
                await self.fleet.until_started(self.workers)
                yield
        finally:
            await self._roster.close()
        if faults := self.misuse + self._supervisor.problems:
            raise AssertionError(faults)

    def worker_changed(self, worker: Worker) -> None:
        holds_memory = self.engines[worker].holds_memory
        self.check(worker.phase not in WITHOUT_PROCESS or not holds_memory, "held memory")
        detail = worker.status.detail
        self.check("failed to supervise" not in detail and "could not run" not in detail, detail)

    def check(self, condition: object, what: str) -> None:
        if not condition:
            self.misuse.append(f"{now():.2f}: {what}")

    def check_memory(self, engine: Engine) -> None:
        self.check(all(self.free(gpu) >= 0 for gpu in engine.gpus), "overcommitted")
        used = sum(
            PROCESS_RAM * each.has_process + WEIGHTS_RAM * bool(each.pinned_pieces and each.gpus)
            for each in self.engines.values()
        )
        self.check(used <= self.ram, "out of RAM")

    def is_anything_moving_beside(self, engine: Engine) -> bool:
        return any(e.is_moving and set(e.gpus) & set(engine.gpus) for e in self.engines.values())

    def free(self, gpu: str) -> int:
        used = sum(engine.gpu_memory for engine in self.engines.values() if gpu in engine.gpus)
        return MEMORY - self.foreign[gpu] - used

    async def _read_free(self, gpus: Collection[str]) -> dict[str, int]:
        """Like NVML in a thread, this returns a reading that is already a moment old."""
        reading = {gpu: self.free(gpu) for gpu in gpus}
        await asyncio.sleep(0.002)
        return reading

    def _build(self, seat: Seat, name: str, *, is_spare: bool = False) -> Worker:
        (model, placement, policy), path = seat, Path(name)
        launch = Launch((name,), {}, path, path, placement.gpus, placement.share, swaps=True)
        launch = replace(launch, choices=placement.choices, is_spare=is_spare)
        hook = _KnownFootprint(launch, self.ram, has_plugin=self._has_plugin)
        policy = replace(policy, on_demand=policy.on_demand or is_spare)
        worker = LaunchedWorker(launch, name, Timeouts(1000, stall_seconds=100), policy, [hook])
        worker.expect_models([{"id": model}])
        if self._has_plugin and len(placement.gpus) == 1:
            worker.sleeper.why_not_park = None
        worker.spares = [
            partial(self._build, seat, f"{name}-spare{number}", is_spare=True)
            for number in range(0 if is_spare else placement.spares)
        ]
        engine = self.engines[worker] = Engine(self, worker, placement.share, self._costs)
        worker.client.call = engine.call  # type: ignore[method-assign]
        return worker

    def _runner_of(self, worker: Worker) -> ProcessRunner:
        return _Runner(cast(LaunchedWorker, worker), self)


class _Runner(ProcessRunner):
    """Runs a simulated engine in place of a process."""

    def __init__(self, worker: LaunchedWorker, machine: Machine) -> None:
        super().__init__(worker)
        self._machine = machine
        self._pids = itertools.count(1)

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[ProcessTree]:
        engine = self._machine.engines[self._worker]
        try:
            async with background(engine.start()):
                self._worker.pid = next(self._pids)
                yield cast(ProcessTree, engine)
        finally:
            is_stopping = self._worker.phase is Phase.STOPPING
            self._machine.check(not (is_stopping and engine.running), "a stop cut a request short")
            await engine.clean_up()


class _KnownFootprint(Footprint):
    def __init__(self, launch: Launch, ram: int, *, has_plugin: bool) -> None:
        super().__init__(host_bytes=ram, gpu_bytes=round(launch.share * MEMORY))
        self.process_bytes = PROCESS_RAM
        self.sleeping_weight_bytes = WEIGHTS_RAM if launch.gpus else 0
        self._has_plugin = has_plugin and bool(launch.gpus)

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        worker.sleeper.can_pin = worker.sleeper.reloads_whole = self._has_plugin
