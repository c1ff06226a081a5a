"""Finds the batches that this gateway can run, runs them, and knows why the others wait.

Only a few batches run at once, each in a process. A batch that has to wait gives up its slot.
"""

import asyncio
import logging
import os
import secrets
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send

from engines.backoff import Backoff
from engines.process.spawn import spawn
from engines.supervisor import Supervisor
from engines.tasks import cancel, now, until_set
from gateway.access.admission import Admission
from gateway.access.auth import Authenticator
from gateway.batches import api_job, claims
from gateway.batches.disk import Disk
from gateway.batches.records import Batch, BatchError, BatchStatus, Obstacle
from gateway.batches.runner import CONCURRENCY_PER_WORKER
from gateway.config import Settings
from gateway.config.keys import NamedKey
from gateway.config.live import LiveSettings
from gateway.database import StorageError
from gateway.errors import InternalError, RequestError, Unauthorized, Unavailable
from gateway.fleet.registry import Fleet
from gateway.http.server import serving_on_unix_socket

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
SWEEP_SECONDS = 60.0
FIRST_PAUSE_SECONDS = 1.0
MAX_DOUBLED_PAUSE_SECONDS = 60.0
# A key that has spent its budget gets a Retry-After of hours. Its batch tries again sooner, in case
# a wrong clock or a wrong count of tokens has been corrected.
MAX_PAUSE_SECONDS = 900.0
MAX_CRASHES = 3
MAX_PROBLEMS = 10
MAX_CONCURRENCY = 1024

# Pauses are kept by batch id and `Batch.may_send`. When a batch is cancelled or expires, `may_send`
# changes, so its old pause no longer applies and it ends at once.
_Stage = tuple[str, bool]


@dataclass
class _Pause:
    """Why the last process of a batch exited early, and when the next may start."""

    backoff: Backoff
    obstacle: Obstacle | None = None
    # How many results the batch had when that process started. Progress resets the backoff.
    results: int = 0
    retry_at: float = 0.0
    crashes: int = 0


