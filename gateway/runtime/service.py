"""A running gateway: its parts, wired together, started and stopped in order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress

from engines.host.resources import allow_all_descriptors
from engines.sleep.controller import Peers, Steward
from engines.sleep.gpu_memory import Room
from engines.tasks import background, now
from gateway.config import Settings
from gateway.errors import Unavailable
from gateway.fleet import dns
from gateway.fleet.builder import Launcher
from gateway.fleet.reconciler import Roster
from gateway.fleet.registry import Fleet
from gateway.fleet.run_dir import RunFolder
from gateway.fleet.sleep_sync import Council
from gateway.ingress.auth import Guard
from gateway.ingress.parse_process import Offload
from gateway.ingress.rate_limits import Quotas
from gateway.ingress.response_affinity import ResponseOwners
from gateway.proxy.relay import LAST_WORDS_SECONDS, SHUTTING_DOWN, Relay
from gateway.redis_client import Connection
from gateway.routing.modes import Logic
from gateway.routing.router import Router
from gateway.routing.scheduler import Limits, Scheduler
from gateway.telemetry.observer import Observer

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings, run: RunFolder) -> None:
        self.run = run
        url = settings.redis_url
        self.redis = Connection(url.get_secret_value()) if url else None
        self.fleet = Fleet(settings.aliases)
        self.router = Router(Scheduler(settings.routing_logic, Limits()), self.redis)
        self.relay = Relay(self.router)
        self.steward = Steward(self.fleet.workers, self.router.needs, Room(self.fleet.workers))
        self.steward.peers = Peers(run.leads)
        self.router.on_need = self.steward.review_soon
        launcher = Launcher(settings, run)
        self.roster = Roster(launcher, self.fleet, self.router, self.relay, self.steward)
        self.owners = ResponseOwners()
        self.offload = Offload()
        self.quotas = Quotas(self.redis)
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
        self.guard = Guard(settings, [made] if made else keys)
        self.session_key = settings.session_key if settings.routing_logic is Logic.SESSION else None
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
        await self.roster.until_trusted(list(self.fleet.workers), self.roster.tiers)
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
            await self._until_empty(LAST_WORDS_SECONDS)

    async def follow_dns(self) -> None:
        while True:
            await asyncio.sleep(dns.INTERVAL_SECONDS)
            async with self.reloading:
                if any(entry.service_discovery == "dns" for entry in self.settings.deployments):
                    await self.roster.add_attached(self.settings, self.backend_key)
                    self.roster.retire_the_rest()

    async def _until_empty(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.requests:
                    await asyncio.sleep(0.02)


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Service]:
    """Start everything. The workers may not be ready yet: see `until_started`."""
    allow_all_descriptors()
    async with AsyncExitStack() as stack:
        run = stack.enter_context(closing(RunFolder()))
        service = Service(settings, run)
        for part in (service.observer, service.relay, service.offload):
            stack.callback(part.close)
        stack.push_async_callback(service.roster.close)
        await service.roster.open(settings, service.backend_key)
        service.checked = not service.roster.tiers
        works = [service.steward.run, service.observer.run, service.follow_dns]
        if service.redis and (shared := service.router.shared):
            stack.push_async_callback(service.redis.redis.aclose)
            await shared.sync()
            council = Council(service.redis, service.fleet.workers, service.steward)
            service.steward.peers = council
            works += [shared.run, council.run, service.quotas.run]
        await stack.enter_async_context(background(*(work() for work in works)))
        yield service
        await run.wait_for_followers(settings.drain_timeout)
