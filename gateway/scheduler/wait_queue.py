"""Orders the requests that wait for a worker.

A lane is the requests that have the same priority, API key and set of workers. Higher priorities go
first. Within a priority, keys get equal prefill time, and within a lane the shortest prefill goes
first.
"""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter, itemgetter

from gateway.priority import LEVELS, Priority
from gateway.scheduler.leases import Lease, Rank, Ticket, WorkerLoad
from gateway.scheduler.offer import Offer
from gateway.scheduler.schedulable import Schedulable

# A request moves up the queue as if each second of waiting shortened its prefill by this much.
AGING_RATE = 0.03
# Each request is charged to its API key as this much time on top of its prefill. Otherwise a key
# that sends only cached prompts would always go first.
TURN_SECONDS = 0.01
# So that a lower priority is not starved, its oldest request goes next once higher priorities have
# had this many times the prefill time that it needs.
PRIORITY_RATIO = 20
# A waiting request remembers this many of the ranks that have the most of its prompt cached.
MAX_HOLDERS = 3

_SORT_KEY = attrgetter("sort_key")


@dataclass(eq=False, slots=True)
class Waiter:
    """A queued request, with its best cache match and what its lane is sorted by."""

    ticket: Ticket
    lane: "Lane"
    # A deferred request waits because it would evict recently used KV. Such requests are listed
    # apart, so that many of them do not hide the requests that could start.
    is_deferred: bool = False
    holders: list[Rank] = field(default_factory=list)
    first_missing_block: int | None = None
    prefill_seconds: float = 0.0
    # All requests age at the same rate, so the passing of time never changes their order.
    sort_key: float = 0.0
    awaited_offer: Offer | None = None


@dataclass(eq=False, slots=True)
class Lane:
    priority: Priority
    key_name: str
    workers: tuple[Schedulable, ...]
    loads: list[WorkerLoad]
    # When the lane's oldest request became the oldest, which may be long after it arrived.
    oldest_since: float
    # The key has had this much more prefill time than its equal share. It is negative if less.
    ahead_seconds: float = 0.0
    # The prefill time that higher priorities have had since a request of this priority started.
    passed_seconds: float = 0.0
    prefill_seconds: float = 0.0
    by_arrival: dict[Ticket, Waiter] = field(default_factory=dict)
    # Two lists, indexed by `Waiter.is_deferred`.
    sorted_waiters: tuple[list[Waiter], list[Waiter]] = field(default_factory=lambda: ([], []))

    @property
    def oldest(self) -> Ticket:
        return next(iter(self.by_arrival))

    @property
    def ranks(self) -> list[Rank]:
        return [rank for load in self.loads for rank in load.ranks]

    def is_overdue(self, limit_seconds: float, now: float) -> bool:
        """Return whether the oldest request has waited too long, or its priority is owed a turn."""
        if self.oldest_since + limit_seconds <= now:
            return True
        own_seconds = self.passed_seconds and self.by_arrival[self.oldest].prefill_seconds
        return self.passed_seconds > PRIORITY_RATIO * (own_seconds + TURN_SECONDS)


