"""The routes that report on the gateway: its health, models, workers and metrics."""

from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from engines.vllm.client import ModelCard
from gateway import __version__
from gateway.api.dependencies import KeyDep, ServiceDep
from gateway.api.status_report import describe_gateway, describe_worker
from gateway.errors import Unavailable
from gateway.runtime.service import Service
from gateway.telemetry.metrics import CONTENT_TYPE

routes = APIRouter()


@routes.get("/ping")
@routes.post("/ping")
@routes.get("/health")
@routes.head("/health", include_in_schema=False)
async def health(service: ServiceDep) -> JSONResponse:
    """Answer 200 once the launched workers have started. SageMaker calls this /ping."""
    if service.fleet.is_lost and not service.reloader.is_reloading:
        return _unavailable("failed")
    if not (service.fleet.has_launched and service.admission.has_opened):
        return _unavailable("starting")
    return JSONResponse({"status": "healthy", "ready": not _why_unready(service)})


@routes.get("/ready")
@routes.head("/ready", include_in_schema=False)
async def ready(service: ServiceDep) -> JSONResponse:
    """Answer 200 while a worker can take requests, and the gateway is not shutting down."""
    if problem := _why_unready(service):
        return _unavailable(problem)
    return JSONResponse({"status": "ready"})


@routes.get("/version")
async def version() -> dict[str, str]:
    return {"version": __version__}


@routes.get("/v1/models")
async def models(service: ServiceDep, key: KeyDep) -> dict[str, Any]:
    """List the models that the key may use, with their LoRA adapters, aliases and presets."""
    return {"object": "list", "data": list(service.fleet.cards(key.models).values())}


@routes.get("/v1/models/{model:path}")
async def model(service: ServiceDep, key: KeyDep, model: str) -> ModelCard:
    resolved = service.fleet.resolve(model, key.models)
    return service.fleet.card(model or resolved)


@routes.get("/engines")
async def engines(service: ServiceDep, model: str | None = None) -> list[dict[str, Any]]:
    """List every worker, or those of one model, with its state and load."""
    workers = service.fleet.serving(service.fleet.resolve(model)) if model else service.workers
    return [describe_worker(service, worker) for worker in workers]


@routes.get("/status")
async def status(service: ServiceDep) -> dict[str, Any]:
    """Return all that the dashboard shows. Its `tokens` are the totals of the `history` samples."""
    return describe_gateway(service)


@routes.get("/metrics", response_class=Response)
async def metrics(service: ServiceDep) -> Response:
    """Return the Prometheus metrics of the gateway, and of the workers that it has launched."""
    service.observer.flush()
    return Response(await service.metrics.page(service.problems()), media_type=CONTENT_TYPE)


def _why_unready(service: Service) -> str | None:
    if service.admission.is_draining:
        return "draining"
    return None if service.fleet.available and service.admission.has_opened else "no worker ready"


def _unavailable(status: str) -> JSONResponse:
    return JSONResponse({"status": status}, Unavailable.status, Unavailable.headers)
