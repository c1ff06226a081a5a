"""Makes the RAM of vLLM's own offload resizable, and evicts first what the GPU also holds.

Both changes use the internals of vLLM 0.33, which later versions have rewritten.
"""

import functools
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

import torch
from vllm.v1.kv_offload.cpu import gpu_worker, shared_offload_region
from vllm.v1.request import RequestStatus

from .duplicates import Duplicates
from .lookup import Check
from .offload import KvgateOffload, Tiers
from .offload_ram import OffloadRam
from .resizer import PIECE_BYTES, Resizer
from .windows import Prompt

_ENDED_WHOLE = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class KvgateElasticOffload(KvgateOffload):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
        extra = transfer.kv_connector_extra_config
        is_usual = vllm_config.cache_config.enable_prefix_caching and (
            vllm_config.model_config.runner_type == "generate"
        )
        if extra["kvgate"].get("is_default") and not is_usual:
            # This model pools or has no prefix cache, which the gateway could not tell from its
            # files. The gateway recognizes this error, and starts the engine again without the
            # default RAM tier.
            raise ValueError("This model needs whole prefills, so it can't use a KV connector")
        prefix = f"{extra['kvgate']['socket']}{parallel.data_parallel_index}"
        # Each GPU's process must pin the RAM for itself. The scheduler's process asks it to,
        # through the Unix socket at one of these paths.
        self._pinners = [f"{prefix}.{rank}" for rank in range(parallel.world_size)]
        self._duplicates = Duplicates()
        _offer_anonymous_memory(transfer.engine_id, extra["cpu_bytes_to_use"])
        # vLLM would take and pin all the pages now. The Resizer does that, a piece at a time.
        shared_offload_region._get_populate_write_fn = lambda _: lambda *_: None
        gpu_worker.pin_mmap_region = self._pin_on_request
        super().__init__(vllm_config, role, kv_cache_config)

    def request_finished(self, request: Any, block_ids: Any) -> Any:
        self._copy_back(request)
        return super().request_finished(request, block_ids)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> Any:
        self._copy_back(request)
        return super().request_finished_all_groups(request, block_ids)

    def _open_tiers(self, stores: dict[str, Any], socket: str) -> Tiers:
        pinners = self._pinners if gpu_worker.PIN_MEMORY else []
        ram = ElasticRam(self.connector_scheduler.manager, self._duplicates, pinners)
        return Tiers(ram, stores, socket, Resizer(ram))

    def _describe(self, request: Any, gpu_tokens: int) -> Prompt:
        prompt = super()._describe(request, gpu_tokens)
        params = request.kv_transfer_params or {}
        if not (Check.of(params) or "max_offload_tokens" in params):
            keys = [key for group in prompt.full_groups for key in group.keys]
            self._duplicates.begin(request.request_id, keys)
            on_gpu = (key for group in prompt.full_groups for key in group.window(0, gpu_tokens))
            self._duplicates.note_on_gpu(filter(self._tiers.ram.holds, on_gpu))
        return prompt

    def _copy_back(self, request: Any) -> None:
        """Store the prompt in the next step, to restore what RAM evicted while the GPU held it."""
        self._duplicates.end(request.request_id)
        scheduler = self.connector_scheduler
        status = scheduler._req_status.get(request.request_id)
        # An aborted request may still be loading, and vLLM can't store for it meanwhile.
        if status and request.status in _ENDED_WHOLE:
            groups = zip(scheduler.config.kv_group_configs, status.group_states, strict=True)
            for config, state in groups:
                if config.sliding_window_size_in_chunks is None:
                    state.next_stored_chunk_idx = 0

    def _pin_on_request(self, region: Any, **_: Any) -> None:
        region.is_pinned = True
        address = self._pinners[self._vllm_config.parallel_config.rank % len(self._pinners)]
        Path(address).unlink(missing_ok=True)
        arguments = Listener(address), region, torch.cuda.current_device()
        threading.Thread(target=_keep_pinning, args=arguments, daemon=True).start()


