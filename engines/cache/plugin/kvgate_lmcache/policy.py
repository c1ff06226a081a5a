"""Decides for each request whether to load its KV from disk or S3, or to recompute it."""

import asyncio
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from .bounded import RecentKeys
from .interfaces import Ram, Store
from .link import MAX_LATENCY_SECONDS, Link, now
from .lookup import Lookup
from .resizer import Resizer
from .uploads import Uploader

# A request waits for a load for at most this many times the cost of recomputing the same tokens.
# It then recomputes whatever has not arrived.
OVERRUN = 1.25
CHECK_SECONDS = 60  # A request that tests a tier waits at most this long for its load.
# One request may fill this share of RAM. A longer load would evict its own beginning.
MAX_RAM_SHARE = 0.75


@dataclass
class Counters:
    """What one tier has done for requests since the server started."""

    hits: int = 0
    hit_tokens: float = 0.0
    # The time that recomputing the tokens served by this tier would have taken.
    prefill_seconds: float = 0.0
    # The time saved: the prefills that were avoided, each multiplied by its `Price.weight`, less
    # the time for which loads delayed requests that the GPU could already have started.
    saved_seconds: float = 0.0
    passed_over: int = 0
    passed_over_tokens: float = 0.0

    def add_hit(self, lookup: Lookup, objects: int) -> None:
        if objects:
            self.hits += 1
            self.hit_tokens += objects * lookup.object_tokens
            self.prefill_seconds += lookup.prefill_seconds(objects)
            self.saved_seconds += lookup.price.weight * lookup.prefill_seconds(objects)


class SharedTier:
    """A bucket or a folder, which a request waits for only while that beats recomputing."""

    def __init__(self, store: Store, ram: Ram) -> None:
        self.link = Link(store, ram)
        self.uploader = Uploader(self.link, ram)
        self.counters = Counters()

    async def load_for_check(self, lookup: Lookup, keys: Sequence[Hashable]) -> None:
        found = await self.link.search(keys)
        await self.link.load(keys[:found], lookup.object_bytes)

    async def load_if_sooner(self, lookup: Lookup, keys: Sequence[Hashable]) -> None:
        """Load these objects into RAM if that beats recomputing. The wait has a time limit."""
        link = self.link
        began = now()
        search = link.spawn(link.search(keys))
        if self._is_worth_searching(lookup, keys):
            # Wait for about three round trips, which is enough for most searches.
            # `patience_seconds` allows for the first of them.
            seconds = link.patience_seconds() + 2 * link.latency_seconds
            await asyncio.wait([search], timeout=seconds)
            if not (search.done() or link.count_remembered(keys)):
                link.note_failure()
        found = keys[: link.count_remembered(keys)]
        if found and self._gain_seconds(lookup, len(found)) > 0:
            await self._load_within_budget(lookup, found)
        else:
            search.add_done_callback(lambda _: self._pass_over(lookup, keys, began))

    def _gain_seconds(self, lookup: Lookup, objects: int) -> float:
        """Return the seconds saved by loading instead of recomputing, or 0 if none are saved."""
        if self.link.is_stalled or not objects:
            return 0.0
        load_seconds = self.link.load_seconds(objects * lookup.object_bytes)
        return max(0.0, lookup.budget_seconds(objects) - load_seconds)

    def _is_worth_searching(self, lookup: Lookup, keys: Sequence[Hashable]) -> bool:
        """Return whether asking the store about unknown keys is likely to save time overall."""
        sure_gain = self._gain_seconds(lookup, self.link.count_remembered(keys))
        extra_gain = self._gain_seconds(lookup, len(keys)) - sure_gain
        # Asking the store costs one round trip for a miss, and about three for a hit.
        latency = self.link.latency_seconds
        return self.link.hit_rate * (extra_gain - 2 * latency) > latency

    async def _load_within_budget(self, lookup: Lookup, keys: Sequence[Hashable]) -> None:
        link = self.link
        deadline = now() + OVERRUN * lookup.budget_seconds(len(keys))
        loading = link.spawn(link.load(keys, lookup.object_bytes))
        try:
            while not loading.done() and now() < deadline and not link.is_stalled:
                seconds = min(deadline - now(), link.seconds_until_stalled())
                await asyncio.wait([loading], timeout=max(seconds, 1e-3))
        finally:
            loading.cancel()
        # If the store has lost an object, the prompt's later ones are often gone too. Forget that
        # they were stored, so that the next search asks the store again.
        for key in keys[link.count_remembered(keys) :]:
            link.stored.discard(key)

    def _pass_over(self, lookup: Lookup, keys: Sequence[Hashable], began: float) -> None:
        link = self.link
        found = link.count_remembered(keys)
        if not found:
            return
        self.counters.passed_over += 1
        self.counters.passed_over_tokens += found * lookup.object_tokens
        # Use this prompt to measure the store's speed only if its search was recent. A store that
        # recovers from a stall answers many old searches at once, and loading them would flood RAM.
        if now() - began < 3 * MAX_LATENCY_SECONDS:
            link.measure_if_due(keys[:found], lookup.object_bytes)

    def report(self) -> dict[str, Any]:
        return asdict(self.counters) | {
            "bytes_per_second": self.link.bytes_per_second,
            "latency_seconds": self.link.latency_seconds,
            "queue_seconds": self.link.load_seconds(0) - self.link.latency_seconds,
            "hit_rate": self.link.hit_rate,
            "stalled": self.link.is_stalled,
            "loaded_objects": self.link.loaded_objects,
            "loaded_bytes": self.link.loaded_bytes,
            "damaged_objects": self.link.store.damaged_objects,
            "uploaded_bytes": self.uploader.uploaded_bytes,
            "upload_waiting_bytes": self.uploader.waiting_bytes,
            "upload_dropped_bytes": self.uploader.dropped_bytes,
        }


