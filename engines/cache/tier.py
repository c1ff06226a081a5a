"""One model's KV tiers while the gateway runs: checked first, then watched and repaired."""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import NamedTuple

from engines.cache import default_tier
from engines.cache.connector import Connector
from engines.cache.follower import StoreFollower
from engines.cache.manifest import UNSEEN_WEIGHTS, CacheIdentity
from engines.cache.spare_ram import SpareRam
from engines.errors import SetupError, StartError
from engines.lifecycle.footprint import footprint_of
from engines.lifecycle.launched import LaunchedWorker, WorkerHook, hook_of
from engines.lifecycle.phases import RUNNING, WITHOUT_PROCESS
from engines.lifecycle.worker import Worker
from engines.models.kv_layout import kv_bytes_per_token
from engines.tasks import background, first_of, now, until_set
from engines.vllm.client import ProbeResult
from engines.vllm.command import Launch

log = logging.getLogger(__name__)

WATCH_SECONDS = 2
# LMCache's server keeps running this long after the model's last worker has stopped, so that the KV
# in its RAM survives a worker's restart.
LINGER_SECONDS = 2
_POLL_SECONDS = 0.1
CPU_SECONDS_PER_TOKEN = 5e-3
# Requests bypass a RAM tier of no set size while the host can spare less than this for each GPU.
MIN_RAM_BYTES = 512 << 20


@dataclass
class Prices:
    """The time to load a token's KV from each tier, as a share of the time to recompute it.

    The defaults are guesses, which apply until the tiers have been measured.
    """

    ram: float = 0.25
    shared: float = 1.0


class Condition(IntEnum):
    """How well a model's tiers work, from best to worst."""

    WORKING = auto()
    IMPAIRED = auto()  # Something needs the operator's attention, but chunks still load.
    MISSING = auto()  # Requests still try the tiers, but may not find their chunks.
    UNPROVEN = auto()  # Requests bypass the tiers until a check has passed.
    UNUSABLE = auto()  # Requests bypass the tiers, and checking them would be pointless.


class Health(NamedTuple):
    condition: Condition
    # What to tell the operator. A tier that merely awaits its first check has no problem.
    problem: str | None = None


_WORKING = Health(Condition.WORKING)
# The verdict on tiers that have not been checked yet. The default RAM tier, and the tiers of a
# model that starts on demand, are first checked in the background so as not to delay the start.
UNCHECKED = Health(Condition.UNPROVEN)


