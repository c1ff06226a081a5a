"""Puts joined hosts' workers in the pool, and asks for more hosts or fewer."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import NoReturn

from engines.lifecycle.controller import WorkerController
from engines.lifecycle.remote import RemoteWorker
from engines.lifecycle.rights import WakeClaim
from engines.lifecycle.traffic import Need
from engines.lifecycle.worker import Worker
from engines.supervisor import Supervisor
from engines.tasks import until_set
from gateway.access.auth import Authenticator
from gateway.config import Settings
from gateway.config.keys import NamedKey
from gateway.config.live import LiveSettings
from gateway.errors import Unavailable, UnknownModel
from gateway.fleet.holds import holding_awake
from gateway.fleet.registry import Fleet
from gateway.fleet.roster import Roster
from gateway.hosts.hosted import HostedModel
from gateway.hosts.members import Members
from gateway.hosts.offer import leader_for
from gateway.hosts.protocol import Hello, Welcome
from gateway.hosts.slurm_jobs import SlurmJobs
from gateway.redis_client import RedisClient
from gateway.scheduler.router import Router

REVIEW_SECONDS = 0.5


class Capacity:
    """Tracks how many replicas are needed of each model that runs only on joined hosts."""

    def __init__(
        self,
        settings: LiveSettings,
        fleet: Fleet,
        roster: Roster,
        router: Router,
        controller: WorkerController,
        authenticator: Authenticator,
        supervisor: Supervisor,
        redis: RedisClient | None,
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._roster = roster
        self._router = router
        self._controller = controller
        self._models: dict[str, HostedModel] = {}
        # Requests have waited for these models since the last review.
        self._awaited: set[str | None] = set()
        self._review_wanted = asyncio.Event()
        self.members = Members(settings, authenticator, supervisor, redis, self._swap)
        self.slurm = SlurmJobs(settings, self._models, self.members, authenticator)
        controller.tell_hosts = self._note_demand

    @property
    def problems(self) -> Iterator[str]:
        yield from self.members.problems
        yield from self.slurm.problems
        for model in self._models.values():
            if model.vacancy and not (model.vacancy.may_queue_for or model.entry.slurm):
                yield f"No host serves {model.name}. Run `kvgate join` on one."

    def wanted_replicas(self) -> dict[str, int]:
        return {name: model.wanted_replicas for name, model in self._models.items()}

    def welcome(self, hello: Hello, key: NamedKey) -> Welcome:
        # This front no longer tracks the jobs of an earlier config. A refusal makes them exit.
        if hello.job_name and hello.job_name not in self.slurm.models_by_job_name():
            raise UnknownModel("The front's config no longer wants this Slurm job.")
        leader = leader_for(hello, key, self._settings.current, self._fleet.workers)
        return self.members.welcome(hello, key, leader)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.slurm.open()
        self._settings.subscribe(self._use_settings)
        async with aclosing(self.slurm), aclosing(self.members):
            yield

    async def run(self) -> NoReturn:
        while True:
            await until_set(self._review_wanted, REVIEW_SECONDS if self._models else None)
            awaited, self._awaited = self._awaited, set()
            remote = [worker for host in self.members for worker in host.workers]
            for name, model in self._models.items():
                workers = [worker for worker in remote if worker.main_model == name]
                is_short = bool(workers) and self._controller.is_short_of_replicas(workers[0])
                model.observe(workers, is_awaited=name in awaited, is_short=is_short)
                self._explain_vacancy(model)
            self.slurm.review_soon()

    async def filled(self, workers: Sequence[Worker]) -> list[Worker]:
        """Return `workers`, or if no host serves their model yet, those of the first to join."""
        for model in self._models.values():
            if (vacancy := model.vacancy) and vacancy in workers:
                try:
                    async with holding_awake([vacancy], self._settings.current.queue_timeout):
                        pass
                except Unavailable:
                    if model.vacancy is vacancy:
                        raise
                return list(self._fleet.candidates(model.name))
        return list(workers)

    def _use_settings(self, settings: Settings) -> None:
        entries = {
            entry.names[0]: entry
            for entry in settings.deployments
            if entry.model and not settings.launches_here(entry)
        }
        for name in self._models.keys() - entries.keys():
            self._close_vacancy(self._models.pop(name))
        for name, entry in entries.items():
            self._models.setdefault(name, HostedModel(entry)).use_entry(entry)
        self._swap((), ())
        self._review_wanted.set()

    def _swap(self, gone: Sequence[RemoteWorker], new: Sequence[RemoteWorker]) -> None:
        """Replace workers in the pool. A model left with none gets a Vacancy to queue on."""
        for worker in gone:
            self._roster.retire(worker)
        served = {worker.main_model for host in self.members for worker in host.workers}
        for name, model in self._models.items():
            if name in served:
                self._close_vacancy(model)
            elif not model.vacancy:
                self._roster.add(model.open_vacancy())
                self._explain_vacancy(model)
        for worker in new:
            self._roster.add(worker)
            worker.mirror(worker.report)
        for worker in gone:
            self._router.requeue_waiters_of(worker)
            worker.leave()

    def _close_vacancy(self, model: HostedModel) -> None:
        if vacancy := model.vacancy:
            model.vacancy = None
            self._roster.retire(vacancy)

    def _explain_vacancy(self, model: HostedModel) -> None:
        if model.vacancy and model.entry.slurm:
            self.slurm.explain(model.vacancy, model)
        elif model.vacancy:
            model.explain(model.vacancy)

    def _note_demand(self, needs: Sequence[Need], claims: Sequence[WakeClaim]) -> None:
        self.members.tell(needs, claims)
        self._awaited.update(need.workers[0].main_model for need in needs)
        for claim in claims:
            model = self._models.get(claim.worker.main_model or "")
            if model and claim.worker is model.vacancy and not model.wanted_replicas:
                self._review_wanted.set()
