"""One joined host as its front knows it, with a RemoteWorker that mirrors each of its workers."""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from engines.cache.remote_tier import TierReport
from engines.lifecycle.remote import RemoteWorker, WorkerReport
from engines.lifecycle.rights import WakeClaim
from engines.lifecycle.traffic import Need
from engines.lifecycle.worker import Worker
from engines.tasks import now
from engines.text import printable
from gateway.config import ModelSettings, Settings
from gateway.config.keys import NamedKey
from gateway.fleet.worker_spec import reconfigure, timeouts_of
from gateway.hosts.link import HostLost, Link
from gateway.hosts.offer import entries_for
from gateway.hosts.protocol import HEARTBEAT_SECONDS, MAX_WORKERS, Claim, Hello, Report, Waiting

# A Swap is called with the workers to take out of the pool, and those to put in.
Swap = Callable[[Sequence[RemoteWorker], Sequence[RemoteWorker]], None]

# A host counts as reloading for this long after it was sent new settings or reported a reload.
RELOAD_SECONDS = 3 * HEARTBEAT_SECONDS


class Host:
    def __init__(self, hello: Hello, key: NamedKey, link: Link, swap: Swap) -> None:
        self.hello, self.key, self.link = hello, key, link
        # If another host has this name, `Members` makes it unique when the first report arrives.
        self.name = hello.name
        self.has_reported = self.is_leaving = False
        # A host may be replacing its workers until this time.
        self.reloading_until = 0.0
        self.problems: list[str] = []
        self._swap = swap
        # These are the models that the host may serve, by their main name.
        self._entries: dict[str, ModelSettings] = {}
        # Both dicts are keyed by the id that the host has given the worker.
        self._reports: dict[str, WorkerReport] = {}
        self._mirrors: dict[str, RemoteWorker] = {}
        self._tiers: dict[str, TierReport] = {}
        # These have left the pool, but their running requests must fail over if the host is lost.
        self._departed: list[RemoteWorker] = []

    @property
    def workers(self) -> list[RemoteWorker]:
        return list(self._mirrors.values())

    @property
    def state(self) -> str:
        return "leaving" if self.is_leaving else "late" if self.link.is_late() else "joined"

    def use_settings(self, settings: Settings) -> None:
        """Mirror only the workers of the models that the settings and the host's key allow."""
        entries = entries_for(settings, self.key, self.hello.models)
        self._entries = {entry.names[0]: entry for entry in entries}
        self._mirror(list(self._reports))

    def note_report(self, report: Report) -> None:
        self.has_reported = True
        self.problems = [printable(problem[:2000]) for problem in report.problems]
        for tier_id, tier in report.tiers.items():
            if tier:
                hit_at = tier.connector.last_shared_hit_at - report.time + now()
                self._tiers.setdefault(tier_id, tier).update(tier, hit_at)
            else:
                self._tiers.pop(tier_id, None)
        for worker_id, worker in report.workers.items():
            if worker:
                self._reports[worker_id] = worker
            else:
                self._reports.pop(worker_id, None)
        if max(len(self._reports), len(self._tiers)) > MAX_WORKERS:
            raise HostLost(f"it has over {MAX_WORKERS} workers")
        self.is_leaving = report.is_leaving
        if report.is_reloading:
            self.note_reload()
        self._mirror(list(self._mirrors if self.is_leaving else report.workers))

    def note_reload(self) -> None:
        self.reloading_until = now() + RELOAD_SECONDS

    def drop(self, cause: str | None) -> None:
        """Take the host's workers out of the pool. With a `cause`, their requests fail over."""
        self._reports.clear()
        self._mirror(list(self._mirrors))
        if cause:
            for worker in self._departed:
                worker.lose(f"its host is lost: {cause}")

    def tell(self, needs: Sequence[Need], claims: Sequence[WakeClaim]) -> None:
        """Tell the host which of its workers requests are waiting for, and which it should wake."""
        ids: dict[Worker, str] = {worker: each for each, worker in self._mirrors.items()}
        own_needs = [
            Waiting(own, need.since, need.wait_seconds, need.is_background)
            for need in needs
            if (own := [ids[worker] for worker in need.workers if worker in ids])
        ]
        own_claims = [
            Claim(ids[claim.worker], claim.since, claim.right, claim.rival_load)
            for claim in claims
            if claim.worker in ids
        ]
        self.link.set_demand(own_needs, own_claims)

    def _mirror(self, worker_ids: Iterable[str]) -> None:
        gone, new = [], []
        for worker_id in worker_ids:
            report, worker = self._reports.get(worker_id), self._mirrors.get(worker_id)
            entry = report and self._entries.get(str(report.models[0].get("id")))
            if report and entry and not self.is_leaving:
                report = _only_of(entry, report)
                if worker:
                    worker.mirror(report)
                else:
                    endpoint, timeouts = self.link.endpoint_of(worker_id), timeouts_of(entry)
                    worker = RemoteWorker(self.name, report, endpoint, timeouts, self.link.is_late)
                    worker.tier = self._tiers.get(report.tier or "")
                    self._mirrors[worker_id] = worker
                    new.append(worker)
                reconfigure(worker, entry)
            elif worker:
                gone.append(self._mirrors.pop(worker_id))
        if gone or new:
            self._departed = [w for w in self._departed if w.activity.in_flight] + gone
            self._swap(gone, new)


def _only_of(entry: ModelSettings, report: WorkerReport) -> WorkerReport:
    """Keep only the model's names and adapters in a report, so a host can't claim other models."""
    cards = [
        card
        for card in report.models
        if isinstance(card.get("id"), str) and (card.get("parent") or card["id"]) in entry.names
    ]
    return replace(report, models=cards or [{"id": entry.names[0]}])
