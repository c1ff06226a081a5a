"""Runs the tier check at start-up or on request, and hands the result to the tier."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from engines.cache.tier import Tier
from engines.cache.verify import Verification, Verifier
from engines.errors import SetupError
from engines.vllm.client import EngineFault
from engines.workers.worker import Worker

log = logging.getLogger(__name__)

# A check's prompt is long enough that its transfer outweighs a request's fixed costs.
START_TOKENS = {"gpu": 4096, "cpu": 256}
FULL_TOKENS = {"gpu": 4096, "cpu": 512}


async def check_at_start(
    tier: Tier, awake: Callable[[Sequence[Worker]], AbstractAsyncContextManager[None]]
) -> None:
    """Check a tier before it serves. A wrong answer stops the start; a miss only degrades it."""
    if not tier.config.options.verify:
        return
    model, tokens = tier.identity.model, START_TOKENS[tier.identity.device]
    log.info("Checking that the KV tiers of %s give right answers", model)
    try:
        async with awake(tier.workers[:2]):
            result = await verify(tier.workers[:2], tier, tokens, ram=True)
    except EngineFault as fault:
        tier.record_check(f"it could not be checked: {fault}")
    else:
        if any(check.wrong for check in result.checks):
            raise SetupError(
                f"The KV cache of {model} can't be trusted: {result.failure}.",
                f"This is {tier.identity.versions}; docs/cache.md lists the sets that work.",
            )
    if tier.failed_check:
        log.warning("The KV tier of %s is degraded: %s", model, tier.failed_check)
        return
    price = tier.prices.shared if tier.shared else tier.prices.ram
    log.log(
        logging.WARNING if price > 1 else logging.INFO,
        "The answers are right. Loading from the %s tier takes %.2f times as long as recomputing",
        tier.shared or "ram",
        price,
    )


async def verify(
    workers: Sequence[Worker], tier: Tier | None, tokens: int | None, *, ram: bool = False
) -> Verification:
    """Run a check on these workers, and record its verdict and its timings in the tier."""
    verifier = Verifier(workers, tier, next(iter(workers[0].models)))
    tokens = tokens or FULL_TOKENS[tier.identity.device if tier else "gpu"]
    try:
        result = await verifier.run(tokens, ram=ram)
    except (LookupError, TypeError, ValueError) as error:
        raise EngineFault(f"its replies lack tokens, usage or logprobs ({error!r})") from error
    if tier:
        tier.record_check(result.failure)
        # The first check goes last and wins, since its length is the one that was recomputed.
        for check in reversed(result.checks):
            if check.hit:
                tier.record_price(check.tier, result.price(check))
    return result
