"""The real workers, sleep controller and router, over fake engines that record misuse."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from random import Random

import pytest

from engines.sleep.controller import SleepController
from engines.sleep.gpu_memory import GpuMemory
from engines.sleep.peers import Peers
from engines.tasks import background, now
from engines.vllm.client import EngineFault
from engines.vllm.command import Launch
from engines.vllm.sleep import SleepPolicy
from engines.workers.launched import LaunchedWorker
from engines.workers.phases import WITHOUT_PROCESS, State
from engines.workers.pool import WorkerPool
from engines.workers.worker import Timeouts, WorkerListener
from gateway.errors import Unavailable
from gateway.fleet.names import ModelNames
from gateway.fleet.registry import Fleet
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.modes import RoutingLogic
from gateway.routing.router import Router
from gateway.routing.scheduler import QueueLimits, Scheduler
from gateway.routing.ticket import Ticket
from loadtests import virtual_time

MEMORY = 1000


class Engine:
    """Stands behind a worker, as its process and its HTTP routes."""

    def __init__(self, world, model, launch):
        self.world, self.model, self.launch = world, model, launch
        self.alive = self.awake = self.holds = self.moving = self.fail_next_wake = False
        self.running = self.tokens = self.lives = 0
        self.has_weights = True
        self.exited = asyncio.Event()
        self.pid = 1

    @asynccontextmanager
    async def moves(self):
        self.world.check(not self.world.neighbours(self, "moving"), "two moves on one GPU")
        self.moving = True
        try:
            yield
        finally:
            self.moving = False

    def take_memory(self):
        self.holds = True
        self.world.check(min(map(self.world.free, self.launch.gpus)) >= 0, "overcommitted")

    async def start(self):
        self.exited.clear()
        async with self.moves():
            self.take_memory()
            await asyncio.sleep(3)
        self.alive = self.awake = self.has_weights = True

    async def wait(self):
        await self.exited.wait()
        return 1

    async def until_command_ends(self):
        await self.exited.wait()

    def kill(self):
        self.alive = self.awake = False
        self.running, self.lives = 0, self.lives + 1
        self.exited.set()

    async def call(self, method, path, body=None, seconds=None):
        await asyncio.sleep(0.001)
        if not self.alive:
            raise EngineFault("nothing listens")
        route, _, query = path.partition("?")
        if route == "/sleep":
            self.world.check(not self.running, "sleep cut a request short")
            self.awake, self.has_weights = False, "level=1" in query
            async with self.moves():
                await asyncio.sleep(0.3)
            self.holds = False
        elif route == "/wake_up":
            async with self.moves():
                self.take_memory()
                await asyncio.sleep(0.4)
            if self.fail_next_wake:
                self.fail_next_wake = False
                return 500, b""
            self.awake = query != "tags=weights"
            self.world.wakes[self.model] += self.awake
        elif route == "/collective_rpc":
            self.has_weights = True
        self.tokens += self.running
        pages = {
            "/v1/models": json.dumps({"data": [{"id": self.model}]}),
            "/is_sleeping": json.dumps({"is_sleeping": not self.awake}),
            "/metrics": f"vllm:generation_tokens_total {self.tokens}",
        }
        return 200, pages.get(route, "").encode()

    async def serve(self, seconds):
        if not self.alive:
            return False
        self.world.check(self.awake and self.has_weights, "a request met a sleeping engine")
        life, self.running = self.lives, self.running + 1
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.exited.wait(), seconds)
        finally:
            self.running -= life == self.lives
        return life == self.lives


class Worker(LaunchedWorker):
    """A launched worker whose process is a fake engine."""

    @asynccontextmanager
    async def _process(self):
        try:
            async with background(self.engine.start()):
                yield self.engine
        finally:
            self.engine.kill()
            await asyncio.sleep(0.5)
            self.engine.holds = False


class World(WorkerListener):
    def __init__(self, placements):
        self.misuse, self.wakes, self.outcomes, self.foreign = [], Counter(), Counter(), 0
        pool, review = WorkerPool(), asyncio.Event()
        scheduler = Scheduler(RoutingLogic.KVAWARE, QueueLimits(wait_seconds=200))
        self.router = Router(pool, scheduler, on_need=review.set)
        self.fleet = Fleet(pool, ModelNames())
        self.sleep_controller = SleepController(
            pool, self.router.needs, GpuMemory(pool, self.read_free), Peers(), review
        )
        pool.subscribe(self)
        self.engines = {}
        for number, (model, gpus, share, policy) in enumerate(placements):
            name = f"{model}-{number}"
            launch = Launch((name,), {}, Path(f"{name}.sock"), Path(name), gpus, share, swaps=True)
            worker = Worker(
                launch, name, Timeouts(100, 100), sleep_policy=policy, expected_models=[model]
            )
            worker.engine = self.engines[worker] = Engine(self, model, launch)
            worker.client.call = worker.engine.call
            pool.add(worker)
        self.workers = list(pool)

    def worker_changed(self, worker):
        self.check(worker.phase not in WITHOUT_PROCESS or not worker.engine.holds, "held memory")
        self.check("failed to supervise" not in worker.status.detail, worker.status.detail)
        self.check("could not run" not in worker.status.detail, worker.status.detail)

    async def read_free(self, gpus):
        """Like NVML in a thread, this returns a reading that is already a moment old."""
        reading = {gpu: self.free(gpu) for gpu in gpus}
        await asyncio.sleep(0.002)
        return reading

    @asynccontextmanager
    async def started(self):
        async with background(
            self.sleep_controller.run(), *(worker.run() for worker in self.workers)
        ):
            await self.fleet.until_started(self.workers)
            yield self
        assert self.misuse == []

    def check(self, condition, what):
        if not condition:
            self.misuse.append(f"{now():.2f}: {what}")

    def neighbours(self, engine, flag):
        on = set(engine.launch.gpus)
        return [e for e in self.engines.values() if getattr(e, flag) and on & set(e.launch.gpus)]

    def free(self, gpu):
        holders = (e for e in self.engines.values() if e.holds and gpu in e.launch.gpus)
        return MEMORY - self.foreign - sum(round(e.launch.share * MEMORY) for e in holders)

    async def request(self, model, seconds=0.1):
        """Return how long it waited."""
        began = now()
        with self.router.submitted(Ticket(Fingerprint(), self.fleet.candidates(model))) as ticket:
            lease = await self.router.granted(ticket)
            waited = now() - began
            served = await self.engines[lease.worker].serve(seconds)
        self.outcomes[model, served] += 1
        return waited

    @property
    def states(self):
        return [worker.state for worker in self.workers]


def simulate(placements, story):
    async def main():
        async with World(placements).started() as world:
            await story(world)

    virtual_time.run(main())


@pytest.mark.parametrize("seed", range(25))
def test_any_interleaving_ends_every_request_and_harms_no_engine(seed):
    random = Random(seed)

    def policy():
        idle = random.choice([None, 0.2, 3])
        return SleepPolicy(
            True, random.choice([1, 2]), idle, random.choice([0, 1]), random.random()
        )

    shares = [("a", ("0",), 0.6), ("a", ("1",), 0.6), ("b", ("0",), 0.6), ("c", ("0", "1"), 0.3)]
    placements = [(*placement, policy()) for placement in [*shares, ("d", ("1",), 0.9)]]

    async def story(world):
        async def hold(worker):
            async with world.router.keeping_awake([worker]):
                pass

        tasks = []
        for _ in range(120):
            await asyncio.sleep(random.choice([0, 0.001, 0.05, 0.3, 1.5]))
            worker, roll = random.choice(world.workers), random.random()
            engine = world.engines[worker]
            if roll < 0.6:
                tasks.append(asyncio.create_task(world.request(engine.model, random.random() * 2)))
            elif roll < 0.7 and tasks:
                random.choice(tasks[-5:]).cancel()
            elif roll < 0.8:
                tasks.append(asyncio.create_task(world.sleep_controller.sleep(worker)))
            elif roll < 0.88:
                tasks.append(asyncio.create_task(hold(worker)))
            elif roll < 0.92 and engine.alive:
                engine.kill()
            elif roll < 0.95:
                world.sleep_controller.restart(worker)
            elif roll < 0.98:
                engine.fail_next_wake = True
        async with asyncio.timeout(400):
            endings = await asyncio.gather(*tasks, return_exceptions=True)
        refusals = [str(ending) for ending in endings if isinstance(ending, Exception)]
        assert all(isinstance(e, Unavailable) for e in endings if isinstance(e, Exception))
        assert not [refusal for refusal in refusals if "queue_timeout" in refusal]
        assert sum(world.outcomes.values()) > 30
        assert not world.router.scheduler.queued
        assert not any(load.leases for load in world.router.scheduler.loads.values())
        assert not any(worker.activity.in_flight for worker in world.workers)

    simulate(placements, story)


RIVALS = [("a", ("0",), 0.6, SleepPolicy()), ("b", ("0",), 0.6, SleepPolicy())]


@pytest.mark.parametrize("clients", [1, 8])
def test_two_busy_models_take_turns_in_batches(clients):
    async def story(world):
        async def client(model, until):
            waits = []
            while now() < until:
                waits.append(await world.request(model))
                await asyncio.sleep(0.02)
            return max(waits)

        longest = await asyncio.gather(*(client(m, now() + 60) for m in "ab" * clients))
        served = [world.outcomes[model, True] for model in "ab"]
        assert max(longest) < 9
        assert min(served) > 0.8 * max(served)
        assert min(served) > 20 * clients * world.wakes["a"] > 0

    simulate(RIVALS, story)


def test_the_least_recently_used_model_gives_way():
    async def story(world):
        for model in "abac":
            await world.request(model)
            await asyncio.sleep(1)
        assert world.states == [State.READY, State.ASLEEP, State.READY]

    simulate([(model, ("0",), 0.45, SleepPolicy()) for model in "abc"], story)


def test_no_wake_is_tried_while_a_stranger_has_the_memory():
    async def story(world):
        await world.sleep_controller.sleep(world.workers[0])
        world.foreign = 500
        with pytest.raises(Unavailable, match=r"queue_timeout.*GiB to be free on GPU 0"):
            await world.request("a")
        request = asyncio.create_task(world.request("a"))
        await asyncio.sleep(20)
        world.foreign = 0
        assert 20 < await request < 21

    simulate(RIVALS[:1], story)


def test_a_failed_wake_restarts_the_worker_and_keeps_its_waiters():
    async def story(world):
        first = world.workers[0]
        world.engines[first].fail_next_wake = True
        await asyncio.gather(*(world.request("a") for _ in range(3)))
        assert (world.outcomes["a", True], first.restarts) == (3, 1)

    simulate(RIVALS, story)


def test_a_fleet_shrinks_to_its_floor_and_keeps_it_through_a_crash():
    policy = SleepPolicy(idle_seconds=10, min_awake=1)

    async def story(world):
        await asyncio.sleep(11)
        assert Counter(world.states) == {State.ASLEEP: 2, State.READY: 1}
        world.engines[world.workers[world.states.index(State.READY)]].kill()
        await asyncio.sleep(1)
        assert Counter(world.states)[State.READY] == 1

    simulate([("a", (gpu,), 0.9, policy) for gpu in "012"], story)
