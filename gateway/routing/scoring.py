"""Which worker suits a request best, and whether the request should go there yet."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gateway.routing.fingerprint import Fingerprint
from gateway.routing.ticket import Ticket
from gateway.routing.ttft_model import Average
from gateway.routing.wait_queue import CREDIT
from gateway.routing.worker_load import Lease, WorkerLoad

# All in tokens of prefill, so that they scale with the card.
MIN_MATCH_TOKENS = 16  # vLLM caches nothing shorter
SHORT_TOKENS = 512  # a prefill this small delays nobody, and is never held for another
SLACK_TOKENS = 768  # an engine is fed while it owes less, so that it never runs dry
REQUEST_TOKENS = 256  # a running request's claim on the engine, apart from its context
CONTEXT_SHARE = 0.15

# What a prefill costs others, as multiples of its own length.
DELAY_WEIGHT = 0.5
EVICTION_WEIGHT = 20.0  # where what it evicts is sure to be needed again
PATIENCE = 8.0
OVERBOOKING = 1.25  # of a batch that seems full, so that a wrong guess at its size corrects itself


@dataclass(slots=True)
class Offer:
    replica: WorkerLoad
    matched: int  # blocks
    cached: float  # tokens that its caches are worth
    prefill: float  # seconds, like the rest
    wait: float
    cost: float = 0.0
    is_free: bool = True


class Scorer:
    def __init__(self) -> None:
        self.reuse_gap = Average(0.0, 200)  # how long a prefix rests before it is used again

    def note(self, lease: Lease) -> None:
        self.reuse_gap.add(lease.began - lease.matched_use, lease.predicted_tokens)

    def offers(
        self,
        ticket: Ticket,
        replicas: Sequence[WorkerLoad],
        now: float,
        promised: Mapping[WorkerLoad, float],
    ) -> list[Offer]:
        """`promised` is the prefill of requests that stand before this one in the queue."""
        prompt = ticket.prompt
        offers = [_offer(ticket, replica, now, promised.get(replica, 0.0)) for replica in replicas]
        holder = max(offers, key=lambda offer: offer.cached)
        quickest = min(replica.curve.per_token for replica in replicas)
        sharers = holder.replica.kv_usage.users(prompt, holder.matched) if holder.matched else 0
        sharers *= not ticket.is_background
        for offer in offers:
            replica, curve, price = offer.replica, offer.replica.curve, offer.prefill
            if sharers and offer.cached < holder.cached:
                # Copying a prefix is paid for once, and serves everyone who is using it.
                price -= curve.prefill(holder.cached, offer.cached) * sharers / (1 + sharers)
            harm = DELAY_WEIGHT + EVICTION_WEIGHT * self._heat(replica, now)
            harm += PATIENCE * ticket.is_background
            price *= 1 + harm * quickest / curve.per_token
            offer.cost = offer.wait + price + curve.per_token * load(replica)
        return offers

    def _heat(self, replica: WorkerLoad, now: float) -> float:
        """The chance that what a prefill evicts there would have been used again."""
        prefix_index, gap = replica.prefix_index, self.reuse_gap.value
        if not (prefix_index.has_evicted and gap and replica.leases):
            return 0.0
        return math.exp((prefix_index.oldest_use() - now) / gap)


def slack(replica: WorkerLoad) -> float:
    return replica.costs.per_token * SLACK_TOKENS


def _offer(ticket: Ticket, replica: WorkerLoad, now: float, promised: float) -> Offer:
    prompt = ticket.prompt
    matched = replica.prefix_index.match(prompt)
    cached: float = tokens if (tokens := prompt.tokens_in(matched)) >= MIN_MATCH_TOKENS else 0
    if replica.tiers:
        cached += replica.tiers.saving(replica.worker, prompt, int(cached))
    seconds = replica.curve.prefill(prompt.tokens, max(0, cached))
    seconds -= replica.curve.per_token * min(0, cached)  # a tier that is slower than recomputing
    wait = replica.backlog(now) + promised
    is_free = wait <= slack(replica) or prompt.tokens - cached <= SHORT_TOKENS
    offer = Offer(replica, matched, cached, seconds, wait, is_free=is_free)

    # One that could never fit is for the engine to refuse.
    room, lasting = replica.kv_capacity - replica.kv_usage.tokens, replica.lease_seconds.value
    if (
        room < prompt.tokens <= replica.kv_capacity
        and (lacking := replica.kv_usage.extra(prompt) - room) > 0
    ):
        offer.wait += lasting * min(1, lacking / replica.kv_usage.tokens)
        # Smaller ones would take the room for ever, so in the end it joins the engine's queue.
        offer.is_free &= now - ticket.arrived > max(2 * lasting, seconds / CREDIT)
    if (excess := len(replica.leases) - OVERBOOKING * replica.max_running) > 0:
        offer.wait += replica.lease_seconds.value * excess / replica.max_running
        offer.is_free = False
    offer.wait += replica.foreign_waiting * replica.curve.pace
    return offer


def load(replica: WorkerLoad) -> float:
    requests = len(replica.leases) + replica.foreign_running
    return (
        requests * REQUEST_TOKENS
        + (replica.kv_usage.tokens + replica.foreign_tokens) * CONTEXT_SHARE
    )


def choose(prompt: Fingerprint, offers: Sequence[Offer]) -> tuple[Offer, str, bool]:
    """The best offer, why, and whether it won by turn."""
    lowest = min(offer.cost for offer in offers)
    cheapest = [offer for offer in offers if offer.cost == lowest]
    best = min(cheapest, key=lambda offer: offer.replica.turns[prompt.tokens > 0])
    longest = max(offer.cached for offer in offers)
    if best.cached < longest:
        reason = "spill"
    elif prompt.tokens_in(best.matched) >= MIN_MATCH_TOKENS:
        reason = "prefix"
    elif longest > 0:
        reason = "tier"
    else:
        reason = "round-robin" if len(cheapest) == len(offers) else "least-loaded"
    return best, reason, len(cheapest) > 1
