"""Streams the changes in this host's workers and KV tiers to each front that is connected."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from engines.cache.remote_tier import TierReport
from engines.cache.tier import tier_of
from engines.lifecycle.phases import RUNNING, Phase
from engines.lifecycle.remote import WorkerReport
from engines.lifecycle.worker import Worker, WorkerListener
from engines.tasks import now, until_set
from engines.vllm.metrics import EngineMetrics
from gateway.hosts.protocol import HEARTBEAT_SECONDS, Report, framed
from gateway.http.downstream import Downstream
from gateway.join.fronts import Fronts
from gateway.runtime.service import Service

T = TypeVar("T")

# An idle engine's unchanged metrics are reported only this often, to save the fronts' CPU.
IDLE_PROBE_SECONDS = 30
MIN_REPORT_SECONDS = 0.005


@dataclass
class _Probes:
    """Counts the readings of a worker's metrics that are worth a report, and keeps the last."""

    count: int = 0
    last_at: float = 0.0
    last: EngineMetrics | None = None


class Reporter(WorkerListener):
    def __init__(self, service: Service, fronts: Fronts) -> None:
        self._service = service
        self._fronts = fronts
        self._is_leaving = False
        self._probes: dict[Worker, _Probes] = {}
        service.workers.subscribe(self)

    def leave(self) -> None:
        """Tell the fronts that this host is stopping, so that they send it no more requests."""
        self._is_leaving = True
        self._fronts.report_soon()

    async def stream(self, client: Downstream, front_id: str) -> None:
        """Report to one front, until it leaves or this host has drained."""
        admission, has_drained = self._service.admission, False
        sent_workers: dict[str, bytes] = {}
        sent_tiers: dict[str, bytes] = {}
        with self._fronts.following(front_id) as front, client.interruptible:
            client.begin(200, [(b"content-type", b"application/octet-stream")])
            while not has_drained:
                has_drained = self._is_leaving and admission.is_draining and not admission.in_flight
                report = Report(
                    _take_changes(self._workers(), sent_workers),
                    _take_changes(self._tiers(), sent_tiers),
                    self._problems(),
                    self._is_leaving,
                    self._service.reloader.is_reloading,
                    front.demand.serial,
                    now(),
                )
                client.write(framed(report), is_last=has_drained)
                await client.flush()
                if not has_drained:
                    await asyncio.sleep(MIN_REPORT_SECONDS)
                    await until_set(front.has_news, 0.1 if self._is_leaving else HEARTBEAT_SECONDS)

    def worker_added(self, worker: Worker) -> None:
        self._probes[worker] = _Probes()

    def worker_probed(self, worker: Worker) -> None:
        probes, activity = self._probes[worker], worker.activity
        is_idle = not activity.in_flight and activity.last_served_at < probes.last_at
        is_old_news = is_idle and worker.stats == probes.last
        if not is_old_news or now() - probes.last_at > IDLE_PROBE_SECONDS:
            self._probes[worker] = _Probes(probes.count + 1, now(), worker.stats)
            self._fronts.report_soon()

    def worker_removed(self, worker: Worker) -> None:
        del self._probes[worker]

    def _workers(self) -> dict[str, WorkerReport]:
        # A worker that a reload is removing must get no new request, or it would never drain.
        staying = self._service.fleet.staying
        return {each: self._describe(w) for each, w in self._fronts.workers.items() if w in staying}

    def _describe(self, worker: Worker) -> WorkerReport:
        assert worker.launch
        controller, tier = self._service.controller, tier_of(worker)
        report = WorkerReport.of(worker, worker.launch.log)
        report.tier = str(id(tier)) if tier else None
        report.is_going_to_sleep = controller.is_putting_to_sleep(worker)
        if worker.is_resting:
            report.delays = controller.delays(worker)
        if worker.phase in RUNNING and not self._service.admission.has_opened:
            report.phase, report.detail = Phase.STARTING, "checking its KV tiers"
        else:
            report.probes = self._probes[worker].count
        return report

    def _tiers(self) -> dict[str, TierReport]:
        tiers = filter(None, map(tier_of, self._service.workers))
        return {str(id(tier)): TierReport.of(tier) for tier in dict.fromkeys(tiers)}

    def _problems(self) -> list[str]:
        """List the host's problems, except those of workers and tiers, which are reported apart."""
        service = self._service
        return list(filter(None, [service.reloader.problem, *service.supervisor.problems]))[:64]


def _take_changes(current: Mapping[str, T], sent: dict[str, bytes]) -> dict[str, T | None]:
    """Return the items that differ from `sent`, with None for a removed one, and update `sent`."""
    # `sent` keeps encoded copies, since the reports share dicts that are later changed in place.
    packed = {key: msgspec.msgpack.encode(current[key]) for key in current}
    changes = {key: current.get(key) for key in sent | packed if sent.get(key) != packed.get(key)}
    sent.clear()
    sent.update(packed)
    return changes
