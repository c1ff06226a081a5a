"""One engine's life. Only `run` changes its state; everyone else reads it, subscribes or asks."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NoReturn

from engines.errors import SetupError
from engines.tasks import first_of, now, until_set
from engines.vllm.client import EngineClient, EngineFault, ModelCard, ProbeResult
from engines.vllm.command import Launch
from engines.vllm.endpoint import Endpoint
from engines.vllm.metrics import EngineMetrics
from engines.vllm.sleep import Sleeper, SleepPolicy
from engines.workers.health import HealthMonitor, Hung
from engines.workers.watchdog import Activity

log = logging.getLogger(__name__)

RETRY_WAKE_SECONDS = 2
MAX_AWAITED_WAKES = 2  # after this many have failed in a row, its waiters get their 503


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    ASLEEP = "asleep"
    WAKING = "waking"
    FAILED = "failed"
    STOPPED = "stopped"


class Wish(Enum):
    SERVE = auto()
    DRAIN = auto()
    SLEEP = auto()  # or, with no process, stay down
    RESTART = auto()


class Restart(Exception):
    """Ends a launched worker's service, for no fault of its own."""


@dataclass(frozen=True)
class Timeouts:
    start_seconds: float
    stall_seconds: float


class Worker:
    """An engine that somebody else runs. `LaunchedWorker` puts a process behind it."""

    launch: Launch | None = None

    def __init__(
        self,
        name: str,
        identity: str,
        endpoint: Endpoint,
        timeouts: Timeouts,
        *,
        sleep_policy: SleepPolicy | None = None,
        expected_models: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.identity = identity  # the same for every gateway in front of it, and for no other
        self.endpoint = endpoint
        self.timeouts = timeouts
        self.sleep_policy = sleep_policy or SleepPolicy()
        self.created = int(time.time())

        self.state, self.detail, self.state_since = State.STARTING, "connecting", now()
        self.wish = Wish.SERVE
        self.is_up = False  # from ready, until it has given its memory back
        self.up_since: float | None = None  # None until it has first served
        self.is_awaited = False
        self.is_drained = False  # by an operator, until further notice
        self.incarnation = 0  # advances whenever its process may have been replaced
        self.generation = 0  # advances then too, and whenever its GPU cache is emptied
        self.hung = False
        self.restarts = 0
        self.restart_reason: str | None = None  # set from `roll` until it serves again
        self.failed_wakes = 0  # in a row
        self.gave_up: SetupError | None = None
        self.models: dict[str, ModelCard] = {
            model: {"id": model, "object": "model", "created": self.created, "owned_by": "vllm"}
            for model in expected_models
        }
        self.stats = EngineMetrics()
        self.on_stats: Callable[[Worker], None] = lambda _worker: None
        self.activity = Activity()
        self.client = EngineClient(endpoint)
        self.monitor = HealthMonitor(self.client, self.activity, timeouts.stall_seconds)
        self.sleeper = Sleeper(self.client)

        self._expected = False
        self._why = ""
        self._level = self.sleep_policy.level
        self._asked = asyncio.Event()
        self._reported_at = 0.0
        self._listeners: list[Callable[[Worker], None]] = []

    @property
    def pid(self) -> int | None:
        return None

    @property
    def accepts_requests(self) -> bool:
        """Whether it may be sent a request at this instant."""
        return self.state is State.READY and self.wish is Wish.SERVE and not self.is_drained

    @property
    def may_queue_for(self) -> bool:
        """Whether requests may wait for it."""
        return (self._expected or self.is_awaited) and not self.is_drained

    @property
    def can_sleep(self) -> bool:
        return self.sleep_policy.allowed and self.sleeper.has_routes

    def subscribe(self, listener: Callable[["Worker"], None]) -> None:
        """Call `listener` after every change of state, detail, generation or models."""
        self._listeners.append(listener)

    def ask(self, wish: Wish, why: str = "", level: int | None = None) -> None:
        """For the steward, which knows what the GPU and the other workers allow."""
        if (wish, why) != (self.wish, self._why):
            self.wish, self._why, self._level = wish, why, level or self.sleep_policy.level
            self._asked.set()

    def set_awaited(self, awaited: bool) -> None:
        """Whether requests may wait for its first start, and even past its failure."""
        self.is_awaited = awaited
        self._announce()

    def set_drained(self, drained: bool) -> None:
        self.is_drained = drained
        self._announce()

    async def clear_gpu_cache(self) -> None:
        status, reply = await self.client.call("POST", "/reset_prefix_cache")
        if status != 200 or b"false" in reply:
            raise EngineFault(f"{self.name} can't empty its prefix cache; is it busy?")
        self.generation += 1
        self._announce()

    async def run(self) -> None:
        """Keep the engine serving until cancelled, or until it can't be started (`gave_up`)."""
        self.gave_up = None
        try:
            await self._live()
        finally:
            self._expected = False
            if not self.gave_up:
                self._enter(State.STOPPED)
            await self.client.aclose()

    async def _live(self) -> None:
        def still_down(fault: EngineFault) -> None:
            # A socket that has never answered belongs to a worker that a sibling is starting.
            if self.generation or not self.endpoint.socket:
                self._expected = False
                self._enter(State.FAILED, str(fault))

        while True:
            report = await self.monitor.until_healthy(still_down, after_hang=self.hung)
            try:
                await self._serve(report)
            except EngineFault as fault:
                self._fail(fault)
            await asyncio.sleep(RETRY_WAKE_SECONDS if self.failed_wakes else 0)

    async def _serve(self, report: ProbeResult) -> NoReturn:
        """Awake and asleep in turn, until an EngineFault."""
        self._update(report)
        self.hung, self.restart_reason = False, None
        if awake := not await self.sleeper.is_asleep():
            await self.sleeper.check_canary()
        while True:
            asked = awake and await self._stay_awake()
            if asked:
                await self._fall_asleep()
            else:
                self.ask(Wish.SLEEP, "somebody else put it to sleep")
            await self._wake(by_us=await self._stay_asleep())
            awake = True

    async def _stay_awake(self) -> bool:
        """Until it is asked to sleep (True), or found asleep."""
        self.ask(Wish.SERVE)
        self.is_up = self._expected = True
        self.up_since = self.activity.last_used = now()
        self.failed_wakes = 0
        report = ProbeResult(list(self.models.values()), self.stats)
        ending = first_of(self._obey_until_sleep(), self.sleeper.until_found(asleep=True))
        return bool(await first_of(ending, self.monitor.watch(report, self._update)))

    async def _obey_until_sleep(self) -> bool:
        while self.wish is not Wish.SLEEP:
            if self.wish is Wish.RESTART:
                raise Restart
            self._enter(State.READY if self.wish is Wish.SERVE else State.DRAINING, self._why)
            await until_set(self._asked)
        return True

    async def _fall_asleep(self) -> None:
        self._enter(State.DRAINING, f"falling asleep {self._why}")
        # Adapters live among the weights, and reloading those would not bring them back.
        level = 1 if any(card.get("parent") for card in self.models.values()) else self._level
        try:
            sleeping = self.sleeper.sleep(level, next(iter(self.models)))
            await first_of(sleeping, self.monitor.until_stalled())
        except EngineFault as fault:
            raise EngineFault(f"it failed to fall asleep: {fault}") from None

    async def _stay_asleep(self) -> bool:
        """Until it is asked to wake (True), or found awake."""
        self.is_up, self._expected = False, True
        self.up_since = self.up_since or now()
        self.generation += 1
        ending = first_of(
            self._obey_until_serve(State.ASLEEP), self.sleeper.until_found(asleep=False)
        )
        return bool(await first_of(ending, self.monitor.watch_asleep(self._update)))

    async def _obey_until_serve(self, state: State) -> bool:
        while self.wish is not Wish.SERVE:
            self._enter(state, self._why)
            await until_set(self._asked)
        return True

    async def _wake(self, *, by_us: bool) -> None:
        self.ask(Wish.SERVE)
        self._enter(State.WAKING)
        timeouts = self.timeouts
        seconds = timeouts.stall_seconds if self.sleeper.level == 1 else timeouts.start_seconds
        try:
            async with asyncio.timeout(seconds):
                await (self.sleeper.wake() if by_us else self.sleeper.after_foreign_wake())
        except (EngineFault, TimeoutError) as fault:
            self.failed_wakes += 1
            why = str(fault) or f"it took over {seconds:g} s"
            raise EngineFault(f"it failed to wake: {why}") from None

    def _update(self, report: ProbeResult) -> None:
        stats, activity = report.stats, self.activity
        restarted = stats.started != self.stats.started and None not in (
            stats.started,
            self.stats.started,
        )
        if stats.tokens_done != self.stats.tokens_done and activity.last_used < self._reported_at:
            activity.last_used = now()  # for another gateway, or a client of its own
        if self.state is State.ASLEEP:
            self.sleeper.level = stats.sleep_level or self.sleeper.level
        models = {card["id"]: card for card in report.models}
        changed = restarted or list(models) != list(self.models)
        if restarted and self.state not in (State.STARTING, State.FAILED):
            self._lose_everything()
        if restarted or not models.keys() & self.models.keys():
            self.sleeper.forget()
        self.models, self.stats, self._reported_at = models, stats, now()
        if changed:
            self._announce()
        self.on_stats(self)

    def _lose_everything(self) -> None:
        self.incarnation += 1
        self.generation += 1

    def _fail(self, fault: EngineFault) -> None:
        self.hung = isinstance(fault, Hung)
        self._go_down(State.FAILED, str(fault))

    def _go_down(self, state: State, detail: str) -> None:
        self._lose_everything()
        # Those who were waiting for it keep their place. After a plain crash, none were.
        awaited = self.state is not State.FAILED and not self.accepts_requests
        self._expected = awaited and self.failed_wakes < MAX_AWAITED_WAKES
        if self.is_up:
            self.is_up = False
            self.ask(Wish.SERVE)  # its memory is taken until its process has gone
        self._enter(state, detail)

    def _enter(self, state: State, detail: str = "") -> None:
        if (state, detail) == (self.state, self.detail):
            return
        if state is not self.state:
            self.state_since = now()
        self.state, self.detail = state, detail
        level = logging.WARNING if state is State.FAILED else logging.INFO
        log.log(level, "%s %s%s", self.name, state, f": {detail}" if detail else "")
        self._announce()

    def _announce(self) -> None:
        for listener in self._listeners:
            listener(self)
