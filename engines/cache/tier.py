"""One model's KV tiers while the gateway runs: checked first, then watched and mended."""

import asyncio
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from engines.cache import manifest
from engines.cache.connector import Connector
from engines.cache.manifest import CacheIdentity, Layout, Store
from engines.cache.s3 import S3Store
from engines.errors import SetupError, StartError
from engines.models.hf_config import kv_bytes_per_token
from engines.tasks import background
from engines.vllm.client import ProbeResult
from engines.workers.launched import LaunchedWorker, WorkerHook

log = logging.getLogger(__name__)

WATCH_SECONDS = 2
TRIM_SECONDS = 5
FAILED_WRITE_SECONDS = 60  # how long one failed write keeps the tier degraded
_FAILED_WRITE = re.compile(r"Failed to upload|S3 PUT failed|Failed to write file")


@dataclass
class Prices:
    """What loading a token costs, as a share of recomputing it. Guesses until measured."""

    ram: float = 0.25
    shared: float = 1.0


class Tier(WorkerHook):
    def __init__(self, subject: CacheIdentity, connector: Connector) -> None:
        self.subject = subject
        self.connector = connector
        self.workers = connector.workers
        self.prices = Prices()
        self.bytes_per_token: int | None = None
        self.gave_up: SetupError | None = None
        self.failed_check: str | None = None
        self.checking = asyncio.Lock()
        options = connector.site.options
        self.folder = connector.site.folder
        self.bucket = S3Store(options.s3) if options.s3 else None
        self._stores: list[Store] = [store for store in (self.folder, self.bucket) if store]
        self._layout: Layout | None = None
        self._outages: dict[Store, str] = {}
        self._failed_write_at = -float("inf")

    @property
    def shared(self) -> str | None:
        """The farthest tier that the workers share."""
        return "s3" if self.bucket else "disk" if self.folder else None

    @property
    def problem(self) -> str | None:
        writes_fail = time.monotonic() - self._failed_write_at < FAILED_WRITE_SECONDS
        return (
            next(iter(self._outages.values()), None)
            or self.connector.problem
            or self.failed_check
            or ("LMCache fails to store chunks; see its log" if writes_fail else None)
        )

    async def prepare(self) -> None:
        """Whatever can be found wrong before an engine starts."""
        for store in self._stores:
            await store.probe()
            known = await manifest.compare(store, self.subject, self.subject.planned())
            forced = self.connector.site.options.force
            if not known and not forced and await store.holds(self.subject.chunk_prefix):
                raise SetupError(
                    f"{store.location} holds chunks of {self.subject.model} but no manifest, so "
                    "they may come from an engine with another dtype, layout or revision.",
                    "Use an empty one; or add --cache-force if they come from these very settings.",
                )
        if self.bucket and not await self.bucket.expires():
            log.warning(
                "%s shows no expiry rule, and LMCache never deletes: an 8B model adds about "
                "144 KiB a token. docs/cache.md has a rule.",
                self.bucket.location,
            )

    def before_start(self, worker: LaunchedWorker) -> None:
        self.connector.before_start(worker)

    def on_line(self, worker: LaunchedWorker, line: str) -> None:
        self.connector.on_line(worker, line)
        self.note_line(line)

    def note_line(self, line: str) -> None:
        if not self._outages and _FAILED_WRITE.search(line):
            self._failed_write_at = time.monotonic()

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        """At every start, since the weights behind a name can change between two."""
        layout = await asyncio.to_thread(
            self.subject.actual, report.stats.block_tokens, list(output)
        )
        try:
            if self._layout:
                manifest.require_same("The cache", self.subject, self._layout, layout)
            else:
                for store in self._stores:
                    await manifest.claim(store, self.subject, layout)
        except SetupError as error:
            raise StartError(error.cause, error.hint) from None
        self._layout = layout
        if files := self.subject.files:
            dtypes = layout["dtype"], layout["kv_cache_dtype"]
            self.bytes_per_token = kv_bytes_per_token(files.config, *dtypes)

    async def run(self) -> None:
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
            if self.bucket:
                down = self.bucket in self._outages
                await (self.connector.pause_s3() if down else self.connector.resume_s3())
            if (problem := self.problem) and problem != reported:
                log.warning("The KV tier of %s is degraded: %s", self.subject.model, problem)
            elif reported and not problem:
                log.info("The KV tier of %s works again", self.subject.model)
            reported = problem

    async def _check(self, store: Store, layout: Layout) -> None:
        """Claiming again tests the store, and puts back a manifest that an expiry rule took."""
        try:
            await manifest.claim(store, self.subject, layout)
        except SetupError as error:
            self._outages[store] = error.cause
            self._failed_write_at = -float("inf")
        else:
            self._outages.pop(store, None)

    async def _trim(self) -> None:
        while self.folder:
            try:
                await asyncio.to_thread(self.folder.trim)
            except SetupError:
                self._failed_write_at = time.monotonic()
            await asyncio.sleep(TRIM_SECONDS)
