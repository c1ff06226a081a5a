"""When tiers are verified, and what follows from the result."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from engines.cache.tier import Tier
from engines.cache.verify import Verification, Verifier
from engines.errors import SetupError
from engines.vllm.client import EngineFault
from engines.workers.worker import Worker

log = logging.getLogger(__name__)

# Long enough that the transfer outweighs a request's fixed costs.
START_TOKENS = {"gpu": 4096, "cpu": 256}
FULL_TOKENS = {"gpu": 4096, "cpu": 512}


async def check_at_start(
    tier: Tier, awake: Callable[[Sequence[Worker]], AbstractAsyncContextManager[None]]
) -> None:
    """A wrong answer stops the start. A miss harms nobody, so it only marks the tier degraded."""
    if not tier.connector.site.options.verify:
        return
    model, tokens = tier.subject.model, START_TOKENS[tier.subject.device]
    log.info("Checking that the KV tiers of %s give right answers", model)
    try:
        async with awake(tier.workers[:2]):
            result = await verify(tier.workers[:2], tier, tokens, ram=True)
    except EngineFault as fault:
        tier.failed_check = f"it could not be checked: {fault}"
    else:
        if any(check.wrong for check in result.checks):
            raise SetupError(
                f"The KV cache of {model} can't be trusted: {result.failure}.",
                f"This is {tier.subject.versions}; docs/cache.md lists the sets that work.",
            )
    if tier.failed_check:
        log.warning("The KV tier of %s is degraded: %s", model, tier.failed_check)
        return
    price = tier.prices.shared if tier.shared else tier.prices.ram
    log.log(
        logging.WARNING if price > 1 else logging.INFO,
        "They do. Loading from the %s tier takes %.2f times as long as recomputing",
        tier.shared or "ram",
        price,
    )


async def verify(
    workers: Sequence[Worker], tier: Tier | None, tokens: int | None, *, ram: bool = False
) -> Verification:
    """Verify, and let the tier's state and prices follow what was measured."""
    verifier = Verifier(workers, tier, next(iter(workers[0].models)))
    tokens = tokens or FULL_TOKENS[tier.subject.device if tier else "gpu"]
    try:
        result = await verifier.run(tokens, ram=ram)
    except (LookupError, TypeError, ValueError) as error:
        raise EngineFault(f"its replies lack tokens, usage or logprobs ({error!r})") from error
    if tier:
        tier.failed_check = result.failure
        for check in reversed(result.checks):  # the first has the length that was recomputed
            if check.hit and check.tier == "ram":
                tier.prices.ram = result.price(check)
            elif check.hit:
                tier.prices.shared = result.price(check)
    return result
