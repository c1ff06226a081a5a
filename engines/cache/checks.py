"""Decides when to check that a KV tier gives right answers, and records the results."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from engines.backoff import Backoff
from engines.cache.tier import UNCHECKED, Condition, Tier
from engines.cache.verify import Verification, Verifier
from engines.errors import SetupError
from engines.lifecycle.worker import Worker
from engines.tasks import now
from engines.vllm.client import EngineFault

log = logging.getLogger(__name__)

# The length of a check's prompt at start-up, and for `kvgate cache verify`. It is long enough that
# loading its KV takes more time than the request's fixed costs.
START_TOKENS = {"gpu": 4096, "cpu": 256}
FULL_TOKENS = {"gpu": 4096, "cpu": 512}
# A working tier is checked this often. A failed one is checked again after FIRST_RETRY_SECONDS, and
# that wait doubles with each failure.
RECHECK_SECONDS = 3600
FIRST_RETRY_SECONDS = 15
RAM_SECONDS = 30
_POLL_SECONDS = 1

KeepAwake = Callable[[Sequence[Worker]], AbstractAsyncContextManager[None]]


async def check_at_start(tier: Tier, awake: KeepAwake) -> None:
    """Check a tier before it serves. A wrong answer stops the start; a miss logs a warning."""
    if not tier.config.options.verify or tier.verdict is UNCHECKED:
        return
    model, tokens = tier.identity.model, START_TOKENS[tier.identity.device]
    log.info("Checking that the KV tiers of %s give right answers", model)
    try:
        async with tier.checking, awake(tier.workers[:2]):
            result = await verify(tier.workers[:2], tier, tokens, ram=True)
    except EngineFault as fault:
        await tier.record_check(f"it could not be checked: {fault}")
    else:
        if result.is_wrong:
            raise SetupError(
                f"The KV cache of {model} can't be trusted: {result.failure}.",
                f"This is {tier.identity.versions}; --install-engine installs versions that work.",
            )
    if tier.verdict.problem:
        log.warning("The KV tier of %s is degraded: %s", model, tier.verdict.problem)
        return
    price = tier.prices.shared if tier.shared else tier.prices.ram
    # Without kvgate's plugin, an engine loads from a tier even if recomputing would be faster.
    is_harmful = price > 1 and not tier.connector.has_plugin
    log.log(
        logging.WARNING if is_harmful else logging.INFO,
        "The answers are right. Loading from the %s tier takes %.2f times as long as recomputing",
        tier.shared or "ram",
        price,
    )


async def keep_checking(tier: Tier, awake: KeepAwake) -> None:
    """Check a failed tier until it passes, and check a working tier every RECHECK_SECONDS.

    Without kvgate's plugin a check must empty the GPU's prefix cache, so a working tier is then not
    checked again. Sleeping workers are never woken for a check. A tier that was not checked at
    start-up gets its first check here.
    """
    checked_at = retry_at = now()
    retries = Backoff(FIRST_RETRY_SECONDS, RECHECK_SECONDS)
    spares_cache = tier.connector.has_plugin
    period_seconds = RECHECK_SECONDS if tier.config.options.verify and spares_cache else math.inf
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        workers = [worker for worker in tier.workers if worker.accepts_requests][:2]
        if tier.checking.locked() or not workers or tier.health.condition is Condition.UNUSABLE:
            continue
        if tier.verdict.condition is Condition.WORKING:
            retries.reset()
            retry_at = now() + FIRST_RETRY_SECONDS
            is_due = now() - checked_at >= period_seconds
        else:
            # Without the plugin, a check empties the GPU's prefix cache, which vLLM refuses to do
            # while requests are running.
            is_busy = any(worker.activity.in_flight for worker in workers)
            must_wait = tier.verdict is UNCHECKED and is_busy and not spares_cache
            is_due = now() >= retry_at and not must_wait
        if is_due:
            await _recheck(tier, workers, awake)
            checked_at, retry_at = now(), now() + retries.next_seconds()


async def _recheck(tier: Tier, workers: Sequence[Worker], awake: KeepAwake) -> None:
    is_first = tier.verdict is UNCHECKED
    tokens = START_TOKENS[tier.identity.device] if is_first else tier.identity.chunk_tokens
    try:
        async with tier.checking, awake(workers):
            await verify(
                workers, tier, tokens, ram=is_first or not tier.shared, sets_prices=is_first
            )
    except (EngineFault, SetupError) as fault:
        log.warning("The KV tier of %s could not be checked: %s", tier.identity.model, fault)


async def _until_ram_is_ready(tier: Tier) -> None:
    """Wait for the RAM tier's memory, which the plugin allocates after the engine has started."""
    deadline = now() + RAM_SECONDS
    while not tier.connector.ram_report.get("is_ready") and now() < deadline:
        await asyncio.sleep(_POLL_SECONDS / 10)


async def verify(
    workers: Sequence[Worker],
    tier: Tier | None,
    tokens: int | None,
    *,
    ram: bool = False,
    sets_prices: bool = True,
) -> Verification:
    """Run a check on these workers, and record its verdict and its timings in the tier."""
    if tier and tier.connector.can_resize:
        await _until_ram_is_ready(tier)
    verifier = Verifier(workers, tier, next(iter(workers[0].models)))
    tokens = tokens or FULL_TOKENS[tier.identity.device if tier else "gpu"]
    try:
        result = await verifier.run(tokens, ram=ram)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise EngineFault(f"its replies lack tokens, usage or logprobs ({error!r})") from error
    if tier:
        await tier.record_check(result.failure, is_wrong=result.is_wrong)
    if tier and sets_prices:
        # A price is a load's time divided by that of a prefill of the same length. The prefill was
        # timed only at the length of each tier's first prompt, so that prompt must set the price.
        # The list is reversed because the last entry for a tier wins.
        prices = {one.tier: result.price(one) for one in reversed(result.checks) if one.hit}
        tier.record_timings(result.recompute_seconds / result.checks[0].tokens, prices)
    return result
