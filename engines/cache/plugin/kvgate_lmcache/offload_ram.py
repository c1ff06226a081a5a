"""Adapts the RAM of vLLM's own offload to the `Ram` interface, which policy.py uses."""

import itertools
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from vllm.v1.kv_offload.base import LookupResult, ReqContext, make_offload_key


class OffloadRam:
    """Reads and writes vLLM's offload RAM directly, under the lock that vLLM's scheduler uses.

    vLLM has an interface for further tiers, but it is not used. It would pin every chunk in RAM
    until the chunk is uploaded, and ask the store about one chunk at a time.
    """

    def __init__(self, manager: Any) -> None:
        self.on_written: Callable[[list[Any]], None] = lambda _: None
        self._lock = manager.lock
        self._tier = tier = manager.primary_tier
        rows = tier.get_kv_memoryview()
        self.object_bytes: int = rows.strides[0]
        self.memory: memoryview = rows.cast("B")
        self._reader = ReqContext("kvgate")
        self._writers: dict[Hashable, Any] = {}
        complete_store = manager.complete_store

        def complete_and_tell(keys: Any, *args: Any, **kwargs: Any) -> None:
            complete_store(keys, *args, **kwargs)
            self.on_written(list(keys))

        # vLLM has no hook for the end of a copy from the GPU, so wrap that method.
        manager.complete_store = complete_and_tell

    def usage_bytes(self) -> tuple[int, int]:
        chunks, free_chunks = self._tier._num_chunks, self._tier._get_num_free_chunks()
        return (chunks - free_chunks) * self.object_bytes, chunks * self.object_bytes

    def holds(self, key: Hashable) -> bool:
        return self._tier.lookup(key, self._reader) is LookupResult.HIT

    def evict(self, keys: Sequence[Hashable]) -> None:
        """Do nothing. Only a test of the tiers calls this, and its new salt misses RAM anyway."""

    def clear(self) -> None:
        """Evict every chunk that is not being copied, by reserving all of RAM and releasing it."""
        fillers = (make_offload_key(uuid.uuid4().bytes, 0) for _ in itertools.count())
        for key in list(itertools.takewhile(self.begin_write, fillers)):
            self.end_write(key, keep=False)

    def begin_read(self, key: Hashable) -> memoryview | None:
        with self._lock:
            if not self.holds(key):
                return None
            return self._buffer(self._tier.prepare_read([key], self._reader))

    def end_read(self, key: Hashable) -> None:
        with self._lock:
            self._tier.complete_read([key], self._reader)

    def begin_write(self, key: Hashable) -> memoryview | None:
        writer = ReqContext(f"kvgate-{uuid.uuid4()}")
        with self._lock:
            self._tier.on_new_request(writer)
            reserved = self._tier.prepare_write([key], writer)
            if not (reserved and reserved.keys_to_store):
                self._tier.on_request_finished(writer)
                return None
        self._writers[key] = writer
        return self._buffer(reserved.store_spec)

    def end_write(self, key: Hashable, *, keep: bool) -> None:
        writer = self._writers.pop(key)
        with self._lock:
            self._tier.complete_write([key], writer, keep)
            self._tier.on_request_finished(writer)
        if keep:
            self.on_written([key])

    def close(self) -> None:
        """Release the view of vLLM's RAM, which vLLM can't unmap while the view exists."""
        self.memory.release()

    def _buffer(self, spec: Any) -> memoryview:
        start = int(spec.chunk_ids[0]) * self.object_bytes
        buffer: memoryview = self.memory[start : start + self.object_bytes]
        return buffer
