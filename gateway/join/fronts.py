"""Tracks the fronts that are connected to this host, and which workers their requests wait for."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from engines.lifecycle.peers import Peers
from engines.lifecycle.rights import WakeClaim
from engines.lifecycle.traffic import Need
from engines.lifecycle.worker import Worker, WorkerListener
from engines.tasks import now
from gateway.errors import Busy
from gateway.hosts.protocol import HEARTBEAT_SECONDS, IDLE_DEMAND_SECONDS, Demand

MAX_FRONTS = 64
# A front's list of waiting requests is ignored after this long, unless the front repeats it.
DEMAND_SECONDS = 3 * HEARTBEAT_SECONDS
# A front that has said nothing for this long counts as gone, for --orphan-timeout.
SILENT_SECONDS = 3 * IDLE_DEMAND_SECONDS


@dataclass(eq=False)
class Front:
    demand: Demand = field(default_factory=Demand)
    heard_at: float = field(default_factory=now)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    def local_time(self, time: float) -> float:
        """Turn a time in the front's demand into one on this host's clock."""
        return time - self.demand.time + self.heard_at


class Fronts(Peers, WorkerListener):
    def __init__(self, on_loss: Callable[[], None]) -> None:
        """`on_loss` is called when a front disconnects, so that the host can join it again."""
        super().__init__()
        self._on_loss = on_loss
        # Workers get unique numbers, since a reload can give an old worker's name to a new one.
        self.workers: dict[str, Worker] = {}
        self._numbers = itertools.count()
        self._fronts: dict[str, Front] = {}
        # The first front's name for this host. A front adds a suffix if the host's name is taken.
        self.given_name: asyncio.Future[str] = asyncio.Future()

    @property
    def is_followed(self) -> bool:
        return any(now() - front.heard_at < SILENT_SECONDS for front in self._fronts.values())

    @contextmanager
    def following(self, front_id: str) -> Iterator[Front]:
        if len(self._fronts) >= MAX_FRONTS:
            raise Busy(f"{MAX_FRONTS} fronts follow this host already.")
        self._fronts[front_id] = front = Front()
        try:
            yield front
        finally:
            if self._fronts.get(front_id) is front:
                del self._fronts[front_id]
            self._on_loss()

    def note_demand(self, front_id: str, demand: Demand) -> None:
        if front := self._fronts.get(front_id):
            if demand.serial != front.demand.serial:
                front.has_news.set()
            front.demand, front.heard_at = demand, now()
            if demand.host_name and not self.given_name.done():
                self.given_name.set_result(demand.host_name)
            self.on_news()

    def report_soon(self) -> None:
        for front in self._fronts.values():
            front.has_news.set()

    def needs(self) -> Iterator[Need]:
        for front in self._heard_lately():
            for need in front.demand.needs:
                if workers := [self.workers[each] for each in need.workers if each in self.workers]:
                    since = front.local_time(need.since)
                    yield Need(workers, since, need.wait_seconds, need.is_background, True)

    def claims(self) -> Iterator[WakeClaim]:
        for front in self._heard_lately():
            for claim in front.demand.claims:
                worker = self.workers.get(claim.worker)
                if worker and worker.is_resting and not worker.desired.drained_by_operator:
                    since = max(front.local_time(claim.since), worker.status.since)
                    yield WakeClaim(worker, since, claim.right, claim.rival_load)

    def worker_added(self, worker: Worker) -> None:
        self.workers[str(next(self._numbers))] = worker
        self.report_soon()

    def worker_changed(self, worker: Worker) -> None:
        self.report_soon()

    def worker_removed(self, worker: Worker) -> None:
        self.workers = {each: other for each, other in self.workers.items() if other is not worker}
        self.report_soon()

    def _heard_lately(self) -> Iterator[Front]:
        return (front for front in self._fronts.values() if now() - front.heard_at < DEMAND_SECONDS)
