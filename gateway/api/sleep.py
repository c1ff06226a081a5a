"""Sleep and wake by hand, with the routes and replies of production-stack's router."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Query

from engines.workers.worker import State, Worker
from gateway.api.dependencies import RunningService
from gateway.errors import BadRequest, Unavailable, WorkerFailed, unavailable

router = APIRouter()
SUCCESS = {"status": "success"}


async def _chosen(
    service: RunningService, id: str | None = None, model: str | None = None
) -> list[Worker]:
    fleet = service.fleet
    if model and not id:
        return list(fleet.serving(fleet.resolve(model)))
    if not model and (named := [worker for worker in fleet.workers if worker.name == id]):
        return named
    names = ", ".join(worker.name for worker in fleet.workers)
    raise BadRequest(f"Give either ?model= or ?id= with one of these engine ids: {names}.", "id")


Chosen = Annotated[list[Worker], Depends(_chosen)]


@router.post("/sleep")
async def sleep(
    service: RunningService, workers: Chosen, level: Annotated[int | None, Query(ge=1, le=2)] = None
) -> dict[str, str]:
    """Let running requests end, then free the GPU. The next request that needs it wakes it."""
    for worker in workers:
        if not (worker.is_up or worker.state in (State.ASLEEP, State.WAKING)):
            raise unavailable("Only a running worker can sleep", [worker])
        if not worker.can_sleep:
            raise BadRequest(f"{worker.name} can't sleep. {_how_to_allow(worker)}")
    seconds = service.settings.queue_timeout
    try:
        async with asyncio.timeout(seconds):
            slept = await asyncio.gather(
                *(service.sleep_controller.sleep(w, level) for w in workers)
            )
    except TimeoutError:
        raise Unavailable(f"It was still busy after {seconds:g} s (queue_timeout).") from None
    if not all(slept):
        raise WorkerFailed("A worker failed on its way to sleep; see the gateway's log.")
    return SUCCESS


def _how_to_allow(worker: Worker) -> str:
    if worker.endpoint.socket:
        return "Start kvgate with --enable-sleep-mode or --idle-sleep."
    return (
        "Start that engine with --enable-sleep-mode and VLLM_SERVER_DEV_MODE=1. If it is another "
        "kvgate, ask that one."
    )


@router.post("/wake_up")
async def wake_up(service: RunningService, workers: Chosen) -> dict[str, str]:
    """Answers when it is fully awake, having made room on its GPU if need be."""
    if down := [worker for worker in workers if not worker.may_queue_for]:
        raise unavailable("Only a running worker can wake", down)
    async with service.router.holding(workers):
        return SUCCESS


@router.get("/is_sleeping")
async def is_sleeping(workers: Chosen) -> dict[str, bool]:
    """For a model, whether all its workers are."""
    return {"is_sleeping": all(w.state in (State.ASLEEP, State.WAKING) for w in workers)}
