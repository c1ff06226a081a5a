"""Probes one engine over HTTP, to find out when it is fit for requests and when it has failed.

/health stays 200 when vLLM's engine core freezes, and a busy engine can miss a probe. So an engine
is judged by its progress, and only while it has requests to answer. A slow reader or a client that
left also looks like no progress, so a silent engine is first asked for one token. An answer to
that test request counts as progress.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NoReturn

from engines.backoff import Backoff
from engines.lifecycle.activity import Activity
from engines.tasks import now, until_set
from engines.vllm.client import EngineClient, EngineFault, ProbeResult, Unanswered

HEALTHY_INTERVAL_SECONDS = 1.0
# While an engine is not up, the pause between probes doubles from the first value to the second.
UNHEALTHY_INTERVAL_SECONDS = (0.02, 0.25)
# An engine with requests is sent a test request once it has computed nothing for this share of the
# stall timeout.
TEST_AFTER = 1 / 8
# After this share of the stall timeout, new requests go to other workers if they can.
SUSPECT_AFTER = 1 / 4
MAX_START_TIMES = 256
# If an address reports an earlier process start time again, several engines must be behind it. It
# then counts as a load balancer for this long.
LOAD_BALANCER_SECONDS = 60


class Hung(EngineFault):
    """The engine takes requests, but computes nothing."""


class StartTimes:
    """The process start times that one address has reported in its metrics.

    Behind a load balancer, each probe may reach another engine. So only a start time that was never
    seen before means a new process.
    """

    def __init__(self) -> None:
        self.new_processes = 0
        self._seen: deque[float] = deque(maxlen=MAX_START_TIMES)
        self._latest: float | None = None
        self._alternated_at = -math.inf

    @property
    def are_alternating(self) -> bool:
        return now() - self._alternated_at < LOAD_BALANCER_SECONDS

    def note(self, started: float | None) -> bool:
        """Remember a start time, and return whether it shows that the engine was restarted."""
        if started is None or started == self._latest:
            return False
        self._latest = started
        if started in self._seen:
            self._alternated_at = now()
            return False
        self._seen.append(started)
        self.new_processes += len(self._seen) > 1
        return len(self._seen) > 1


class Watchdog:
    def __init__(self) -> None:
        self._progress: Hashable = None
        self._silent_since: float | None = None

    def observe(self, now: float, progress: Hashable, *, busy: bool, client_left: bool) -> float:
        """Return for how many seconds the engine has had work to do, and has computed nothing.

        `progress` is any value that changes whenever the engine computes. If a client left without
        its answer, the engine counts as busy until it computes again. Otherwise clients that keep
        timing out would hide a hang.
        """
        if progress != self._progress:
            self._progress, self._silent_since, client_left = progress, None, False
        if self._silent_since is None and (busy or client_left):
            self._silent_since = now
        return 0.0 if self._silent_since is None else now - self._silent_since


class HealthMonitor:
    def __init__(
        self, client: EngineClient, activity: Activity, stall_seconds: Callable[[], float]
    ) -> None:
        """The stall timeout is a function, because reloading the settings can change it."""
        self.is_suspect = False
        self.stalled_seconds = 0.0
        self._client = client
        self._activity = activity
        self._stall_seconds = stall_seconds
        self._probe_wanted = asyncio.Event()

    @property
    def _interval_seconds(self) -> float:
        return min(HEALTHY_INTERVAL_SECONDS, self._stall_seconds() * TEST_AFTER)

    def check_soon(self) -> None:
        self._probe_wanted.set()

    async def until_healthy(
        self, on_fault: Callable[[EngineFault], object] = bool, *, after_hang: bool = False
    ) -> ProbeResult:
        """Probe until the engine answers. After a hang, it must also compute a token."""
        intervals = Backoff(*UNHEALTHY_INTERVAL_SECONDS)
        while True:
            try:
                probe = await self._client.probe()
                if after_hang and not await self._client.is_sleeping():
                    async with asyncio.timeout(self._stall_seconds()):
                        await self._client.compute_one_token(probe.models[0]["id"])
                return probe
            except EngineFault as fault:
                on_fault(fault)
            except TimeoutError:
                continue
            if await until_set(self._probe_wanted, intervals.next_seconds()):
                intervals.reset()

    async def watch_asleep(self, on_probe: Callable[[ProbeResult], None]) -> NoReturn:
        """Raise EngineFault when a sleeping engine is gone or frozen. It gets no test request."""
        missed_at = math.inf
        while now() - missed_at < self._stall_seconds():
            await until_set(self._probe_wanted, self._interval_seconds)
            missed_at = min(missed_at, now())
            with suppress(Unanswered):
                on_probe(await self._client.probe())
                missed_at = math.inf
        raise EngineFault(f"it did not answer for {self._stall_seconds():g} s while asleep")

    async def until_stalled(self) -> NoReturn:
        """Raise Hung once the engine has computed nothing for a whole stall timeout."""
        tokens_before = None
        while True:
            tokens = 0.0
            with suppress(Unanswered):
                tokens = (await self._client.stats()).tokens_done or 0
            if tokens == tokens_before:
                raise Hung(f"it hung for {self._stall_seconds():g} s")
            tokens_before = tokens
            await asyncio.sleep(self._stall_seconds())

    async def watch(self, probe: ProbeResult, on_probe: Callable[[ProbeResult], None]) -> NoReturn:
        """Raise EngineFault when an awake engine is no longer fit for requests."""
        activity, watchdog = self._activity, Watchdog()
        test: asyncio.Task[bool] | None = None
        tests_passed = missed_probes = 0
        abandoned_before = activity.abandoned_requests
        try:
            while True:
                await until_set(self._probe_wanted, self._interval_seconds)
                missed_probes += 1
                with suppress(Unanswered):
                    probe, missed_probes = await self._client.probe(), 0
                    on_probe(probe)
                if test and test.done():
                    tests_passed, test = tests_passed + test.result(), None
                # vLLM's API server can open streams while its core is frozen. So its token counters
                # show progress more reliably than the output that the gateway has received.
                has_counters = not missed_probes and probe.stats.tokens_done is not None
                counters = probe.stats.tokens_done, probe.stats.kv_usage
                self.stalled_seconds = watchdog.observe(
                    now(),
                    (tests_passed, counters if has_counters else activity.outputs),
                    busy=activity.is_busy or missed_probes > 0,
                    client_left=activity.abandoned_requests != abandoned_before,
                )
                abandoned_before = activity.abandoned_requests
                stalled_share = self.stalled_seconds / self._stall_seconds()
                self.is_suspect = stalled_share >= SUSPECT_AFTER or missed_probes > 1
                if stalled_share >= 1:
                    raise Hung(f"it hung: nothing computed for {self._stall_seconds():g} s")
                if stalled_share >= TEST_AFTER and not test:
                    test = asyncio.create_task(self._passes_test(probe))
        finally:
            self.is_suspect, self.stalled_seconds = False, 0.0
            if test:
                test.cancel()

    async def _passes_test(self, probe: ProbeResult) -> bool:
        """Ask a silent engine for one token, and return whether it turns out to be working."""
        outputs_before = self._activity.outputs
        try:
            if await self._client.compute_one_token(probe.models[0]["id"]):
                return True
        except EngineFault:
            return False
        # This model takes no test request, as with Whisper. So the engine fails the test only if it
        # has requests in flight, exports token counters, and sends no output for a while.
        await asyncio.sleep(self._interval_seconds)
        if probe.stats.tokens_done is None or not self._activity.in_flight:
            return True
        return self._activity.outputs != outputs_before
