"""The link to the disk or S3 tier: what the tier holds, how fast it is, and the queue of loads."""

import asyncio
import itertools
import logging
import math
from collections.abc import Coroutine, Hashable, Sequence
from typing import Any, TypeVar

from .bounded import RecentKeys
from .interfaces import Ram, Store, StoreError

log = logging.getLogger(__name__)
T = TypeVar("T")

# The loads in flight (the "window") hold at most the bytes that arrive in this time at the measured
# speed. One read from AWS takes about half this time, so a full window raises the measured speed,
# which widens the window, until the network is full. A wider window would waste more bandwidth when
# a request gives up on its load.
WINDOW_SECONDS = 0.25
MIN_WINDOW_BYTES = 256 << 20
MAX_WINDOW_BYTES = 1 << 30
MAX_WINDOW_OBJECTS = 64
MAX_SEARCHES = 64
MAX_LATENCY_SECONDS = 0.5
# A store counts as stalled once an answer takes twice its expected time, plus this margin.
STALL_MARGIN_SECONDS = 0.06
# The store's speed is a moving average, which decays exponentially with this time constant.
SPEED_MEMORY_SECONDS = 4.0
# While requests recompute instead of loading from a store, a trial load measures the store's speed
# this often, in case it has become faster.
REMEASURE_SECONDS = 10
_SAMPLE_KEYS = 8
# This is added to a load's measured time, so that computing a speed never divides by zero.
_TICK_SECONDS = 1e-6
_SMOOTHING = 0.1  # the weight of one new sample of the latency or of the hit rate


def now() -> float:
    return asyncio.get_running_loop().time()


