"""The books on one worker: its cache, its running requests, and the prefill that it owes."""

import math
from bisect import bisect_right
from collections import Counter, deque
from dataclasses import dataclass

from engines.vllm.metrics import EngineMetrics
from engines.workers.worker import Worker
from gateway.routing.kv_usage import KvUsage
from gateway.routing.prefix_index import DEFAULT_CAPACITY_TOKENS, PrefixIndex
from gateway.routing.ticket import Ticket, Usage
from gateway.routing.tier_index import TierIndex
from gateway.routing.ttft_model import Average, Prefill, TtftModel

GROSS_MISS_TOKENS = 256
LONG_SECONDS = 0.1  # a briefer request's blocks age hardly at all while it runs


@dataclass(eq=False, slots=True)
class Lease:
    """One request on one worker. Nothing else counts load."""

    ticket: Ticket
    replica: "WorkerLoad"
    reason: str
    prefix_index: PrefixIndex  # no longer the replica's, once the worker has lost its cache
    matched: int  # blocks
    matched_use: float
    work: Prefill
    began: float
    seconds: float  # by which its prefill delays the next
    due: float  # when that should be over
    first_output: float | None = None

    @property
    def worker(self) -> Worker:
        return self.replica.worker

    @property
    def predicted_tokens(self) -> int:
        return self.ticket.prompt.tokens_in(self.matched)


@dataclass(slots=True)
class Accuracy:
    """Cached tokens, over the replies that reported them."""

    prompt: int = 0
    predicted: float = 0.0
    actual: int = 0
    error: float = 0.0


