"""What the gateway knows of one engine. A `WorkerRunner` moves it through its phases."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from engines.errors import SetupError
from engines.lifecycle.activity import Activity
from engines.lifecycle.health import HealthMonitor, StartTimes
from engines.lifecycle.phases import (
    AWAKE,
    RESTING,
    RUNNING,
    SLEEPING,
    STATES,
    Desired,
    Goal,
    Phase,
    State,
    Status,
)
from engines.tasks import Changes, now
from engines.vllm.client import EngineClient, EngineFault, ModelCard, ProbeResult
from engines.vllm.command import Launch
from engines.vllm.endpoint import Endpoint
from engines.vllm.lora import AdapterSync
from engines.vllm.metrics import EngineMetrics
from engines.vllm.sleep import Sleeper

log = logging.getLogger(__name__)

# An engine is shown as not answering once its probes have had no reply for this long.
SILENT_SECONDS = 4
# It is also shown so once it has had requests, and has computed nothing, for this long.
STALLED_SECONDS = 10


@dataclass(frozen=True)
class Timeouts:
    start_seconds: float
    stall_seconds: float


@dataclass(frozen=True)
class SleepPolicy:
    """One worker's settings for sleeping, parking and stopping."""

    # A launched GPU worker can't sleep unless it was started with --enable-sleep-mode.
    allowed: bool = True
    level: int = 1
    idle_seconds: float | None = None
    min_awake: int = 0
    min_sleep_seconds: float = 0.0
    on_demand: bool = False
    idle_stop_seconds: float | None = None
    idle_park_seconds: float | None = None
    prewarm: bool = False

    @cached_property
    def idle_limit_seconds(self) -> float | None:
        """How long a worker may be idle until it sleeps, parks or stops, whichever comes first."""
        limits = self.idle_seconds, self.idle_park_seconds, self.idle_stop_seconds
        return min(filter(None, limits), default=None)


class WorkerListener:
    """Receives events about workers. Subclasses override the events that concern them."""

    def worker_added(self, worker: "Worker") -> None:
        """The worker has joined the pool."""

    def worker_changed(self, worker: "Worker") -> None:
        """The worker's status or models have changed, or whether requests can queue for it."""

    def worker_probed(self, worker: "Worker") -> None:
        """The worker has fresh metrics from its engine."""

    def worker_lost_cache(self, worker: "Worker") -> None:
        """The engine's GPU prefix cache may be empty now. Listeners get a change event next."""

    def worker_removed(self, worker: "Worker") -> None:
        """The worker has left the pool."""


