"""Counts finished requests in memory, and keeps the counts in step with the disk and with Redis.

No request waits for either. What can't be saved stays in memory, and is tried again.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

from engines.supervisor import Supervisor
from gateway.config.keys import account_of
from gateway.database import DISK_SECONDS, DiskSyncer, DiskThread, StorageError
from gateway.redis_client import RedisClient
from gateway.syncer import Syncer
from gateway.usage import shared_tallies
from gateway.usage.record import RequestRecord
from gateway.usage.store import (
    DAY_SECONDS,
    Query,
    RedisPosition,
    Tally,
    TallyId,
    UsageStore,
    first_of_month,
    today,
)

log = logging.getLogger(__name__)

SAVE_SECONDS = 1.0
SHARE_SECONDS = 0.5
# The gateway's start, its stop and a usage report each wait at most this long for Redis.
REDIS_SECONDS = 1.0
PAGE_TALLIES = 500
# While the disk fails, no more of other gateways' tallies are fetched once this many are unsaved.
MAX_UNSAVED_TALLIES = 100_000
# The system clock may be set back across midnight, so the last few days are remembered.
_REMEMBERED_DAYS = 4

T = TypeVar("T")


class Day:
    """What this process knows of one day's usage."""

    def __init__(self, number: int) -> None:
        self.number = number
        # This id marks the tallies of this process. Each Day gets a new one: if the clock returns
        # to a forgotten day, counts restart at 0, and under the old id they would look outdated.
        self.origin = secrets.token_hex(8)
        self.ends_at = (number + 1) * DAY_SECONDS
        self.next_month = first_of_month(first_of_month(number) + 31)
        self.last_change_read = 0
        # These people have used each key on this day, which `max_users` limits.
        self.users: defaultdict[str, set[str]] = defaultdict(set)
        # Each key and person has used this many tokens this month, before this day.
        self.earlier_in_month: Counter[str] = Counter()
        self._newest_copies: dict[TallyId, Tally] = {}
        # This has the day's tokens for each key or person, split by each gateway's `origin`.
        self._tokens: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def tokens_by_origin(self, account: str) -> Counter[str]:
        return Counter(self._tokens.get(account))

    def add(self, key: str, model: str, record: RequestRecord) -> Tally:
        """Count one of this process's requests, and return its tally."""
        identity = self.number, self.origin, key, model, record.user or ""
        if not (tally := self._newest_copies.get(identity)):
            tally = self._newest_copies[identity] = Tally(*identity[:4], user=identity[4])
        input_tokens, output_tokens = record.prompt_tokens or 0, record.output_tokens or 0
        tally.requests += 1
        tally.input_tokens += input_tokens
        tally.cached_tokens += record.cached_tokens or 0
        tally.output_tokens += output_tokens
        tally.last_used = time.time()
        self._count(tally, input_tokens + output_tokens)
        return tally

    def merge(self, tallies: list[Tally]) -> None:
        for tally in tallies:
            known = self._newest_copies.get(tally.identity)
            if tally.day == self.number and (not known or known.requests < tally.requests):
                self._newest_copies[tally.identity] = tally
                before = known.input_tokens + known.output_tokens if known else 0
                self._count(tally, tally.input_tokens + tally.output_tokens - before)

    def merge_earlier(self, totals: list[tuple[str, str, int]]) -> None:
        stored: Counter[str] = Counter()
        for key, user, tokens in totals:
            stored[key] += tokens
            if user:
                stored[account_of(key, user)] += tokens
        # Memory may hold tokens that are not on disk yet, so `|=` keeps the larger count.
        self.earlier_in_month |= stored

    def follow(self, before: "Day") -> None:
        """Take over the month's counts at midnight, so that budgets need not wait for the disk."""
        if before.number < self.number < before.next_month:
            tokens = Counter({account: each.total() for account, each in before._tokens.items()})
            self.earlier_in_month |= before.earlier_in_month + tokens

    def _count(self, tally: Tally, tokens: int) -> None:
        self._tokens[tally.key][tally.origin] += tokens
        if tally.user:
            self._tokens[account_of(tally.key, tally.user)][tally.origin] += tokens
            self.users[tally.key].add(tally.user)


