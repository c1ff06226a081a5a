"""`POST /cache/verify`."""

import asyncio
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query

from engines.cache.startup_check import verify
from engines.cache.verify import Verification
from engines.vllm.client import EngineFault
from engines.vllm.logprobs import TOLERANCE
from gateway.api.dependencies import RunningService
from gateway.errors import BadRequest, Unavailable, WorkerFailed

router = APIRouter()
MAX_TOKENS = 131_072


@router.post("/cache/verify")
async def verify_cache(
    service: RunningService,
    model: str | None = None,
    tokens: Annotated[int | None, Query(ge=1, le=MAX_TOKENS)] = None,
) -> dict[str, Any]:
    """Prefill on one worker, load through the shared tier on another, and compare the answers."""
    model = service.fleet.resolve(model)
    expected = (worker for worker in service.fleet.candidates(model) if worker.may_queue_for)
    ready = sorted(expected, key=lambda worker: not worker.accepts_requests)
    tier = service.reconciler.tier_of(ready[0])
    workers = [worker for worker in ready if not tier or worker in tier.workers][:2]
    if not (tier.shared if tier else len(workers) == 2 and not workers[0].launch):
        raise BadRequest(
            f"{model} has no shared tier to verify: launch it with --s3-url or --cache-dir, or "
            "attach two engines that share one."
        )
    checking = tier.checking if tier else asyncio.Lock()
    if checking.locked():
        raise Unavailable("That tier is being verified already.")
    try:
        with service.admission():
            async with checking, service.router.holding(workers):
                return _describe(model, await verify(workers, tier, tokens))
    except EngineFault as fault:
        raise WorkerFailed(f"The tier could not be verified: {fault}.") from None


def _describe(model: str, result: Verification) -> dict[str, Any]:
    first = result.checks[0]
    moved = (result.bytes_per_token or 0) * first.tokens

    def bandwidth(seconds: float) -> float | None:
        return moved / seconds if moved and first.hit else None

    return asdict(result) | {
        "model": model,
        "failure": result.failure,
        "tolerance": TOLERANCE,
        "checks": [asdict(check) | {"wrong": check.wrong} for check in result.checks],
        "price": result.price(first) if first.hit else None,
        "bytes_per_second": bandwidth(first.tier_seconds),
        "break_even_bytes_per_second": bandwidth(result.recompute_seconds),
    }
