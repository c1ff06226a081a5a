"""LMCache's multiprocess connector for vLLM, without the engine step that each lookup costs."""

import time
from typing import Any

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector

from .lookup import Check

ANSWER_SECONDS = 0.008
_POLL_SECONDS = 0.0003


class KvgateConnector(LMCacheMPConnector):  # type: ignore[misc]
    """Waits a moment for the answer to a new lookup.

    LMCache's connector sends a lookup and returns at once, so even a miss sits out an engine step,
    which may be another request's whole prefill. The answer usually takes a millisecond or two,
    during which the GPU is still busy with the step before.
    """

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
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
            if tokens is not None or not is_new or time.monotonic() > deadline:
                return tokens, is_async
            time.sleep(_POLL_SECONDS)

    def _report_block_allocation_deltas(self, scheduler_output: Any) -> None:
        """Skip a report for LMCache's statistics that copies whole prompts in every step."""
