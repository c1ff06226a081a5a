"""An operator's other levers: drain, resume, restart, a worker's log, and reload."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query

from engines.errors import SetupError
from engines.process.log_capture import TAIL_LINES
from engines.workers.launched import LaunchedWorker
from engines.workers.worker import State, Worker
from gateway.api.dependencies import RunningService
from gateway.api.sleep import SUCCESS, Chosen
from gateway.errors import BadRequest
from gateway.runtime.reload import reload

router = APIRouter()


@router.post("/drain")
async def drain(workers: Chosen) -> dict[str, str]:
    """Send it no new request until /resume. Those that are running go on."""
    for worker in workers:
        worker.set_drained(True)
    return SUCCESS


@router.post("/resume")
async def resume(workers: Chosen) -> dict[str, str]:
    for worker in workers:
        worker.set_drained(False)
    return SUCCESS


@router.post("/restart")
async def restart(service: RunningService, workers: Chosen) -> dict[str, str]:
    """Restart a launched worker once its requests have ended, or try one that was given up."""
    for worker in [_launched(worker) for worker in workers]:
        worker.set_drained(False)
        asleep = [worker] if worker.state in (State.ASLEEP, State.WAKING) else []
        async with service.router.holding(asleep):
            worker.roll("as asked")
        service.reconciler.revive(worker)
    return SUCCESS


@router.get("/log")
async def log_tail(
    workers: Chosen, lines: Annotated[int, Query(ge=1, le=TAIL_LINES)] = 200
) -> dict[str, list[str]]:
    """The last lines of a launched worker's output."""
    return {"lines": list(_launched(workers[0]).output.tail)[-lines:]}


@router.post("/reload")
async def reload_settings(service: RunningService) -> dict[str, Any]:
    """Read the settings again. Answers when any new worker is ready."""
    try:
        return SUCCESS | {"needs_restart": await asyncio.shield(reload(service))}
    except SetupError as error:
        raise BadRequest(f"The old settings stay in force: {error}") from None


def _launched(worker: Worker) -> LaunchedWorker:
    if not isinstance(worker, LaunchedWorker):
        raise BadRequest(f"{worker.name} is attached, so its process is somebody else's.")
    return worker
