"""Finds the batches that this gateway can run, runs them, and tries again if a process fails."""

import asyncio
import logging
import secrets
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from starlette.types import ASGIApp

from engines.supervisor import Supervisor
from engines.tasks import cancel, now, until_set
from gateway.batches import claims
from gateway.batches.disk import Disk
from gateway.batches.job_plan import EXIT_TEMPORARY, JobPlan
from gateway.batches.job_process import Exit, run_job
from gateway.batches.records import Batch, BatchError, Status
from gateway.config.live import LiveSettings
from gateway.database import StorageError
from gateway.errors import RequestError, Unauthorized
from gateway.fleet.registry import Fleet
from gateway.ingress.admission import Admission
from gateway.ingress.auth import Authenticator

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
SWEEP_SECONDS = 60.0
MAX_RETRY_SECONDS = 60.0
MAX_CRASHES = 3
CONCURRENCY_PER_WORKER = 256
MAX_CONCURRENCY = 1024


@dataclass
class _Failures:
    """What has gone wrong with the processes of one batch."""

    crashes: int = 0
    cause: str = ""
    pause_seconds: float = 0.5
    retry_at: float = 0.0


class Jobs:
    def __init__(
        self,
        settings: LiveSettings,
        disk: Disk,
        *,
        fleet: Fleet,
        authenticator: Authenticator,
        admission: Admission,
        supervisor: Supervisor,
        socket_folder: Path,
    ) -> None:
        self._settings = settings
        self._disk = disk
        self._fleet = fleet
        self._authenticator = authenticator
        self._admission = admission
        self._supervisor = supervisor
        self._socket_folder = socket_folder
        self._app: ASGIApp | None = None
        self._running: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, _Failures] = {}
        self._storage_problem: str | None = None
        self._changed = asyncio.Event()

    @property
    def problems(self) -> list[str]:
        waiting = (item for item in self._failures.items() if item[0] not in self._running)
        problems = [f"{name} will be tried again. {each.cause}" for name, each in waiting]
        if self._storage_problem:
            problems.append(f"Batches can't run. {self._storage_problem}")
        return problems

    def send_requests_to(self, app: ASGIApp) -> None:
        self._app = app

    def look_now(self) -> None:
        self._changed.set()

    def obstacle(self, batch: Batch) -> str | None:
        """Say why this gateway can't run a batch. Another that shares the folder may be able to."""
        if not batch.may_send:
            return None
        try:
            key = self._authenticator.named(batch.owner)
            if batch.status is Status.IN_PROGRESS:
                for name in batch.models:
                    self._fleet.resolve(name, key.models)
            elif not any(map(self._fleet.serving, batch.models)):
                return "None of the models that were served when it was made is served here."
        except RequestError as error:
            return str(error)
        return None

    async def run(self) -> None:
        sweep_at = now()
        while True:
            try:
                await self._start_all_that_fit()
                if now() >= sweep_at:
                    sweep_at = now() + SWEEP_SECONDS
                    await self._disk.call(self._disk.store.remove_expired)
                self._storage_problem = None
            except StorageError as error:
                self._storage_problem = str(error)
            await until_set(self._changed, POLL_SECONDS)

    async def aclose(self) -> None:
        await cancel(list(self._running.values()))

    async def _start_all_that_fit(self) -> None:
        disk, admission = self._disk, self._admission
        while self._app and admission.has_opened and not admission.is_draining:
            open_batches = await disk.call(disk.store.open_batches)
            self._failures = {b.id: f for b in open_batches if (f := self._failures.get(b.id))}
            if not (wanted := list(filter(self._wants, open_batches))):
                return
            won = await disk.call(claims.claim_next, disk.store.jobs_folder, open_batches, wanted)
            if not won:
                return
            batch, claim = won
            work = self._run(self._app, batch, claim)
            self._running[batch.id] = self._supervisor.start_once("batch job", work)

    def _wants(self, batch: Batch) -> bool:
        failures = self._failures.get(batch.id)
        is_pausing = failures and now() < failures.retry_at
        return not (batch.id in self._running or is_pausing or self.obstacle(batch))

    async def _run(self, app: ASGIApp, batch: Batch, claim: BinaryIO) -> None:
        try:
            try:
                outcome = await run_job(self._plan(batch), app, batch.owner)
            except OSError as error:
                outcome = Exit(EXIT_TEMPORARY, f"Its process can't start: {error.strerror}.")
            if outcome.status:
                await self._note_failure(batch, outcome)
        except StorageError as error:
            self._storage_problem = str(error)
        finally:
            del self._running[batch.id]
            self._disk.close_later(claim.close)
            self._changed.set()

    async def _note_failure(self, batch: Batch, outcome: Exit) -> None:
        failures = self._failures.setdefault(batch.id, _Failures())
        failures.cause = outcome.cause or f"Its process exited with status {outcome.status}."
        failures.pause_seconds = min(MAX_RETRY_SECONDS, 2 * failures.pause_seconds)
        failures.retry_at = now() + failures.pause_seconds
        log.warning("%s was interrupted. %s", batch.id, failures.cause)
        if outcome.status != EXIT_TEMPORARY:
            failures.crashes += 1
        if failures.crashes >= MAX_CRASHES:
            error = BatchError("internal_error", f"Its process crashed {MAX_CRASHES} times.")
            fail = partial(Batch.stop, ending=Status.FAILED, error=error)
            await self._disk.call(self._disk.store.update, batch.id, fail)

    def _plan(self, batch: Batch) -> JobPlan:
        settings = self._settings.current
        # All the batches together leave half of the gateway's requests, and of a key's, to others.
        limits = [
            MAX_CONCURRENCY,
            CONCURRENCY_PER_WORKER * len(self._fleet.workers),
            settings.max_requests // (2 * claims.MAX_RUNNING),
        ]
        with suppress(Unauthorized):
            key = self._authenticator.named(batch.owner)
            if key.max_concurrent:
                limits.append(key.max_concurrent // (2 * claims.MAX_RUNNING_PER_KEY))
            if key.requests_per_minute:
                limits.append(key.requests_per_minute)
        return JobPlan(
            batch_id=batch.id,
            data_folder=str(self._disk.store.data_folder),
            socket=str(self._socket_folder / f"batch-{secrets.token_hex(4)}"),
            concurrency=max(1, min(limits)),
            max_key_storage=int(settings.max_key_storage),
        )