class Ledger:
    def __init__(self, data_folder: Path, redis: RedisClient | None = None) -> None:
        self.store = UsageStore(data_folder)
        self._redis = redis
        self._days: dict[int, Day] = {}
        self._own_origins: set[str] = set()
        self._unsaved: dict[TallyId, Tally] = {}
        self._position = RedisPosition()
        self._unsaved_position: RedisPosition | None = None
        self._saver = DiskSyncer(
            self._save, SAVE_SECONDS, "Usage is not being saved, and is kept in memory meanwhile."
        )
        self._sharer = Syncer(self._share, SHARE_SECONDS, REDIS_SECONDS)
        self._disk = DiskThread("usage")
        # Reports have a thread to themselves, so that they never hold up a save.
        self._report_thread = DiskThread("usage report")

    @property
    def problem(self) -> str | None:
        return self._saver.problem

    @asynccontextmanager
    async def running(self, supervisor: Supervisor) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.callback(self._report_loss)
            await stack.enter_async_context(self._saver.running("usage ledger", supervisor))
            if self._redis:
                await stack.enter_async_context(self._sharer.running("Redis usage", supervisor))
            yield

    def add(self, record: RequestRecord) -> None:
        """Count a request that has ended, if a model has worked on it."""
        was_served = record.first_token is not None or record.prompt_tokens is not None
        if not (was_served and record.key and record.model):
            return
        tally = self.today().add(record.key, record.model, record)
        self._unsaved[tally.identity] = tally

    def today(self) -> Day:
        """Return the day that the clock shows now, whichever way it has moved."""
        number = today()
        if number not in self._days:
            if len(self._days) == _REMEMBERED_DAYS:
                del self._days[next(iter(self._days))]
            day = self._days[number] = Day(number)
            self._own_origins.add(day.origin)
            for other in self._days.values():
                day.follow(other)
        return self._days[number]

    def tokens_today(self, account: str) -> int:
        """Return the input and output tokens of this day, on all gateways that are known."""
        return self.today().tokens_by_origin(account).total()

    async def report(self, query: Query) -> list[dict[str, Any]]:
        if self._redis:
            await self._sharer.sync_briefly()
        await self._saver.sync_briefly()
        return await self._report_thread.run(self.store.report, query)

    def _own_unsaved(self) -> list[Tally]:
        return [tally for tally in self._unsaved.values() if tally.origin in self._own_origins]

    def _report_loss(self) -> None:
        if self._own_unsaved():
            cause = self._saver.failure or "The disk is too slow."
            log.error("Some usage could not be saved. %s", cause)

    async def _save(self) -> None:
        """Read what other processes have counted today, and write what is unsaved."""
        day = self.today()
        changed, earlier, day.last_change_read = await self._disk.run(
            self.store.changes_of_day, day.number, day.last_change_read
        )
        day.merge(changed)
        if earlier:
            day.merge_earlier(earlier)
        # Requests go on adding to the tallies while the thread writes these copies.
        tallies, position = list(map(copy, self._unsaved.values())), self._unsaved_position
        if tallies or position:
            await self._disk.run(self.store.save, tallies, position)
        for tally in tallies:
            if self._unsaved[tally.identity].requests == tally.requests:
                del self._unsaved[tally.identity]
        if self._unsaved_position == position:
            self._unsaved_position = None

    async def _share(self) -> None:
        while self._redis and not self._redis.problem and await self._share_page(self._redis):
            pass

    async def _share_page(self, redis: RedisClient) -> bool:
        """Send one page of tallies, and fetch one. Return whether there is more to do at once."""
        # The unsaved tallies are taken first, so that one which is saved meanwhile is not missed.
        unsaved, before = self._own_unsaved()[-PAGE_TALLIES:], self._position
        changes = await self._read(self.store.changes, before.pushed, PAGE_TALLIES)
        saved, pushed = changes or ([], before.pushed)
        wanted = PAGE_TALLIES if len(self._unsaved) < MAX_UNSAVED_TALLIES else 0
        if not (answer := await shared_tallies.exchange(redis, before, saved + unsaved, wanted)):
            return False
        epoch, found, pulled = answer
        if epoch != before.epoch:
            position = await self._read(self.store.redis_position, epoch)
            self._position = position or RedisPosition(epoch)
            return True
        self._position = RedisPosition(epoch, pushed, pulled)
        if self._position != before:
            others = [tally for tally in found if tally.origin not in self._own_origins]
            self.today().merge(others)
            self._unsaved |= {tally.identity: tally for tally in others}
            self._unsaved_position = self._position
        return PAGE_TALLIES in (len(saved), len(found))

    async def _read(self, read: Callable[..., T], *arguments: object) -> T | None:
        """Return None if the disk fails or stalls, so that sharing goes on from memory."""
        with suppress(StorageError, TimeoutError):
            async with asyncio.timeout(DISK_SECONDS):
                return await self._disk.run(read, *arguments)
        return None
