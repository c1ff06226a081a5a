"""LMCache's multiprocess connector for vLLM, without the engine steps that a hit sits out."""

import time
from functools import cached_property
from typing import Any

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector

from .lookup import Check
from .poller import LookupPoller

ANSWER_SECONDS = 0.008
_POLL_SECONDS = 0.0003


class KvgateConnector(LMCacheMPConnector):  # type: ignore[misc]
    """An engine step may be another request's whole prefill, so each one that is spared counts."""

    @cached_property
    def _poller(self) -> LookupPoller:
        return LookupPoller(self.scheduler_adapter.check_lookup_result)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        """Look a request up in the tiers, and wait a moment for the answer if it is new.

        LMCache's connector sends a lookup and returns at once, so even a miss sits out a step. The
        answer usually takes a few milliseconds, while the GPU is still busy with the step before.
        """
        is_new = request.request_id not in self.request_trackers
        tracker = self._get_or_create_request_tracker(request)
        if (tracker.request_configs or {}).get("lmcache.skip_load"):
            # The request bypasses the KV tiers. Don't ask LMCache's server, which may be down.
            return 0, False
        if check := Check.of(tracker.request_configs):
            tracker.cache_salt = check.salt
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
        if any(transfer.direction == "RETRIEVE" for transfer in metadata.requests):
            # This flag only makes vLLM start the step's loads first. It does not wait for them.
            scheduler_output.has_sync_kv_loads = True
        return metadata

    def _report_block_allocation_deltas(self, scheduler_output: Any) -> None:
        """Skip a report for LMCache's statistics that copies whole prompts in every step."""
