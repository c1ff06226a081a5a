"""One model's KV tiers while the gateway runs: checked first, then watched and repaired."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from engines.cache import manifest
from engines.cache.connector import Connector
from engines.cache.manifest import CacheIdentity, Layout, Store
from engines.cache.s3 import S3Store
from engines.errors import SetupError, StartError
from engines.models.kv_layout import kv_bytes_per_token
from engines.tasks import background, first_of, now, until_set
from engines.vllm.client import ProbeResult
from engines.workers.launched import LaunchedWorker, WorkerHook, hook_of
from engines.workers.phases import RUNNING, WITHOUT_PROCESS
from engines.workers.worker import Worker

log = logging.getLogger(__name__)

WATCH_SECONDS = 2
TRIM_SECONDS = 5
# The cache server outlives its model's last process by this long, so that a restart keeps its RAM.
LINGER_SECONDS = 2
_POLL_SECONDS = 0.1
CPU_SECONDS_PER_TOKEN = 5e-3


@dataclass
class Prices:
    """The time to load a token's KV from each tier, as a share of the time to recompute it.

    The defaults are guesses, which apply until the tiers have been measured.
    """

    ram: float = 0.25
    shared: float = 1.0


class Tier(WorkerHook):
    """The RAM, disk and S3 tiers of one model. Only this class's methods write its state."""

    def __init__(self, identity: CacheIdentity, connector: Connector) -> None:
        self.identity = identity
        self.connector = connector
        self.workers = connector.workers
        self.prices = Prices()
        self.bytes_per_token: int | None = None
        # Each tier check measures the prefill speed. Until the first one, a CPU engine needs its
        # own guess, because the router's default assumes a GPU.
        self.prefill_seconds_per_token = CPU_SECONDS_PER_TOKEN if identity.device == "cpu" else None
        self.gave_up: SetupError | None = None
        self.failed_check: str | None = None
        # A model that starts on demand has no check at start-up, and is checked once it runs.
        self.awaits_first_check = False
        self._answers_wrongly = False
        self._is_running = False
        self._worker_is_starting = asyncio.Event()
        self.checking = asyncio.Lock()
        self.config = connector.config
        options = self.config.options
        self.disk = self.config.disk
        self.s3 = S3Store(options.s3) if options.s3 else None
        self._stores: list[Store] = [store for store in (self.disk, self.s3) if store]
        self._layout: Layout | None = None
        self._outages: dict[Store, str] = {}
        self._last_outage_at = -math.inf
        self._trim_problem: str | None = None

    @property
    def shared(self) -> str | None:
        """Return "s3" if S3 is configured, or else "disk", or None if there is only a RAM tier."""
        if self.s3:
            return "s3"
        return "disk" if self.disk else None

    @property
    def names(self) -> list[str]:
        """The tiers that keep chunks, nearest first."""
        present = {"ram": self.config.options.keeps_ram, "disk": self.disk, "s3": self.s3}
        return [name for name in present if present[name]]

    @property
    def is_bypassed(self) -> bool:
        """Whether requests are told neither to load from the tiers nor to store in them."""
        return self._answers_wrongly or self.awaits_first_check or self.connector.is_down

    @property
    def problem(self) -> str | None:
        """The reason why the KV tiers are degraded, or None if they work."""
        # A tier that stops and starts with its model is not degraded meanwhile.
        if all(w.starts_on_demand and w.phase not in RUNNING for w in self.workers):
            return None
        # Count only the writes that failed after the latest outage of S3 or the disk had ended.
        writes_fail = self.connector.writes_failed_since(self._last_outage_at + WATCH_SECONDS)
        return (
            next(iter(self._outages.values()), None)
            or self.connector.problem
            or self.failed_check
            or self._trim_problem
            or ("LMCache fails to store chunks; see its log" if writes_fail else None)
        )

    def record_check(self, failure: str | None, *, is_wrong: bool = False) -> None:
        """Keep the verdict of the latest check. None means that it passed.

        After a wrong answer the tiers are bypassed, until a later check passes.
        """
        self.awaits_first_check = False
        if is_wrong or failure is None or not self._answers_wrongly:
            self.failed_check = failure
            self._answers_wrongly = is_wrong

    def record_prefill(self, tokens: int, seconds: float) -> None:
        self.prefill_seconds_per_token = seconds / tokens

    def record_price(self, tier_name: str, price: float) -> None:
        if tier_name == "ram":
            self.prices.ram = price
        else:
            self.prices.shared = price

    async def prepare(self) -> None:
        """Probe the stores and compare their manifests, before any engine starts."""
        planned = await asyncio.to_thread(self.identity.planned)
        for store in self._stores:
            await store.probe()
            known = await manifest.compare(store, self.identity, planned)
            forced = self.config.options.force
            if not known and not forced and await store.holds(self.identity.chunk_prefix):
                raise SetupError(
                    f"{store.location} holds chunks of {self.identity.model} but no manifest, so "
                    "they may come from an engine with another dtype, layout or revision.",
                    "Use an empty one; or add --cache-force if they come from these very settings.",
                )
        if self.s3 and await manifest.has_in_process_chunks(self.s3, self.identity):
            log.warning(
                "%s also holds chunks of %s from in-process LMCache, which this engine can't read. "
                "docs/cache.md says how to go on using them, or to move on.",
                self.s3.location,
                self.identity.model,
            )
        if self.s3 and not await self.s3.expires():
            log.warning(
                "%s shows no expiry rule, and LMCache never deletes: an 8B model adds about "
                "144 KiB a token. docs/cache.md has a rule.",
                self.s3.location,
            )

    def attach(self, worker: LaunchedWorker) -> None:
        self.workers.append(worker)
        self.awaits_first_check = worker.sleep_policy.on_demand and self.config.options.verify

    async def before_start(self, worker: LaunchedWorker) -> None:
        await self.connector.before_start(worker)
        self._worker_is_starting.set()
        # Nothing else watches a cache server that starts on demand, so its failure is this start's.
        while worker.starts_on_demand and (self.connector.is_down or not self._is_running):
            if self.gave_up:
                raise StartError("Its cache server does not start.", f"read {self.config.log}.")
            await asyncio.sleep(_POLL_SECONDS)

    def restart_reason(self, worker: LaunchedWorker) -> str | None:
        return self.connector.restart_reason(worker)

    def on_line(self, worker: LaunchedWorker, line: str) -> None:
        self.connector.on_line(worker, line)

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        """Compare a worker's KV layout with the stores' manifests.

        This runs at every start, since the weights behind a model's name can change at any time.
        """
        layout = await asyncio.to_thread(
            self.identity.actual, report.stats.block_tokens, list(output)
        )
        try:
            if self._layout:
                manifest.require_same("The cache", self.identity, self._layout, layout)
            else:
                for store in self._stores:
                    await manifest.claim(store, self.identity, layout)
        except SetupError as error:
            raise StartError(error.cause, error.hint) from None
        self._layout = layout
        if files := await asyncio.to_thread(self.identity.files):
            dtypes = layout["dtype"], layout["kv_cache_dtype"]
            self.bytes_per_token = kv_bytes_per_token(files.config, *dtypes)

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
        async with background(self._watch(), self._trim()):
            self.gave_up = await self.connector.run()
            await asyncio.Future()

    async def _watch(self) -> None:
        reported: str | None = None
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if not self._layout:
                continue
            for store in self._stores:
                await self._check(store, self._layout)
            if self.s3:
                if self.s3 in self._outages:
                    await self.connector.pause_s3()
                else:
                    await self.connector.resume_s3()
            if self.connector.is_starting and not self._outages:
                continue
            problem = self.problem
            if problem and problem != reported:
                log.warning("The KV tier of %s is degraded: %s", self.identity.model, problem)
            elif reported and not problem:
                log.info("The KV tier of %s works again", self.identity.model)
            reported = problem

    async def _check(self, store: Store, layout: Layout) -> None:
        """Test a bucket or folder by writing its manifest if missing, and reading it back."""
        try:
            await manifest.claim(store, self.identity, layout)
        except SetupError as error:
            self._outages[store] = error.cause
            self._last_outage_at = time.monotonic()
        else:
            self._outages.pop(store, None)

    async def _trim(self) -> None:
        while self.disk:
            try:
                await self.disk.trim()
            except SetupError as error:
                self._trim_problem = error.cause
            else:
                self._trim_problem = None
            await asyncio.sleep(TRIM_SECONDS)


def tier_of(worker: Worker) -> Tier | None:
    """Return the KV tiers that a worker was launched with, or None if it has none."""
    return hook_of(worker, Tier)