class Policy:
    """Moves chunks between RAM and the disk and S3 tiers. Use it from one event loop only."""

    def __init__(
        self, ram: Ram, stores: Mapping[str, Store], resizer: Resizer | None = None
    ) -> None:
        self._ram = ram
        self._resizer = resizer
        self._bytes_per_token = 0
        self._ram_counters = Counters()
        self._shared = {name: SharedTier(store, ram) for name, store in stores.items()}
        self._seen = RecentKeys()
        self._seen_again = RecentKeys()

    async def prepare(self, lookup: Lookup) -> None:
        """Bring into RAM as much of a prompt as is worth waiting for."""
        self._bytes_per_token = round(lookup.object_bytes / lookup.object_tokens)
        _, capacity_bytes = self._ram.usage_bytes()
        limit = int(MAX_RAM_SHARE * capacity_bytes // lookup.object_bytes)
        wanted = lookup.keys[lookup.on_gpu :][:limit]
        if lookup.check:
            if lookup.check.skip_ram:
                self._ram.evict(wanted)
            await self._load_for_check(lookup, wanted)
            return
        in_ram = self._count_in_ram(wanted)
        self._note_use(lookup)
        self._ram_counters.add_hit(lookup, in_ram)
        gpu_free_at = now() + lookup.price.wait_seconds
        for tier in self._shared.values():
            if in_ram == len(wanted):
                return
            delayed_from = max(now(), gpu_free_at)
            await tier.load_if_sooner(lookup, wanted[in_ram:])
            loaded = self._count_in_ram(wanted[in_ram:])
            tier.counters.saved_seconds -= max(0.0, now() - delayed_from)
            tier.counters.add_hit(lookup, loaded)
            in_ram += loaded

    def note_written(self, keys: Sequence[Hashable], object_bytes: int, *, is_check: bool) -> None:
        """Queue the uploads of objects that have just entered RAM."""
        for tier in self._shared.values():
            for key in keys:
                is_reused = is_check or key in self._seen_again
                tier.uploader.offer(key, object_bytes, is_reused=is_reused)

    def poll(self, ram_limit_bytes: int | None) -> dict[str, Any]:
        """Return the tiers' report, and apply the gateway's latest limit on the RAM tier's size."""
        if self._resizer:
            self._resizer.follow(ram_limit_bytes)
        return self.report()

    def report(self) -> dict[str, Any]:
        used_bytes, capacity_bytes = self._ram.usage_bytes()
        fill = {
            "used_bytes": used_bytes,
            "capacity_bytes": capacity_bytes,
            "bytes_per_token": self._bytes_per_token,
            "is_ready": not self._resizer or self._resizer.is_ready,
        }
        shared = {name: tier.report() for name, tier in self._shared.items()}
        return {"ram": asdict(self._ram_counters) | fill, **shared}

    def close(self) -> None:
        """Stop resizing the RAM tier. Unlike the other methods, any thread may call this one."""
        if self._resizer:
            self._resizer.close()

    def _count_in_ram(self, keys: Sequence[Hashable]) -> int:
        return next((n for n, key in enumerate(keys) if not self._ram.holds(key)), len(keys))

    def _note_use(self, lookup: Lookup) -> None:
        """Move the uploads of reused objects forward, and retry those that failed earlier."""
        for key in lookup.keys if self._shared else ():
            if key in self._seen:
                self._seen_again.add(key)
                if self._ram.holds(key):
                    self.note_written([key], lookup.object_bytes, is_check=False)
            self._seen.add(key)

    async def _load_for_check(self, lookup: Lookup, keys: Sequence[Hashable]) -> None:
        for tier in self._shared.values():
            missing = keys[self._count_in_ram(keys) :]
            loading = tier.link.spawn(tier.load_for_check(lookup, missing))
            await asyncio.wait([loading], timeout=CHECK_SECONDS)
            loading.cancel()