class WorkerLoad:
    def __init__(self, worker: Worker, tiers: TierIndex | None = None) -> None:
        self.worker = worker
        self.tiers = tiers
        self.generation = worker.generation
        self.prefix_index = PrefixIndex()
        self.kv_usage = KvUsage()
        self.leases: set[Lease] = set()
        self.costs = TtftModel()
        self.curve = self.costs  # to compare it by: its equals', unless it really differs
        self.accuracy = Accuracy()
        self.token_ratio = Average(1.0, 200)  # the engine's tokens in one of our estimate's
        self.lease_seconds = Average(0.0, 50)
        self.foreign_running = self.foreign_waiting = 0
        self.foreign_tokens = 0.0
        self.engine_queued_since: float | None = None
        # When it last won a tie, apart for requests that compute, so that tokenizing skips no turn.
        self.turns = {False: 0, True: 0}
        self.kv_capacity = math.inf
        # Its --max-num-seqs, if that is given or once it has been seen to queue at that.
        self.max_running = (worker.launch and worker.launch.max_running) or math.inf
        self.tier_tokens: Counter[str] = Counter()  # expected from under the GPU, by tier

        self._prefills: deque[Lease] = deque()
        self._unseen: deque[Prefill] = deque(maxlen=1024)  # prefills that ended with no sign to us
        self._kv_scale = Average(1.0, 10)
        self._peak_leases = 0
        self._stats = EngineMetrics()

    def forget(self) -> None:
        self.prefix_index = PrefixIndex()
        self._size_caches()

    def backlog(self, now: float) -> float:
        """Seconds of prefill that it still owes."""
        prefills = self._prefills
        while prefills and prefills[0].due <= now and not prefills[0].ticket.shows_first_token:
            self._unseen.append(prefills.popleft().work)
        if not prefills:
            return 0.0
        head = prefills[0]
        # A first token that is late is expected to be later still.
        lateness = (now - head.due - self.costs.fixed) / 2
        return (
            prefills[-1].due - head.due + max(head.due - now, lateness * self.costs.blocking, 0.0)
        )

    def begin(self, ticket: Ticket, reason: str, now: float) -> Lease:
        prompt, prefix_index, costs = ticket.prompt, self.prefix_index, self.costs
        matched, ahead = prefix_index.match(prompt), self.backlog(now)
        cached = prompt.tokens_in(matched)
        seconds = costs.prefill(prompt.tokens, cached) * costs.blocking
        start = max(now, self._prefills[-1].due) if self._prefills else now
        used = prefix_index.last_use(prompt, matched) if matched else now
        work = Prefill.of(prompt.tokens, cached, ahead)
        lease = Lease(
            ticket, self, reason, prefix_index, matched, used, work, now, seconds, start + seconds
        )
        prefix_index.add(
            prompt, now=now
        )  # at once, so that requests during its prefill can follow it
        self.kv_usage.add(prompt)
        self.leases.add(lease)
        if prompt.tokens:
            self._prefills.append(lease)
        self._peak_leases = max(self._peak_leases, len(self.leases))
        self.worker.activity.in_flight += 1
        return lease

    def first_token(self, lease: Lease, now: float) -> None:
        if lease.ticket.prompt.tokens:
            self.costs.learn(lease.work, now - lease.began, now)
        if lease in self._prefills:
            # The engine works in order, so what came before it is done too.
            while self._prefills.popleft() is not lease:
                pass
            self._reschedule(now)

    def end(self, lease: Lease, now: float, usage: Usage | None) -> None:
        prompt, activity = lease.ticket.prompt, self.worker.activity
        self.leases.remove(lease)
        self.kv_usage.remove(prompt)
        activity.in_flight -= 1
        activity.last_served = activity.last_used = now
        if lease in self._prefills:
            was_next = lease is self._prefills[0]
            self._prefills.remove(lease)
            self._reschedule(now if was_next else self._prefills[0].due - self._prefills[0].seconds)
        if lease.first_output is None:
            # Others may have followed it, and the engine computes for them what they share.
            needed = prompt.tokens - self.kv_usage.extra(prompt)
            lease.prefix_index.discard(
                prompt, keep=max(lease.matched, bisect_right(prompt.ends, needed))
            )
            return
        took = now - lease.began
        self.lease_seconds.add(took)
        if (
            lease.prefix_index.has_evicted
            and took > LONG_SECONDS
            and lease.prefix_index.match(prompt)
        ):
            lease.prefix_index.add(prompt, now=now)  # the engine counts a block's age from here
        if prompt.tokens and not lease.ticket.shows_first_token:
            brief = usage and usage.output_tokens <= 1
            if brief or took < self.costs.first_token(lease.work):
                self.costs.learn(lease.work, took, now)
        if usage and prompt.hashes:
            self._compare(lease, usage)

    def observe(self, stats: EngineMetrics, now: float) -> None:
        """Take in the engine's own figures."""
        foreign = max(0, stats.running + stats.waiting - self._peak_leases)
        self.foreign_waiting = min(foreign, stats.waiting)
        self.foreign_running = foreign - self.foreign_waiting
        held = stats.kv_usage * (stats.kv_tokens or 0) - self.kv_usage.tokens
        self.foreign_tokens = max(0.0, held) if foreign else 0.0
        self.engine_queued_since = (self.engine_queued_since or now) if stats.waiting else None
        believed = self.kv_usage.tokens * self.token_ratio.value / (stats.kv_tokens or math.inf)
        if believed > 0.5 and not stats.waiting:  # some models keep less KV than a token each
            self._kv_scale.add(max(0.01, min(1.0, stats.kv_usage / believed)))
        before = self._stats
        if stats.waiting and before.waiting and 0 < stats.running == before.running:
            self.max_running = stats.running
        elif stats.running > self.max_running:
            self.max_running = math.inf
        self.costs.blocking = min(self.costs.blocking, 1 / max(1, stats.engines))
        self._learn_from_histogram(stats, now)
        self._stats, self._peak_leases = stats, len(self.leases)
        self._size_caches()

    def _learn_from_histogram(self, stats: EngineMetrics, now: float) -> None:
        """Unstreamed replies show no first token, but the engine has timed them."""
        self.backlog(now)
        count, works = stats.first_tokens - self._stats.first_tokens, self._unseen
        if count <= 0:
            return
        if count / 2 <= len(works):  # or else most were streamed, or somebody else's
            parts = zip(*((work.tokens, work.pairs, work.ahead) for work in works), strict=True)
            mean = Prefill(*(sum(part) / len(works) for part in parts))
            seconds = (stats.first_token_seconds - self._stats.first_token_seconds) / count
            self.costs.learn(mean, seconds, now, min(count, len(works)))
        works.clear()

    def _compare(self, lease: Lease, usage: Usage) -> None:
        prompt = lease.ticket.prompt
        if prompt.tokens >= GROSS_MISS_TOKENS:  # in a shorter one, the chat template dominates
            self.token_ratio.add(max(0.1, min(10, usage.prompt_tokens / prompt.tokens)))
        if usage.cached_tokens is None:
            return
        predicted = lease.predicted_tokens * usage.prompt_tokens / prompt.tokens
        accuracy = self.accuracy
        accuracy.prompt += usage.prompt_tokens
        accuracy.predicted += predicted
        accuracy.actual += usage.cached_tokens
        accuracy.error += abs(predicted - usage.cached_tokens)
        if usage.cached_tokens < (predicted - GROSS_MISS_TOKENS) / 2:
            lease.prefix_index.expire(lease.matched_use)

    def _reschedule(self, start: float) -> None:
        for lease in self._prefills:
            start = lease.due = start + lease.seconds

    def _size_caches(self) -> None:
        tokens, ratio, launch = self._stats.kv_tokens, self.token_ratio.value, self.worker.launch
        self.kv_capacity = (tokens or math.inf) / ratio / self._kv_scale.value
        cached = (launch and launch.cache_tokens) or tokens or DEFAULT_CAPACITY_TOKENS
        self.prefix_index.capacity = int(cached / ratio)
