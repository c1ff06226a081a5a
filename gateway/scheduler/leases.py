"""Counts what runs on each worker. A request asks with a Ticket, and runs under a Lease.

A lease is the only thing that counts as load. It runs on one of its worker's ranks: most workers
have one, and a data-parallel engine has several, each with its own batch and prefix cache.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from statistics import fmean
from typing import cast

from msgspec import Struct

from engines.vllm.metrics import EngineMetrics
from gateway.errors import Interruption, Requeued
from gateway.priority import Priority
from gateway.request.fingerprint import Fingerprint
from gateway.scheduler.backlog import PendingPrefill, PrefillBacklog, PrefillShare
from gateway.scheduler.capacity import FULL_KV_USAGE, Capacity, Sent
from gateway.scheduler.estimates import Estimates, Forecast, Usage
from gateway.scheduler.long_steps import LongSteps
from gateway.scheduler.outcomes import Outcomes
from gateway.scheduler.prefix_index import DEFAULT_CAPACITY_TOKENS, PrefixIndex
from gateway.scheduler.schedulable import Schedulable
from gateway.scheduler.tier_index import NO_LOADS, RecomputePrice, TierIndex, TierPlan
from gateway.scheduler.tier_planner import TierPlanner

# A rank's recent traffic is assumed to continue for this many times a request's duration.
TRAFFIC_MEMORY_FACTOR = 10


class QueueRefusal(Enum):
    """Why the scheduler will not give a request a worker."""

    QUEUE_FULL = auto()
    QUEUE_TIMEOUT = auto()
    WORKERS_FAILED = auto()


def _do_nothing(*_: object) -> None:
    pass


class Ticket(Struct, eq=False):
    """A request as the scheduler sees it. Each retry of the request gets a new ticket."""

    prompt: Fingerprint
    workers: tuple[Schedulable, ...]
    # Only a streamed reply shows the gateway when its prefill has ended.
    shows_first_token: bool = False
    session: str | None = None
    key_name: str = ""
    priority: Priority = Priority.NORMAL
    # Set if a tier's KV could be wrong for this request, which then neither loads nor stores any.
    bypasses_tiers: bool = False
    interrupt: Callable[[type[Interruption]], None] = _do_nothing
    # Lists the workers that could serve the request now, including any added while it waited.
    candidates: Callable[[], tuple[Schedulable, ...]] = tuple

    # The scheduler records the arrival time and the queue timeout on submission. Later it stores
    # either a lease on a worker or the reason for refusal, and then calls `on_settled`.
    arrived: float = 0.0
    timeout_seconds: float = math.inf
    lease: "Lease | None" = None
    refusal: QueueRefusal | None = None
    on_settled: Callable[[], None] = _do_nothing
    # The relay sets this once it has read the whole reply.
    usage: Usage | None = None


class Lease(Forecast):
    """One request that is running on one worker."""

    ticket: Ticket
    rank: "Rank"
    load: "WorkerLoad"
    worker: Schedulable
    reason: str
    # A worker that crashes or sleeps gets a new record of failures. This request keeps the old one.
    outcomes: Outcomes
    recompute_price: RecomputePrice | None
    is_background: bool
    # The request's entry in the prefill backlog, or None if it has little or nothing to prefill.
    pending: PendingPrefill | None = None
    first_output_at: float | None = None

    def take_back(self) -> None:
        if self.first_output_at is None:
            self.ticket.interrupt(Requeued)


class Rank:
    """One batch and one prefix cache, with the requests that run there."""

    def __init__(self, load: "WorkerLoad", number: int) -> None:
        self.load = load
        self.number = number
        self.cache = PrefixIndex()
        self.backlog = PrefillBacklog()
        self.prefill_share = PrefillShare()
        tiers, estimates = load.tiers, load.estimates
        self.planner = TierPlanner(tiers, load.worker, estimates, self.backlog) if tiers else None
        self.requests = 0
        # Streamed requests with media and no first token yet. vLLM may still be fetching the media,
        # so they are not counted as generating replies.
        self.awaiting_media: set[Lease] = set()
        self.background_requests = self.background_tokens = 0
        # The start time and the expected prefill seconds of the latest background request.
        self.last_background = -math.inf, 0.0
        self._people_until = -math.inf
        # When this rank last won a tie, so that ranks of equal cost take turns. Requests that
        # compute nothing, such as /tokenize, have their own rotation, under the key False.
        self.last_turn = {True: 0, False: 0}

    @property
    def foreground_requests(self) -> int:
        return self.requests - self.background_requests

    @property
    def used_kv_tokens(self) -> float:
        capacity = self.load.capacity
        replies_tokens = capacity.reply_tokens * self.requests
        return self.cache.running_tokens + replies_tokens + capacity.foreign_tokens

    def expects_people(self, now: float) -> bool:
        return self.foreground_requests > 0 or now < self._people_until

    def plan_loads(self, ticket: Ticket, gpu_tokens: int, now: float) -> TierPlan:
        """Predict what the request would load from the KV tiers if it began here now."""
        if not self.planner or ticket.bypasses_tiers:
            return NO_LOADS
        return self.planner.plan(ticket.prompt, gpu_tokens, now)

    def begin(self, ticket: Ticket, reason: str, now: float) -> Lease:
        load, prompt, cache, planner = self.load, ticket.prompt, self.cache, self.planner
        capacity, ttft = load.capacity, load.estimates.speed.ttft
        matched_blocks = cache.match(prompt)
        gpu_tokens = cache.cached_tokens(prompt, matched_blocks)
        span = cache.last_span(prompt, matched_blocks)
        plan = self.plan_loads(ticket, gpu_tokens, now)
        prefill = ttft.prefill(prompt.tokens, gpu_tokens + plan.tokens, self.backlog.seconds(now))
        is_full = self.used_kv_tokens > FULL_KV_USAGE * capacity.kv_tokens
        lease = Lease(
            prompt=prompt,
            began=now,
            cache=cache,
            matched_blocks=matched_blocks,
            match_idle_since=span.idle_since if span else -math.inf,
            predicted_cached_tokens=gpu_tokens,
            prefill=prefill,
            tier_plan=plan,
            may_be_delayed=prompt.media > 0 or is_full or self.requests >= capacity.batch_size,
            ticket=ticket,
            rank=self,
            load=load,
            worker=load.worker,
            reason=reason,
            outcomes=load.outcomes,
            recompute_price=planner.recompute_price(prompt.tokens, now) if planner else None,
            is_background=ticket.priority is Priority.BACKGROUND,
        )
        seconds = prefill.expected_seconds / capacity.engines
        # A request that gets most of its prompt from a KV tier delays no prefill.
        if prompt.tokens and not plan.is_most_of(prompt.tokens - gpu_tokens):
            # A request with media may reach the GPU after later ones, so they do not wait for it.
            is_streamed = ticket.shows_first_token and not prompt.media
            latency_seconds = ttft.fixed_seconds if is_streamed else None
            lease.pending = self.backlog.add(PendingPrefill(prefill, seconds, latency_seconds), now)
        memory_seconds = TRAFFIC_MEMORY_FACTOR * load.estimates.request_seconds.value
        self.prefill_share.add(seconds, memory_seconds, now)
        if planner:
            planner.begin(plan, seconds, now)
        idle_tokens = max(0, gpu_tokens - span.start) if span else 0
        load.estimates.note_reuse(
            idle_tokens, prompt.tokens - gpu_tokens, ticket.arrived - lease.match_idle_since
        )
        # The prompt counts as cached before its prefill, so that requests with the same prefix can
        # follow it at once.
        cache.acquire(prompt)
        self.requests += 1
        if prompt.media and ticket.shows_first_token:
            self.awaiting_media.add(lease)
        if lease.is_background:
            self.background_requests += 1
            self.background_tokens += prompt.tokens
            self.last_background = now, seconds
        load.note_start(lease)
        return lease

    def note_first_output(self, lease: Lease, now: float) -> None:
        """Record that the worker has begun to answer. In a stream, that ends the prefill."""
        lease.first_output_at = now
        self.awaiting_media.discard(lease)
        began, seconds = self.last_background
        if lease.is_background and lease.began == began:
            # The next background request waits in proportion to this prefill's duration, so correct
            # an estimate that was too long.
            self.last_background = began, min(seconds, now - began)
        if lease.ticket.shows_first_token:
            self.load.estimates.note_first_token(lease, now)
            if lease.pending:
                self.backlog.finish(lease.pending, now)

    def end(self, lease: Lease, now: float) -> None:
        prompt, usage = lease.prompt, lease.ticket.usage
        self.requests -= 1
        self.awaiting_media.discard(lease)
        if lease.is_background:
            self.background_requests -= 1
            self.background_tokens -= prompt.tokens
        elif prompt.tokens:
            until = now + TRAFFIC_MEMORY_FACTOR * (now - lease.began)
            self._people_until = max(self._people_until, until)
        if lease.pending:
            self.backlog.cancel(lease.pending, now)
        # With no output, the prefill may not have run, so only the blocks that matched stay cached.
        blocks = lease.matched_blocks if lease.first_output_at is None else len(prompt.hashes)
        lease.cache.release(prompt, now, blocks, usage.output_tokens if usage else 0)
        self.load.note_end(lease, now)


class WorkerLoad:
    def __init__(self, worker: Schedulable, tiers: TierIndex | None = None) -> None:
        self.worker = worker
        self.tiers = tiers
        self.leases = cast(set[Lease], worker.activity.leases)
        self.outcomes = Outcomes()
        self.capacity = Capacity(worker)
        self.estimates = Estimates(tiers)
        self.speed = self.estimates.speed
        self.ranks = [Rank(self, number) for number in range(worker.ranks)]
        self.long_steps = LongSteps()
        self._most_leases = 0
        self._new_processes = worker.new_processes

    def note_start(self, lease: Lease) -> None:
        self.worker.activity.note_start(lease, lease.began)
        self._most_leases = max(self._most_leases, len(self.leases))
        self.estimates.note_start(lease, lease.ticket.shows_first_token)
        if lease.prompt.tokens:
            self.outcomes.note_start(lease.began)

    def note_end(self, lease: Lease, now: float) -> None:
        self.capacity.note_end()
        self.worker.activity.note_end(lease, now)
        if lease.first_output_at is not None:
            first_token_at = lease.first_output_at if lease.ticket.shows_first_token else None
            self.estimates.note_reply(lease, first_token_at, lease.ticket.usage, now)

    def forget_cache(self) -> None:
        if self.tiers:
            self.tiers.note_lost_gpu_cache(self.worker)
        for rank in self.ranks:
            rank.cache = PrefixIndex()
        self._size_caches()

    def observe(self, stats: EngineMetrics, now: float) -> None:
        """Correct the estimates by a fresh reading of the engine's metrics."""
        ranks = self.ranks
        self.estimates.note_metrics(stats, now)
        has_background = any(rank.background_requests for rank in ranks)
        self.long_steps.observe(self.capacity.stats, stats, has_background, now)
        if self._new_processes != self.worker.new_processes:
            # The engine has restarted, perhaps with other flags or another model.
            self._new_processes, self.capacity = self.worker.new_processes, Capacity(self.worker)
            self.speed.forget()
        sent = Sent(
            peak_requests=self._most_leases / len(ranks),
            running_tokens=fmean(rank.cache.running_tokens for rank in ranks),
            real_per_estimated_token=self.estimates.ratio,
            may_be_loading=self.tiers is not None and self.tiers.may_have_loaded_since(now),
        )
        self.capacity.observe(stats, sent, now)
        self._most_leases = len(self.leases)
        if stats.engines and not stats.waiting:
            for rank in ranks:
                rank.backlog.note_empty_queue(now)
        self._size_caches()

    def _size_caches(self) -> None:
        kv_tokens, idle_tokens = self.capacity.kv_tokens, self.worker.max_cached_tokens
        kv_tokens = kv_tokens if kv_tokens < math.inf else DEFAULT_CAPACITY_TOKENS
        for rank in self.ranks:
            # The prefix index does not track running replies, so subtract their KV from its size.
            replies_tokens = self.capacity.reply_tokens * rank.requests
            rank.cache.capacity_tokens = max(kv_tokens / 2, kv_tokens - replies_tokens)
            if idle_tokens:
                rank.cache.max_idle_tokens = idle_tokens / self.estimates.ratio
