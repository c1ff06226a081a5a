"""Makes a gateway's parts, hands each the others that it needs, and starts and stops them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import NoReturn

from engines.host.resources import allow_all_descriptors
from engines.lifecycle.controller import WorkerController
from engines.lifecycle.gpu_memory import GpuMemory
from engines.lifecycle.peers import Peers
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.process_runner import runner_of
from engines.supervisor import Supervisor
from engines.tasks import cancel, first_of
from gateway.access.auth import Authenticator
from gateway.access.default_owner import DefaultOwner
from gateway.access.gate import Gate
from gateway.access.key_sync import KeySync
from gateway.access.keyring import Keyring
from gateway.access.responses import ResponseFinder
from gateway.batches.disk import Disk
from gateway.batches.jobs import Jobs
from gateway.batches.transfers import Transfers
from gateway.config import Settings
from gateway.config.live import LiveSettings
from gateway.config.revocation import follow_revocations
from gateway.database import StorageError
from gateway.errors import ShuttingDown
from gateway.fleet.actions import Actions
from gateway.fleet.adapters import Adapters
from gateway.fleet.addresses import keep_claiming
from gateway.fleet.attached import Backends
from gateway.fleet.names import ModelNames
from gateway.fleet.planner import LaunchPlanner
from gateway.fleet.reconciler import Reconciler
from gateway.fleet.registry import Fleet
from gateway.fleet.roster import Roster
from gateway.fleet.run_dir import RunDir
from gateway.fleet.sleep_sync import SleepSync
from gateway.hosts.capacity import Capacity
from gateway.http.budget import ByteBudget, return_large_blocks
from gateway.redis_client import RedisClient
from gateway.relay.relay import Relay
from gateway.request.parse_queue import ParseQueue
from gateway.runtime.connection_file import ConnectionFile
from gateway.runtime.reload import Reloader
from gateway.runtime.siblings import Siblings
from gateway.scheduler.redis_index import RedisIndex
from gateway.scheduler.router import Router
from gateway.scheduler.scheduler import QueueLimits, Scheduler
from gateway.telemetry import tracing
from gateway.telemetry.alerts import Alerts
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.observer import Observer
from gateway.telemetry.problems import Kind, Problem, of_tiers, of_workers
from gateway.usage.history import History
from gateway.usage.store import Query, today

log = logging.getLogger(__name__)

# After a drain, the error events that end the remaining streams get this long to be written.
TERMINAL_EVENT_SECONDS = 5
# Models are prewarmed in the order of their requests over this many days.
POPULARITY_DAYS = 30
# Without these tasks no worker would start or wake, and a revoked key would still work.
_ESSENTIAL = ("worker controller", "key revocations")


class Service:
    """A running gateway, apart from its HTTP server. `run_service` makes one."""

    def __init__(
        self,
        settings: Settings,
        run_dir: RunDir,
        *,
        backends: Backends,
        default_owner: DefaultOwner,
        read_settings: Callable[[], Settings] | None,
        connection_file: ConnectionFile | None,
        siblings: Peers | None,
        fronts: Peers | None,
    ) -> None:
        """`siblings` are uvicorn's other processes. `fronts` are the gateways this host joined."""
        self.run_dir = run_dir
        self.live_settings = live = LiveSettings(settings)
        self.supervisor = supervisor = Supervisor()
        self.workers = workers = WorkerPool()
        redis_url = settings.redis_url
        self.redis = redis = RedisClient(redis_url.get_secret_value()) if redis_url else None

        # These parts choose a worker for a request, and relay the request to it.
        scheduler = Scheduler(settings.routing_logic, _queue_limits(settings))
        live.subscribe(lambda changed: scheduler.set_limits(_queue_limits(changed)))
        self.redis_index = (
            RedisIndex(redis, scheduler.loads.values(), supervisor) if redis else None
        )
        self.router = router = Router(
            workers,
            scheduler,
            redis_index=self.redis_index,
            on_need=lambda: controller.review_soon(),
        )
        self.fleet = fleet = Fleet(workers, ModelNames.of(settings))
        self.parse_queue = ParseQueue(live)
        self.stored_responses = ResponseFinder(fleet, redis)
        self.relay = Relay(workers, router, fleet, self.parse_queue, self.stored_responses)

        # These parts check a request's key, apply the limits, and count what it uses.
        self.gate = gate = Gate(live, workers, redis, supervisor)
        self.admission, self.ledger = gate.admission, gate.ledger
        self.authenticator = Authenticator(live, run_dir.generated_key, default_owner.hash)
        live.subscribe(
            lambda changed: supervisor.start_once(
                "key rotation", asyncio.to_thread(default_owner.link, changed)
            )
        )
        self.key_sync = KeySync(live, redis)
        self.keyring = Keyring(live, self.key_sync)
        self.budget = ByteBudget(live)

        # These parts serve the Files and Batches API.
        self.disk = Disk(settings.data_folder, fleet)
        self.transfers = Transfers(live, self.disk)
        self.jobs = Jobs(
            live,
            self.disk,
            fleet=fleet,
            authenticator=self.authenticator,
            admission=self.admission,
            supervisor=supervisor,
            socket_folder=run_dir.path,
        )

        # These parts decide which workers exist, and which of them are awake.
        self._sleep_sync = SleepSync(redis, workers) if redis else None
        peers = fronts or self._sleep_sync or siblings or Peers()
        self.controller = controller = WorkerController(
            workers, router.needs, GpuMemory(workers), peers
        )
        self.actions = Actions(workers, supervisor)
        planner = LaunchPlanner(settings, run_dir)
        roster = Roster(fleet, router, controller, supervisor, runner_of)
        self.reconciler = Reconciler(
            fleet, roster, router, controller, supervisor, planner, backends
        )
        self.capacity = Capacity(
            live, fleet, roster, router, controller, self.authenticator, supervisor, redis
        )
        self.adapters = Adapters(fleet, live, is_shared=bool(siblings))
        self.reloader = Reloader(
            live,
            # Each of uvicorn's processes would reload by itself, and they would come to disagree.
            read_settings=None if siblings else read_settings,
            reconciler=self.reconciler,
            fleet=fleet,
            adapters=self.adapters,
            authenticator=self.authenticator,
            connection_file=connection_file,
            key_file=run_dir.key_file,
        )

        # These parts tell the operator what is going on.
        self.metrics = Metrics(workers, router, self.capacity.wanted_replicas)
        self.history = History(live)
        self.observer = Observer(workers, router, self.metrics, self.history)
        self.alerts = Alerts(live, self.problems)
        self.tracer = tracing.from_environment()

    @property
    def settings(self) -> Settings:
        return self.live_settings.current

    @property
    def key(self) -> str | None:
        """Return the admin's key with which a local command can call this gateway."""
        return self.authenticator.admin_key

    def problems(self) -> list[Problem]:
        redis = self.redis.problem if self.redis else None
        messages: dict[Kind, Iterable[str | None]] = {
            Kind.HOSTS: self.capacity.problems,
            Kind.REDIS: [redis and f"Redis is unusable: {redis}"],
            Kind.RELOAD: [self.reloader.problem],
            Kind.STORAGE: [self.ledger.problem, self.key_sync.problem, self.history.problem],
            Kind.MODEL_NAME: self.fleet.namesakes.problems,
            Kind.ADAPTER: self.adapters.problems,
            Kind.BATCH: self.jobs.problems,
            Kind.CRASH: self.supervisor.problems,
            Kind.TOOL_PARSER: self.observer.hints,
            Kind.WEBHOOK: [self.alerts.problem],
        }
        found = [*of_workers(self.workers, self.router), *of_tiers(self.workers)]
        found += (Problem(kind, each) for kind in messages for each in messages[kind] if each)
        return list(dict.fromkeys(found))

    async def until_started(self) -> None:
        """Wait until the first workers are ready and their KV tiers are checked, and then serve."""
        starting = self.reconciler.until_verified(list(self.workers))
        await first_of(starting, self.supervisor.until_fatal())
        self.admission.open()
        self.reloader.enable()

    async def until_failed(self) -> NoReturn:
        """Raise SetupError with the cause once the gateway can no longer serve at all."""
        await first_of(self.supervisor.until_fatal(), self.reloader.until_workers_are_lost())
        raise AssertionError("both of these only ever raise")

    async def drain(self) -> None:
        """Refuse new requests, and give those in flight `drain_timeout` to end."""
        self.admission.begin_drain()
        if count := self.admission.in_flight:
            log.info("Draining %d request(s); a second signal ends them now", count)
        try:
            await self.admission.until_empty(self.settings.drain_timeout)
        finally:
            self.router.interrupt_all(ShuttingDown)
            await self.admission.until_empty(TERMINAL_EVENT_SECONDS)

    async def start(self, stack: AsyncExitStack) -> None:
        """Start the workers and the background tasks. Closing `stack` stops them again."""
        if self.settings.no_auth:
            log.warning("no_auth is on: anyone who can reach the port can use the models")
        stack.enter_context(self.supervisor.watching_callbacks())
        if self.tracer:
            stack.push_async_callback(asyncio.to_thread, self.tracer.close)
        await stack.enter_async_context(self.history.syncer.running("history", self.supervisor))
        stack.callback(self.observer.flush)
        stack.callback(self.relay.close)
        stack.callback(self.parse_queue.close)
        stack.push_async_callback(self.reconciler.close)
        await self.reconciler.open(self.settings)
        await stack.enter_async_context(self.capacity.running())
        if not self.reconciler.has_tiers:
            self.admission.open()

        if self.redis:
            stack.push_async_callback(self.redis.aclose)
            await self.redis.check()
        await stack.enter_async_context(self.key_sync.running(self.supervisor))
        await stack.enter_async_context(self.gate.running())
        stack.push_async_callback(self.jobs.aclose)
        stack.push_async_callback(self.actions.aclose)
        works: dict[str, Callable[[], Awaitable[None]]] = {
            "worker controller": self.controller.run,
            "spare workers": self.reconciler.spares.follow_demand,
            "hosted models": self.capacity.run,
            "Slurm jobs": self.capacity.slurm.run,
            "prewarming": self._begin_prewarming,
            "batch jobs": self.jobs.run,
            "dashboard sampler": self.observer.run,
            "alerts": self.alerts.run,
            "DNS discovery": self.reloader.follow_dns,
        }
        if keys_file := self.settings.keys_file:
            works["key revocations"] = partial(follow_revocations, self.live_settings, keys_file)
        if self.redis and self.redis_index and self._sleep_sync:
            await self.redis_index.sync()
            works["Redis reconnection"] = self.redis.run
            works["Redis prefix index"] = self.redis_index.run
            works["Redis engine addresses"] = partial(keep_claiming, self.redis, self.workers)
            works["Redis hosts"] = self.capacity.members.follow_directory
            works["Redis sleep sync"] = self._sleep_sync.run
        stack.push_async_callback(self.alerts.aclose)
        start = self.supervisor.start
        tasks = [start(name, work, essential=name in _ESSENTIAL) for name, work in works.items()]
        stack.push_async_callback(cancel, tasks)

    async def _begin_prewarming(self) -> None:
        await self.fleet.until(lambda: any(w.sleep_policy.prewarm for w in self.workers))
        await self.fleet.until(lambda: self.fleet.has_launched)
        rows = []
        with suppress(StorageError):
            rows = await self.ledger.report(Query(("model",), today() - POPULARITY_DAYS))
        self.controller.begin_prewarming({row["model"]: row["requests"] for row in rows})


