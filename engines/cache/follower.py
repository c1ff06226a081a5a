"""Empties a model's RAM tier when its KV becomes invalid, and pauses disk and S3 meanwhile.

KV becomes invalid when an engine starts with other weights or another KV layout, when a check of
the tiers gets a wrong answer, and when any gateway clears the disk or S3 tier.
"""

import asyncio
import logging
import time
from contextlib import suppress
from enum import Enum, auto

from engines.cache import manifest
from engines.cache.connector import Connector
from engines.cache.manifest import CacheIdentity, Layout
from engines.errors import StartError
from engines.lifecycle.phases import AWAKE, RUNNING
from engines.lifecycle.worker import Worker
from engines.trust import UntrustedPath
from engines.vllm.client import EngineFault

log = logging.getLogger(__name__)


class _RamContent(Enum):
    CURRENT = auto()
    STALE = auto()  # RAM may hold invalid KV, such as that of earlier weights.
    CLEARED = auto()  # RAM has been told to drop all its KV, but is not yet reported empty.


class StoreFollower:
    def __init__(self, identity: CacheIdentity, connector: Connector) -> None:
        # The KV layout of the engine that started last.
        self.layout: Layout | None = None
        self._identity = identity
        self._connector = connector
        self._stores = connector.config.stores
        self._replicas: set[Worker] = set()
        self._ram = _RamContent.CURRENT
        self._s3_was_stalled = False
        self._following = asyncio.Lock()

    @property
    def is_dropping_chunks(self) -> bool:
        return self._ram is not _RamContent.CURRENT

    async def admit(self, worker: Worker, layout: Layout) -> None:
        """Switch the tiers to the KV layout of a replica that has just started.

        Raise StartError if the other replicas' KV, or the disk tier's folder, is unsafe for it.
        """
        # Layouts can clash only if one engine can load what another has stored. That takes a disk
        # or S3 tier, or RAM that the replicas share.
        mixes_engines = self._stores.by_name or self._connector.ram_is_shared
        async with self._following:
            if worker.is_outdated:
                return  # Another replica has loaded newer weights meanwhile.
            if mixes_engines and self.layout and self.layout != layout:
                self._require_new_weights(self.layout, layout)
                log.info("%s has changed, so its KV tiers start afresh", self._identity.model)
                self._ram = _RamContent.STALE
            self.layout = layout
            self._replicas.add(worker)
            try:
                await self._follow_stores(is_urgent=True)
            except UntrustedPath as error:
                raise StartError(error.cause, error.hint) from None

    def forget(self, worker: Worker) -> None:
        self._replicas.discard(worker)

    async def poll(self, recent_seconds: float) -> None:
        """Reread the manifests on disk and in S3, to notice if their chunks have become invalid.

        S3 is asked only now and then, but at once if the plugin has just had trouble with it.
        """
        async with self._following:
            connector, was_stalled = self._connector, self._s3_was_stalled
            self._s3_was_stalled = bool(connector.report.get("s3", {}).get("stalled"))
            has_stalled = self._s3_was_stalled and not was_stalled
            has_failed_write = connector.writes_failed_since(time.monotonic() - recent_seconds)
            await self._follow_stores(is_urgent=has_stalled or has_failed_write)

    async def start_afresh(self) -> None:
        async with self._following:
            self._ram = _RamContent.STALE
            await self._follow_stores(is_urgent=True)

    async def _follow_stores(self, *, is_urgent: bool) -> None:
        """Reread the stores' manifests. If one has changed, pause disk and S3 until RAM is empty.

        Otherwise the invalid chunks in RAM would be uploaded as valid ones under the new manifest.
        """
        if self.is_dropping_chunks:
            await self._stores.close()
        if self.layout and await self._stores.check(self.layout, is_urgent=is_urgent):
            self._ram = _RamContent.STALE
            await self._stores.close()
        # A replica that still has the old weights adds their KV to RAM until its last request has
        # ended, so emptying RAM before then would be of no use.
        workers = self._connector.workers
        is_draining = any(worker.is_outdated and worker.phase in AWAKE for worker in workers)
        if self.is_dropping_chunks and not is_draining:
            await self._empty_ram()
        if not self.is_dropping_chunks:
            await self._stores.open()

    async def _empty_ram(self) -> None:
        """Clear RAM until it reports that it is empty, since a chunk in use survives a clearing."""
        if self._ram is _RamContent.CLEARED and not self._connector.ram_report.get("used_bytes"):
            self._ram = _RamContent.CURRENT
            return
        workers = self._connector.workers
        holders = [worker for worker in workers if worker.phase in RUNNING]
        with suppress(EngineFault):
            for worker in workers[:1] if self._connector.ram_is_shared else holders:
                await self._connector.clear_ram(worker)
            self._ram = _RamContent.CLEARED

    def _require_new_weights(self, before: Layout, layout: Layout) -> None:
        """Refuse a replica that has the same weights as the running ones, but another KV layout."""
        if self._replicas and before["weights"] == layout["weights"]:
            raise StartError(
                f"It would misread the KV of {self._identity.model}'s other replicas: "
                f"{'; '.join(manifest.differences(before, layout))}.",
                "give all replicas the same kind of GPU, or set no_cache.",
            )
