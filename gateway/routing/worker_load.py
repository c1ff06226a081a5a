"""What the scheduler tracks for one worker: its cache, its requests and its prefill backlog."""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass

from engines.vllm.metrics import EngineMetrics
from gateway.routing.kv_usage import KvUsage
from gateway.routing.moving_average import MovingAverage, RecentRate
from gateway.routing.prefix_index import DEFAULT_CAPACITY_TOKENS, PrefixIndex
from gateway.routing.schedulable import Schedulable
from gateway.routing.ticket import Ticket, Usage
from gateway.routing.tier_index import NO_LOADS, RecomputePrice, TierIndex, TierPlan
from gateway.routing.ttft_model import TRUSTED_SAMPLES, Prefill, TtftModel

# An estimate of a prompt's cached tokens can be wrong by about this many, because of the chat
# template and rounding to whole KV blocks.
ESTIMATE_ERROR_TOKENS = 256
# Prompts are matched in whole blocks, so an estimate of the cached tokens can be wrong by up to
# about this share of the prompt.
MATCH_ERROR = 0.15
# An engine counts a cached block's age from the end of its request. So a request that ran for
# longer than this has its prompt marked as used again when it ends.
LONG_REQUEST_SECONDS = 0.1
MAX_UNTIMED_PREFILLS = 1024
# The share of its time that a GPU spends on prefills is averaged over about this long.
PREFILL_SHARE_SECONDS = 3.0
MAX_PREFILL_SHARE = 0.8
# A prefill pauses every reply that the worker is generating. Each paused reply adds this share of
# the prefill's duration to its cost, because a pause matters less than a late first token.
PAUSED_REPLY_WEIGHT = 0.05


@dataclass(eq=False, slots=True, kw_only=True)
class Lease:
    """One request that is running on one worker. The gateway counts its requests only by leases."""

    ticket: Ticket
    load: "WorkerLoad"
    reason: str
    # The worker's prefix index when the request began. A worker that loses its cache gets a new
    # index, which this request must not update.
    prefix_index: PrefixIndex
    matched_blocks: int
    match_last_used_at: float
    prefill: Prefill
    began: float
    # How long this request's prefill is expected to delay the next one, and when it should end.
    prefill_seconds: float
    prefill_due: float
    tier_plan: TierPlan
    recompute_price: RecomputePrice | None
    first_output_at: float | None = None

    @property
    def worker(self) -> Schedulable:
        return self.load.worker

    @property
    def predicted_cached_tokens(self) -> int:
        return self.ticket.prompt.tokens_in(self.matched_blocks)


@dataclass(slots=True)
class Accuracy:
    """Compares predicted with actual cached tokens, summed over the replies that report them."""

    prompt: int = 0
    predicted: float = 0.0
    actual: int = 0
    error: float = 0.0


