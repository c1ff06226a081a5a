"""The routes with which an operator drains, restarts and inspects workers, and reloads settings."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from engines.errors import SetupError
from engines.process.log_capture import TAIL_LINES
from engines.workers.launched import LaunchedWorker
from engines.workers.phases import Phase
from engines.workers.worker import Worker
from gateway.api.dependencies import (
    ChosenWorkers,
    ReconcilerDep,
    ReloaderDep,
    RouterDep,
    SleepControllerDep,
)
from gateway.api.responses import SUCCESS
from gateway.errors import BadRequest

routes = APIRouter()


@routes.post("/drain")
async def drain(workers: ChosenWorkers, controller: SleepControllerDep) -> dict[str, str]:
    """Send the workers no new request until /resume. Their running requests go on."""
    for worker in workers:
        controller.set_drained(worker, True)
    return SUCCESS


@routes.post("/resume")
async def resume(workers: ChosenWorkers, controller: SleepControllerDep) -> dict[str, str]:
    """Put workers that /drain took out of rotation back in."""
    for worker in workers:
        controller.set_drained(worker, False)
    return SUCCESS


@routes.post("/restart")
async def restart(
    workers: ChosenWorkers,
    controller: SleepControllerDep,
    router: RouterDep,
    reconciler: ReconcilerDep,
) -> dict[str, str]:
    """Restart launched workers once their requests have ended, or retry ones that were given up."""
    launched = [_require_launched(worker) for worker in workers]
    for worker in launched:
        controller.set_drained(worker, False)
        to_wake = [worker] if worker.phase in (Phase.ASLEEP, Phase.WAKING) else []
        async with router.keeping_awake(to_wake):
            controller.restart(worker)
        reconciler.revive(worker)
    return SUCCESS


@routes.get("/log")
async def log_tail(
    workers: ChosenWorkers, lines: Annotated[int, Query(ge=1, le=TAIL_LINES)] = 200
) -> dict[str, list[str]]:
    """Return the last lines of a launched worker's output."""
    return {"lines": list(_require_launched(workers[0]).output.tail)[-lines:]}


@routes.post("/reload")
async def reload_settings(reloader: ReloaderDep) -> dict[str, Any]:
    """Read the settings again, and answer when any new workers are ready. Keys change at once."""
    try:
        return SUCCESS | {"needs_restart": await reloader.reload()}
    except SetupError as error:
        raise BadRequest(str(error)) from None


def _require_launched(worker: Worker) -> LaunchedWorker:
    if not isinstance(worker, LaunchedWorker):
        raise BadRequest(f"{worker.name} is attached, so kvgate does not control its process.")
    return worker