@dataclass
class Jobs:
    settings: LiveSettings
    disk: Disk
    fleet: Fleet
    authenticator: Authenticator
    admission: Admission
    supervisor: Supervisor
    socket_folder: Path
    _app: ASGIApp | None = None
    _running: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    _pauses: dict[_Stage, _Pause] = field(default_factory=dict)
    # The batches that had not ended when the store was last read.
    _open: list[Batch] = field(default_factory=list)
    # The ids of the batches that other gateways were running at the last read.
    _running_elsewhere: set[str] = field(default_factory=set)
    _storage_problem: str | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.settings.subscribe(self._end_pauses)

    @property
    def problems(self) -> list[str]:
        waiting = defaultdict(list)
        for batch in filter(self.is_known, self._open):
            if obstacle := self.obstacle(batch):
                waiting[obstacle.message].append(batch.id)
        problems = [f"Batches can't run. {self._storage_problem}"] if self._storage_problem else []
        for cause, (first, *more) in waiting.items():
            subject = f"{first} and {len(more)} more are" if more else f"{first} is"
            problems.append(f"{subject} waiting. {cause}")
        return problems[:MAX_PROBLEMS]

    @property
    def gateway_identity(self) -> str:
        return self.authenticator.default_key.identity

    def send_requests_to(self, app: ASGIApp) -> None:
        self._app = app

    def look_now(self) -> None:
        self._changed.set()

    def is_known(self, batch: Batch) -> bool:
        """Return whether a batch is this gateway's, since unrelated ones may share the folder."""
        with suppress(Unauthorized):
            return bool(self._key_of(batch))
        return batch.belongs_to_a_name or batch.gateway == self.gateway_identity

    def obstacle(self, batch: Batch) -> Obstacle | None:
        """Return what blocks a batch, or None if it is running or only waiting for a free slot."""
        if batch.has_ended or batch.id in self._running or batch.id in self._running_elsewhere:
            return None
        storage = Obstacle.of_storage(self._storage_problem) if self._storage_problem else None
        pause = self._pauses.get(_stage(batch))
        return self._lack(batch) or (pause.obstacle if pause else storage)

    async def run(self) -> None:
        sweep_at = now()
        while True:
            try:
                while await self._start_next():
                    pass
                if now() >= sweep_at:
                    sweep_at = now() + SWEEP_SECONDS
                    await self.disk.call(self.disk.store.remove_expired)
                self._storage_problem = None
            except StorageError as error:
                self._storage_problem = str(error)
            await until_set(self._changed, POLL_SECONDS)

    async def aclose(self) -> None:
        await cancel(list(self._running.values()))

    async def _start_next(self) -> bool:
        """Start one batch if a slot is free. Return True if there may be another to start."""
        if not self._app or not self.admission.has_opened or self.admission.is_draining:
            return False
        call, store = self.disk.call, self.disk.store
        self._open = await call(store.open_batches)
        claimed = await call(claims.claimed_ids, store.jobs_folder) if self._open else set()
        self._running_elsewhere = claimed - self._running.keys()
        self._pauses = {s: self._pauses[s] for s in map(_stage, self._open) if s in self._pauses}
        ready = list(filter(self._is_ready, self._open))
        for key in (self._key_of(b) for b in ready if b.belongs_to_a_name and b.may_send):
            await call(store.adopt, key.name, key.identity)
            return True
        won = await call(claims.claim_next, store.jobs_folder, self._open, ready) if ready else None
        if won:
            batch, claim = won
            work = self._run(self._app, batch, claim)
            self._running[batch.id] = self.supervisor.start_once("batch job", work)
        return bool(won)

    def _is_ready(self, batch: Batch) -> bool:
        is_pausing = (pause := self._pauses.get(_stage(batch))) and now() < pause.retry_at
        return not (batch.id in self._running or is_pausing or self._lack(batch))

    def _end_pauses(self, _settings: Settings) -> None:
        for pause in self._pauses.values():
            pause.retry_at = 0.0

    def _key_of(self, batch: Batch) -> NamedKey:
        keys = (*self.settings.current.keys, self.authenticator.default_key)
        by_name = {key.name: key.identity for key in keys} if batch.belongs_to_a_name else {}
        return self.authenticator.by_identity(by_name.get(batch.owner, batch.owner))

    def _lack(self, batch: Batch) -> Obstacle | None:
        """Return why this gateway can't run a batch: it lacks its key, a model or the weights."""
        if not batch.may_send:
            return None
        try:
            key = self._key_of(batch)
        except Unauthorized as error:
            return Obstacle.of(error)
        lacks = [self._lack_of_model(batch, name, key) for name in batch.models]
        if batch.status is BatchStatus.VALIDATING and not all(lacks):
            # Until the input is read, `models` lists all that the key may use, so one is enough.
            return None
        return next(filter(None, lacks), None)

    def _lack_of_model(self, batch: Batch, name: str, key: NamedKey) -> Obstacle | None:
        try:
            self.fleet.candidates(self.fleet.resolve(name, key.models))
        except RequestError as error:
            return Obstacle.of(error)
        weights = self.fleet.weights_of(name)
        is_other = weights and weights != batch.weights.get(name, weights)
        return Obstacle.of_weights(name) if is_other else None

    async def _run(self, app: ASGIApp, batch: Batch, claim: BinaryIO) -> None:
        # The process can't send the owner's API key, because only its hash is stored. So it gets a
        # private socket, and every request on that socket is treated as the owner's.
        async def as_key(scope: Scope, receive: Receive, send: Send) -> None:
            await app({**scope, "batch_owner": batch.owner}, receive, send)

        stage, plan = _stage(batch), self._plan(batch)
        try:
            try:
                async with serving_on_unix_socket(as_key, Path(plan.socket)):
                    obstacle = await run_process(plan)
            except OSError as error:
                obstacle = Obstacle(Unavailable.code, f"Its process can't start: {error.strerror}.")
            if obstacle and self._pause(batch, stage, obstacle).crashes >= MAX_CRASHES:
                crash = BatchError(InternalError.code, f"Its process crashed {MAX_CRASHES} times.")
                fail = partial(Batch.stop, ending=BatchStatus.FAILED, errors=[crash])
                await self.disk.call(self.disk.store.update, batch.id, fail)
        except StorageError as error:
            self._storage_problem = str(error)
        finally:
            with suppress(StorageError):
                await self.disk.call(claim.close)
            del self._running[batch.id]
            self.look_now()

    def _pause(self, batch: Batch, stage: _Stage, obstacle: Obstacle) -> _Pause:
        """Schedule a blocked batch's next try. The delay doubles while it gains no results."""
        first = _Pause(Backoff(FIRST_PAUSE_SECONDS, MAX_DOUBLED_PAUSE_SECONDS))
        pause, results = self._pauses.setdefault(stage, first), batch.completed + batch.failed
        if pause.results != results:
            pause.backoff.reset()
        if not pause.obstacle or pause.obstacle.code != obstacle.code:
            log.warning("%s is waiting. %s", batch.id, obstacle.message)
        seconds = max(pause.backoff.next_seconds(), min(obstacle.retry_seconds, MAX_PAUSE_SECONDS))
        pause.obstacle, pause.results, pause.retry_at = obstacle, results, now() + seconds
        pause.crashes += obstacle.code == InternalError.code
        return pause

    def _plan(self, batch: Batch) -> api_job.JobPlan:
        settings = self.settings.current
        # Batches may together use half of `max_requests`, and half of their key's limits.
        limits = [MAX_CONCURRENCY, CONCURRENCY_PER_WORKER * len(self.fleet.workers)]
        limits.append(settings.max_requests // (2 * claims.MAX_RUNNING))
        with suppress(Unauthorized):
            if (key := self._key_of(batch)).max_concurrent:
                limits.append(key.max_concurrent // (2 * claims.MAX_RUNNING_PER_KEY))
            if key.requests_per_minute:
                limits.append(key.requests_per_minute // 2)
        return api_job.JobPlan(
            batch_id=batch.id,
            data_folder=str(self.disk.store.data_folder),
            socket=str(self.socket_folder / f"batch-{secrets.token_hex(4)}"),
            concurrency=max(1, min(limits)),
            max_key_storage=int(settings.max_key_storage),
        )


def _stage(batch: Batch) -> _Stage:
    return batch.id, batch.may_send


async def run_process(plan: api_job.JobPlan) -> Obstacle | None:
    """Run a batch's process until it exits. Return None if the batch has ended."""
    command = [sys.executable, "-P", "-m", api_job.__name__, msgspec.json.encode(plan).decode()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process, connection = await spawn(command, environment, capture_output=False)
    try:
        said = b""
        with suppress(ConnectionError):
            while more := await asyncio.get_running_loop().sock_recv(connection, 4096):
                said += more
        status = await asyncio.to_thread(process.wait)
        with suppress(msgspec.DecodeError):
            return msgspec.json.Decoder(Obstacle | None).decode(said)
        return Obstacle(InternalError.code, f"Its process exited with status {status}.")
    finally:
        # The process loses nothing by a kill, since each result is written as it arrives.
        process.kill()
        connection.close()
        await asyncio.to_thread(process.wait)
