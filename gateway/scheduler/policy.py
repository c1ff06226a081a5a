"""Chooses a request's rank. The default policy prices each one, and takes the cheapest."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from xxhash import xxh3_64_intdigest

from gateway.routing_logic import RoutingLogic
from gateway.scheduler.costs import COSTS
from gateway.scheduler.leases import Lease, Rank, Ticket, WorkerLoad
from gateway.scheduler.limits import LIMITS, PLACE_LIMITS, REQUEST_LIMITS, Limits
from gateway.scheduler.offer import Offer

_PRICING_LOGICS = (RoutingLogic.KVAWARE, RoutingLogic.PREFIXAWARE)
_HIDES_ENGINES = attrgetter("load.worker.hides_engines")
_CACHED_TOKENS = attrgetter("cached_tokens")
_REQUESTS = attrgetter("rank.requests")
_COST_SECONDS = attrgetter("cost_seconds")
_SECONDS_PER_TOKEN = attrgetter("ttft.seconds_per_token")


def price(
    ticket: Ticket, ranks: Sequence[Rank], now: float, reserved: Mapping[Rank, float]
) -> list[Offer]:
    """Return each rank's offer for the request. Its cost omits any wait due to `limits.py`.

    `reserved` is the prefill time on each rank that the requests ahead in the queue will use.
    """
    offers = [Offer.of(ticket, rank, now, reserved.get(rank, 0.0)) for rank in ranks]
    _compare(offers)
    for offer in offers:
        _add_up_cost(offer)
    return offers


def apply_limits(offer: Offer) -> None:
    """Find out how long the offer's rank would hold the request, and add that to the cost."""
    limits = LIMITS[offer.ticket.priority]
    offer.hold_seconds = seconds_until_place(offer.rank, limits, offer.now)
    for limit in REQUEST_LIMITS:
        if (seconds := limit(offer, limits)) > offer.hold_seconds:
            offer.hold_seconds, offer.held_by = seconds, limit
    if offer.hold_seconds:
        _add_up_cost(offer)


def seconds_until_place(rank: Rank, limits: Limits, now: float) -> float:
    longest = 0.0
    for limit in PLACE_LIMITS:
        if (seconds := limit(rank, limits, now)) > longest:
            longest = seconds
    return longest


def usable(loads: Iterable[WorkerLoad], now: float) -> list[Rank]:
    """List the ranks that take requests. Those that seem hung or broken are a last resort."""
    sound: list[Rank] = []
    doubtful: list[Rank] = []
    for load in loads:
        if load.worker.accepts_requests:
            is_doubtful = load.worker.is_suspect or now < load.outcomes.next_trial_at
            (doubtful if is_doubtful else sound).extend(load.ranks)
    return sound or doubtful


class RoutingPolicy:
    def __init__(self, logic: RoutingLogic) -> None:
        self._logic = logic
        self._turns = itertools.count(1)

    def choose(
        self, ticket: Ticket, ranks: Sequence[Rank], now: float, reserved: Mapping[Rank, float]
    ) -> Offer:
        if plain := self.plain_choice(ticket, ranks, now):
            return plain
        offers = price(ticket, ranks, now, reserved)
        apply_limits(best := _cheapest(offers))
        # Limits can only raise a rank's cost. So if the cheapest rank can take the request now, the
        # other ranks' limits need no check.
        if best.hold_seconds:
            for offer in offers:
                if offer is not best:
                    apply_limits(offer)
            best = _cheapest(offers)
            best.all_ranks_hold = all(offer.hold_seconds for offer in offers)
        return best

    def may_be_plain(self, ranks: Sequence[Rank]) -> bool:
        return self._logic not in _PRICING_LOGICS or any(map(_HIDES_ENGINES, ranks))

    def plain_choice(self, ticket: Ticket, ranks: Sequence[Rank], now: float) -> Offer | None:
        """Choose by session, round robin or fewest requests, or return None if costs decide.

        These plain policies never make a request wait in the gateway.
        """
        computes = bool(ticket.prompt.tokens)
        if ticket.session is not None:
            rank, reason = max(ranks, key=lambda rank: _affinity(ticket, rank)), "session"
        elif self._logic is RoutingLogic.ROUNDROBIN:
            rank, reason = min(ranks, key=lambda rank: rank.last_turn[computes]), "round-robin"
        elif self._logic is RoutingLogic.LEASTREQUESTS or any(map(_HIDES_ENGINES, ranks)):
            rank = min(ranks, key=lambda rank: (rank.requests, rank.last_turn[computes]))
            reason = "least-loaded"
        else:
            return None
        by_turn = ticket.session is None
        return Offer(ticket, rank, rank.load.speed.ttft, now, reason=reason, won_by_turn=by_turn)

    def begin(self, offer: Offer) -> Lease:
        if offer.won_by_turn:
            offer.rank.last_turn[bool(offer.ticket.prompt.tokens)] = next(self._turns)
        return offer.rank.begin(offer.ticket, offer.reason, offer.now)


def _affinity(ticket: Ticket, rank: Rank) -> int:
    # With rendezvous hashing all gateways agree, and a lost worker moves only its own sessions.
    name = ascii((ticket.session, rank.load.worker.identity))
    return xxh3_64_intdigest(name.encode(), rank.number)


def _add_up_cost(offer: Offer) -> None:
    seconds = 0.0
    for cost in COSTS:
        seconds += cost(offer)
    offer.cost_seconds = seconds


def _compare(offers: Sequence[Offer]) -> None:
    """Set the fields of each offer that compare its rank with the other ranks."""
    fastest = min(map(_SECONDS_PER_TOKEN, offers))
    best = max(offers, key=_CACHED_TOKENS)
    has_traffic = any(map(_REQUESTS, offers))
    for offer in offers:
        offer.relative_speed = fastest / offer.ttft.seconds_per_token
        offer.has_traffic = has_traffic
    if not best.matched_blocks:
        return
    holder, prefix = best.rank.cache, (best.ticket.prompt, best.matched_blocks)
    users, branches = holder.users(*prefix), holder.branches(*prefix)
    for offer in offers:
        # Computing the prefix on this rank too would help the other requests that use it, so this
        # request pays only its share of that time. Earlier users of the prefix count as well,
        # unless this rank's cache is full enough to have evicted something.
        sharers = users - 1 if offer.rank.cache.has_evicted else max(users, branches)
        if sharers > 0 and offer.cached_tokens < best.cached_tokens:
            copy_seconds = offer.ttft.prefill_seconds(best.cached_tokens, offer.cached_tokens)
            offer.shared_seconds = copy_seconds * sharers / (1 + sharers)


def _cheapest(offers: Sequence[Offer]) -> Offer:
    """Pick the offer with the lowest cost, and say why. Ranks whose costs are equal take turns."""
    least = min(map(_COST_SECONDS, offers))
    best, *equals = [offer for offer in offers if offer.cost_seconds == least]
    if equals:
        computes = bool(best.ticket.prompt.tokens)
        best = min(best, *equals, key=lambda offer: offer.rank.last_turn[computes])
    best.won_by_turn = bool(equals)
    if best.cached_tokens < max(map(_CACHED_TOKENS, offers)):
        best.reason = "spill"
    elif best.cached_tokens:
        best.reason = "prefix" if best.gpu_tokens else "tier"
    else:
        best.reason = "round-robin" if len(equals) == len(offers) - 1 else "least-loaded"
    return best
