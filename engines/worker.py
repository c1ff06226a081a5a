"""One engine's life. Only `run` changes its state; everyone else reads it or subscribes."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from engines import diagnosis
from engines.control import Control, EngineFault, ModelCard, Report
from engines.endpoint import Endpoint
from engines.errors import SetupError, StartError
from engines.launch import Launch
from engines.monitor import Hung, Monitor
from engines.output import Output
from engines.process import ProcessTree, running
from engines.restarts import Restarts
from engines.stats import Stats
from engines.tasks import first_of
from engines.watchdog import Activity

log = logging.getLogger(__name__)


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    FAILED = "failed"
    STOPPED = "stopped"


@dataclass(frozen=True)
class Patience:
    start_seconds: float
    stall_seconds: float


class Companion(Protocol):
    """Something that runs along with a launched worker, and has a say in whether it may serve."""

    def before_start(self, worker: "Worker") -> None: ...
    def on_line(self, worker: "Worker", line: str) -> None: ...
    async def vet(self, report: Report, output: Sequence[str]) -> None:
        """Raises StartError to keep it from serving."""


class Worker:
    """An attached engine, or with a `launch`, one whose process the gateway supervises."""

    def __init__(
        self,
        name: str,
        identity: str,
        endpoint: Endpoint,
        patience: Patience,
        *,
        launch: Launch | None = None,
        start_locks: Sequence[asyncio.Lock] = (),
        expected_models: Sequence[str] = (),
        companion: Companion | None = None,
    ) -> None:
        self.name = name
        self.identity = identity  # the same for every gateway in front of this engine
        self.endpoint = endpoint
        self.launch = launch
        self.created = int(time.time())

        self.state = State.STARTING
        self.detail = "connecting" if launch is None else "starting Python"
        self.incarnation = 0  # advances whenever its process may have been replaced
        self.generation = 0  # advances then too, and whenever its GPU cache is emptied
        self.is_rolling = False
        self.hung = False
        self.restarts = 0
        self.gave_up: SetupError | None = None
        self.models: dict[str, ModelCard] = {
            model: {"id": model, "object": "model", "created": self.created, "owned_by": "vllm"}
            for model in expected_models
        }
        self.stats = Stats()
        self.activity = Activity()
        self.control = Control(endpoint)
        self.monitor = Monitor(self.control, self.activity, patience.stall_seconds)

        self._patience = patience
        self._start_locks = start_locks
        self._companion = companion
        self._roll: asyncio.Queue[str] = asyncio.Queue()
        self._tree: ProcessTree | None = None
        self._listeners: list[Callable[[Worker], None]] = []

    @property
    def pid(self) -> int | None:
        return self._tree.pid if self._tree else None

    def subscribe(self, listener: Callable[["Worker"], None]) -> None:
        """Call `listener` after every change of state, detail, generation or models."""
        self._listeners.append(listener)

    def roll(self, why: str) -> None:
        """Ask for a restart that lets running requests end first."""
        if self.launch and self.state is State.READY and not self.is_rolling:
            self.is_rolling = True
            self._roll.put_nowait(why)

    async def clear_gpu_cache(self) -> None:
        status, reply = await self.control.call("POST", "/reset_prefix_cache")
        if status != 200 or b"false" in reply:
            raise EngineFault(f"{self.name} can't empty its prefix cache; is it busy?")
        self.generation += 1
        self._announce()

    async def run(self) -> None:
        """Keep the engine serving until cancelled, or until it can't be started (`gave_up`)."""
        try:
            await (self._supervise() if self.launch else self._follow())
        finally:
            if not self.gave_up:
                self._enter(State.STOPPED)
            await self.control.aclose()

    async def _follow(self) -> None:
        def still_down(fault: EngineFault) -> None:
            # A socket that has never answered belongs to a worker that a sibling is starting.
            if self.generation or not self.endpoint.socket:
                self._enter(State.FAILED, str(fault))

        while True:
            report = await self.monitor.until_healthy(still_down, after_hang=self.hung)
            self._fail(await self._serve(report))

    async def _supervise(self) -> None:
        restarts = Restarts()
        while self.launch:
            try:
                delay = restarts.after_serving(await self._live_once(self.launch))
            except StartError as error:
                if (retry := restarts.after_failed_start(error.attempts)) is None:
                    self.gave_up = error.report(self.name, self.launch.log)
                    self._enter(State.FAILED, f"gave up. {error.cause} See {self.launch.log}")
                    return
                if error.cause == diagnosis.UNREADABLE_UUID:
                    self.launch = self.launch.with_gpu_indices()
                delay = retry
                self._enter(State.FAILED, f"{error.cause} Trying again in {delay:g} s.")
            await asyncio.sleep(delay)
            self.restarts += 1

    async def _live_once(self, launch: Launch) -> float:
        """Start the process, serve until it fails, and end it. Return how long it served."""
        output = Output(launch.log, launch.environment)
        async with AsyncExitStack() as life:
            async with AsyncExitStack() as turn:
                # vLLM sizes its cache from free memory, so neighbours start one at a time.
                for lock in self._start_locks:
                    self._enter(State.STARTING, "waiting for its turn on the GPU")
                    await turn.enter_async_context(lock)
                self._enter(State.STARTING, "starting Python")
                if self._companion:
                    self._companion.before_start(self)
                launch.socket.unlink(missing_ok=True)  # vLLM won't bind over a stale one
                tree = self._tree = await life.enter_async_context(
                    running(launch.command, launch.environment, output, self._on_line)
                )
                outcome = await self._until_started(tree)
            if isinstance(outcome, Report):
                if self._companion:
                    await self._companion.vet(outcome, output.tail)
                began = time.monotonic()
                fault = await first_of(
                    self._serve(outcome), first_of(self._until_exit(tree), self._until_rolled())
                )
                if fault:
                    self._fail(EngineFault(f"{fault}; restarting it. See {launch.log}"))
                    tree.kill()
                return time.monotonic() - began
        raise diagnosis.diagnose(output.tail, outcome)

    async def _until_started(self, tree: ProcessTree) -> Report | int:
        """The first good probe, or else the exit status."""
        try:
            async with asyncio.timeout(self._patience.start_seconds):
                return await first_of(self.monitor.until_healthy(lambda _: None), tree.wait())
        except TimeoutError:
            tree.kill()
            raise diagnosis.too_slow(self._patience.start_seconds, self.detail) from None

    async def _until_exit(self, tree: ProcessTree) -> EngineFault:
        return EngineFault(f"it {diagnosis.describe_exit(await tree.wait())}")

    async def _until_rolled(self) -> None:
        self._enter(State.DRAINING, f"restarting, {await self._roll.get()}")
        while self.activity.in_flight:  # each is bounded by the relay's own time limit
            await asyncio.sleep(0.05)
        self._lose_everything()
        self._enter(State.STARTING, "restarting")

    async def _serve(self, report: Report) -> EngineFault:
        self.hung, self.is_rolling, self.stats = False, False, report.stats
        self._update(report)
        self._enter(State.READY)
        return await self.monitor.until_faulty(report, self._update)

    def _update(self, report: Report) -> None:
        restarted = report.stats.started != self.stats.started and None not in (
            report.stats.started,
            self.stats.started,
        )
        models = {card["id"]: card for card in report.models}
        changed = restarted or list(models) != list(self.models)
        if restarted:
            self._lose_everything()
        self.models, self.stats = models, report.stats
        if changed:
            self._announce()

    def _on_line(self, line: str) -> None:
        if self._companion:
            self._companion.on_line(self, line)
        if self.state is State.STARTING and (stage := diagnosis.stage(line)):
            self._enter(State.STARTING, stage)

    def _lose_everything(self) -> None:
        self.incarnation += 1
        self.generation += 1

    def _fail(self, fault: EngineFault) -> None:
        self._lose_everything()
        self.is_rolling, self._roll = False, asyncio.Queue()
        self.hung = isinstance(fault, Hung)
        self._enter(State.FAILED, str(fault))

    def _enter(self, state: State, detail: str = "") -> None:
        if (state, detail) == (self.state, self.detail):
            return
        self.state, self.detail = state, detail
        level = logging.WARNING if state is State.FAILED else logging.INFO
        log.log(level, "%s %s%s", self.name, state, f": {detail}" if detail else "")
        self._announce()

    def _announce(self) -> None:
        for listener in self._listeners:
            listener(self)