class Worker:
    """One engine. This gateway has launched it, or a joined host has, or it is attached."""

    launch: Launch | None = None
    # Whether the worker runs on a joined host, which controls it. `host` is then that host's name.
    is_remote = False
    host: str | None = None
    # A vacancy is a placeholder with no engine, for which requests queue until a host has the
    # model.
    is_vacancy = False
    sleep_policy = SleepPolicy()
    pid: int | None = None
    gpus: tuple[str, ...] = ()
    # The engine's --data-parallel-size. The gateway chooses a rank for each request.
    ranks = 1
    # The number of engines behind a load balancer's address, if the operator has stated it.
    engines: int | None = None
    # The engine's --max-num-seqs, if that is known.
    max_running: int | None = None
    # kvcached's cap on the engine's prefix cache, which vLLM's metrics do not show.
    max_cached_tokens: int | None = None
    # Whether the engine has a KV connector for caching. If so, the gateway checks a request's
    # `kv_transfer_params`, and may change them.
    has_kv_connector = False
    # The engine's --allowed-media-domains.
    media_domains: tuple[str, ...] = ()
    # Whether token counts in every streamed chunk would slow the engine. `Launch` says why.
    has_slow_running_counts = False
    # When a launched engine's process last finished starting.
    started_at = 0.0
    # Whether `static_models` names this attached engine's model. It then counts as a replica of
    # that model, even if it loaded its weights from another path than the others.
    is_vouched_for = False
    # Whether the model's files have changed, and a newer replica has loaded the new ones.
    is_outdated = False
    # A spare is an extra replica, added while its model is busy. See gateway/fleet/spares.py.
    is_spare = False
    # Each of these functions builds one spare replica of this worker.
    spares: Sequence[Callable[[], "Worker"]] = ()

    def __init__(
        self,
        name: str,
        identity: str,
        endpoint: Endpoint,
        timeouts: Timeouts,
        *,
        expected_models: Sequence[str] = (),
    ) -> None:
        self.name = name
        # Redis keys name the engine by this identity, which is the same in every gateway.
        self.identity = identity
        self.endpoint = endpoint
        self.timeouts = timeouts
        self.created = int(time.time())
        self.status = self._first_status()
        self.desired = Desired(_goal_in(self.phase))
        # This goes up whenever the engine's process may have been replaced.
        self.incarnation = 0
        # This goes up whenever the engine's GPU prefix cache may have been emptied.
        self.generation = 0
        self.restarts = self.failed_wakes_in_a_row = 0
        # How long the engine's last start took, and its last drain before a sleep.
        self.start_seconds = self.drain_seconds = 0.0
        # Why the last start on demand failed, in words that any client may see.
        self.public_failure: str | None = None
        self.models: dict[str, ModelCard] = {}
        self.stats = EngineMetrics()
        self.activity = Activity()
        self.client = EngineClient(endpoint)
        self.monitor = HealthMonitor(self.client, self.activity, self._stall_seconds)
        self.sleeper = Sleeper(self.client)
        self.adapters = AdapterSync(self.client)
        self.listeners: Sequence[WorkerListener] = ()
        self._changes = Changes()
        self._probed_at = 0.0
        self._start_times = StartTimes()
        self.expect_models([{"id": model} for model in expected_models])

    @property
    def phase(self) -> Phase:
        return self.status.phase

    @property
    def state(self) -> State:
        return STATES[self.status.phase]

    @property
    def is_attached(self) -> bool:
        return not (self.launch or self.is_remote)

    @property
    def seconds_in_phase(self) -> float:
        return now() - self.status.since

    @property
    def main_model(self) -> str | None:
        """An engine lists its main name first, and then its other names and its LoRA adapters."""
        return next(iter(self.models), None)

    @property
    def idle_limit_seconds(self) -> float | None:
        return self.sleep_policy.idle_limit_seconds

    @property
    def accepts_requests(self) -> bool:
        return (
            self.status.phase is Phase.READY
            and self.desired.goal is Goal.SERVE
            and not (self.desired.drained_by_operator or self.is_outdated)
        )

    @property
    def may_queue_for(self) -> bool:
        """Whether the worker serves now or is expected to, so that a request may wait for it."""
        is_expected = self.status.keeps_queue or self.desired.awaited_by_reload
        return is_expected and not self.desired.drained_by_operator

    @property
    def is_available(self) -> bool:
        """Whether requests may wait for the worker, and it is not down after a failure."""
        return self.may_queue_for and not self.status.is_down

    @property
    def is_resting(self) -> bool:
        """Whether the worker is asleep, parked or stopped, and has not been told to serve."""
        return self.status.phase in RESTING and self.desired.goal is not Goal.SERVE

    @property
    def has_started(self) -> bool:
        return self.status.ready_at is not None

    @property
    def new_processes(self) -> int:
        """How often the engine's metrics have shown that its process was replaced."""
        return self._start_times.new_processes

    @property
    def hides_engines(self) -> bool:
        """Whether the address is a load balancer's, and the `engines` setting gives no count."""
        return self.engines is None and self._start_times.are_alternating

    @property
    def is_suspect(self) -> bool:
        return self.monitor.is_suspect

    @property
    def is_silent(self) -> bool:
        """Whether the engine seems frozen. This is shown long before it counts as hung."""
        if self.phase not in AWAKE | SLEEPING:
            return False
        unanswered_seconds = now() - max(self._probed_at, self.status.since)
        return unanswered_seconds > SILENT_SECONDS or self.monitor.stalled_seconds > STALLED_SECONDS

    @property
    def can_sleep(self) -> bool:
        return self.sleep_policy.allowed and self.sleeper.has_routes

    @property
    def may_stop(self) -> bool:
        """Whether the worker's process may be ended until a request needs it again."""
        return self.sleep_policy.on_demand or self.sleep_policy.idle_stop_seconds is not None

    @property
    def starts_on_demand(self) -> bool:
        """Whether only a request starts the worker. `idle_stop` makes that so after one start."""
        return self.sleep_policy.on_demand or (self.may_stop and self.has_started)

    def extra_wait_seconds(self, arrived: float) -> float:
        """Return for how long past the queue timeout a request may wait for this worker.

        A start on demand can outlast the queue timeout. So the time that the request has spent
        waiting for one is added, up to the start timeout.
        """
        if not self.may_stop:
            return 0.0
        if self.phase in RUNNING:
            return min(max(0.0, self.started_at - arrived), self.timeouts.start_seconds)
        return self.timeouts.start_seconds

    def restart_reason(self) -> str | None:
        """Say why the engine's process must be replaced, or return None if it need not be."""
        return None

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the worker's status, its models or what is desired of it."""
        await self._changes.until(condition)

    def set_desired(self, desired: Desired) -> None:
        """Tell the worker what to do next. Only the controller calls this."""
        could_queue, was_drained = self.may_queue_for, self.desired.drained_by_operator
        self.desired = desired
        self._changes.notify()
        if (could_queue, was_drained) != (self.may_queue_for, desired.drained_by_operator):
            self.announce_change()

    def enter(
        self,
        phase: Phase,
        detail: str = "",
        *,
        keeps_queue: bool | None = None,
        error: SetupError | None = None,
    ) -> None:
        """Change the worker's status, and tell the listeners. Only its runner calls this."""
        before = self.status
        self.status = before.moved_to(phase, detail, now(), keeps_queue, error)
        if self.status == before:
            return
        if phase is not before.phase and {phase, before.phase} != AWAKE:
            self.desired = replace(self.desired, goal=_goal_in(phase), reason="", sleep_level=None)
        self._log_change_from(before)
        # Stopping the gateway does not count as losing the cache. An attached engine keeps its
        # prefix cache, so its entries in Redis must stay valid.
        if before.phase in RUNNING and phase not in RUNNING and phase is not Phase.STOPPED:
            self.incarnation += 1
            self._lose_cache()
        elif phase is Phase.ASLEEP and before.phase is not Phase.ASLEEP:
            self._lose_cache()
        self.announce_change()

    def note_probe(self, probe: ProbeResult) -> None:
        before, self.stats = self.stats, probe.stats
        was_restarted = self._start_times.note(self.stats.started)
        has_computed = self.stats.tokens_done != before.tokens_done
        if has_computed and self.activity.last_used_at < self._probed_at:
            # The engine has worked for another gateway, or for a client that calls it directly.
            self.activity.note_use(now())
        self._probed_at = now()
        # Take the sleep level from vLLM's metrics, unless kvgate launched the engine and knows
        # better: vLLM still reports level 1 after kvgate's plugin has freed the weights.
        if self.phase is Phase.ASLEEP and not (self.launch and self.sleeper.level):
            self.sleeper.level = self.stats.sleep_level or self.sleeper.level
        if was_restarted or not any(card["id"] in self.models for card in probe.models):
            self.sleeper.forget()
        if was_restarted:
            self.adapters.note_new_process()
        self.adapters.note_cards(probe.models, probe.asked_at)
        self.list_models()
        if was_restarted and self.phase in RUNNING:
            self.incarnation += 1
            self._lose_cache()
            self.announce_change()
        for listener in self.listeners:
            listener.worker_probed(self)

    async def clear_gpu_cache(self) -> None:
        status, reply = await self.client.call("POST", "/reset_prefix_cache")
        if status != 200 or b"false" in reply:
            raise EngineFault(f"{self.name} can't empty its prefix cache; is it busy?")
        self._lose_cache()
        self.announce_change()

    def expect_models(self, cards: Sequence[ModelCard]) -> None:
        """Say which models to list until the engine has answered."""
        self.adapters.note_cards(cards)
        self.list_models()

    def list_models(self) -> None:
        """Update `models`. A worker that is not awake lists the adapters that it will have."""
        cards = self.adapters.cards if self.phase in AWAKE else self.adapters.cards_once_in_step()
        common: ModelCard = {
            "id": "",
            "object": "model",
            "created": self.created,
            "owned_by": "vllm",
        }
        whole = (card if "object" in card else common | card for card in cards)
        before, self.models = self.models, {card["id"]: self._describe(card) for card in whole}
        self._changes.notify()
        if _identities(self.models) != _identities(before):
            self.announce_change()

    def announce_change(self) -> None:
        self._changes.notify()
        for listener in self.listeners:
            listener.worker_changed(self)

    def _first_status(self) -> Status:
        return Status(Phase.STARTING, "connecting", now())

    def _log_change_from(self, before: Status) -> None:
        if (self.state, detail := self.status.detail) != (STATES[before.phase], before.detail):
            level = logging.WARNING if self.state is State.FAILED else logging.INFO
            log.log(level, "%s %s%s", self.name, self.state, f": {detail}" if detail else "")

    def _stall_seconds(self) -> float:
        return self.timeouts.stall_seconds

    def _describe(self, card: ModelCard) -> ModelCard:
        return card

    def _lose_cache(self) -> None:
        self.generation += 1
        for listener in self.listeners:
            listener.worker_lost_cache(self)


def _goal_in(phase: Phase) -> Goal:
    """Return the goal of a worker that has just entered this phase, and has no order yet."""
    return Goal.REST if phase in RESTING else Goal.SERVE


def _identities(cards: dict[str, ModelCard]) -> list[list[object]]:
    return [
        [card.get(key) for key in ("id", "parent", "root", "weights")] for card in cards.values()
    ]
