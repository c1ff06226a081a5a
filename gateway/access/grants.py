"""Decides how much of its budget a request may reserve, and so how long its answer is.

A request reserves the most that it could use. Whatever it leaves is free again when it ends.
"""

import sys
from typing import NamedTuple

from gateway.request.demand import TokenDemand

# A request waits for the key's other requests to end, rather than be cut to fewer tokens than this.
AMPLE_OUTPUT_TOKENS = 8192


class Balance(NamedTuple):
    """Says how much of its budget a key has spent, and how much is reserved."""

    budget: int
    spent: int = 0
    # These are the sum of the running requests' `Grant.tokens`, and their largest `Grant.margin`.
    reserved: int = 0
    margin: int = 0


class Grant(NamedTuple):
    tokens: int
    # This part of `tokens` is only there in case the prompt is longer than estimated.
    margin: int
    # The engine is sent this as `max_tokens`. It is None if the budget allows the whole answer.
    output_limit: int | None


def is_affordable(demand: TokenDemand, balance: Balance) -> bool:
    """Return whether the request may start. Only one of its prompts may overrun the budget."""
    other_prompts = demand.prompt_tokens - demand.prompt_tokens // demand.prompts
    return other_prompts + max(1, demand.sequences) <= balance.budget - balance.spent


def is_better_tomorrow(demand: TokenDemand, balance: Balance, context_tokens: int | None) -> bool:
    """Return whether the answer would be cut short now, but not once the budget has renewed."""
    tomorrow, enough = _spare(demand, Balance(balance.budget), 0), _wanted(demand, context_tokens)
    if demand.output_limit is None or enough > tomorrow:
        enough = min(enough, AMPLE_OUTPUT_TOKENS, tomorrow // 4)
    spare = _spare(demand, Balance(balance.budget, balance.spent), 0)
    today = _output_tokens(demand, spare, context_tokens)
    return bool(demand.sequences) and today < enough


def grant(
    demand: TokenDemand, balance: Balance, context_tokens: int | None, is_background: bool = False
) -> Grant | None:
    """Return what an affordable request gets, or None if it must wait for others to end."""
    margin = max(0, _max_prompt_tokens(demand, context_tokens) - demand.prompt_tokens)
    spare_if_alone = _spare(demand, Balance(balance.budget, balance.spent), margin)
    output_tokens = _output_tokens(demand, spare_if_alone, context_tokens)
    wanted = _wanted(demand, context_tokens)
    if balance.reserved:
        if is_background:
            # Background work may use only half of the remaining budget, so others find room.
            balance = balance._replace(budget=(balance.budget + balance.spent) // 2)
        spare = _spare(demand, balance, margin)
        if spare < 1:
            return None
        enough = min(output_tokens, AMPLE_OUTPUT_TOKENS)
        if demand.output_limit is None:
            enough = min(enough, spare_if_alone // 8)
        if is_background and output_tokens == wanted:
            enough = wanted
        output_tokens = _output_tokens(demand, spare, context_tokens)
        if output_tokens < enough:
            return None
    needed = demand.prompt_tokens + output_tokens * demand.sequences
    if context_tokens and demand.sequences:
        # Prompt and answer together fit in the context, so the reservation need not exceed it.
        ceiling = context_tokens * demand.sequences - needed
        fills_context = output_tokens == _room(demand, context_tokens)
        margin = max(0, ceiling if fills_context else min(margin, ceiling))
    return Grant(needed + margin, margin, output_tokens if output_tokens < wanted else None)


def _spare(demand: TokenDemand, balance: Balance, margin: int) -> int:
    """Return how many output tokens the budget has left for each of the request's answers.

    Each reservation includes a margin, in case its prompt is longer than estimated. The largest
    margin is not counted, so a key can exceed its budget by at most one prompt.
    """
    free = balance.budget - balance.spent - balance.reserved + max(0, balance.margin - margin)
    return (free - demand.prompt_tokens) // max(1, demand.sequences)


def _output_tokens(demand: TokenDemand, spare: int, context_tokens: int | None) -> int:
    """Return how many tokens each answer may have, if the budget has `spare` for each.

    A request keeps its own output limit if that fits. Otherwise it gets half of `spare`, or up to
    AMPLE_OUTPUT_TOKENS if that is more. A request without a limit gets at most half of `spare`.
    """
    wanted = _wanted(demand, context_tokens)
    if demand.output_limit is not None:
        share = max(spare // 2, min(spare, AMPLE_OUTPUT_TOKENS))
        return wanted if wanted <= spare else max(1, share)
    if wanted <= spare // 2:
        return wanted
    # Take only half, since `wanted` rests on an estimate of the prompt's length, and older vLLM
    # refuses a `max_tokens` that overflows the context.
    return max(1, min(spare, wanted) // 2)


def _wanted(demand: TokenDemand, context_tokens: int | None) -> int:
    if not demand.sequences:
        return 0
    limit = sys.maxsize if demand.output_limit is None else max(1, demand.output_limit)
    return min(limit, _room(demand, context_tokens)) if context_tokens else limit


def _room(demand: TokenDemand, context_tokens: int) -> int:
    return max(1, context_tokens - demand.prompt_tokens // demand.prompts)


def _max_prompt_tokens(demand: TokenDemand, context_tokens: int | None) -> int:
    if context_tokens and demand.sequences:
        return min(demand.max_prompt_tokens, context_tokens * demand.prompts)
    return demand.max_prompt_tokens
