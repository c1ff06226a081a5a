"""Predicts what would happen if a request began on one rank now."""

from typing import Self

from msgspec import Struct

from gateway.scheduler.leases import Rank, Ticket
from gateway.scheduler.tier_index import NO_LOADS, TierPlan
from gateway.scheduler.ttft_model import TtftModel


class Offer(Struct):
    ticket: Ticket
    rank: Rank
    ttft: TtftModel
    now: float
    # Prefill time ahead of this request: the rank's backlog, and queued requests that chose it.
    backlog_seconds: float = 0.0

    matched_blocks: int = 0
    gpu_tokens: int = 0
    # The tokens that are cached either on the GPU or in a KV tier.
    cached_tokens: int = 0
    # The tokens to prefill. They count as 0 if a KV tier supplies most of what the GPU lacks.
    new_tokens: int = 0
    prefill_seconds: float = 0.0
    plan: TierPlan = NO_LOADS

    # The part of the prefill time that is not charged to this request, because it recomputes a
    # popular prefix that other requests can then use on this rank.
    shared_seconds: float = 0.0
    # This rank's prefill speed divided by the fastest rank's.
    relative_speed: float = 1.0
    # Whether any candidate rank is running a request.
    has_traffic: bool = False

    hold_seconds: float = 0.0
    # The function in limits.py that delays the request longest, or None for one of PLACE_LIMITS.
    held_by: object = None
    all_ranks_hold: bool = False
    cost_seconds: float = 0.0
    reason: str = ""
    won_by_turn: bool = False

    @classmethod
    def of(cls, ticket: Ticket, rank: Rank, now: float, reserved_seconds: float) -> Self:
        prompt, cache, ttft = ticket.prompt, rank.cache, rank.load.speed.ttft
        blocks = cache.match(prompt)
        backlog_seconds = rank.backlog.seconds(now) + reserved_seconds
        gpu_tokens = cache.cached_tokens(prompt, blocks)
        plan = rank.plan_loads(ticket, gpu_tokens, now)
        cached_tokens = gpu_tokens + plan.tokens
        is_loaded = plan.is_most_of(prompt.tokens - gpu_tokens)
        return cls(
            ticket,
            rank,
            ttft,
            now,
            backlog_seconds,
            blocks,
            gpu_tokens,
            cached_tokens,
            0 if is_loaded else prompt.tokens - cached_tokens,
            ttft.prefill_seconds(prompt.tokens, cached_tokens),
            plan,
        )

    @property
    def wait_seconds(self) -> float:
        """The time until the prefill would begin."""
        foreign_requests = self.rank.load.capacity.foreign_waiting
        foreign_seconds = foreign_requests and foreign_requests * self.ttft.reference_seconds
        # KV loads from a tier while the GPU runs earlier prefills, so only the longer wait counts.
        return max(self.backlog_seconds, self.plan.load_seconds) + foreign_seconds
