"""Goes beyond vLLM's own sleep, with the plugin that kvgate loads into a launched engine."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager, suppress

from engines.lifecycle import depth
from engines.lifecycle.launched import LaunchedWorker
from engines.lifecycle.phases import Desired, Goal, Phase
from engines.lifecycle.runner import WorkerRunner
from engines.tasks import background, now
from engines.vllm.client import EngineFault, Unanswered

log = logging.getLogger(__name__)

# vLLM's first sleep at level 1 is slow, because it allocates pinned RAM for the weights. So kvgate
# allocates that RAM in advance, a piece at a time, whenever the engine has been idle for this long.
PIN_AFTER_SECONDS = 0.2


class DeepSleepRunner(WorkerRunner):
    """Allocates and frees the RAM for a sleeping engine's weights, and parks the engine."""

    _worker: LaunchedWorker

    async def _stay_asleep(self, goals: Collection[Goal] = ()) -> Desired | None:
        deeper = Goal.DROP_WEIGHTS, Goal.PARK
        while (order := await super()._stay_asleep(deeper)) and order.goal in deeper:
            await self._sleep_deeper(order)
        return order

    async def _sleep_deeper(self, order: Desired) -> None:
        worker, sleeper = self._worker, self._worker.sleeper
        parks, drops_weights = order.goal is Goal.PARK, depth.can_drop_weights(worker)
        step = "being parked" if parks else "freeing its weights' RAM"
        self._enter(Phase.SLEEPING_DEEPER, f"{step} ({order.reason})")
        try:
            async with asyncio.timeout(seconds := worker.timeouts.stall_seconds):
                # Freeing pinned RAM is a CUDA call, which would block once the engine is parked.
                if drops_weights:
                    await sleeper.drop_weights()
                if parks:
                    for hook in worker.hooks:
                        await hook.before_park(worker)
                    await sleeper.park()
        except (EngineFault, TimeoutError) as fault:
            why = str(fault) or f"it took over {seconds:g} s"
            raise EngineFault(f"it failed while {step}: {why}") from None
        if parks and not sleeper.is_parked:
            log.warning("%s can't be parked, because %s", worker.name, sleeper.why_not_park)
        self._enter(Phase.PARKED if sleeper.is_parked else Phase.ASLEEP, order.reason)

    async def _prepare_for_sleep(self) -> None:
        worker, sleeper = self._worker, self._worker.sleeper
        await sleeper.ask_driver()
        while True:
            await worker.until(lambda: depth.is_pinning(worker))
            idle_seconds = now() - worker.activity.last_used_at
            if not worker.activity.is_busy and idle_seconds >= PIN_AFTER_SECONDS:
                # An engine that does not answer is left to the health checks.
                with suppress(Unanswered):
                    await sleeper.pin_more()
                    continue
            await asyncio.sleep(PIN_AFTER_SECONDS)

    async def _wake(self, *, by_gateway: bool) -> None:
        if self._worker.sleeper.level == 1:
            await super()._wake(by_gateway=by_gateway)
            return
        async with self._loading():
            await super()._wake(by_gateway=by_gateway)
        for hook in self._worker.hooks:
            await hook.after_reading_weights(self._worker)

    def _loading(self) -> AbstractAsyncContextManager[None]:
        return background(*(hook.while_loading(self._worker) for hook in self._worker.hooks))
