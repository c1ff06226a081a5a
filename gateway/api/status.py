"""The routes that report on the gateway: its health, models, workers and metrics."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from engines.vllm.client import ModelCard
from gateway import __version__
from gateway.api.dependencies import FleetDep, MetricsDep, ObserverDep, StatusReportDep
from gateway.errors import Unavailable
from gateway.telemetry.metrics import CONTENT_TYPE

routes = APIRouter()


@routes.get("/health")
@routes.head("/health", include_in_schema=False)
async def health(report: StatusReportDep) -> JSONResponse:
    """Answer 200 once the launched workers have started. Scripts can poll this as with vLLM."""
    if problem := report.why_unhealthy():
        return _unavailable(problem)
    return JSONResponse({"status": "healthy", "ready": not report.why_unready()})


@routes.get("/ping")
@routes.post("/ping")
async def ping(report: StatusReportDep) -> JSONResponse:
    """SageMaker's name for /health."""
    return await health(report)


@routes.get("/ready")
@routes.head("/ready", include_in_schema=False)
async def ready(report: StatusReportDep) -> JSONResponse:
    """Answer 200 while a worker can take requests, and the gateway is not shutting down."""
    if problem := report.why_unready():
        return _unavailable(problem)
    return JSONResponse({"status": "ready"})


@routes.get("/version")
async def version() -> dict[str, str]:
    return {"version": __version__}


@routes.get("/v1/models")
async def models(fleet: FleetDep, request: Request) -> dict[str, Any]:
    """List the models that the key may use, with their LoRA adapters, aliases and presets."""
    return {"object": "list", "data": list(fleet.cards(request["key"].models).values())}


@routes.get("/v1/models/{model:path}")
async def model(fleet: FleetDep, request: Request, model: str) -> ModelCard:
    resolved = fleet.resolve(model, request["key"].models)
    return fleet.card(model or resolved)


@routes.get("/engines")
async def engines(
    report: StatusReportDep, fleet: FleetDep, model: str | None = None
) -> list[dict[str, Any]]:
    """List every worker, or those of one model, with its state and load."""
    return report.workers(fleet.serving(fleet.resolve(model)) if model else fleet.workers)


@routes.get("/status")
async def status(report: StatusReportDep) -> dict[str, Any]:
    """Return all that the dashboard shows. `tokens` sums over the same time as `history`."""
    return report.everything()


@routes.get("/metrics", response_class=Response)
async def metrics(observer: ObserverDep, metrics: MetricsDep) -> Response:
    """Return the Prometheus metrics of the gateway, and of the workers that it has launched."""
    observer.flush()
    return Response(await metrics.page(), media_type=CONTENT_TYPE)


def _unavailable(status: str) -> JSONResponse:
    return JSONResponse({"status": status}, Unavailable.status, Unavailable.headers)
