"""The rule of admission: a rank takes a request when none of its limits holds the request back.

Each limit returns how long it expects to hold the request, which is 0 or less if it does not.
Sizes are in tokens and shares, and not in seconds, so that they suit any GPU.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from gateway.priority import Priority
from gateway.scheduler.backlog import SHORT_TOKENS
from gateway.scheduler.leases import Rank
from gateway.scheduler.offer import Offer

# A rank is sent the next long prefill once its backlog is down to SLACK_TOKENS. A rank with no
# replies to decode gets it earlier, because its GPU would idle if the backlog were overestimated.
SLACK_TOKENS = 256
IDLE_SLACK_TOKENS = 8192
# The event loop's timers can be this late, which would leave a very fast model's GPU idle.
MIN_SLACK_SECONDS = 0.003
# `idle_kv` protects recently used KV from eviction for up to one "fill", which is the time that the
# GPU needs to prefill its whole KV cache. Against a prefill of LONG_TOKENS or more, the protection
# lasts LONG_FILLS longer.
LONG_FILLS = 0.8
LONG_TOKENS = 24_000
# The longer a request waits, the more recently used KV it may evict. It may evict any after this
# many fills, or after half of the queue timeout.
PATIENCE_FILLS = 8
# An engine's batch size may be unknown. So background work starts with this many requests, and
# grows only as the engine shows that it can run more.
FIRST_BACKGROUND_REQUESTS = 8


class Limits(NamedTuple):
    # Short prefills are sent without waiting for long ones, until this many tokens are pending.
    short_tokens: float
    # The share of the batch and of the KV cache that may be in use once the request has started.
    room: float
    # The most of a rank's KV and prefill time that this priority gets while people are using it.
    beside_people: float
    spares_idle_kv: bool
    # Makes a prefill on a busy rank dearer, so that the request waits for a rank with its prefix.
    extra_prefill_weight: int


LIMITS = {
    Priority.HIGH: Limits(math.inf, 1, 1, False, 0),
    Priority.NORMAL: Limits(16_384, 1, 1, True, 0),
    Priority.BACKGROUND: Limits(0, 7 / 8, 0.3, True, 8),
}


def batch(rank: Rank, limits: Limits, now: float) -> float:
    """Hold a request while the batch is full."""
    return _until_at_most(rank, rank.requests + 1, rank.load.capacity.batch_size)


def share(rank: Rank, limits: Limits, now: float) -> float:
    """Hold background work that has had its share of the rank."""
    if limits.room == 1:
        return 0
    capacity, steps = rank.load.capacity, rank.load.long_steps
    growth = 0 if steps.is_mid_step else capacity.growth
    places = min(limits.room * capacity.batch_size, FIRST_BACKGROUND_REQUESTS + growth)
    seconds = _until_at_most(rank, rank.background_requests + 1, max(1, places))
    if seconds or not rank.expects_people(now):
        return seconds
    tokens = rank.background_tokens + rank.background_requests * capacity.reply_tokens
    # The sum counts a shared prefix once for each prompt, so cap it at the KV that is in use.
    kv_share = min(tokens, rank.used_kv_tokens) / capacity.kv_tokens
    if kv_share > limits.beside_people or steps.is_mid_step:
        return _until_ended(rank, 1)
    began, prefill_seconds = rank.last_background
    gap_seconds = prefill_seconds / limits.beside_people if rank.foreground_requests else 0
    return began + max(gap_seconds, steps.spacing_seconds) - now


def backlog(offer: Offer, limits: Limits) -> float:
    """Hold a request while the rank has prefills to finish, so that cheaper ones can pass it."""
    rank, per_token = offer.rank, offer.ttft.seconds_per_token
    short_seconds = rank.backlog.short_seconds
    if limits.short_tokens and offer.new_tokens <= SHORT_TOKENS:
        return short_seconds - limits.short_tokens * per_token
    if limits.short_tokens:
        # Pending short prefills are subtracted below, or a stream of them would starve long ones.
        replies = rank.requests - len(rank.backlog) - len(rank.awaiting_media)
        may_be_idle = replies <= 0 or rank.load.capacity.engines > 1
    else:
        may_be_idle, short_seconds = not rank.expects_people(offer.now), 0
    slack_seconds = per_token * (IDLE_SLACK_TOKENS if may_be_idle else SLACK_TOKENS)
    return (
        offer.backlog_seconds - short_seconds - max(slack_seconds, short_seconds, MIN_SLACK_SECONDS)
    )


def headroom(offer: Offer, limits: Limits) -> float:
    """Hold background work that would take one of the last places in the batch."""
    if limits.room == 1:
        return 0
    places = max(1, limits.room * offer.rank.load.capacity.batch_size)
    return _until_at_most(offer.rank, offer.rank.requests + 1, places)


def memory(offer: Offer, limits: Limits) -> float:
    """Hold a request while running ones have the KV memory that it needs."""
    rank, prompt = offer.rank, offer.ticket.prompt
    kv_tokens = rank.load.capacity.kv_tokens
    used_tokens = rank.used_kv_tokens
    missing_tokens = used_tokens + prompt.tokens - limits.room * kv_tokens
    # A prompt that could never fit is not held, so that the engine refuses it at once.
    if missing_tokens <= 0 or not (rank.requests and 0 < prompt.tokens <= kv_tokens):
        return 0
    missing_tokens -= prompt.tokens_in(rank.cache.running_match(prompt))
    if missing_tokens <= 0:
        return 0
    # Send the request early by its download time, since the engine can fetch its KV from disk or S3
    # while it waits for GPU memory.
    download_seconds = offer.plan.load_seconds if offer.plan.shared_tokens else 0
    return _until_ended(rank, min(1, missing_tokens / max(1, used_tokens))) - download_seconds


def idle_kv(offer: Offer, limits: Limits) -> float:
    """Hold a request that would evict KV which was in use a moment ago.

    An agent sends its next turn within seconds, and would have to recompute KV that a new request
    had evicted. People pause for much longer, so their chats cause hardly any hold. This also
    spaces out very long prefills, which would stall the running replies if sent back to back.
    """
    rank, prompt, new_tokens = offer.rank, offer.ticket.prompt, offer.new_tokens
    if not (limits.spares_idle_kv and rank.requests and new_tokens > SHORT_TOKENS):
        return 0
    cache, estimates, tiers = rank.cache, rank.load.estimates, rank.load.tiers
    # Eviction does little harm if the KV can be loaded back from a tier.
    if not estimates.pause_seconds or (tiers and tiers.keeps_evicted(cache.tokens)):
        return 0
    own = cache.last_span(prompt, offer.matched_blocks)
    victim = cache.newest_victim(prompt.tokens - offer.gpu_tokens, spared=own)
    if not victim:
        return 0
    fill_seconds = cache.capacity_tokens * offer.ttft.seconds_per_token
    # KV is protected for longer if many prompts reuse idle KV, and do so after short pauses.
    back_soon = estimates.return_share * math.exp(-estimates.pause_seconds / fill_seconds)
    # The fourth power keeps the extra protection near zero until a prefill nears LONG_TOKENS.
    fills = back_soon + LONG_FILLS * min(1, new_tokens / LONG_TOKENS) ** 4
    # A request whose own conversation is mostly cached waits less, since that KV is at risk too.
    fills *= new_tokens / (new_tokens + (offer.gpu_tokens - own.start if own else 0))
    patience_seconds = min(PATIENCE_FILLS * fill_seconds, offer.ticket.timeout_seconds / 2)
    fills *= 1 - ((offer.now - offer.ticket.arrived) / patience_seconds) ** 2
    return victim.idle_since + fills * fill_seconds - offer.now


def _until_at_most(rank: Rank, requests: int, places: float) -> float:
    return _until_ended(rank, requests / places - 1) if requests > places else 0


def _until_ended(rank: Rank, share_of_requests: float) -> float:
    """Estimate when this share of the rank's running requests will have ended."""
    typical_seconds = rank.load.estimates.request_seconds.value
    return max(rank.load.speed.ttft.fixed_seconds, typical_seconds * share_of_requests)


# PLACE_LIMITS depend only on a request's priority, and apply even if it has waited too long.
PLACE_LIMITS: list[Callable[[Rank, Limits, float], float]] = [batch, share]
REQUEST_LIMITS: list[Callable[[Offer, Limits], float]] = [backlog, headroom, memory, idle_kv]
