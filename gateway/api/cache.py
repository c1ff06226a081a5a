"""The routes that verify a KV tier, report how much time it saves, and empty it."""

import asyncio
from collections import Counter
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query

from engines.cache.checks import verify
from engines.cache.remote_tier import tier_state_of
from engines.cache.tier import tier_of
from engines.cache.verify import Verification
from engines.errors import SetupError
from engines.vllm.client import EngineFault
from engines.vllm.logprobs import TOLERANCE
from gateway.api.dependencies import ServiceDep
from gateway.errors import BadRequest, Unavailable, WorkerFailed
from gateway.fleet.holds import holding_awake
from gateway.telemetry.tier_report import tier_reports

routes = APIRouter()
MAX_TOKENS = 131_072


@routes.get("/cache/report")
async def cache_report(service: ServiceDep) -> list[dict[str, Any]]:
    """Report how full each model's tiers are, their hits, and the prefill time saved or lost."""
    return tier_reports(service.router.scheduler.loads.values())


@routes.post("/cache/clear")
async def clear_cache(service: ServiceDep, model: str | None = None) -> dict[str, Any]:
    """Remove a model's chunks from RAM, the disk and S3, for all weights and versions."""
    model = service.fleet.resolve(model)
    workers = service.fleet.candidates(model)
    tiers = [tier for tier in dict.fromkeys(map(tier_of, workers)) if tier]
    one_of_each_host = {w.host: w for w in workers if w.host and tier_state_of(w)}.values()
    if not (tiers or one_of_each_host):
        raise BadRequest(f"{model} has no KV tier to clear.")
    freed_bytes: Counter[str] = Counter()
    try:
        for tier in tiers:
            freed_bytes.update(await tier.clear())
    except SetupError as error:
        raise Unavailable(f"Not everything was removed: {error}") from None
    for worker in one_of_each_host:
        answer = await service.capacity.members.ask("POST", "/cache/clear", worker, model=model)
        freed_bytes.update(answer["freed_bytes"])
    return {"model": model, "freed_bytes": freed_bytes}


@routes.post("/cache/verify")
async def verify_cache(
    service: ServiceDep,
    model: str | None = None,
    tokens: Annotated[int | None, Query(ge=1, le=MAX_TOKENS)] = None,
) -> dict[str, Any]:
    """Prefill on one worker, load through the shared tier on another, and compare the answers."""
    model = service.fleet.resolve(model)
    candidates = await service.capacity.filled(service.fleet.candidates(model))
    ready = sorted(candidates, key=lambda w: (not w.may_queue_for, not w.accepts_requests))
    if ready[0].host:
        members = service.capacity.members
        return dict(
            await members.ask("POST", "/cache/verify", ready[0], model=model, tokens=tokens)
        )
    ready = [worker for worker in ready if worker.may_queue_for and not worker.host]
    tier = tier_of(ready[0])
    workers = [worker for worker in ready if not tier or worker in tier.workers][:2]
    are_two_attached = len(workers) == 2 and not workers[0].launch
    has_shared_tier = tier.shared is not None if tier else are_two_attached
    if not has_shared_tier:
        raise BadRequest(
            f"{model} has no shared tier to verify: launch it with --s3-url or --cache-dir, or "
            "attach two engines that share one."
        )
    checking = tier.checking if tier else asyncio.Lock()
    if checking.locked():
        raise Unavailable("That tier is being verified already.")
    try:
        with service.admission:
            async with checking, holding_awake(workers, service.settings.queue_timeout):
                return _describe(model, await verify(workers, tier, tokens))
    except EngineFault as fault:
        raise WorkerFailed(f"The tier could not be verified: {fault}.") from None


def _describe(model: str, result: Verification) -> dict[str, Any]:
    first = result.checks[0]
    loaded_bytes = (result.bytes_per_token or 0) * first.tokens

    def bandwidth(seconds: float) -> float | None:
        return loaded_bytes / seconds if loaded_bytes and first.hit else None

    return asdict(result) | {
        "model": model,
        "failure": result.failure,
        "tolerance": TOLERANCE,
        "checks": [asdict(check) | {"wrong": check.wrong} for check in result.checks],
        "price": result.price(first) if first.hit else None,
        "bytes_per_second": bandwidth(first.tier_seconds),
        "break_even_bytes_per_second": bandwidth(result.recompute_seconds),
    }
