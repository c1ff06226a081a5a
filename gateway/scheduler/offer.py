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
    # The rank has this much prefill to do first, with that of the requests ahead in the queue.
    backlog_seconds: float = 0.0

    matched_blocks: int = 0
    # This much of the prompt is cached on the GPU, and this much there or in a KV tier.
    gpu_tokens: int = 0
    cached_tokens: int = 0
    # This is 0 if most of the missing tokens come from a tier, which takes no time on the GPU.
    new_tokens: int = 0
    prefill_seconds: float = 0.0
    plan: TierPlan = NO_LOADS

    # These compare the offer with the other ranks' offers. This much of the prefill would copy a
    # prefix from another rank, for the benefit of other requests.
    shared_seconds: float = 0.0
    # The fastest rank's prefills take this share of the time that they take here.
    relative_speed: float = 1.0
    # This is false if no rank runs a request. Idle ranks then cost the same, and take turns.
    has_traffic: bool = False

    # This is the policy's verdict. `held_by` is the limit that holds the request for longest, or
    # None if the rank has no place at all. `all_hold` says that every other rank holds it too.
    hold_seconds: float = 0.0
    held_by: object = None
    all_hold: bool = False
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
