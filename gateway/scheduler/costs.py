"""The terms of the cost, in seconds, of sending a request to a rank. The cheapest rank wins.

The constants are in tokens of prefill and not in seconds, so that they suit any GPU.
"""

import math
from collections.abc import Callable

from gateway.scheduler.limits import LIMITS, backlog, idle_kv
from gateway.scheduler.offer import Offer

# A prefill also delays the requests behind it, which costs this multiple of its duration.
DELAY_WEIGHT = 2.0
# Each running reply that a prefill pauses adds this multiple of the prefill's duration.
PAUSE_WEIGHT = 0.5
# Running requests slow a new one's decoding. Each token of their KV costs as much as prefilling
# CONTEXT_TOKEN_WEIGHT tokens, and each request as much as prefilling REQUEST_TOKENS.
CONTEXT_TOKEN_WEIGHT = 0.1
REQUEST_TOKENS = 1024
# To price a slow worker's decoding, a reply is assumed to take as long as a prefill of this size.
REPLY_TOKENS = 8192
# Delaying an idle worker's sleep costs at most as much as prefilling this many tokens.
SLEEP_TOKENS = 8192


def waiting(offer: Offer) -> float:
    return offer.wait_seconds + offer.hold_seconds


def overstay(offer: Offer) -> float:
    """Add the time already waited, if the rank holds the request until a running reply ends.

    That end can't be predicted, so a request that has waited long is assumed to wait long again.
    """
    waits_for_an_end = offer.hold_seconds and offer.held_by not in (backlog, idle_kv)
    return offer.now - offer.ticket.arrived if waits_for_an_end else 0


def prefill(offer: Offer) -> float:
    rank = offer.rank
    delay_weight = DELAY_WEIGHT + PAUSE_WEIGHT * rank.foreground_requests
    if rank.requests:
        delay_weight += LIMITS[offer.ticket.priority].extra_prefill_weight
    # The delay to other requests is priced as if this were the fastest rank. Otherwise a slow rank
    # would always cost too much, and would stay idle.
    weight = 1 + delay_weight * offer.relative_speed
    return (offer.prefill_seconds - offer.shared_seconds) * weight


def decoding(offer: Offer) -> float:
    rank, capacity = offer.rank, offer.rank.load.capacity
    tokens = (rank.requests + capacity.foreign_running) * REQUEST_TOKENS
    tokens += rank.used_kv_tokens * CONTEXT_TOKEN_WEIGHT
    return tokens * offer.ttft.seconds_per_token / capacity.engines


def stalls(offer: Offer) -> float:
    """Charge for the later prefills that will pause this request's reply.

    Requests with short prompts therefore gather on some ranks, and long prefills on the others.
    """
    if not offer.has_traffic:
        return 0
    typical_seconds = offer.rank.load.estimates.request_seconds.value * offer.relative_speed
    return offer.rank.prefill_share.at(offer.now) * typical_seconds


def slow_worker(offer: Offer) -> float:
    excess = offer.rank.load.speed.slowdown - 1
    return excess * REPLY_TOKENS * offer.ttft.seconds_per_token * offer.relative_speed


def lost_sleep(offer: Offer) -> float:
    """Charge for resetting an idle worker's sleep timer, the more the closer it is to sleep.

    Light traffic therefore gathers on a few workers, and the others can sleep.
    """
    worker = offer.rank.load.worker
    if worker.activity.leases or not (limit_seconds := worker.idle_limit_seconds):
        return 0
    share = min(1, max(0, offer.now - worker.activity.last_used_at) / limit_seconds)
    return math.sqrt(share) * SLEEP_TOKENS * offer.ttft.seconds_per_token * offer.relative_speed


COSTS: list[Callable[[Offer], float]] = [
    waiting,
    overstay,
    prefill,
    decoding,
    stalls,
    slow_worker,
    lost_sleep,
]
