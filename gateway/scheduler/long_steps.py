"""Spaces out background requests on an engine whose steps take seconds, as on a CPU.

All requests that arrive during one step are prefilled together in the next, so a chat among them
waits for every background prompt. The TTFT model can't predict that wait: from prompts that all
have one size, it can't tell prefill time from fixed overhead.
"""

from engines.vllm.metrics import EngineMetrics

# A long step's duration is divided by the number of prefills that it finished. Background requests
# are then spaced by SPACING_FACTOR times that. The gap shrinks by SPACING_DECAY with each reading
# of the metrics that finds the engine making progress.
SPACING_FACTOR = 1.5
SPACING_DECAY = 0.98


class LongSteps:
    def __init__(self) -> None:
        self.is_mid_step = False
        self.spacing_seconds = 0.0
        self._progress_at = 0.0

    def observe(
        self, before: EngineMetrics, stats: EngineMetrics, has_background: bool, now: float
    ) -> None:
        if has_background and stats.tokens_done and stats.tokens_done == before.tokens_done:
            self.is_mid_step = True
            return
        self.spacing_seconds *= SPACING_DECAY
        prefills = stats.first_tokens - before.first_tokens
        if self.is_mid_step and prefills > 1 and stats.continues(before):
            self.spacing_seconds = SPACING_FACTOR * (now - self._progress_at) / prefills
        self.is_mid_step, self._progress_at = False, now
