"""Makes the running workers match the settings, without dropping a request."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager

from engines.cache.startup_check import check_at_start
from engines.cache.tier import Tier
from engines.sleep.controller import SleepController
from engines.sleep.gpu_memory import gpus_of
from engines.tasks import cancel, first_of, spawn
from engines.vllm.client import EngineFault
from engines.workers.worker import Worker
from gateway.config import Settings
from gateway.errors import Unavailable
from gateway.fleet import dns
from gateway.fleet.builder import Launcher, Member, Members, attach
from gateway.fleet.registry import Fleet
from gateway.proxy.relay import Relay
from gateway.routing.router import Router

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class Reconciler:
    def __init__(
        self,
        launcher: Launcher,
        fleet: Fleet,
        router: Router,
        relay: Relay,
        sleep_controller: SleepController,
    ) -> None:
        self._launcher = launcher
        self._fleet = fleet
        self._router = router
        self._relay = relay
        self._sleep_controller = sleep_controller
        self._directory = dns.DnsDiscovery()
        self._launched: Members = {}
        self._attached: Members = {}
        self._unwanted: set[str] = set()
        self._lives: dict[Worker, asyncio.Task[None]] = {}
        self._tiers: dict[Tier, asyncio.Task[None]] = {}
        self._retirements: set[asyncio.Task[None]] = set()

    @property
    def tiers(self) -> list[Tier]:
        return list(self._tiers)

    def tier_of(self, worker: Worker) -> Tier | None:
        return next((tier for tier in self._tiers if worker in tier.workers), None)

    async def open(self, settings: Settings, key: str | None) -> None:
        """Start the first workers. They may not be ready yet: see `until_trusted`."""
        self._launched = self._launcher.assemble(settings, {})
        self._attached = await self._find_attached(settings, key)
        members = [*self._launched.values(), *self._attached.values()]
        await self._open_tiers(members)
        self._enlist(members)

    async def close(self) -> None:
        for tasks in (self._retirements, self._lives.values(), self._tiers.values()):
            await cancel(list(tasks))

    async def until_trusted(self, workers: Sequence[Worker], tiers: Sequence[Tier]) -> None:
        await self._until_started(workers)
        for tier in tiers:
            await check_at_start(tier, self._awake)

    async def add_attached(self, settings: Settings, key: str | None) -> None:
        wanted = await self._find_attached(settings, key)
        added = [member for name, member in wanted.items() if name not in self._attached]
        self._attached |= wanted
        self._unwanted = (self._unwanted | self._attached.keys()) - wanted.keys()
        self._enlist(added)
        await self._fleet.until_started([member.worker for member in added])

    def draft(self, settings: Settings) -> Members:
        """Raises, having started and stopped nothing, if the settings can't be met."""
        return self._launcher.assemble(settings, self._launched)

    async def add_launched(self, wanted: Members) -> None:
        """A worker whose GPU is needed is replaced alone, so that its fellows serve meanwhile."""
        added = {name: member for name, member in wanted.items() if name not in self._launched}
        self._unwanted = (self._unwanted | self._launched.keys()) - wanted.keys()
        tiers = await self._open_tiers(added.values())
        for name, member in added.items():
            self._launched[name] = member
            member.worker.set_awaited(True)
            self._enlist([member])
            needed, old = set(gpus_of(member.worker)), self._unwanted & self._launched.keys()
            if rivals := [n for n in old if needed & set(gpus_of(self._launched[n].worker))]:
                self._retire(rivals)
                await self._until_started([member.worker])
        await self.until_trusted([member.worker for member in added.values()], tiers)

    def retire_the_rest(self) -> None:
        """Those that the last additions have left unwanted."""
        self._retire(self._unwanted)

    def stop_awaiting(self) -> None:
        for member in self._launched.values():
            member.worker.set_awaited(False)

    def revive(self, worker: Worker) -> None:
        """One that has been given up."""
        if self._lives[worker].done():
            self._lives[worker] = spawn(worker.run())

    async def _find_attached(self, settings: Settings, key: str | None) -> Members:
        members: Members = {}
        for entry in settings.deployments:
            for url, model in entry.backends.items():
                by_dns = entry.service_discovery == "dns"
                for found in await self._directory.engines(url) if by_dns else [url]:
                    members |= attach(entry, found, model, key, self._attached | members)
        return members

    async def _open_tiers(self, members: Iterable[Member]) -> list[Tier]:
        tiers = list(dict.fromkeys(member.tier for member in members if member.tier))
        for tier in tiers:
            await tier.prepare()
        self._tiers |= {tier: spawn(tier.run()) for tier in tiers}
        return tiers

    def _enlist(self, members: Sequence[Member]) -> None:
        for member in members:
            worker = member.worker
            self._router.add(worker, member.tier)
            self._relay.add(worker)
            worker.subscribe(self._sleep_controller.review_soon)
            self._lives[worker] = spawn(worker.run())
        self._fleet.add([member.worker for member in members])

    def _retire(self, names: Iterable[str]) -> None:
        for name in list(names):
            self._unwanted.discard(name)
            worker = (self._launched.pop(name, None) or self._attached.pop(name)).worker
            log.info("%s leaves, once its requests have ended", worker.name)
            self._fleet.withdraw(worker)
            if worker.up_since is None:  # it will never serve those who wait for it
                self._router.send_back(worker)
            self._retirements.add(task := spawn(self._drain_and_remove(worker)))
            task.add_done_callback(self._retirements.discard)

    async def _drain_and_remove(self, worker: Worker) -> None:
        await asyncio.sleep(_POLL_SECONDS)  # for a request that has its candidates, but no ticket
        while not self._router.is_done_with(worker):
            await asyncio.sleep(_POLL_SECONDS)
        await cancel([self._lives[worker]])
        del self._lives[worker]
        self._fleet.remove(worker)
        self._router.scheduler.remove(worker)
        self._relay.remove(worker)
        if (tier := self.tier_of(worker)) and not self._lives.keys() & set(tier.workers):
            await cancel([self._tiers.pop(tier)])

    async def _until_started(self, workers: Sequence[Worker]) -> None:
        async def until_a_tier_fails() -> None:
            tiers = set(filter(None, map(self.tier_of, workers)))
            while not (errors := [tier.gave_up for tier in tiers if tier.gave_up]):
                await asyncio.sleep(_POLL_SECONDS)
            raise errors[0]

        await first_of(self._fleet.until_started(workers), until_a_tier_fails())

    @asynccontextmanager
    async def _awake(self, workers: Sequence[Worker]) -> AsyncIterator[None]:
        try:
            async with self._router.holding(workers):
                yield
        except Unavailable as error:
            raise EngineFault(str(error)) from None
