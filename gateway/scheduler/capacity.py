"""Reads from a worker's flags and metrics how much each of its ranks can hold."""

import math
from typing import NamedTuple

from engines.vllm.metrics import EngineMetrics
from gateway.scheduler.schedulable import Schedulable
from gateway.scheduler.ttft_model import MovingAverage

# Above this KV usage, a queue in the engine may be due to a lack of memory and not a full batch.
FULL_KV_USAGE = 0.8
# A measured batch size may be too low, because requests also queue behind a long prefill. So the
# engine is sent this multiple of that size, which lets it show that it can run more.
OVERBOOKING = 1.25


class Sent(NamedTuple):
    """The gateway's own load on a worker since the last reading of its metrics, per rank."""

    peak_requests: float
    running_tokens: float
    real_per_estimated_token: float
    # vLLM also counts a request as waiting while it loads from a KV tier.
    may_be_loading: bool


class Capacity:
    """The batch size and KV cache size of one rank, in tokens as the gateway estimates them."""

    def __init__(self, worker: Schedulable) -> None:
        self.stats = EngineMetrics()
        # The number of engines that serve one rank. It is above 1 behind a load balancer.
        self.engines = float(worker.engines or 1)
        self.batch_size: float = worker.max_running or math.inf
        self._most_running = 0.0
        self._ended_requests = 0
        self.kv_tokens = math.inf
        # The average KV that a running request holds beyond its prompt, mostly for its reply.
        self.reply_tokens = 0.0
        # Foreign requests are those that reach the engine from other gateways or clients.
        self.foreign_running = self.foreign_waiting = self.foreign_tokens = 0.0
        self.queued_since: float | None = None
        self._worker = worker
        # Some models, such as those with sliding windows, keep KV for only a share of the tokens.
        self._kv_share = MovingAverage(1.0, 10)

    @property
    def growth(self) -> float:
        """How many background requests may run on a rank, beyond FIRST_BACKGROUND_REQUESTS.

        It is twice the most requests that the engine has run at once. If the last metrics showed no
        queue in the engine, each request that has ended since then adds one.
        """
        return 2 * self._most_running + self._ended_requests / self._worker.ranks

    def note_end(self) -> None:
        self._ended_requests += not self.stats.waiting

    def observe(self, stats: EngineMetrics, sent: Sent, now: float) -> None:
        worker, before, self.stats = self._worker, self.stats, stats
        self.engines = max(1, (worker.engines or stats.engines) / worker.ranks)
        self.queued_since = (self.queued_since or now) if stats.waiting else None
        if not stats.engines:
            return
        self._ended_requests = 0
        # Convert the metrics to one rank's. vLLM reports the sum over its data-parallel ranks,
        # while a load balancer passes on the metrics of only one of its engines.
        scale = (worker.engines or stats.engines) / stats.engines / worker.ranks
        running, waiting = stats.running * scale, stats.waiting * scale
        foreign = 0 if scale > 1 else max(0, running + waiting - sent.peak_requests)
        self.foreign_waiting = min(foreign, waiting)
        self.foreign_running = foreign - self.foreign_waiting
        if not worker.max_running:
            self._measure_batch(before, running, sent)
        self._most_running = max(self._most_running, running)
        if stats.kv_tokens:
            size_tokens = stats.kv_tokens * scale / sent.real_per_estimated_token
            self._measure_kv(size_tokens, running, sent.running_tokens)

    def _measure_batch(self, before: EngineMetrics, running: float, sent: Sent) -> None:
        """Infer the engine's `max_num_seqs`, which its metrics do not report.

        The batch is full if requests stay queued although KV is free, while the number that run
        stays at the highest ever seen.
        """
        stats = self.stats
        is_queueing = stats.waiting and before.waiting and not sent.may_be_loading
        # vLLM updates its gauges only after a step, so a long step leaves them out of date.
        is_fresh = stats.tokens_done is None or stats.tokens_done != before.tokens_done
        is_at_most = stats.running == before.running and running == self._most_running > 0
        took_all = sent.peak_requests >= self.batch_size and not stats.waiting
        if running > self._most_running or took_all:
            self.batch_size = math.inf
        elif is_queueing and is_fresh and is_at_most and stats.kv_usage < FULL_KV_USAGE:
            self.batch_size = max(running + 2, math.ceil(OVERBOOKING * running))

    def _measure_kv(self, size_tokens: float, running: float, prompt_tokens: float) -> None:
        usage = self.stats.kv_usage
        if prompt_tokens > size_tokens / 2 and not self.stats.waiting:
            self._kv_share.add(max(0.01, min(1, usage * size_tokens / prompt_tokens)))
        self.kv_tokens = size_tokens / self._kv_share.value
        other_tokens = max(0, usage * self.kv_tokens - prompt_tokens)
        self.foreign_tokens = other_tokens if self.foreign_running else 0
        if running and not self.foreign_running:
            self.reply_tokens = other_tokens / running
