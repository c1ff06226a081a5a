"""The routes that the gateway answers by itself."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import msgspec
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from engines.cache.tier import Tier
from engines.vllm.client import ModelCard
from engines.workers.worker import State, Worker
from gateway import __version__
from gateway.api.dependencies import RunningService
from gateway.errors import Unavailable
from gateway.routing.ttft_model import REFERENCE_TOKENS
from gateway.runtime.service import Service
from gateway.telemetry.metrics import CONTENT_TYPE

router = APIRouter()


def _unfit(status: str) -> JSONResponse:
    return JSONResponse({"status": status}, Unavailable.status, Unavailable.headers)


def _unreadiness(service: Service) -> str | None:
    if service.draining:
        return "draining"
    return None if service.fleet.available and service.checked else "no worker ready"


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(service: RunningService) -> JSONResponse:
    """200 once the launched workers have started, so a script can wait for it as for vLLM's."""
    fleet = service.fleet
    if fleet.is_lost and not service.reloading.locked():
        return _unfit("failed")
    if not (fleet.launched and service.checked):
        return _unfit("starting")
    return JSONResponse({"status": "healthy", "ready": not _unreadiness(service)})


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(service: RunningService) -> JSONResponse:
    """200 while a worker can take requests, and the gateway is not shutting down."""
    problem = _unreadiness(service)
    return _unfit(problem) if problem else JSONResponse({"status": "ready"})


@router.get("/version")
async def version() -> dict[str, str]:
    return {"version": __version__}


@router.get("/v1/models")
async def models(service: RunningService, request: Request) -> dict[str, Any]:
    """The workers' own entries, merged, with LoRA adapters and aliases."""
    return {"object": "list", "data": list(service.fleet.cards(request["key"].models).values())}


@router.get("/v1/models/{model:path}")
async def model(service: RunningService, request: Request, model: str) -> ModelCard:
    resolved = service.fleet.resolve(model, request["key"].models)
    cards = service.fleet.cards()
    return cards.get(model) or cards[resolved]


@router.get("/engines")
async def engines(service: RunningService) -> list[dict[str, Any]]:
    """Every worker, with its state and load."""
    return [_describe(service, worker) for worker in service.fleet.workers]


@router.get("/status")
async def status(service: RunningService) -> dict[str, Any]:
    """All that the dashboard shows. `tokens` covers the time that `history` does."""
    (observer := service.observer).book()
    tokens: defaultdict[str, float] = defaultdict(float)
    for sample in observer.history:
        for source, count in sample.tokens.items():
            tokens[source] += count
    return {
        "version": __version__,
        "time": time.time(),
        "requests": service.requests,
        "queued": len(service.router.queued),
        "problems": list(dict.fromkeys(_problems(service))),
        "workers": await engines(service),
        "tokens": tokens,
        "history": msgspec.to_builtins(list(observer.history)),
        "recent": msgspec.to_builtins(list(reversed(observer.recent))),
    }


@router.get("/metrics", response_class=Response)
async def metrics(service: RunningService) -> Response:
    """For Prometheus: the gateway's, and those of the workers that it has launched."""
    service.observer.book()
    return Response(await service.observer.metrics.page(), media_type=CONTENT_TYPE)


def _problems(service: Service) -> Iterator[str]:
    for worker in service.fleet.workers:
        if worker.state is State.FAILED:
            yield f"{worker.name} has failed: {worker.detail}"
    for tier in service.reconciler.tiers:
        if tier.problem:
            yield f"The KV tier of {tier.identity.model} is degraded: {tier.problem}"
    if service.redis and service.redis.problem:
        yield f"Redis is unusable: {service.redis.problem}"
    yield from (record.hint for record in service.observer.recent if record.hint)


def _describe(service: Service, worker: Worker) -> dict[str, Any]:
    launch, stats, replica = worker.launch, worker.stats, service.router.replicas[worker]
    draining = service.draining and worker.state is State.READY
    return {
        "engine_id": worker.name,
        "serving_models": list(worker.models),
        "created": worker.created,
        "state": "draining" if draining else worker.state,
        "detail": worker.detail,
        "drained": worker.is_drained,
        "load": worker.activity.in_flight,
        "engine_load": {
            "running": stats.running,
            "waiting": stats.waiting,
            "kv_usage": stats.kv_usage,
        },
        "cache": _tier(tier) if (tier := service.reconciler.tier_of(worker)) else None,
        "prefill_tokens_per_second": (
            REFERENCE_TOKENS / replica.costs.pace if replica.costs.samples else None
        ),
        "cached_tokens": asdict(replica.accuracy),
        "generation": worker.generation,
        "restarts": worker.restarts,
        "sleep": _sleep(worker) if worker.can_sleep else None,
        "url": None if worker.endpoint.socket else worker.endpoint.url,
        "gpus": launch.gpus if launch else None,
        "pid": worker.pid,
        "log": launch.log if launch else None,
    }


def _tier(tier: Tier) -> dict[str, Any]:
    stores = {"ram": True, "disk": tier.disk, "s3": tier.s3}
    return {
        "mode": tier.identity.mode,
        "tiers": [name for name, present in stores.items() if present],
        "state": "degraded" if tier.problem else "ok",
        "detail": tier.problem or "",
        "price": asdict(tier.prices),
    }


def _sleep(worker: Worker) -> dict[str, Any]:
    sleeper = worker.sleeper
    return {
        "level": sleeper.level or worker.sleep_policy.level,
        "wakes": sleeper.wakes,
        "wake_seconds": sleeper.wake_seconds if sleeper.wakes else None,
    }
