"""A model that runs only on joined hosts: whether any serves it, and how many replicas it needs."""

import math
from collections.abc import Sequence

from engines.lifecycle.activity import ECHO_SECONDS
from engines.lifecycle.phases import AWAKE, RUNNING, Phase
from engines.lifecycle.remote import Vacancy
from engines.lifecycle.worker import Worker
from engines.tasks import now
from gateway.config import ModelSettings
from gateway.config.model_settings import HOST_IDLE_SECONDS
from gateway.fleet.model_entry import names_of
from gateway.fleet.worker_spec import safe_name, timeouts_of

# After a front's start or a host's loss, requests wait this long for a host to join again.
REJOIN_SECONDS = 10
# A model gives up a replica only if the rest would run at most this share of what they can handle.
TARGET_LOAD = 0.8


class WantedReplicas:
    """The replicas that a model needs. The count rises at once, and falls after a quiet window."""

    def __init__(self) -> None:
        # This has the time at which each number of replicas was last needed.
        self._needed_at: dict[int, float] = {}
        # How many requests a replica can handle: its load when the model last lacked replicas.
        self._limit_requests = 1.0

    def observe(self, now: float, *, replicas: int, requests: int, is_short: bool) -> None:
        """`requests` counts the running requests, and is at least 1 if the model is in use."""
        if is_short:
            self._limit_requests = max(1, requests / replicas) if replicas else self._limit_requests
            self._needed_at[replicas + 1] = now
        elif requests:
            enough = math.ceil(requests / max(1, TARGET_LOAD * self._limit_requests))
            self._needed_at[max(1, min(replicas, enough))] = now

    def count(self, now: float, window_seconds: float) -> int:
        return max((n for n, at in self._needed_at.items() if now - at < window_seconds), default=0)


class HostedModel:
    # While no host serves the model, this placeholder worker gives requests something to queue on.
    vacancy: Vacancy | None = None
    _vacant_since = 0.0

    def __init__(self, entry: ModelSettings) -> None:
        self.entry = entry
        self.name = entry.names[0]
        self._wish = WantedReplicas()
        self._observed_at = now()

    @property
    def idle_seconds(self) -> float:
        return self.entry.idle_stop or HOST_IDLE_SECONDS

    @property
    def wanted_replicas(self) -> int:
        entry = self.entry
        wished = self._wish.count(now(), self.idle_seconds)
        return max(wished, entry.min_awake, 0 if entry.may_stop else 1)

    def open_vacancy(self) -> Vacancy:
        self.vacancy = Vacancy(safe_name(self.name), timeouts_of(self.entry))
        self._vacant_since = now()
        self.use_entry(self.entry)
        return self.vacancy

    def use_entry(self, entry: ModelSettings) -> None:
        """Take new settings. The vacancy gets all the model's names, so requests wait, not 404."""
        self.entry = entry
        if vacancy := self.vacancy:
            parents = dict.fromkeys(entry.names)
            parents |= {name: self.name for name in names_of(entry) if name not in parents}
            vacancy.timeouts, vacancy.adapters.is_allowed = timeouts_of(entry), entry.runtime_lora
            vacancy.expect_models([{"id": name, "parent": parents[name]} for name in parents])

    def explain(self, vacancy: Vacancy) -> None:
        """Set the vacancy's status, and whether requests may wait, for a model without `slurm`."""
        may_wait = self.entry.may_stop or now() - self._vacant_since < REJOIN_SECONDS
        vacancy.explain("no host serves it; run `kvgate join` on one", keeps_queue=may_wait)

    def observe(self, workers: Sequence[Worker], *, is_awaited: bool, is_short: bool) -> None:
        """Note the load. `is_awaited`: requests are queued. `is_short`: they often have been."""
        since, self._observed_at = self._observed_at, now()
        # An engine's own count includes the requests of other fronts.
        requests = sum(
            max(worker.activity.in_flight, worker.stats.running)
            for worker in workers
            if worker.phase in AWAKE
        )
        is_used = is_awaited or any(_last_asked_at(worker) > since for worker in workers)
        # A further host is no help while a worker here has yet to start or wake.
        has_reserve = any(w.may_queue_for and w.phase is not Phase.READY for w in workers)
        replicas = sum(worker.phase in RUNNING or worker.may_queue_for for worker in workers)
        is_short = is_short and is_awaited and not has_reserve
        self._wish.observe(
            now(), replicas=replicas, requests=max(requests, is_used), is_short=is_short
        )


def _last_asked_at(worker: Worker) -> float:
    """Return the worker's last use other than its own start, which is no sign of demand."""
    activity, ready_at = worker.activity, worker.status.ready_at
    is_of_the_start = ready_at is None or activity.last_used_at < ready_at + ECHO_SECONDS
    return activity.last_served_at if is_of_the_start else activity.last_used_at
