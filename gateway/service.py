"""A running gateway: its parts, wired together, started and stopped in order."""

import asyncio
import logging
import resource
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress

from engines.cache.checks import check_at_start
from engines.control import EngineFault
from engines.room import Room
from engines.steward import Steward
from engines.tasks import background, first_of
from engines.worker import Worker
from gateway.api.auth import Guard
from gateway.api.offload import Offload
from gateway.assembly import assemble
from gateway.config import Settings
from gateway.errors import Unavailable
from gateway.fleet import Fleet
from gateway.folders import RunFolder
from gateway.proxy.relay import LAST_WORDS_SECONDS, SHUTTING_DOWN, Relay
from gateway.routing.responses import ResponseOwners
from gateway.routing.router import Router
from gateway.routing.scheduler import Limits, Logic, Scheduler

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings, run: RunFolder) -> None:
        self.settings = settings
        self.run = run
        keys = [key.get_secret_value() for key in settings.api_key]
        self.new_key = None if keys or settings.no_auth else run.new_key()
        keys = [self.new_key] if self.new_key else keys
        self.key = None if settings.no_auth else keys[0]
        self.guard = Guard([] if settings.no_auth else keys)

        if settings.no_auth:
            log.warning("no_auth is on: anyone who can reach the port can use the models")

        assembly = assemble(settings, run, keys[0] if keys else None)
        workers, self.tiers = assembly.workers, assembly.tiers
        redis_url = settings.redis_url.get_secret_value() if settings.redis_url else None
        self.fleet = Fleet(workers, settings.aliases)
        limits = Limits(settings.max_queue, settings.max_queue_size, settings.queue_timeout)
        self.router = Router(
            workers, Scheduler(settings.routing_logic, limits), self.tiers, redis_url
        )
        self.steward = Steward(workers, self.router.needs, Room(workers))
        self.steward.may_idle = run.leads
        self.router.on_need = self.steward.review_soon
        self.relay = Relay(self.router, workers, settings.request_timeout)
        self.owners = ResponseOwners()
        self.offload = Offload()
        self.session_key = settings.session_key if settings.routing_logic is Logic.SESSION else None

        self.checked = not self.tiers  # until then, an answer might come from a wrong cache
        self.draining = False
        self.requests = 0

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

    async def until_started(self) -> None:
        await first_of(self.fleet.until_started(), self._until_a_tier_fails())
        for tier in self.tiers:
            await check_at_start(tier, self._awake)
        self.checked = True
        served = {model for worker in self.fleet.workers for model in worker.models}
        for alias, model in self.settings.aliases.items():
            if served and model not in served:
                log.warning("The alias %s stands for %s, which no engine serves", alias, model)

    @asynccontextmanager
    async def _awake(self, workers: Sequence[Worker]) -> AsyncIterator[None]:
        try:
            async with self.router.holding(workers):
                yield
        except Unavailable as error:
            raise EngineFault(str(error)) from None

    async def _until_a_tier_fails(self) -> None:
        while not (errors := [tier.gave_up for tier in self.tiers if tier.gave_up]):
            await asyncio.sleep(0.2)
        raise errors[0]

    async def drain(self) -> None:
        """Refuse new requests, and let the others end; past `drain_timeout`, end them."""
        self.draining = True
        if self.requests:
            log.info("Draining %d request(s); a second signal ends them now", self.requests)
        try:
            await self._until_idle(self.settings.drain_timeout)
        finally:
            self.router.interrupt_all(SHUTTING_DOWN)
            await self._until_idle(LAST_WORDS_SECONDS)

    async def _until_idle(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.requests:
                    await asyncio.sleep(0.02)


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Service]:
    """Start everything. The workers may not be ready yet: see `until_started`."""
    _allow_all_descriptors()
    async with AsyncExitStack() as stack:
        run = stack.enter_context(closing(RunFolder()))
        service = Service(settings, run)
        stack.callback(service.relay.close)
        stack.callback(service.offload.close)

        for tier in service.tiers:
            await tier.prepare()
        await stack.enter_async_context(background(*(tier.run() for tier in service.tiers)))
        await stack.enter_async_context(background(*(w.run() for w in service.fleet.workers)))
        await stack.enter_async_context(background(service.steward.run()))
        if shared := service.router.shared:
            await shared.sync()
            await stack.enter_async_context(background(shared.run()))
        yield service
        await run.wait_for_followers(settings.drain_timeout)


def _allow_all_descriptors() -> None:
    """A request takes two, so the usual soft limit of 1024 would be a hidden cap."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
