"""The workers that a front gateway routes to, but does not run: those of its joined hosts.

A host's own controller and runners command its workers. The front only mirrors their reports.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn, Self

import msgspec
from msgspec import Meta, Struct

from engines.lifecycle.phases import AWAKE, RUNNING, Desired, Goal, LastFailure, Phase, Status
from engines.lifecycle.rights import Right
from engines.lifecycle.runner import WorkerRunner
from engines.lifecycle.worker import Timeouts, Worker
from engines.tasks import now, until_set
from engines.text import printable
from engines.vllm.client import EngineFault, ModelCard, ProbeResult
from engines.vllm.endpoint import Endpoint
from engines.vllm.metrics import EngineMetrics

# A report's list of models may be this old, since the host asks its engines only now and then.
CARDS_AGE_SECONDS = 2.5

# A name with only those characters that are safe in a header, a URL and a metric's label.
SafeName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9.:_-]{1,200}\Z")]


class Facts(Struct):
    """The attributes of a host's `Worker` that the front copies, by name, to its `RemoteWorker`."""

    pid: int | None
    ranks: Annotated[int, Meta(ge=1, le=256)]
    max_running: int | None
    max_cached_tokens: int | None
    has_kv_connector: bool
    media_domains: tuple[str, ...]
    has_slow_running_counts: bool
    is_outdated: bool
    is_spare: bool
    restarts: int
    start_seconds: float
    public_failure: str | None


class SleepFacts(Struct):
    """The attributes of a host's `Sleeper` that the front copies, by name, to its own."""

    level: int | None
    is_parked: bool
    why_not_park: str | None
    wakes: int
    seconds_by_level: dict[int, float]
    restore_seconds: float | None


class WorkerReport(Struct):
    """What a host tells the front of one worker. It has no deadlines, as the two clocks differ."""

    name: SafeName
    identity: str
    models: Annotated[list[ModelCard], Meta(min_length=1)]
    facts: Facts
    sleep: SleepFacts
    phase: Phase
    detail: str
    keeps_queue: bool
    is_down: bool
    last_failure: LastFailure | None
    goal: Goal
    is_drained: bool
    is_suspect: bool
    is_silent: bool
    can_sleep: bool
    allows_adapters: bool
    incarnation: int
    generation: int
    engine_version: str | None
    gpus: tuple[str, ...]
    log: str
    stats: EngineMetrics
    # This goes up when `stats` is a new reading, so that the front uses each reading only once.
    probes: int = 0
    # For a sleeping or stopped worker, sort keys for how soon it could serve. See `Claims.delay`.
    delays: dict[Right, tuple[float, ...]] = {}
    is_going_to_sleep: bool = False
    # The key of this worker's KV tiers, among the tiers that the host's report also lists.
    tier: str | None = None

    @classmethod
    def of(cls, worker: Worker, log: Path) -> Self:
        status = worker.status
        return cls(
            worker.name,
            worker.identity,
            list(map(_lasting_part, worker.models.values())),
            msgspec.convert(worker, Facts, from_attributes=True),
            msgspec.convert(worker.sleeper, SleepFacts, from_attributes=True),
            status.phase,
            status.detail,
            # Requests may queue at the front even while a new host's worker is first starting.
            status.keeps_queue or not (worker.has_started or status.is_down),
            status.is_down,
            status.last_failure,
            worker.desired.goal,
            worker.desired.drained_by_operator,
            worker.is_suspect,
            worker.is_silent,
            worker.can_sleep,
            worker.adapters.is_allowed,
            worker.incarnation,
            worker.generation,
            worker.client.engine_version,
            worker.gpus,
            str(log),
            worker.stats,
        )


class Mirror(Worker):
    """A worker that this gateway does not run or probe. Its status is set from outside.

    As for a model that starts on demand, requests may wait for it past the queue timeout.
    """

    is_remote = may_stop = starts_on_demand = True
    # The engine has started or woken, and the front has yet to load its adapters into it.
    lacks_adapters = False

    def __init__(self, name: str, identity: str, endpoint: Endpoint, timeouts: Timeouts) -> None:
        super().__init__(name, identity, endpoint, timeouts)
        self.activity.last_used_at = -math.inf

    def _show(self, phase: Phase, detail: str, *, keeps_queue: bool, is_down: bool) -> None:
        """Set the status without checking the transition, as a host's reports can skip phases."""
        before, time = self.status, now()
        is_ready_anew = phase in RUNNING and before.ready_at is None
        is_ready_anew |= phase in AWAKE and before.phase not in AWAKE
        self.status = replace(
            before,
            phase=phase,
            detail=printable(detail),
            since=before.since if phase is before.phase else time,
            keeps_queue=keeps_queue,
            is_down=is_down,
            ready_at=time if is_ready_anew else before.ready_at,
        )
        if phase in RUNNING and before.phase not in RUNNING:
            self.started_at = time
        if is_ready_anew:
            self.activity.note_use(time)
        self._log_change_from(before)