class ElasticRam(OffloadRam):
    is_shared = True

    def __init__(self, manager: Any, duplicates: Duplicates, pinners: list[str]) -> None:
        super().__init__(manager)
        # RAM is pinned in whole chunks, as CUDA can't copy a range that spans two pinned regions.
        self.piece_bytes = max(1, PIECE_BYTES // self.object_bytes) * self.object_bytes
        self._duplicates = duplicates
        self._pinners = [Client(address) for address in pinners]
        self._tier._num_chunks = 0
        self._chunks = self._tier._policy.chunks
        self._tier._policy.evict = functools.partial(self._evict, self._tier._policy.evict)
        for name in ("complete_store", "complete_load"):
            setattr(manager, name, functools.partial(self._end_copy, getattr(manager, name)))

    def extend(self, start: int, end: int) -> bool:
        if not self._set_pinned(start, end):
            return False
        with self._lock:
            self._tier._num_chunks = end // self.object_bytes
        return True

    def retreat(self, start: int, end: int) -> bool:
        tier, rows = self._tier, start // self.object_bytes
        with self._lock:
            held = {key: chunk for key, chunk in self._chunks.items() if chunk.chunk_id >= rows}
            if any(chunk.ref_cnt for chunk in held.values()):
                return False
            for key in held:
                tier._policy.remove(key)
            tier._num_evictable_cache_chunks -= len(held)
            tier._free_list = [row for row in tier._free_list if row < rows]
            tier._num_allocated_chunks = min(tier._num_allocated_chunks, rows)
            tier._num_chunks = rows
        return self._set_pinned(start, None)

    def _set_pinned(self, start: int, end: int | None) -> bool:
        for pinner in self._pinners:
            pinner.send((start, end))
        answers = [pinner.recv() for pinner in self._pinners]
        return all(answers)

    def _end_copy(self, complete: Callable[..., None], keys: Any, *args: Any) -> None:
        complete(keys, *args)
        self._duplicates.note_on_gpu(keys)

    def _evict(self, evict_oldest: Callable[..., Any], count: int, protected: set[Any]) -> Any:
        def is_evictable(key: Hashable) -> bool:
            return key in self._chunks and not self._chunks[key].ref_cnt and key not in protected

        duplicates = self._duplicates.take(count, is_evictable)
        evicted = evict_oldest(count - len(duplicates), protected.union(duplicates))
        if evicted is not None:
            for key in duplicates:
                evicted.append((key, self._chunks[key]))
                self._tier._policy.remove(key)
        return evicted


def _offer_anonymous_memory(engine_id: str, size_bytes: int) -> None:
    """Put vLLM's offload in a memfd and not in /dev/shm, which holds only 64 MB in Docker.

    A symbolic link to the memfd takes the place of the file that vLLM would create. vLLM assumes
    that another of its processes has created that file, and maps it.
    """
    descriptor = os.memfd_create("kvgate-ram")
    os.ftruncate(descriptor, int(size_bytes))
    with suppress(FileExistsError):
        link = Path(f"/dev/shm/vllm_offload_{engine_id}.mmap")
        link.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")


def _keep_pinning(listener: Listener, region: Any, device: int) -> None:
    """Serve the scheduler's requests: (start, end) pins a range, and (start, None) unpins it."""
    torch.cuda.set_device(device)
    base: int = region.base_tensor.data_ptr()
    scheduler: Connection = listener.accept()
    with suppress(EOFError):
        while True:
            start, end = scheduler.recv()
            if end is None:
                region.pinned_addresses.remove(base + start)
                gpu_worker.host_unregister(base + start)
                scheduler.send(True)
            elif gpu_worker.host_register(base + start, end - start):
                region.pinned_addresses.append(base + start)
                scheduler.send(True)
            else:
                scheduler.send(False)
