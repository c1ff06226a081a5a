"""A running gateway: its parts, wired together, started and stopped in order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress

from engines.host.resources import allow_all_descriptors
from engines.sleep.controller import Peers, SleepController
from engines.sleep.gpu_memory import GpuMemory
from engines.tasks import background, now
from gateway.config import Settings
from gateway.errors import Unavailable
from gateway.fleet import dns
from gateway.fleet.builder import Launcher
from gateway.fleet.reconciler import Reconciler
from gateway.fleet.registry import Fleet
from gateway.fleet.run_dir import RunDir
from gateway.fleet.sleep_sync import SleepSync
from gateway.ingress.auth import Authenticator
from gateway.ingress.parse_process import ParseProcess
from gateway.ingress.rate_limits import RateLimiter
from gateway.ingress.response_affinity import ResponseAffinity
from gateway.proxy.relay import SHUTTING_DOWN, TERMINAL_EVENT_SECONDS, Relay
from gateway.redis_client import RedisClient
from gateway.routing.modes import RoutingLogic
from gateway.routing.router import Router
from gateway.routing.scheduler import Limits, Scheduler
from gateway.telemetry.observer import Observer

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings, run: RunDir) -> None:
        self.run = run
        url = settings.redis_url
        self.redis = RedisClient(url.get_secret_value()) if url else None
        self.fleet = Fleet(settings.aliases)
        self.router = Router(Scheduler(settings.routing_logic, Limits()), self.redis)
        self.relay = Relay(self.router)
        self.sleep_controller = SleepController(
            self.fleet.workers, self.router.needs, GpuMemory(self.fleet.workers)
        )
        self.sleep_controller.peers = Peers(run.leads)
        self.router.on_need = self.sleep_controller.review_soon
        launcher = Launcher(settings, run)
        self.reconciler = Reconciler(
            launcher, self.fleet, self.router, self.relay, self.sleep_controller
        )
        self.owners = ResponseAffinity()
        self.offload = ParseProcess()
        self.quotas = RateLimiter(self.redis)
        self.observer = Observer(self.fleet, self.router)

        self.read_settings: Callable[[], Settings] | None = None  # for a reload
        self.on_adopted: Callable[[], None] = lambda: None
        self.reloading = asyncio.Lock()
        self.checked = False  # until then, an answer might come from a wrong cache
        self.draining = False
        self.requests = 0
        self.last_request = now()
        self.adopt(settings)
        # Attached engines keep this one, since a reload does not change theirs.
        self.backend_key = settings.api_key[0].get_secret_value() if settings.api_key else self.key
        if settings.no_auth:
            log.warning("no_auth is on: anyone who can reach the port can use the models")

    def adopt(self, settings: Settings) -> None:
        """All that can change in an instant."""
        self.settings = settings
        keys = [key.get_secret_value() for key in settings.api_key]
        made = None if keys or settings.no_auth else self.run.new_key()
        # An admin with a named key needs no other. Local commands find this one in their file.
        self.new_key = None if any(key.role == "admin" for key in settings.keys) else made
        self.key = None if settings.no_auth else made or keys[0]
        self.guard = Authenticator(settings, [made] if made else keys)
        self.session_key = (
            settings.session_key if settings.routing_logic is RoutingLogic.SESSION else None
        )
        self.fleet.aliases = settings.aliases
        self.relay.reply_seconds = settings.request_timeout
        limits = Limits(settings.max_queue, settings.max_queue_size, settings.queue_timeout)
        self.router.scheduler.limits = limits
        self.on_adopted()

    @contextmanager
    def admission(self) -> Iterator[None]:
        if self.draining:
            raise Unavailable("The gateway is shutting down.")
        if not self.checked:
            raise Unavailable("The gateway is starting, and has yet to check its KV tiers.")
        if self.requests >= self.settings.max_requests:
            raise Unavailable(f"{self.requests} requests are in flight already (max_requests).")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1
            self.last_request = now()

    async def until_started(self) -> None:
        await self.reconciler.until_trusted(list(self.fleet.workers), self.reconciler.tiers)
        self.checked, self.last_request = True, now()
        self.warn_of_missing_models()

    def warn_of_missing_models(self) -> None:
        settings, served = self.settings, self.fleet.cards()
        named = {model: f"The alias {alias}" for alias, model in settings.aliases.items()}
        named |= {model: f"The key {key.name}" for key in settings.keys for model in key.models}
        named |= {m: "static_models" for entry in settings.deployments for m in entry.static_models}
        for model in named.keys() - served.keys() if served else ():
            log.warning("%s names %s, which no engine serves", named[model], model)

    async def until_idle_for(self, seconds: float) -> None:
        while (left := seconds if self.requests else self.last_request + seconds - now()) > 0:
            await asyncio.sleep(left)

    async def drain(self) -> None:
        """Refuse new requests, and let the others end; past `drain_timeout`, end them."""
        self.draining = True
        if self.requests:
            log.info("Draining %d request(s); a second signal ends them now", self.requests)
        try:
            await self._until_empty(self.settings.drain_timeout)
        finally:
            self.router.interrupt_all(SHUTTING_DOWN)
            await self._until_empty(TERMINAL_EVENT_SECONDS)

    async def follow_dns(self) -> None:
        while True:
            await asyncio.sleep(dns.INTERVAL_SECONDS)
            async with self.reloading:
                if any(entry.service_discovery == "dns" for entry in self.settings.deployments):
                    await self.reconciler.add_attached(self.settings, self.backend_key)
                    self.reconciler.retire_the_rest()

    async def _until_empty(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.requests:
                    await asyncio.sleep(0.02)


@asynccontextmanager
async def run_service(settings: Settings) -> AsyncIterator[Service]:
    """Start everything. The workers may not be ready yet: see `until_started`."""
    allow_all_descriptors()
    async with AsyncExitStack() as stack:
        run = stack.enter_context(closing(RunDir()))
        service = Service(settings, run)
        for part in (service.observer, service.relay, service.offload):
            stack.callback(part.close)
        stack.push_async_callback(service.reconciler.close)
        await service.reconciler.open(settings, service.backend_key)
        service.checked = not service.reconciler.tiers
        works = [service.sleep_controller.run, service.observer.run, service.follow_dns]
        if service.redis and (shared := service.router.shared):
            stack.push_async_callback(service.redis.redis.aclose)
            await shared.sync()
            sleep_sync = SleepSync(service.redis, service.fleet.workers, service.sleep_controller)
            service.sleep_controller.peers = sleep_sync
            works += [shared.run, sleep_sync.run, service.quotas.run]
        await stack.enter_async_context(background(*(work() for work in works)))
        yield service
        await run.wait_for_followers(settings.drain_timeout)
