"""Watches one engine over HTTP: until it is fit for requests, and then until it is not."""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NoReturn

from engines.tasks import now, until_set
from engines.vllm.client import EngineClient, EngineFault, ProbeResult, Unanswered
from engines.workers.watchdog import Activity, Verdict, Watchdog

HEALTHY_INTERVAL = 1.0
UNHEALTHY_INTERVAL = 0.25


class Hung(EngineFault):
    """It takes requests and computes nothing."""


class HealthMonitor:
    def __init__(self, client: EngineClient, activity: Activity, stall_seconds: float) -> None:
        self.suspect = False
        self._client = client
        self._activity = activity
        self.stall_seconds = stall_seconds
        self._prompted = asyncio.Event()

    @property
    def _interval(self) -> float:
        return min(HEALTHY_INTERVAL, self.stall_seconds / 8)

    def check_soon(self) -> None:
        self._prompted.set()

    async def until_healthy(
        self, on_fault: Callable[[EngineFault], None], *, after_hang: bool = False
    ) -> ProbeResult:
        while True:
            try:
                report = await self._client.probe()
                if after_hang and not await self._client.is_sleeping():
                    async with asyncio.timeout(self.stall_seconds):
                        await self._client.compute_something(report.models[0]["id"])
                return report
            except EngineFault as fault:
                on_fault(fault)
            except TimeoutError:
                continue
            await asyncio.sleep(UNHEALTHY_INTERVAL)

    async def watch_asleep(self, on_report: Callable[[ProbeResult], None]) -> NoReturn:
        """Raises when it is gone. A sleeping engine owes no progress, and must not be tested."""
        while True:
            await until_set(self._prompted, self._interval)
            with suppress(Unanswered):
                on_report(await self._client.probe())

    async def until_stalled(self) -> NoReturn:
        """Raises once a whole stall timeout has passed with nothing computed."""
        before = None
        while True:
            try:
                done = (await self._client.stats()).tokens_done or 0
            except Unanswered:
                done = 0
            if done == before:
                raise Hung(f"it hung for {self.stall_seconds:g} s")
            before = done
            await asyncio.sleep(self.stall_seconds)

    async def watch(
        self, report: ProbeResult, on_report: Callable[[ProbeResult], None]
    ) -> NoReturn:
        """Raises when it is no longer fit for requests."""
        activity, watchdog = self._activity, Watchdog(self.stall_seconds)
        test: asyncio.Task[bool] | None = None
        tests_passed = misses = 0
        abandoned = activity.abandoned
        try:
            while True:
                await until_set(self._prompted, self._interval)
                try:
                    report, misses = await self._client.probe(), 0
                    on_report(report)
                except Unanswered:
                    misses += 1
                if test and test.done():
                    tests_passed, test = tests_passed + test.result(), None
                watchdog.stall_seconds = self.stall_seconds  # a reload may change it
                verdict = watchdog.observe(
                    now(),
                    (tests_passed, self._progress(report, fresh=not misses)),
                    busy=bool(activity.in_flight or misses),
                    left_owing=activity.abandoned != abandoned,
                )
                abandoned = activity.abandoned
                self.suspect = verdict is Verdict.SUSPECT or misses > 1
                if verdict is Verdict.HUNG:
                    raise Hung(f"it hung: nothing computed for {self.stall_seconds:g} s")
                if verdict is not Verdict.FINE and not test:
                    test = asyncio.create_task(self._test(report))
        finally:
            self.suspect = False
            if test:
                test.cancel()

    def _progress(self, report: ProbeResult, *, fresh: bool) -> Hashable:
        # The engine's own counters come first: a frozen core's API server can still open streams.
        stats = report.stats
        if fresh and stats.tokens_done is not None:
            return stats.tokens_done, stats.kv_usage
        return self._activity.output

    async def _test(self, report: ProbeResult) -> bool:
        """Whether the engine has cleared itself."""
        model, counts = report.models[0]["id"], report.stats.tokens_done is not None
        output = self._activity.output
        try:
            if await self._client.compute_something(model):
                return True
        except EngineFault:
            return False
        # It can't be tested, so its counters decide; without them, it gets the benefit of doubt.
        await asyncio.sleep(self._interval)
        return not (counts and self._activity.in_flight) or self._activity.output != output
