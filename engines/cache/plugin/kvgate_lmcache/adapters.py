"""LMCache's RAM tier and its storage adapters, behind the interfaces that the policy uses."""

import argparse
import asyncio
import json
import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from lmcache.utils import get_size_bytes
from lmcache.v1.distributed.config import EvictionConfig
from lmcache.v1.distributed.error import L1Error
from lmcache.v1.distributed.eviction import L1EvictionPolicy
from lmcache.v1.distributed.eviction_policy import CreateEvictionPolicy
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.config import parse_args_to_l2_adapters_config
from lmcache.v1.platform.event_notifier import consume_fd

from .interfaces import StoreError

# LMCache tags each unfinished write to RAM with its writer's name. This is the plugin's name.
_WRITER = "kvgate"
# LMCache takes the share of its objects to evict and rounds up, so this tiny share evicts one.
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
        self._on_written = on_written
        self._allocating = threading.Lock()
        [self._l1] = storage.l1_managers()
        self._l1.register_listener(self)
        # LMCache has no hook before it allocates for an engine's store, so wrap that method.
        self._reserve_for_engine = storage.reserve_write
        storage.reserve_write = self._make_room_and_reserve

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

    def begin_read(self, key: Hashable) -> Any | None:
        return self._l1.reserve_read([key])[key][1]

    def end_read(self, key: Hashable) -> None:
        self._l1.finish_read([key])

    def begin_write(self, key: Hashable) -> Any | None:
        with self._allocating:
            self._make_room([key])
            error, buffer = self._l1.reserve_write([key], [False], self.layout, tag=_WRITER)[key]
        return buffer if error == L1Error.SUCCESS else None

    def end_write(self, key: Hashable, *, keep: bool) -> None:
        finish = self._l1.finish_write if keep else self._l1.finish_write_and_delete
        finish([key], tag=_WRITER)

    def _make_room_and_reserve(self, keys: list[Any], layout_desc: Any) -> Any:
        with self._allocating:
            self.layout = layout_desc
            self._make_room(keys)
            return self._reserve_for_engine(keys, layout_desc)

    def _make_room(self, keys: list[Any]) -> None:
        held = [key for key in keys if self.holds(key)]
        self.policy.on_keys_touched(held)
        # Free room for one more object than is written, since LMCache's allocator adds padding.
        needed_bytes = (len(keys) - len(held) + 1) * self.object_bytes
        while True:
            used_bytes, capacity_bytes = self.usage_bytes()
            if used_bytes + needed_bytes <= capacity_bytes or needed_bytes > capacity_bytes:
                return
            actions = self.policy.get_eviction_actions(_ONE_OBJECT, self._l1.is_key_evictable)
            if not actions or L1Error.SUCCESS not in self._l1.delete(actions[0].keys).values():
                return


class LMCacheStore:
    """One of LMCache's L2 adapters as coroutines, so objects keep LMCache's names and bytes."""

    def __init__(self, config: Mapping[str, Any], loop: asyncio.AbstractEventLoop) -> None:
        arguments = argparse.Namespace(l2_adapter=[json.dumps(config)])
        [parsed] = parse_args_to_l2_adapters_config(arguments).adapters
        self._adapter = adapter = create_l2_adapter(parsed)
        # The S3 adapter would switch itself off for ever after three failed connections.
        adapter.max_connection_failures = math.inf
        self._loop = loop
        self._lookups: dict[int, asyncio.Future[Any]] = {}
        self._loads: dict[int, asyncio.Future[Any]] = {}
        self._stores: dict[int, asyncio.Future[Any]] = {}
        self._watch(adapter.get_lookup_and_lock_event_fd(), self._collect_lookups)
        self._watch(adapter.get_load_event_fd(), self._collect_loads)
        self._watch(adapter.get_store_event_fd(), self._collect_stores)

    async def has(self, key: Hashable) -> bool:
        task_id = self._adapter.submit_lookup_and_lock_task([key], {})
        found = await self._result(self._lookups, task_id)
        self._adapter.submit_unlock([key])
        return bool(found.test(0))

    async def get(self, key: Hashable, buffer: Any) -> bool:
        loaded = await self._result(self._loads, self._adapter.submit_load_task([key], [buffer]))
        return bool(loaded.test(0))

    async def put(self, key: Hashable, buffer: Any) -> None:
        stored = await self._result(self._stores, self._adapter.submit_store_task([key], [buffer]))
        if not stored.is_successful():
            raise StoreError("LMCache's adapter failed to store a chunk")

    def close(self) -> None:
        self._adapter.close()

    def _watch(self, fd: int, collect: Callable[[], None]) -> None:
        def on_readable() -> None:
            consume_fd(fd)
            collect()

        self._loop.add_reader(fd, on_readable)

    async def _result(self, waiting: dict[int, "asyncio.Future[Any]"], task_id: int) -> Any:
        waiting[task_id] = self._loop.create_future()
        return await asyncio.shield(waiting[task_id])

    def _collect_lookups(self) -> None:
        _collect(self._lookups, self._adapter.query_lookup_and_lock_result)

    def _collect_loads(self) -> None:
        _collect(self._loads, self._adapter.query_load_result)

    def _collect_stores(self) -> None:
        _collect(self._stores, self._adapter.pop_completed_store_tasks().get)


def _collect(waiting: dict[int, "asyncio.Future[Any]"], result_of: Callable[[int], Any]) -> None:
    for task_id in list(waiting):
        result = result_of(task_id)
        if result is not None:
            waiting.pop(task_id).set_result(result)