class Tier(WorkerHook):
    """The RAM, disk and S3 tiers of one model. Only this class's methods write its state."""

    def __init__(
        self,
        identity: CacheIdentity,
        connector: Connector,
        spare: SpareRam,
        plain: Sequence[Launch] = (),
    ) -> None:
        """`plain` has the workers' launches as they would be without the tiers."""
        self._plain_commands = {launch.socket: launch.command for launch in plain}
        self.identity = identity
        self.connector = connector
        self.config, self.workers = connector.config, connector.workers
        self.stores = self.config.stores
        self.disk, self.s3 = self.stores.disk, self.stores.s3
        self.prices = Prices()
        # The prompt tokens served since `began_at`, by where their KV came from.
        self.tokens: dict[str, float] = {}
        self.began_at = time.time()
        # Each tier check measures the prefill speed. Until the first one, a CPU engine needs its
        # own guess, because the router's default assumes a GPU.
        self.prefill_seconds_per_token = CPU_SECONDS_PER_TOKEN if identity.device == "cpu" else None
        # The result of the latest check that the tiers give right answers.
        self.verdict = _WORKING
        self.checking = asyncio.Lock()
        # Why the cache server can't be started.
        self.gave_up: SetupError | None = None
        # The size of the workers' KV caches on their GPUs together, or 0 until an engine has
        # started.
        self.gpu_capacity_tokens = 0
        self.has_quantized_kv: bool | None = None  # None until an engine has started.
        self._spare = spare
        self._estimated_bytes_per_token: int | None = None
        # Whether the default RAM tier has crashed vLLM, so that the workers now start without it.
        self._is_off = False
        self._is_running = False
        self._worker_is_starting = asyncio.Event()
        self._follower = StoreFollower(identity, connector)

    @property
    def shared(self) -> str | None:
        """The name of the farthest tier beyond RAM, "s3" or "disk", or None if there is none."""
        if self.s3:
            return "s3"
        return "disk" if self.disk else None

    @property
    def names(self) -> list[str]:
        """The tiers that keep chunks, nearest first."""
        return ["ram", *self.stores.by_name]

    @property
    def bytes_per_token(self) -> int | None:
        """The size of a token's KV, as the engine reports it, or else as config.json implies."""
        return self.connector.ram_report.get("bytes_per_token") or self._estimated_bytes_per_token

    @property
    def health(self) -> Health:
        """The worst of the tiers' current faults, with the message of the likeliest root cause."""
        if not (findings := list(self._findings())):
            return _WORKING
        problem = next((one.problem for one in findings if one.problem), None)
        # The tiers of an on-demand model stop along with it, which is not a problem to report.
        is_stopped = all(w.starts_on_demand and w.phase not in RUNNING for w in self.workers)
        return Health(max(one.condition for one in findings), None if is_stopped else problem)

    @property
    def is_bypassed(self) -> bool:
        """Whether requests are told neither to load from the tiers nor to store in them."""
        return self.health.condition >= Condition.UNPROVEN

    @property
    def problem(self) -> str | None:
        return self.health.problem

    def _findings(self) -> Iterator[Health]:
        """Yield whatever is wrong, with a cause before its effects."""
        connector, stores = self.connector, self.stores
        for outage in stores.outages.values():
            yield Health(Condition.MISSING, outage)
        if self._is_off:
            yield Health(Condition.UNUSABLE, "vLLM failed with it, and now runs without it")
        limit_bytes = connector.ram_limit_bytes
        if self.config.is_elastic and limit_bytes < MIN_RAM_BYTES * connector.gpus_in_use:
            yield Health(Condition.UNUSABLE, "the host has no RAM to spare")
        if connector.problem:
            yield Health(Condition.UNUSABLE, connector.problem)
        if self.verdict is not _WORKING:
            yield self.verdict
        for problem in stores.problems.values():
            yield Health(Condition.IMPAIRED, problem)
        if self._follower.is_dropping_chunks:
            yield Health(Condition.UNUSABLE, "it is dropping its older chunks")
        # Writes that failed during an outage of S3 or the disk are explained by that outage, so
        # only later failures are reported here.
        if connector.writes_failed_since(stores.last_outage_at + WATCH_SECONDS):
            problem = "chunks can't be stored; see the engine's or the cache server's log"
            yield Health(Condition.MISSING, problem)

    async def record_check(self, failure: str | None, *, is_wrong: bool = False) -> None:
        """Record the result of a check of the tiers. `failure` is None if the check passed.

        After a wrong answer, requests bypass the tiers until a later check passes. That later check
        will test only new chunks, and can't show that the older ones are sound. So the wrong answer
        also invalidates every chunk that has been stored so far.
        """
        was_wrong = self.verdict.condition is Condition.UNPROVEN and self.verdict is not UNCHECKED
        if failure is None:
            self.verdict = _WORKING
        elif is_wrong or not was_wrong:
            self.verdict = Health(Condition.UNPROVEN if is_wrong else Condition.MISSING, failure)
        if is_wrong and not was_wrong:
            self.stores.retire_chunks()
            await self._follower.start_afresh()

    async def clear(self) -> dict[str, int]:
        """Remove the model's chunks from every tier. Return the bytes freed in each store."""
        try:
            return await self.stores.clear()
        finally:
            await self._follower.start_afresh()

    def record_tokens(self, by_source: Mapping[str, float]) -> None:
        for source, count in by_source.items():
            self.tokens[source] = self.tokens.get(source, 0) + count

    def record_timings(self, prefill_seconds_per_token: float, prices: Mapping[str, float]) -> None:
        self.prefill_seconds_per_token = prefill_seconds_per_token
        self.prices.ram = prices.get("ram", self.prices.ram)
        self.prices.shared = prices.get(self.shared or "", self.prices.shared)

    async def prepare(self) -> None:
        """Check that the disk and S3 tiers can be written and read, before any engine starts."""
        await self.stores.probe()
        is_unseen = await asyncio.to_thread(lambda: self.identity.has_unseen_weights)
        if self.shared and is_unseen and not self.config.options.force:
            log.warning(UNSEEN_WEIGHTS, self.identity.model)

    def attach(self, worker: LaunchedWorker) -> None:
        self.workers.append(worker)
        options = self.config.options
        is_checked_later = worker.sleep_policy.on_demand or options.is_default
        if options.verify and is_checked_later and not worker.is_spare:
            self.verdict = UNCHECKED

    def detach(self, worker: LaunchedWorker) -> None:
        self.connector.forget(worker)

    async def before_park(self, worker: LaunchedWorker) -> None:
        frozen_bytes = await self.connector.freeze_ram(worker)
        if footprint := footprint_of(worker):
            footprint.parked_tier_bytes = frozen_bytes

    def mends_start(self, worker: LaunchedWorker) -> bool:
        self._turn_off_if_blamed(worker)
        return self._is_off and worker.has_kv_connector

    async def before_start(self, worker: LaunchedWorker) -> None:
        if self._is_off:
            command = self._plain_commands[worker.launch.socket]
            worker.launch = replace(worker.launch, command=command)
            worker.has_kv_connector = False
        self._worker_is_starting.set()
        # LMCache's server starts and stops with an on-demand model. So the worker waits for the
        # server here, and its own start fails if the server can't start.
        while worker.starts_on_demand and (self.connector.problem or not self._is_running):
            if self.gave_up:
                raise StartError("Its cache server does not start.", f"read {self.config.log}.")
            await asyncio.sleep(_POLL_SECONDS)

    def after_exit(self, worker: LaunchedWorker) -> None:
        self._follower.forget(worker)
        if worker.status.is_down:
            self._turn_off_if_blamed(worker)

    def _turn_off_if_blamed(self, worker: LaunchedWorker) -> None:
        if self.config.options.is_default and default_tier.is_blamed_by(worker.output.tail):
            self._is_off = True

    def on_line(self, worker: LaunchedWorker, line: str) -> None:
        self.connector.note_line(line)

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        """Point the disk and S3 tiers at the chunks of this worker's weights and KV layout.

        This runs at every start, since the weights behind a model's name can change at any time.
        """
        layout = await asyncio.to_thread(
            self.identity.layout,
            worker.weights,
            report.stats.block_tokens,
            list(output),
            force=self.config.options.force or not self.shared,
        )
        await self._follower.admit(worker, layout)
        self.gpu_capacity_tokens = (report.stats.kv_tokens or 0) * len(self.workers)
        self.has_quantized_kv = await asyncio.to_thread(self.identity.has_quantized_kv)
        if files := await asyncio.to_thread(self.identity.files):
            dtypes = layout["dtype"], layout["kv_cache_dtype"]
            config = await asyncio.to_thread(lambda: files.config)
            self._estimated_bytes_per_token = kv_bytes_per_token(config, *dtypes)

    async def run(self) -> None:
        """Run and watch the tiers, except while all of their workers are stopped."""
        while True:
            while self._is_dormant():
                await until_set(self._worker_is_starting, LINGER_SECONDS)
            self._is_running = True
            try:
                await first_of(self._serve(), self._until_dormant())
            finally:
                self._is_running = False
                self.gave_up = None

    def _is_dormant(self) -> bool:
        return all(w.starts_on_demand and w.phase in WITHOUT_PROCESS for w in self.workers)

    async def _until_dormant(self) -> None:
        in_use_at = now()
        while now() - in_use_at < LINGER_SECONDS:
            await asyncio.sleep(LINGER_SECONDS / 4)
            if not self._is_dormant():
                in_use_at = now()

    async def _serve(self) -> None:
        trims = [self.stores.keep_trimming(name, self._uploaded) for name in self.stores.by_name]
        sharing = [self._spare.keep_sharing_with(self.connector)] if self.config.is_elastic else []
        async with background(self._watch(), *trims, *sharing):
            self.gave_up = await self.connector.run()
            await asyncio.Future()

    async def _watch(self) -> None:
        reported: str | None = None
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if not self._follower.layout:
                continue
            await self._follower.poll(2 * WATCH_SECONDS)
            if self.connector.is_starting and not self.stores.outages:
                continue
            problem = self.problem
            if problem and problem != reported:
                log.warning("The KV tier of %s is degraded: %s", self.identity.model, problem)
            elif reported and not problem:
                log.info("The KV tier of %s works again", self.identity.model)
            reported = problem

    def _uploaded(self, name: str) -> int:
        return int(self.connector.report.get(name, {}).get("uploaded_bytes", 0))


def tier_of(worker: Worker) -> Tier | None:
    """Return the KV tiers that a worker was launched with, or None if it has none."""
    return hook_of(worker, Tier)