class WorkerLoad:
    def __init__(self, worker: Schedulable, tiers: TierIndex | None = None) -> None:
        self.worker = worker
        self.tiers = tiers
        self.leases: set[Lease] = worker.activity.leases
        self.prefix_index = PrefixIndex()
        self.kv_usage = KvUsage()
        self.kv_capacity_tokens = math.inf
        self.own_ttft = TtftModel()
        # Workers of similar speed are scored with one TTFT model, so that noise favours none of
        # them.
        self.scoring_ttft = self.own_ttft
        self.accuracy = Accuracy()
        # The learnt ratio of a prompt's real tokens to the gateway's estimate, which uses no
        # tokenizer.
        self.token_ratio = MovingAverage(1.0, 200)
        self.lease_seconds = MovingAverage(0.0, 50)
        # Foreign requests are those that reach the engine from other gateways or clients.
        self.foreign_running = self.foreign_waiting = 0
        self.foreign_tokens = 0.0
        self.engine_queued_since: float | None = None
        # The engine's batch size is its --max-num-seqs, or is learnt when requests queue there.
        self.max_running = worker.max_running or math.inf

        # Among workers of equal cost, the one that least recently won such a tie is chosen.
        # Requests that compute nothing, such as /tokenize, rotate separately, so that they do not
        # disturb the rotation of the others.
        self._last_compute_turn = self._last_other_turn = 0
        self._prefills: deque[Lease] = deque()
        # These prefills have ended, but were not streamed, so only the engine has timed them.
        self._untimed: deque[Prefill] = deque(maxlen=MAX_UNTIMED_PREFILLS)
        # Some models, such as those with sliding windows, keep KV for only a share of the tokens.
        self._kv_share = MovingAverage(1.0, 10)
        self._peak_leases = 0
        self._prefill_share = RecentRate(PREFILL_SHARE_SECONDS)
        self._stats = EngineMetrics()

    def forget_cache(self) -> None:
        if self.tiers:
            self.tiers.note_lost_gpu_cache(self.worker)
        self.prefix_index = PrefixIndex()
        self._size_caches()

    def last_turn(self, ticket: Ticket) -> int:
        return self._last_compute_turn if ticket.prompt.tokens else self._last_other_turn

    def take_turn(self, ticket: Ticket, turn: int) -> None:
        if ticket.prompt.tokens:
            self._last_compute_turn = turn
        else:
            self._last_other_turn = turn

    def backlog_seconds(self, now: float) -> float:
        """Estimate how long the engine needs for the prefills that it has already been sent."""
        prefills = self._prefills
        while prefills and prefills[0].prefill_due <= now:
            if prefills[0].ticket.shows_first_token:
                break
            self._untimed.append(prefills.popleft().prefill)
        if not prefills:
            return 0.0
        due = prefills[0].prefill_due
        # If a first token is late, assume that half of its delay so far is still to come.
        overdue_seconds = (now - due - self.own_ttft.fixed_seconds) / 2
        first_seconds = max(due - now, overdue_seconds * self.own_ttft.blocking, 0.0)
        return prefills[-1].prefill_due - due + first_seconds

    def recompute_price(self, prompt_tokens: int, now: float) -> RecomputePrice:
        """Say what a prefill would cost now, including the delay that it would cause others.

        On a GPU that spends the share p of its time on prefills, one more delays the later ones by
        p / (1 - p) times its own length in all.
        """
        tokens = max(1, prompt_tokens)
        seconds_per_token = self.own_ttft.prefill_seconds(tokens, 0) / tokens
        # After a restart nearly every prompt may come from a KV tier, which gives the TTFT model no
        # samples. Until it has enough, use the prefill speed that the tier's check measured.
        checked = self.tiers.tier.prefill_seconds_per_token if self.tiers else None
        if checked and self.own_ttft.samples < TRUSTED_SAMPLES:
            seconds_per_token = checked * self.token_ratio.value
        share = min(MAX_PREFILL_SHARE, self._prefill_share.at(now))
        return RecomputePrice(
            seconds_per_token=seconds_per_token,
            weight=1 / (1 - share) + PAUSED_REPLY_WEIGHT * len(self.leases),
            wait_seconds=self.backlog_seconds(now),
        )

    def plan_loads(self, ticket: Ticket, gpu_tokens: int, now: float) -> TierPlan:
        """Predict what the request would load from the KV tiers if it began here now."""
        if not self.tiers or ticket.bypasses_tiers:
            return NO_LOADS
        price = self.recompute_price(ticket.prompt.tokens, now)
        return self.tiers.plan(self.worker, ticket.prompt, gpu_tokens, price, now)

    def begin(self, ticket: Ticket, reason: str, now: float) -> Lease:
        """Count the request as running on this worker."""
        prompt, index, ttft = ticket.prompt, self.prefix_index, self.own_ttft
        matched_blocks = index.match(prompt)
        cached_tokens = prompt.tokens_in(matched_blocks)
        backlog_seconds = self.backlog_seconds(now)
        plan = self.plan_loads(ticket, cached_tokens, now)
        is_mostly_loaded = plan.is_most_of(prompt.tokens - cached_tokens)
        if plan.load_seconds:
            cached_tokens += plan.ram_tokens + plan.shared_tokens
        prefill_seconds = ttft.prefill_seconds(prompt.tokens, cached_tokens) * ttft.blocking
        prefill_start = max(now, self._prefills[-1].prefill_due) if self._prefills else now
        lease = Lease(
            ticket=ticket,
            load=self,
            reason=reason,
            prefix_index=index,
            matched_blocks=matched_blocks,
            match_last_used_at=index.last_use(prompt, matched_blocks) if matched_blocks else now,
            prefill=Prefill.of(prompt.tokens, cached_tokens, backlog_seconds),
            began=now,
            prefill_seconds=prefill_seconds,
            prefill_due=prefill_start + prefill_seconds,
            tier_plan=plan,
            recompute_price=self.recompute_price(prompt.tokens, now) if self.tiers else None,
        )
        if self.tiers:
            self.tiers.begin(plan, now)
            self._prefill_share.add(prefill_seconds, now)
        # Index the prompt before its prefill, so that requests with the same prefix can be routed
        # to this worker at once.
        index.add(prompt, now=now)
        self.kv_usage.add(prompt)
        self.leases.add(lease)
        # A request that gets most of its prompt from a KV tier stays out of the prefill backlog,
        # because it delays no prefill and may finish out of order.
        if prompt.tokens and not is_mostly_loaded:
            self._prefills.append(lease)
        self._peak_leases = max(self._peak_leases, len(self.leases))
        return lease

    def first_token(self, lease: Lease, now: float) -> None:
        """Learn from a streamed request's first token, and take its prefill off the backlog."""
        # Learn only from a real prefill. If the cache server may have loaded the prompt from disk
        # or S3, learning waits for the end of the reply, which shows whether it did.
        if lease.ticket.prompt.tokens and not (
            lease.tier_plan.load_seconds or self._may_load_unplanned
        ):
            self.own_ttft.learn(lease.prefill, now - lease.began, now)
        if lease in self._prefills:
            # The engine prefills in order of arrival, so all earlier prefills are done too.
            while self._prefills.popleft() is not lease:
                pass
            self._reschedule(now)

    def end(self, lease: Lease, now: float, usage: Usage | None) -> None:
        """Stop counting the request as running, and update the worker's estimates from it."""
        self.leases.remove(lease)
        self.kv_usage.remove(lease.ticket.prompt)
        self.worker.activity.last_served_at = now
        self.worker.activity.note_use(now)
        if lease in self._prefills:
            first = self._prefills[0]
            self._prefills.remove(lease)
            self._reschedule(now if lease is first else first.prefill_due - first.prefill_seconds)
        if lease.first_output_at is None:
            self._unindex_uncomputed(lease)
        else:
            self._learn_from_reply(lease, now, usage)

    def observe(self, stats: EngineMetrics, now: float) -> None:
        """Correct the estimates by a fresh reading of the engine's metrics."""
        self._count_foreign_requests(stats)
        if not stats.waiting:
            self.engine_queued_since = None
        elif not self.engine_queued_since:
            self.engine_queued_since = now
        expected_usage = (
            self.kv_usage.tokens * self.token_ratio.value / (stats.kv_tokens or math.inf)
        )
        if expected_usage > 0.5 and not stats.waiting:
            self._kv_share.add(max(0.01, min(1.0, stats.kv_usage / expected_usage)))
        # If two successive readings show requests waiting and the same number running, that number
        # is the engine's batch size.
        before = self._stats
        # vLLM also counts a request as waiting while it loads from a tier.
        is_loading = self.tiers is not None and self.tiers.may_have_loaded_since(now)
        is_queueing = stats.waiting and before.waiting and not is_loading
        if is_queueing and 0 < stats.running == before.running:
            self.max_running = stats.running
        elif stats.running > self.max_running:
            self.max_running = math.inf
        self.own_ttft.blocking = min(self.own_ttft.blocking, 1 / max(1, stats.engines))
        self._learn_from_histogram(stats, now)
        self._stats = stats
        self._peak_leases = len(self.leases)
        self._size_caches()

    def _count_foreign_requests(self, stats: EngineMetrics) -> None:
        foreign = max(0, stats.running + stats.waiting - self._peak_leases)
        self.foreign_waiting = min(foreign, stats.waiting)
        self.foreign_running = foreign - self.foreign_waiting
        unexplained_tokens = stats.kv_usage * (stats.kv_tokens or 0) - self.kv_usage.tokens
        self.foreign_tokens = max(0.0, unexplained_tokens) if foreign else 0.0

    def _unindex_uncomputed(self, lease: Lease) -> None:
        """Remove from the index the blocks of a request that ended before its first output.

        Blocks that a running request shares are kept, since the engine computes them for that one.
        """
        prompt = lease.ticket.prompt
        shared_tokens = prompt.tokens - self.kv_usage.added_tokens(prompt)
        shared_blocks = bisect_right(prompt.ends, shared_tokens)
        lease.prefix_index.discard(prompt, keep_blocks=max(lease.matched_blocks, shared_blocks))

    def _learn_from_reply(self, lease: Lease, now: float, usage: Usage | None) -> None:
        prompt, index = lease.ticket.prompt, lease.prefix_index
        seconds = now - lease.began
        self.lease_seconds.add(seconds)
        if index.has_evicted and seconds > LONG_REQUEST_SECONDS and index.match(prompt):
            index.add(prompt, now=now)
        is_prefill = prompt.tokens > 0 and not self._may_have_loaded(lease, usage)
        if is_prefill and lease.ticket.shows_first_token:
            if self._may_load_unplanned and lease.first_output_at is not None:
                self.own_ttft.learn(lease.prefill, lease.first_output_at - lease.began, now)
        elif is_prefill:
            # An unstreamed reply's duration is used as a TTFT sample only if the reply has one
            # token, or took less than the predicted TTFT.
            has_one_token = usage is not None and usage.output_tokens <= 1
            if has_one_token or seconds < self.own_ttft.first_token_seconds(lease.prefill):
                self.own_ttft.learn(lease.prefill, seconds, now)
        if usage and prompt.hashes:
            self._compare_with_usage(lease, usage)

    @property
    def _may_load_unplanned(self) -> bool:
        """Whether the cache server may load KV from disk or S3 that routing did not predict."""
        return self.tiers is not None and self.tiers.tier.connector.takes_prices

    def _may_have_loaded(self, lease: Lease, usage: Usage | None) -> bool:
        """Return whether the request may have loaded KV from a tier.

        If so, its TTFT does not measure the GPU's prefill speed.
        """
        if lease.tier_plan.load_seconds:
            return True
        if not (self.tiers and self._may_load_unplanned):
            return False
        if usage is None or usage.cached_tokens is None:
            return self.tiers.may_have_loaded_since(lease.began)
        expected_share = lease.predicted_cached_tokens / lease.ticket.prompt.tokens
        return usage.cached_tokens > (expected_share + MATCH_ERROR) * usage.prompt_tokens

    def _learn_from_histogram(self, stats: EngineMetrics, now: float) -> None:
        """Learn the TTFT of unstreamed requests from the engine's own histogram."""
        self.backlog_seconds(now)
        prefills = self._untimed
        count = stats.first_tokens - self._stats.first_tokens
        if count <= 0:
            return
        # Skip the engine's mean TTFT if most requests in it were streamed or came from other
        # clients, or if any of them may have loaded KV from disk or S3.
        has_loads = self.tiers is not None and self.tiers.may_have_loaded_since(now - 1)
        if len(prefills) >= count / 2 and not has_loads:
            mean = Prefill(
                sum(prefill.new_tokens for prefill in prefills) / len(prefills),
                sum(prefill.token_pairs for prefill in prefills) / len(prefills),
                sum(prefill.backlog_seconds for prefill in prefills) / len(prefills),
            )
            seconds = (stats.first_token_seconds - self._stats.first_token_seconds) / count
            self.own_ttft.learn(mean, seconds, now, min(count, len(prefills)))
        prefills.clear()

    def _compare_with_usage(self, lease: Lease, usage: Usage) -> None:
        prompt = lease.ticket.prompt
        if prompt.tokens >= ESTIMATE_ERROR_TOKENS:
            self.token_ratio.add(max(0.1, min(10, usage.prompt_tokens / prompt.tokens)))
        if usage.cached_tokens is None:
            return
        predicted = lease.predicted_cached_tokens * usage.prompt_tokens / prompt.tokens
        accuracy = self.accuracy
        accuracy.prompt += usage.prompt_tokens
        accuracy.predicted += predicted
        accuracy.actual += usage.cached_tokens
        accuracy.error += abs(predicted - usage.cached_tokens)
        # If an engine reports far fewer cached tokens than predicted, it has evicted that prefix,
        # and therefore everything older too.
        if usage.cached_tokens < (predicted - ESTIMATE_ERROR_TOKENS) / 2:
            lease.prefix_index.expire(lease.match_last_used_at)

    def _reschedule(self, start: float) -> None:
        """Work out when each outstanding prefill should end, if the first begins at `start`."""
        for lease in self._prefills:
            start = lease.prefill_due = start + lease.prefill_seconds

    def _size_caches(self) -> None:
        kv_tokens, ratio = self._stats.kv_tokens, self.token_ratio.value
        self.kv_capacity_tokens = (kv_tokens or math.inf) / ratio / self._kv_share.value
        cache_tokens = self.worker.max_cached_tokens or kv_tokens or DEFAULT_CAPACITY_TOKENS
        self.prefix_index.capacity_tokens = int(cache_tokens / ratio)