class Vacancy(Mirror):
    """Stands in for a model that no host serves, so that requests can wait for one that does."""

    is_vacancy = True

    def __init__(self, name: str, timeouts: Timeouts) -> None:
        super().__init__(name, name, Endpoint(), timeouts)
        self.sleeper.why_not_park = "no host runs it"

    def explain(self, detail: str, *, keeps_queue: bool, has_failed: bool = False) -> None:
        before, phase = self.status, Phase.BACKING_OFF if has_failed else Phase.DORMANT
        self._show(phase, detail, keeps_queue=keeps_queue, is_down=has_failed)
        self.public_failure = "It failed to start." if has_failed else "No host serves it."
        if self.status != before:
            self.announce_change()

    def _first_status(self) -> Status:
        return Status(Phase.DORMANT, "", now(), keeps_queue=True)


class RemoteWorker(Mirror):
    # What the host last reported of the worker's KV tiers. `tier_state_of` in engines/cache/ reads
    # it.
    tier: object = None

    def __init__(
        self,
        host: str,
        report: WorkerReport,
        endpoint: Endpoint,
        timeouts: Timeouts,
        is_host_late: Callable[[], bool],
    ) -> None:
        """Add this worker to the pool before calling `mirror`, or listeners miss its changes."""
        super().__init__(f"{report.name}@{host}", report.identity, endpoint, timeouts)
        self.host, self.ranks, self.max_running = host, report.facts.ranks, report.facts.max_running
        self.report = report
        self._is_host_late = is_host_late
        self._mirrored_probes = 0
        self.expect_models(report.models)

    @property
    def accepts_requests(self) -> bool:
        return super().accepts_requests and not self.lacks_adapters

    @property
    def is_suspect(self) -> bool:
        return self.report.is_suspect or self._is_host_late()

    @property
    def is_silent(self) -> bool:
        return self.report.is_silent or self._is_host_late()

    @property
    def can_sleep(self) -> bool:
        return self.report.can_sleep

    def mirror(self, report: WorkerReport) -> None:
        before, self.report = self.report, report
        shown, was_awake = self._shown(), self.phase in AWAKE
        self.adapters.is_allowed = report.allows_adapters
        self.client.engine_version = report.engine_version and printable(report.engine_version)
        self.desired = Desired(report.goal, drained_by_operator=report.is_drained)
        asked_at = now() - CARDS_AGE_SECONDS
        if report.incarnation != before.incarnation:
            self.incarnation += 1
            self.adapters.note_new_process()
        if report.probes != self._mirrored_probes:
            self._mirrored_probes = report.probes
            self.note_probe(ProbeResult(report.models, report.stats, asked_at))
        _copy(report.facts, self)
        _copy(report.sleep, self.sleeper)
        self._show(
            report.phase, report.detail, keeps_queue=report.keeps_queue, is_down=report.is_down
        )
        self.status = replace(self.status, last_failure=report.last_failure)
        self.adapters.note_cards(report.models, asked_at)
        if self.phase in AWAKE and not was_awake and not self.adapters.is_in_step:
            self.lacks_adapters = True
            self.adapters.changed.set()
        self.list_models()
        if report.generation != before.generation:
            self._lose_cache()
        if self._shown() != shown:
            self.announce_change()

    def leave(self) -> None:
        """Take no further request. The running ones end as usual."""
        self._show(Phase.DRAINING, "its host is giving it up", keeps_queue=False, is_down=False)
        self.announce_change()

    def lose(self, cause: str) -> None:
        """The host is lost, so take no further request and give up the running ones."""
        self._show(Phase.HUNG, cause, keeps_queue=False, is_down=True)
        self.incarnation += 1
        self._lose_cache()
        self.announce_change()

    def _shown(self) -> tuple[object, ...]:
        return self.status, self.desired, self.generation, self.is_outdated


class MirrorRunner(WorkerRunner):
    _worker: Mirror

    async def _keep_serving(self) -> NoReturn:
        """Load the LoRA adapters that admins have added at this front into the host's engine."""
        worker = self._worker
        while True:
            await until_set(worker.adapters.changed)
            # If the engine fails meanwhile, the host's next report sets `changed` again.
            with suppress(EngineFault):
                if worker.phase in AWAKE:
                    await worker.adapters.catch_up()
                worker.lacks_adapters = False
                worker.list_models()
                worker.announce_change()


def _copy(facts: Struct, target: object) -> None:
    for name in facts.__struct_fields__:
        setattr(target, name, getattr(facts, name))


def _lasting_part(card: ModelCard) -> ModelCard:
    """Drop the fields that vLLM makes anew for each /v1/models, so that reports compare equal."""
    return {name: card[name] for name in card if name not in ("object", "created", "permission")}
