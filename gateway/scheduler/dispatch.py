"""Decides which of the waiting requests start now, and on which ranks.

An engine serves requests in order of arrival, so a request sent to a busy one is stuck there. While
it is held in the gateway, cheaper requests can pass it, and it can take whichever rank comes free.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter

from gateway.priority import Priority
from gateway.scheduler.leases import Rank
from gateway.scheduler.limits import LIMITS, backlog, idle_kv
from gateway.scheduler.offer import Offer
from gateway.scheduler.policy import RoutingPolicy, seconds_until_place, usable
from gateway.scheduler.schedulable import Schedulable
from gateway.scheduler.wait_queue import Lane, Waiter, WaitQueue

# To bound its CPU time, a pass over the queue gives up on a model after this many requests that
# can't start. A request counts four times if no rank would take it, or if it waits to avoid
# evicting recently used KV, because the requests behind it are then unlikely to start either.
MAX_HELD = 16
# To save CPU time, a queued request considers only the ranks that have its prefix cached, and this
# many of the least busy ranks.
MAX_PRICED = 6
# With many workers, the queue is scanned every millisecond. To save CPU time, a request that has
# chosen to wait for a rank's prefills keeps that choice for this long, unless they end early.
KEEP_SECONDS = 0.05

_Demand = tuple[tuple[Schedulable, ...], Priority]


class Dispatch:
    """One pass over the queue."""

    def __init__(self, queue: WaitQueue, policy: RoutingPolicy, now: float) -> None:
        # The next pass is due after this time, when the first held request may be able to start.
        self.retry_seconds = math.inf
        self._queue = queue
        self._policy = policy
        self._now = now
        self._held: Counter[tuple[_Demand, bool]] = Counter()
        # Caches which ranks have room for each set of workers and priority, until a request starts.
        self._known: dict[_Demand, _Ranks] = {}

    def starts(self, overdue_seconds: float) -> Iterator[Offer]:
        """Yield each request's chosen offer. The caller starts it before asking for the next."""
        queue, policy, now = self._queue, self._policy, self._now
        lanes = [lane for lane in queue.lanes.values() if self._has_chance(lane)]

        # To prevent starvation, a request that has waited too long goes to any rank with room in
        # its batch, even if waiting for another rank would be cheaper.
        for lane in sorted(lanes, key=attrgetter("oldest_since")):
            if lane.is_overdue(overdue_seconds, now) and (ranks := self._ranks_of(lane)).with_place:
                plain = policy.plain_choice(lane.oldest, ranks.usable, now)
                yield plain or policy.choose(lane.oldest, ranks.with_place, now, {})
                self._known.clear()

        # In the queue's order, each request takes its cheapest rank, or else waits for that rank.
        reserved: dict[Rank, float] = {}
        for waiter in queue.in_order(lanes, self._is_worth_a_look):
            offer = self._kept_choice(waiter, reserved) or policy.choose(
                waiter.ticket, self._ranks_to_price(waiter), now, reserved
            )
            if not offer.hold_seconds:
                yield offer
                self._known.clear()
                continue
            waiter.awaited_offer = offer
            self.retry_seconds = min(self.retry_seconds, offer.hold_seconds)
            if offer.held_by is not idle_kv:
                reserved[offer.rank] = reserved.get(offer.rank, 0) + offer.prefill_seconds
            elif not waiter.is_deferred:
                queue.defer(waiter)
                continue
            is_hopeless = offer.all_ranks_hold or waiter.is_deferred
            self._held[_demand_of(waiter.lane), waiter.is_deferred] += 4 if is_hopeless else 1

    def _has_chance(self, lane: Lane) -> bool:
        ranks = self._ranks_of(lane)
        return bool(ranks.with_place or (ranks.usable and ranks.may_be_plain))

    def _is_worth_a_look(self, waiter: Waiter) -> bool:
        held = self._held[_demand_of(waiter.lane), waiter.is_deferred]
        return held < MAX_HELD and self._has_chance(waiter.lane)

    def _kept_choice(self, waiter: Waiter, reserved: dict[Rank, float]) -> Offer | None:
        offer = waiter.awaited_offer
        if not offer or offer.held_by is not backlog or offer.all_ranks_hold:
            return None
        rank, age_seconds = offer.rank, self._now - offer.now
        left_seconds = min(KEEP_SECONDS, offer.hold_seconds) - age_seconds
        ahead_seconds = rank.backlog.seconds(self._now) + reserved.get(rank, 0)
        is_early = ahead_seconds < offer.backlog_seconds - age_seconds - KEEP_SECONDS / 10
        if left_seconds <= 0 or is_early or rank not in self._ranks_of(waiter.lane).place_seconds:
            return None
        self.retry_seconds = min(self.retry_seconds, left_seconds)
        return offer

    def _ranks_to_price(self, waiter: Waiter) -> list[Rank]:
        ranks = self._ranks_of(waiter.lane)
        if len(ranks.usable) <= MAX_PRICED or ranks.may_be_plain:
            return ranks.usable
        holders = [rank for rank in waiter.holders if rank in ranks.place_seconds]
        return list(dict.fromkeys(holders + ranks.least_busy))

    def _ranks_of(self, lane: Lane) -> "_Ranks":
        if (ranks := self._known.get(demand := _demand_of(lane))) is None:
            ranks = self._known[demand] = _Ranks(lane, self._policy, self._now)
            if not ranks.with_place:
                self.retry_seconds = min([self.retry_seconds, *ranks.place_seconds.values()])
        return ranks


class _Ranks:
    """The ranks that some queued requests can use, and the time until each has room for one."""

    def __init__(self, lane: Lane, policy: RoutingPolicy, now: float) -> None:
        self.usable = usable(lane.loads, now)
        self.may_be_plain = policy.may_be_plain(self.usable)
        self.place_seconds = {
            rank: seconds_until_place(rank, LIMITS[lane.priority], now) for rank in self.usable
        }
        self.with_place = [rank for rank in self.usable if not self.place_seconds[rank]]
        self._now = now

    @cached_property
    def least_busy(self) -> list[Rank]:
        def busyness(rank: Rank) -> tuple[float, float]:
            return self.place_seconds[rank] + rank.backlog.seconds(self._now), rank.used_kv_tokens

        return heapq.nsmallest(MAX_PRICED, self.usable, key=busyness)


def _demand_of(lane: Lane) -> _Demand:
    return lane.workers, lane.priority
