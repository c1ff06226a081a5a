"""LMCache's multiprocess connector for vLLM, changed so that a hit waits for fewer engine steps."""

import time
from functools import cached_property
from typing import Any

import torch
from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector
from lmcache.integration.vllm.lmcache_mp_metadata import LMCacheMPRequestMetadata
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.request import RequestStatus

from .copies import Copies, take_succeeded
from .lookup import COPY_BACK_PARAM, Check
from .poller import LookupPoller
from .worker import WorkerAdapter

ANSWER_SECONDS = 0.008
_POLL_SECONDS = 0.0003
_ENDED_WHOLE = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class KvgateConnector(LMCacheMPConnector):  # type: ignore[misc]
    """Spares a request idle engine steps, each of which may last as long as another's prefill."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        if kv_cache_config.has_mamba_layers:
            raise ValueError(
                "This model has recurrent layers, whose state LMCache would store wrongly. "
                "Give kvgate --cache-mode native, or on a CPU --no-cache."
            )
        super().__init__(vllm_config, role, kv_cache_config)
        # Whether a prompt's KV is stored in RAM again when its request ends (see duplicates.py).
        # That can't work with sliding-window layers, which have dropped most of the KV by then, nor
        # with a draft model, where vLLM frees the request's blocks before the copy would start.
        self._copies_back = not vllm_config.speculative_config and all(
            isinstance(group.kv_cache_spec, FullAttentionSpec)
            for group in kv_cache_config.kv_cache_groups
        )
        self._last_stores: list[Any] = []

    def create_lmcache_mp_worker_adapter(self, **arguments: Any) -> WorkerAdapter:
        return WorkerAdapter(**arguments)

    def unregister_kv_caches(self) -> None:
        self.worker_adapter.sleep()

    def restore_kv_caches(self) -> None:
        self.worker_adapter.wake()

    def reset_cache(self) -> bool:
        """Do nothing. vLLM 0.33 calls this at every sleep, but other replicas still use the RAM."""
        return True

    @cached_property
    def _poller(self) -> LookupPoller:
        return LookupPoller(self.scheduler_adapter.check_lookup_result)

    @cached_property
    def _copies(self) -> Copies:
        return Copies()

    @cached_property
    def _idle_stream(self) -> Any:
        if torch.cuda.is_available():
            return torch.cuda.Stream()
        return None  # `torch.cuda.stream(None)` does nothing.

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        """Look a request up, and mark the chunks that hit the GPU's prefix cache as already stored.

        For such chunks, a sliding-window layer may no longer have KV. After a skipped or failed
        lookup, LMCache would store them anyway, with that layer's part invalid.
        """
        found = self._look_up(request, num_computed_tokens)
        tracker = self.request_trackers[request.request_id]
        chunk_tokens = self.scheduler_adapter.lmcache_tokens_per_chunk
        on_gpu = num_computed_tokens - num_computed_tokens % chunk_tokens
        tracker.num_stored_tokens = max(tracker.num_stored_tokens, on_gpu)
        return found

    def _look_up(self, request: Any, num_computed_tokens: int) -> Any:
        """Look a request up in the tiers. For a new request, wait a moment for the answer.

        LMCache's connector sends a lookup and returns at once, so even a miss delays the request by
        one engine step. The answer usually comes in a few milliseconds, during which the GPU is
        still busy with the previous step.
        """
        is_new = request.request_id not in self.request_trackers
        tracker = self._get_or_create_request_tracker(request)
        if (tracker.request_configs or {}).get("lmcache.skip_load"):
            # The request bypasses the KV tiers. Don't ask LMCache's server, which may be down.
            return 0, False
        if check := Check.of(tracker.request_configs):
            tracker.cache_salt = check.salt
        elif self._copies_back and tracker.max_offload_tokens is None:
            tracker.request_configs = (tracker.request_configs or {}) | {COPY_BACK_PARAM: True}
        deadline = time.monotonic() + ANSWER_SECONDS
        while True:
            tokens, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
            if tokens is not None or not is_new:
                return tokens, is_async
            if time.monotonic() > deadline:
                self._poller.watch(request.request_id)
                return tokens, is_async
            time.sleep(_POLL_SECONDS)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        """Let a copy from RAM to the GPU run during this step's forward pass, and not after it."""
        metadata = super().build_connector_meta(scheduler_output)
        while self._last_stores:
            metadata.add_request_metadata(self._last_stores.pop())
        for transfer in metadata.requests:
            if transfer.direction == "RETRIEVE":
                self._copies.begin(transfer.request_id)
                # Despite its name, this flag makes vLLM start loads before the forward pass, and
                # does not make it wait for them.
                scheduler_output.has_sync_kv_loads = True
        return metadata

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Start loads on an idle CUDA stream, so that they do not wait behind queued kernels.

        That is safe, because with `defer_block_free` vLLM never gives a load a block that a running
        step still uses.
        """
        with torch.cuda.stream(self._idle_stream):
            super().start_load_kv(forward_context, **kwargs)

    def update_connector_output(self, connector_output: Any) -> None:
        """Tell the scheduler of loads that have just ended, and hide abandoned requests from it.

        With async scheduling, the worker's list of finished transfers is two steps old by the time
        the scheduler reads it, so the worker's futures are checked directly.
        """
        super().update_connector_output(connector_output)
        received = set(connector_output.finished_recving or ())
        # The worker's futures are in this process only if the engine has a single GPU.
        if has_kv_transfer_group() and self._vllm_config.parallel_config.world_size == 1:
            worker = get_kv_transfer_group().worker_adapter
            for request_id in take_succeeded(worker.retrieve_futures):
                worker.retrieve_events.pop(request_id, None)
                received.add(request_id)
        self._copies.note_received(received)
        sent = set(connector_output.finished_sending or ())
        connector_output.finished_recving = received
        connector_output.finished_sending = self._copies.without_abandoned(sent)

    def request_finished(self, request: Any, block_ids: list[int]) -> Any:
        self._copies.note_request_ended(request.request_id)
        if request.status in _ENDED_WHOLE:
            self._copy_back(self.request_trackers[request.request_id])
        return super().request_finished(request, block_ids)

    def _copy_back(self, tracker: Any) -> None:
        """Store the prompt in the next step, to restore what RAM evicted while the GPU held it."""
        if COPY_BACK_PARAM in (tracker.request_configs or {}):
            tracker.num_stored_tokens = 0
            sizes = self.scheduler_adapter.lmcache_tokens_per_chunk, self._group_tokens_per_block
            if store := LMCacheMPRequestMetadata.GetStoreMetadata(tracker, *sizes):
                self._last_stores.append(store)

    def _report_block_allocation_deltas(self, scheduler_output: Any) -> None:
        """Skip a report for LMCache's statistics that copies whole prompts in every step."""
