"""Decides where a request goes after it has failed on a worker, and what its error is."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from msgspec import Struct

from engines.lifecycle.worker import Worker, WorkerListener
from engines.tasks import now
from engines.vllm.client import PROBE_SECONDS
from gateway.errors import (
    LastWorkerLost,
    PoisonousRequest,
    RequestError,
    Unavailable,
    WorkerFailed,
)
from gateway.scheduler.outcomes import Outcomes

# At most this many attempts reach an engine, so a request that crashes engines can't crash them
# all.
MAX_DELIVERIES = 2
# A broken stream with no worker left waits this long for an attached engine to come back.
RETURN_SECONDS = 10
_RETURN_POLL_SECONDS = 0.25


class Destination(Protocol):
    """Where a request may go: to its model's workers, or to the one that has a stored response."""

    def candidates(self) -> tuple[Worker, ...]:
        """Return the workers that may serve it now, or raise RequestError if there are none."""


class HealthChecks(WorkerListener):
    """Lets requests wait until the gateway next learns of a worker's health."""

    def __init__(self) -> None:
        self._next_check: dict[Worker, asyncio.Event] = {}

    async def until_checked(self, workers: Iterable[Worker]) -> None:
        """Wait until each of the workers has passed a probe, or is known to be down."""
        with suppress(TimeoutError):
            async with asyncio.timeout(PROBE_SECONDS):
                for worker in workers:
                    if worker.accepts_requests:
                        worker.monitor.check_soon()
                        await self._next_check.setdefault(worker, asyncio.Event()).wait()

    def worker_changed(self, worker: Worker) -> None:
        if not worker.accepts_requests:
            self._end_check(worker)

    def worker_probed(self, worker: Worker) -> None:
        self._end_check(worker)

    def worker_removed(self, worker: Worker) -> None:
        self._end_check(worker)

    def _end_check(self, worker: Worker) -> None:
        if checked := self._next_check.pop(worker, None):
            checked.set()


class Failures(Struct):
    """The workers on which one request has failed."""

    _destination: Destination
    _health_checks: HealthChecks
    causes: list[tuple[Worker, Outcomes, str]] = []
    _delivered_to: list[Worker] = []
    # These workers are not tried again until they restart, which changes the `ready_at` kept here.
    _ruled_out: dict[Worker, float | None] = {}

    def __str__(self) -> str:
        return "; ".join(f"{worker.name}: {cause}" for worker, _, cause in self.causes)

    @property
    def is_exhausted(self) -> bool:
        return len(self._delivered_to) == MAX_DELIVERIES

    def add(self, worker: Worker, outcomes: Outcomes, cause: str, *, delivered: bool) -> None:
        self.causes.append((worker, outcomes, cause))
        if delivered:
            self._delivered_to.append(worker)

    def rule_out(self, worker: Worker) -> None:
        """Note that the worker would fail again in the same way, unless it restarts."""
        self._ruled_out[worker] = worker.status.ready_at

    def untried(self) -> tuple[Worker, ...]:
        """Return the workers for which the request may wait, and on which it has not failed."""
        tried = {*self._delivered_to, *self._ruled_out}
        return tuple(worker for worker in self._usable() if worker not in tried)

    async def next_workers(self, *, is_mid_stream: bool) -> tuple[Worker, ...]:
        if untried := tuple(worker for worker in self.untried() if worker.is_available):
            return untried
        # With no other worker left, the same one gets a second try: its connection may only have
        # been stale, or it may restart. A dying engine would waste that try, so it is probed first.
        # A ruled-out worker is probed too, since it may have crashed and be about to restart.
        await self._health_checks.until_checked(self._expected())
        given_up_at = now() + RETURN_SECONDS
        while is_mid_stream and not self._usable() and now() < given_up_at:
            await asyncio.sleep(_RETURN_POLL_SECONDS)
        return self._usable()

    def error(self) -> RequestError:
        """Return the error for a request that no worker has answered."""
        if self.is_exhausted and len(set(self._delivered_to)) > 1:
            return PoisonousRequest(
                f"Two workers failed while running this request, which may be the cause, so it "
                f"was not sent to a third ({self})."
            )
        if self.is_exhausted:
            return WorkerFailed(f"The worker failed twice on this request ({self}).")
        error = LastWorkerLost if self._delivered_to else Unavailable
        return error(f"No worker could take the request ({self}).")

    def _usable(self) -> tuple[Worker, ...]:
        return tuple(worker for worker in self._expected() if not self._is_ruled_out(worker))

    def _expected(self) -> tuple[Worker, ...]:
        try:
            candidates = self._destination.candidates()
        except RequestError:
            return ()
        return tuple(w for w in candidates if w.may_queue_for)

    def _is_ruled_out(self, worker: Worker) -> bool:
        if worker not in self._ruled_out:
            return False
        return worker.accepts_requests and worker.status.ready_at == self._ruled_out[worker]