@asynccontextmanager
async def run_service(
    settings: Settings,
    read_settings: Callable[[], Settings] | None = None,
    connection_file: ConnectionFile | None = None,
    siblings: Siblings | None = None,
    fronts: Peers | None = None,
) -> AsyncIterator[Service]:
    """Run a gateway for the length of the block, which begins before its workers are ready.

    A reload calls `read_settings` in a thread. Without that function, the gateway can't reload.
    """
    allow_all_descriptors()
    return_large_blocks()
    async with AsyncExitStack() as stack:
        run_dir = await asyncio.to_thread(RunDir, siblings.next_key_file() if siblings else None)
        stack.push_async_callback(asyncio.to_thread, run_dir.close)
        default_owner = await asyncio.to_thread(DefaultOwner, settings, run_dir.generated_key)
        stack.push_async_callback(asyncio.to_thread, default_owner.close)
        service = Service(
            settings,
            run_dir,
            backends=await asyncio.to_thread(Backends, settings),
            default_owner=default_owner,
            read_settings=read_settings,
            connection_file=connection_file,
            siblings=None if settings.launches_any else siblings,
            fronts=fronts,
        )
        await service.start(stack)
        yield service


def _queue_limits(settings: Settings) -> QueueLimits:
    return QueueLimits(requests=settings.max_queue, wait_seconds=settings.queue_timeout)
