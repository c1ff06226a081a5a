"""Adapts LMCache's RAM tier to the `Ram` interface, through which policy.py loads and uploads."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lmcache.utils import get_size_bytes
from lmcache.v1.distributed.config import EvictionConfig
from lmcache.v1.distributed.error import L1Error
from lmcache.v1.distributed.eviction import L1EvictionPolicy
from lmcache.v1.distributed.eviction_policy import CreateEvictionPolicy
from lmcache.v1.memory_allocators.lazy_memory_allocator import LazyMemoryAllocator
from lmcache.v1.platform import current_device_spec

from .duplicates import Duplicates
from .resizer import PIECE_BYTES

# LMCache tags each unfinished write to RAM with its writer's name. This is the plugin's name.
_WRITER = "kvgate"
# LMCache evicts a given fraction of its objects, rounded up, so this tiny fraction evicts just one.
_ONE_OBJECT = 1e-9


class LMCacheRam(L1EvictionPolicy):  # type: ignore[misc]
    """LMCache's RAM tier, which here evicts exactly when it needs room.

    By itself LMCache evicts a fifth of its objects, at most once a second, whenever it is 80%
    full. That leaves a quarter of the RAM unused, and still runs out of room in a burst.
    """

    def __init__(self, storage: Any, eviction: str, on_written: Callable[[Any], None]) -> None:
        super().__init__(CreateEvictionPolicy(EvictionConfig(eviction_policy=eviction)))
        # The tensor shapes and dtypes of one cached object, or None until the first lookup.
        self.layout: Any = None
        self.duplicates = Duplicates()
        self._on_written = on_written
        self._allocating = threading.Lock()
        [self._l1] = storage.l1_managers()
        self._l1.register_listener(self)
        # Room must be made before LMCache allocates RAM for an engine's KV. It has no hook for
        # that, so its method is wrapped.
        self._reserve_for_engine = storage.reserve_write
        storage.reserve_write = self._make_room_and_reserve
        self._read_for_engine = storage.unsafe_read
        storage.unsafe_read = self._note_and_read

    @property
    def object_bytes(self) -> int:
        return int(get_size_bytes(self.layout.shapes, self.layout.dtypes))

    def on_l1_keys_write_finished(self, keys: list[Any]) -> None:
        super().on_l1_keys_write_finished(keys)
        self._on_written(keys)

    def usage_bytes(self) -> tuple[int, int]:
        used_bytes, capacity_bytes = self._l1.get_memory_usage()
        return used_bytes, capacity_bytes

    def holds(self, key: Hashable) -> bool:
        return self._l1.get_object_state(key) is not None

    def evict(self, keys: Sequence[Hashable]) -> None:
        self._l1.delete(list(keys))

    def begin_read(self, key: Hashable) -> memoryview | None:
        return _bytes_of(self._l1.reserve_read([key])[key][1])

    def end_read(self, key: Hashable) -> None:
        self._l1.finish_read([key])

    def begin_write(self, key: Hashable) -> memoryview | None:
        with self._allocating:
            self._make_room([key])
            error, buffer = self._l1.reserve_write([key], [False], self.layout, tag=_WRITER)[key]
        return _bytes_of(buffer) if error == L1Error.SUCCESS else None

    def end_write(self, key: Hashable, *, keep: bool) -> None:
        finish = self._l1.finish_write if keep else self._l1.finish_write_and_delete
        finish([key], tag=_WRITER)

    def _make_room_and_reserve(self, keys: list[Any], layout_desc: Any) -> Any:
        with self._allocating:
            self.layout = layout_desc
            self._make_room(keys)
            self.duplicates.note_on_gpu(keys)
            return self._reserve_for_engine(keys, layout_desc)

    def _note_and_read(self, keys: list[Any], *args: Any, **kwargs: Any) -> Any:
        self.duplicates.note_on_gpu(keys)
        return self._read_for_engine(keys, *args, **kwargs)

    def _make_room(self, keys: list[Any]) -> None:
        held = [key for key in keys if self.holds(key)]
        self.policy.on_keys_touched(held)
        # Free room for one more object than is written, since LMCache's allocator adds padding.
        needed_bytes = (len(keys) - len(held) + 1) * self.object_bytes
        while True:
            used_bytes, capacity_bytes = self.usage_bytes()
            if used_bytes + needed_bytes <= capacity_bytes or needed_bytes > capacity_bytes:
                return
            if L1Error.SUCCESS not in self._l1.delete(self._next_to_evict()).values():
                return

    def _next_to_evict(self) -> list[Any]:
        if duplicate := self.duplicates.take(1, self._l1.is_key_evictable):
            return duplicate
        actions = self.policy.get_eviction_actions(_ONE_OBJECT, self._l1.is_key_evictable)
        return list(actions[0].keys) if actions else []


class ElasticLMCacheRam(LMCacheRam):
    """A RAM tier that kvgate's Resizer grows and shrinks. LMCache's own thread only grows it."""

    piece_bytes = PIECE_BYTES
    is_shared = False

    @staticmethod
    def fits(storage: Any) -> bool:
        return isinstance(storage.l1_managers()[0]._memory_manager._allocator, LazyMemoryAllocator)

    def __init__(self, storage: Any, eviction: str, on_written: Callable[[Any], None]) -> None:
        super().__init__(storage, eviction, on_written)
        self._allocator = self._l1._memory_manager._allocator
        self._allocator._stop_expand.set()
        self._allocator._expand_thread.join()
        self._addresses = self._allocator.get_address_manager()
        self.memory = memoryview(self._allocator.get_underlying_buffer().numpy())

    def extend(self, start: int, end: int) -> bool:
        pins = len(self._allocator._pin_record)
        self._allocator._pin_memory_chunk(start, end - start)
        if len(self._allocator._pin_record) == pins:
            return False
        self._addresses.sbrk(end - start)
        return True

    def retreat(self, start: int, end: int) -> bool:
        with self._allocating:
            places = {key: one.memory_obj.meta for key, one in self._l1._objects.copy().items()}
            self.evict([key for key, at in places.items() if at.address + at.phy_size > start])
            with self._addresses._lock:
                free_blocks = self._addresses._explicit_list
                last = free_blocks[-1] if free_blocks else None
                if not last or last.start > start or last.start + last.size < end:
                    return False
                last.size -= end - start
                if not last.size:
                    free_blocks.pop()
                self._addresses._size = start
        current_device_spec.unpin_memory(self._allocator._pin_record.pop()[0])
        return True


def _bytes_of(buffer: Any) -> memoryview | None:
    return None if buffer is None else memoryview(buffer.byte_array).cast("B")