class WaitQueue:
    def __init__(self) -> None:
        # The waiters are kept in order of arrival.
        self.waiters: dict[Ticket, Waiter] = {}
        self.lanes: dict[tuple[Priority, str, tuple[Schedulable, ...]], Lane] = {}
        self._by_missing_block: defaultdict[int | None, dict[Waiter, None]] = defaultdict(dict)

    def add(self, ticket: Ticket, loads: list[WorkerLoad]) -> None:
        key = ticket.priority, ticket.key_name, ticket.workers
        if key not in self.lanes:
            self.lanes[key] = Lane(*key, loads, ticket.arrived)
        lane = self.lanes[key]
        waiter = self.waiters[ticket] = lane.by_arrival[ticket] = Waiter(ticket, lane)
        self._insert(waiter, lane.ranks)

    def remove(self, ticket: Ticket, now: float) -> None:
        waiter = self.waiters.pop(ticket)
        self._take_out(waiter)
        lane = waiter.lane
        if ticket is lane.oldest:
            lane.oldest_since = now
        del lane.by_arrival[ticket]
        if not lane.by_arrival:
            del self.lanes[lane.priority, lane.key_name, lane.workers]

    def restore_arrival_order(self) -> None:
        """Sort by arrival again. A request that changes lanes is added behind newer ones."""
        for waiters in (self.waiters, *(lane.by_arrival for lane in self.lanes.values())):
            for ticket in sorted(waiters, key=attrgetter("arrived")):
                waiters[ticket] = waiters.pop(ticket)

    def defer(self, waiter: Waiter) -> None:
        self._take_out(waiter)
        waiter.is_deferred = True
        self._insert(waiter, waiter.lane.ranks)

    def note_start(self, lease: Lease) -> None:
        """Charge a request's turn to its key, and move up the requests that share its prefix."""
        ticket, seconds = lease.ticket, lease.prefill.expected_seconds + TURN_SECONDS
        equals = []
        for lane in self.lanes.values():
            if lease.worker in lane.workers and lane.priority is ticket.priority:
                equals.append(lane)
            elif lease.worker in lane.workers and LEVELS[lane.priority] > LEVELS[ticket.priority]:
                lane.passed_seconds += seconds
        keys = len({ticket.key_name, *(lane.key_name for lane in equals)})
        for lane in equals:
            lane.passed_seconds, ahead = 0.0, lane.ahead_seconds
            if lane.key_name == ticket.key_name:
                ahead = min(0, ahead) + seconds
            # A key that is being passed over earns credit, but no more than one request's worth.
            lane.ahead_seconds = max(ahead - seconds / keys, min(ahead, -seconds))
        for block in self._by_missing_block.keys() & ticket.prompt.hashes:
            for waiter in list(self._by_missing_block.get(block, ())):
                if lease.worker in waiter.lane.workers:
                    self._take_out(waiter)
                    waiter.is_deferred = False
                    self._insert(waiter, dict.fromkeys([lease.rank, *waiter.holders]))

    def in_order(self, lanes: list[Lane], is_wanted: Callable[[Waiter], bool]) -> Iterator[Waiter]:
        """Yield these lanes' requests in the order in which they should be served.

        Each lane has two sorted lists, the deferred requests and the others. Each list is read only
        up to the first request that `is_wanted` rejects. The caller may start or defer requests
        while it iterates.
        """

        def turns(lane: Lane) -> Iterator[tuple[tuple[int, float, float], Waiter]]:
            level, ahead_seconds = LEVELS[lane.priority], lane.ahead_seconds
            lists = [takewhile(is_wanted, each.copy()) for each in lane.sorted_waiters if each]
            for waiter in heapq.merge(*lists, key=_SORT_KEY) if len(lists) != 1 else lists[0]:
                yield (level, ahead_seconds, waiter.sort_key), waiter
                ahead_seconds += waiter.prefill_seconds + TURN_SECONDS

        merged = heapq.merge(*map(turns, lanes), key=itemgetter(0))
        return filter(is_wanted, map(itemgetter(1), merged))

    def _insert(self, waiter: Waiter, ranks: Iterable[Rank]) -> None:
        """Place the request in its lane by its prefill time on the rank with its longest prefix."""
        ticket, prompt = waiter.ticket, waiter.ticket.prompt
        cached = {
            rank: rank.cache.cached_tokens(prompt, rank.cache.match(prompt)) for rank in ranks
        }
        best, *others = heapq.nlargest(MAX_HOLDERS, cached, key=cached.__getitem__)
        blocks, ttft = best.cache.match(prompt), best.load.speed.ttft
        cached_tokens = cached[best] + best.plan_loads(ticket, cached[best], ticket.arrived).tokens
        waiter.holders = [rank for rank in (best, *others) if cached[rank]]
        waiter.first_missing_block = prompt.hashes[blocks] if blocks < len(prompt.hashes) else None
        waiter.prefill_seconds = ttft.prefill_seconds(prompt.tokens, cached_tokens)
        waiter.sort_key = waiter.prefill_seconds + AGING_RATE * ticket.arrived
        insort(waiter.lane.sorted_waiters[waiter.is_deferred], waiter, key=_SORT_KEY)
        self._by_missing_block[waiter.first_missing_block][waiter] = None
        waiter.lane.prefill_seconds += waiter.prefill_seconds

    def _take_out(self, waiter: Waiter) -> None:
        waiters = waiter.lane.sorted_waiters[waiter.is_deferred]
        del waiters[waiters.index(waiter, bisect_left(waiters, waiter.sort_key, key=_SORT_KEY))]
        block = waiter.first_missing_block
        del self._by_missing_block[block][waiter]
        if not self._by_missing_block[block]:
            del self._by_missing_block[block]
        waiter.lane.prefill_seconds -= waiter.prefill_seconds
