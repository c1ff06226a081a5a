"""The task that carries out the controller's orders for one worker, and notices its failures."""

import asyncio
from collections.abc import Collection
from typing import NoReturn

from engines.lifecycle.health import Hung
from engines.lifecycle.phases import AWAKE, Desired, Goal, Phase, State
from engines.lifecycle.worker import Worker
from engines.tasks import background, first_of, now, until_set
from engines.vllm.client import EngineFault, ProbeResult

RETRY_WAKE_SECONDS = 2
# After this many wakes in a row have failed, the requests that wait for the worker get a 503.
MAX_FAILED_WAKES = 2


class WorkerRunner:
    """Watches an engine, and puts it to sleep or wakes it. `ProcessRunner` also launches it."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._enter = worker.enter

    async def run(self) -> None:
        """Keep the engine serving until this task is cancelled."""
        try:
            await self._keep_serving()
        finally:
            self._enter(Phase.STOPPED, keeps_queue=False)
            await self._worker.client.aclose()

    async def _keep_serving(self) -> NoReturn:
        def on_failed_probe(fault: EngineFault) -> None:
            self._enter(Phase.FAILED, str(fault), keeps_queue=False)

        worker = self._worker
        self._enter(Phase.STARTING, "connecting", keeps_queue=False)
        while True:
            after_hang = worker.phase is Phase.HUNG
            probe = await worker.monitor.until_healthy(on_failed_probe, after_hang=after_hang)
            try:
                await self._serve(probe)
            except EngineFault as fault:
                self._fail(fault, str(fault))
            await asyncio.sleep(RETRY_WAKE_SECONDS if worker.failed_wakes_in_a_row else 0)

    async def _serve(self, probe: ProbeResult) -> Desired:
        """Sleep and wake a healthy engine as desired, and raise EngineFault when it fails.

        Return the controller's order if that is to stop or restart the engine.
        """
        worker = self._worker
        worker.note_probe(probe)
        is_awake = not await worker.sleeper.is_asleep()
        if is_awake:
            await worker.sleeper.check_canary()
            await self._note_first_answer()
        while True:
            if order := await self._stay_awake() if is_awake else None:
                if order.goal is not Goal.REST:
                    return order
                await self._fall_asleep(order)
            self._enter(Phase.ASLEEP, order.reason if order else "somebody else put it to sleep")
            order = await self._stay_asleep()
            if order and order.goal is Goal.STOP:
                return order
            await self._wake(by_gateway=order is not None)
            is_awake = True

    async def _note_first_answer(self) -> None:
        worker = self._worker
        try:
            async with asyncio.timeout(worker.timeouts.start_seconds):
                await worker.sleeper.note_first_answer(next(iter(worker.models)))
        except TimeoutError:
            raise EngineFault("it does not answer its first request") from None

    async def _stay_awake(self) -> Desired | None:
        """Serve until an order ends that. Return None if somebody else puts the engine to sleep."""
        worker = self._worker
        await self._catch_up_on_adapters()
        worker.failed_wakes_in_a_row = 0
        worker.activity.note_use(now())
        worker.activity.woke_at = now()
        self._enter(Phase.READY)
        probe = ProbeResult(list(worker.models.values()), worker.stats)
        async with background(self._keep_adapters_in_step(), self._prepare_for_sleep()):
            return await first_of(
                self._next_order([Goal.REST, Goal.RESTART, Goal.STOP]),
                first_of(
                    worker.sleeper.until_found(asleep=True),
                    worker.monitor.watch(probe, worker.note_probe),
                ),
            )

    async def _stay_asleep(self, goals: Collection[Goal] = ()) -> Desired | None:
        """Wait until the controller says to serve or to stop, or sets one of these other goals.

        Return None if somebody else wakes the engine.
        """
        worker = self._worker
        watching = worker.monitor.watch_asleep(worker.note_probe)
        async with background(self._prepare_for_sleep()):
            return await first_of(
                self._next_order([Goal.SERVE, Goal.STOP, *goals]),
                first_of(worker.sleeper.until_found(asleep=False), watching),
            )

    async def _prepare_for_sleep(self) -> None:
        """Do the slow parts of the next sleep in advance. Only `DeepSleepRunner` has any."""

    async def _next_order(self, goals: Collection[Goal]) -> Desired:
        """Wait for an order with one of these goals.

        Meanwhile, keep the status up to date: an awake worker moves between READY and DRAINING, and
        the controller's reason for draining or resting becomes the status's detail.
        """
        worker = self._worker
        while True:
            order = worker.desired
            if worker.phase in AWAKE:
                phase = Phase.READY if order.goal is Goal.SERVE else Phase.DRAINING
                self._enter(phase, order.reason)
            elif order.goal is Goal.REST and order.reason:
                self._enter(worker.phase, order.reason)
            if order.goal in goals:
                return order
            await worker.until(lambda: worker.desired is not order)  # noqa: B023

    async def _keep_adapters_in_step(self) -> None:
        while True:
            await until_set(self._worker.adapters.changed)
            await self._catch_up_on_adapters()

    async def _catch_up_on_adapters(self) -> None:
        await self._worker.adapters.catch_up()
        self._worker.list_models()

    async def _fall_asleep(self, order: Desired) -> None:
        worker = self._worker
        assert order.sleep_level
        worker.drain_seconds = worker.seconds_in_phase
        self._enter(Phase.FALLING_ASLEEP, f"falling asleep ({order.reason})")
        try:
            sleeping = worker.sleeper.sleep(order.sleep_level, next(iter(worker.models)))
            await first_of(sleeping, worker.monitor.until_stalled())
        except EngineFault as fault:
            raise EngineFault(f"it failed to fall asleep: {fault}") from None

    async def _wake(self, *, by_gateway: bool) -> None:
        sleeper, timeouts = self._worker.sleeper, self._worker.timeouts
        self._enter(Phase.WAKING)
        # A wake from level 2 reads the weights from disk, so it may take as long as a start.
        seconds = timeouts.stall_seconds if sleeper.level == 1 else timeouts.start_seconds
        try:
            async with asyncio.timeout(seconds):
                await (sleeper.wake() if by_gateway else sleeper.after_foreign_wake())
        except (EngineFault, TimeoutError) as fault:
            self._worker.failed_wakes_in_a_row += 1
            why = str(fault) or f"it took over {seconds:g} s"
            raise EngineFault(f"it failed to wake: {why}") from None

    def _fail(self, error: Exception, detail: str) -> None:
        # Requests may queue for a launched engine, because kvgate restarts it. An attached engine
        # may never come back, so it keeps its queue only if it failed while asleep, waking or
        # draining.
        worker = self._worker
        was_awaited = worker.state is not State.FAILED and not worker.accepts_requests
        is_expected_back = bool(worker.launch) or was_awaited
        keeps_queue = is_expected_back and worker.failed_wakes_in_a_row < MAX_FAILED_WAKES
        phase = Phase.HUNG if isinstance(error, Hung) else Phase.FAILED
        self._enter(phase, detail, keeps_queue=keeps_queue)
