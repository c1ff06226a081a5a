"""Keeps the keys made through /keys the same in gateways that share a data folder or a Redis."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

from engines.supervisor import Supervisor
from gateway.access.key_store import KeyStore, SharedKeys
from gateway.config.key_entries import KeyEntry
from gateway.config.live import LiveSettings
from gateway.database import DiskSyncer, DiskThread, StorageError
from gateway.redis_client import RedisClient
from gateway.syncer import Syncer

POLL_SECONDS = 0.2
# The gateway's start, and each change of a key, wait at most this long for Redis.
REDIS_SECONDS = 2.0
COMMIT_SECONDS = 30


class KeySync:
    def __init__(self, settings: LiveSettings, redis: RedisClient | None) -> None:
        # This has the newest revision of each key's entry, by the entry's id.
        self.entries: dict[str, KeyEntry] = {}
        self._settings = settings
        self._store = KeyStore(settings.current.data_folder)
        self._disk = DiskThread("keys")
        self._redis = redis
        self._shared: dict[str, SharedKeys] = {}
        # Each `api_key` has a hash in Redis. These are the ones whose hash has all of `entries`.
        self._published: set[str] = set()
        self._unsaved: list[KeyEntry] = []
        self._last_change_read = 0
        self._with_disk = DiskSyncer(
            self._sync_disk, POLL_SECONDS, "The stored keys may be out of date."
        )
        self._with_redis = Syncer(self._sync_redis, POLL_SECONDS, REDIS_SECONDS)

    @property
    def problem(self) -> str | None:
        return self._with_disk.problem

    @asynccontextmanager
    async def running(self, supervisor: Supervisor) -> AsyncIterator[None]:
        """Load the stored keys before the block, and keep them up to date during it."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._with_disk.running("stored keys", supervisor))
            if self._redis:
                await stack.enter_async_context(self._with_redis.running("Redis keys", supervisor))
            yield

    async def catch_up(self) -> None:
        await self._with_disk.sync_briefly()
        if self._redis:
            await self._with_redis.sync_briefly()

    async def commit(self, entries: list[KeyEntry]) -> None:
        """Store the entries and put them in force, or raise StorageError."""
        try:
            async with asyncio.timeout(COMMIT_SECONDS):
                await self._disk.run(self._store.save, entries)
        except TimeoutError:
            cause = "The data folder does not answer. The change is made if it recovers."
            raise StorageError(cause) from None
        self._merge(entries)
        await self.catch_up()

    async def until_noticed(self) -> None:
        """Wait for as long as the other gateways need to see what has been committed."""
        await asyncio.sleep(2 * POLL_SECONDS)

    def _merge(self, entries: Iterable[KeyEntry]) -> list[KeyEntry]:
        """Put in force the entries that are newer than this gateway's, and return them."""
        news = []
        for entry in entries:
            if entry.replaces(self.entries.get(entry.id)):
                self.entries[entry.id] = entry
                news.append(entry)
        if news:
            self._published.clear()
            self._settings.use_key_entries(self.entries)
        return news

    async def _sync_disk(self) -> None:
        changes = await self._disk.run(self._store.changes, self._last_change_read)
        changed, self._last_change_read = changes
        self._merge(changed)
        if saving := list(self._unsaved):
            await self._disk.run(self._store.save, saving)
            del self._unsaved[: len(saving)]

    async def _sync_redis(self) -> None:
        assert self._redis
        secrets = [key.get_secret_value() for key in self._settings.current.api_key]
        # The secrets sign the entries in Redis, so a gateway without `api_key` shares none.
        for secret in secrets:
            if secret not in self._shared:
                self._shared[secret] = SharedKeys(self._redis, secret)
            found = await (shared := self._shared[secret]).fetch()
            self._unsaved += self._merge(found or ())
            if found is not None or secret not in self._published:
                self._published.add(secret)
                if not await shared.publish(self.entries):
                    self._published.discard(secret)