class Link:
    """Finds and loads chunks in one folder or bucket, and measures how fast it answers.

    There is no index: the store itself is asked, so chunks from other hosts and earlier runs are
    found too. Keys that were found or uploaded are remembered, and not asked about again.
    """

    def __init__(self, store: Store, ram: Ram) -> None:
        self.store = store
        self.stored = RecentKeys()
        self.latency_seconds = 0.002
        # The share of recent searches in which the store had the first chunk that was asked for.
        self.hit_rate = 0.5
        self.queued_bytes = 0
        self.loaded_objects = 0
        self.loaded_bytes = 0
        self._place = store.place
        self._measured_at = -math.inf
        self._is_speed_doubtful = False
        self._ram = ram
        # The ratio of these two decaying sums is the store's speed. It starts as a guess of 1 GB/s.
        self._recent_bytes = 1e9
        self._recent_seconds = 1.0
        self._loads: dict[Hashable, asyncio.Task[bool]] = {}
        self._loading_bytes = 0
        self._last_arrival = 0.0
        self._turn = asyncio.Lock()
        self._searches = 0
        self._is_answering = True
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def bytes_per_second(self) -> float:
        return self._recent_bytes / self._recent_seconds

    @property
    def is_loading(self) -> bool:
        return bool(self._loads)

    @property
    def is_stalled(self) -> bool:
        """Whether the store has failed or is late to answer. Its next timely answer clears this."""
        return not self._is_answering or self.seconds_until_stalled() <= 0

    def window_objects(self, object_bytes: int) -> int:
        window_bytes = max(MIN_WINDOW_BYTES, self.bytes_per_second * WINDOW_SECONDS)
        objects = int(min(MAX_WINDOW_BYTES, window_bytes) // object_bytes)
        return max(1, min(MAX_WINDOW_OBJECTS, objects))

    def seconds_until_stalled(self) -> float:
        silent_seconds = now() - self._last_arrival if self._loads else 0.0
        return self.patience_seconds() - silent_seconds

    def patience_seconds(self) -> float:
        """Return how long the store may stay silent before it counts as stalled."""
        expected = self.latency_seconds + self._loading_bytes / self.bytes_per_second
        return 2 * expected + STALL_MARGIN_SECONDS

    def note_failure(self) -> None:
        self._is_answering = False

    def load_seconds(self, size_bytes: float) -> float:
        """Estimate when a load of that size would end, if it joined the queue now."""
        # Count half of the bytes in flight, since on average half of them have already arrived.
        ahead_bytes = self.queued_bytes + self._loading_bytes / 2
        return self.latency_seconds + (ahead_bytes + size_bytes) / self.bytes_per_second

    def count_remembered(self, keys: Sequence[Hashable]) -> int:
        return next((n for n, key in enumerate(keys) if key not in self.stored), len(keys))

    async def search(self, keys: Sequence[Hashable]) -> int:
        """Return how many of the leading keys the store holds.

        The first key that is not known to be stored is asked for alone, so a miss costs only one
        request to the store.
        """
        if self._place != (place := self.store.place):
            self._place, self.stored = place, RecentKeys()
        remembered = self.count_remembered(keys)
        if remembered == len(keys) or self._searches >= MAX_SEARCHES:
            return remembered
        self._searches += 1
        try:
            found = await self.has(keys[remembered])
            self.hit_rate += _SMOOTHING * (found - self.hit_rate)
            if found:
                await self._find_end(keys[remembered + 1 :])
        except StoreError:
            self.note_failure()
        finally:
            self._searches -= 1
        return self.count_remembered(keys)

    async def has(self, key: Hashable) -> bool:
        """Return whether the store holds an object, and update the estimate of its latency."""
        if key in self.stored:
            return True
        began, patience = now(), self.patience_seconds()
        found = await self.store.has(key)
        if found:
            self.stored.add(key)
        seconds = now() - began
        self._is_answering = seconds <= patience
        # A very slow answer comes from a stall, so it is left out of the average latency.
        if seconds < MAX_LATENCY_SECONDS:
            self.latency_seconds += _SMOOTHING * (min(seconds, patience) - self.latency_seconds)
        return found

    async def load(self, keys: Sequence[Hashable], object_bytes: int) -> None:
        """Load objects into RAM in order, after earlier callers'. Stop at a missing one.

        If this is cancelled, the loads in flight still finish, because they own RAM buffers.
        """
        damaged_before = self.store.damaged_objects
        try:
            await self._load_in_order(keys, object_bytes)
        finally:
            # If one chunk was damaged, the later ones probably are too. The request recomputes them
            # all now, so count them as missing, which has them uploaded again.
            if self.store.damaged_objects > damaged_before:
                for key in itertools.filterfalse(self._ram.holds, keys):
                    self.store.distrust(key)
                    self.stored.discard(key)

    async def _load_in_order(self, keys: Sequence[Hashable], object_bytes: int) -> None:
        loads: list[asyncio.Task[bool]] = []
        unsent = len(keys)
        self.queued_bytes += unsent * object_bytes
        try:
            async with self._turn:
                for key in keys:
                    while len(self._loads) >= self.window_objects(object_bytes):
                        await asyncio.wait(self._loads.values(), return_when="FIRST_COMPLETED")
                    if any(load.done() and not load.result() for load in loads):
                        break
                    loads = [load for load in loads if not load.done()]
                    loads.append(self._loads.get(key) or self._begin_load(key, object_bytes))
                    unsent -= 1
                    self.queued_bytes -= object_bytes
        finally:
            self.queued_bytes -= unsent * object_bytes
        for load in loads:
            if not await asyncio.shield(load):
                return

    def measure_if_due(self, keys: Sequence[Hashable], object_bytes: int) -> None:
        """Start a trial load, if the last speed measurement is old or a stall has followed it."""
        is_old = now() - self._measured_at > REMEASURE_SECONDS
        if self._loads or not (is_old or self._is_speed_doubtful or self.is_stalled):
            return
        self._measured_at = -math.inf
        self._is_speed_doubtful = False
        # Load the prompt's last chunks. The request's own prefill reaches those last, so they are
        # the least likely to be in RAM already.
        self.spawn(self.load(keys[-2 * self.window_objects(object_bytes) :], object_bytes))

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run work that may outlive the request which asked for it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget_task)
        return task

    def _forget_task(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("A transfer failed", exc_info=task.exception())

    async def _find_end(self, keys: Sequence[Hashable]) -> None:
        """Find and remember the leading keys that the store holds, asking about several at once.

        A prompt is stored from its beginning, so finding one object implies all those before it.
        If one of those is missing, the load stops there, and the rest is recomputed and stored.
        """
        while keys:
            step = math.ceil(len(keys) / _SAMPLE_KEYS)
            places = range((len(keys) - 1) % step, len(keys), step)
            found = await asyncio.gather(*(self.store.has(keys[place]) for place in places))
            present = [*found, False].index(False)
            start = places[present - 1] + 1 if present else 0
            for key in keys[:start]:
                self.stored.add(key)
            keys = keys[start : places[present]] if present < len(places) else ()

    def _begin_load(self, key: Hashable, size_bytes: int) -> "asyncio.Task[bool]":
        if not self._loads:
            self._last_arrival = now()
        self._loading_bytes += size_bytes
        self._loads[key] = self.spawn(self._load(key, size_bytes))
        return self._loads[key]

    async def _load(self, key: Hashable, size_bytes: int) -> bool:
        arrived, buffer = False, None
        try:
            buffer = self._ram.begin_write(key)
            if buffer is None:
                return self._ram.holds(key)
            arrived = await self.store.get(key, buffer)
            if arrived:
                self._note_arrival(size_bytes)
            else:
                self.stored.discard(key)
            return arrived
        except StoreError:
            self.note_failure()
            return False
        finally:
            del self._loads[key]
            self._loading_bytes -= size_bytes
            if buffer is not None:
                self._ram.end_write(key, keep=arrived)

    def _note_arrival(self, size_bytes: int) -> None:
        if self.seconds_until_stalled() <= 0:
            self._is_speed_doubtful = True
        # Cap the measured time, so that one long stall does not make the store seem very slow.
        seconds = min(now() - self._last_arrival, 2 * self.patience_seconds()) + _TICK_SECONDS
        kept = math.exp((self._measured_at - now()) / SPEED_MEMORY_SECONDS)
        self._recent_bytes = self._recent_bytes * kept + size_bytes
        self._recent_seconds = self._recent_seconds * kept + seconds
        self._last_arrival = self._measured_at = now()
        self.loaded_objects += 1
        self.loaded_bytes += size_bytes
        self._is_answering = True
