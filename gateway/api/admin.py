"""The routes with which an operator controls the workers, reads logs, and reloads the settings.

/sleep, /wake_up and /is_sleeping answer as production-stack's router does. With `wait=false`, a
slow route answers at once, and the worker's `action` in /engines shows the progress.
"""

import asyncio
from functools import partial
from typing import Annotated, Any, cast

from fastapi import APIRouter, Depends, Query

from engines.errors import SetupError
from engines.lifecycle.launched import LaunchedWorker
from engines.lifecycle.phases import RUNNING, SLEEPING, Phase
from engines.lifecycle.worker import Worker
from engines.process.recent_lines import MAX_LINES
from gateway.api.dependencies import ServiceDep
from gateway.errors import BadRequest, Unavailable, WorkerFailed, unavailable
from gateway.fleet.holds import holding_awake
from gateway.runtime.service import Service
from gateway.telemetry import logs

routes = APIRouter()

SUCCESS = {"status": "success"}
_STOPPED = (Phase.STOPPING, Phase.DORMANT)
_NOT_AWAKE = SLEEPING | {Phase.SLEEPING_DEEPER, Phase.WAKING}


async def _chosen_workers(
    service: ServiceDep, id: str | None = None, model: str | None = None
) -> list[Worker]:
    """Return the workers that the query names, with either ?id= or ?model=."""
    if model and not id:
        return list(service.fleet.serving(service.fleet.resolve(model)))
    if not model and (named := [worker for worker in service.workers if worker.name == id]):
        return named
    names = ", ".join(worker.name for worker in service.workers)
    raise BadRequest(f"Give either ?model= or ?id= with one of these engine ids: {names}.", "id")


ChosenWorkers = Annotated[list[Worker], Depends(_chosen_workers)]


@routes.post("/sleep")
async def sleep(
    workers: ChosenWorkers,
    service: ServiceDep,
    level: Annotated[int | None, Query(ge=1, le=2)] = None,
    wait: bool = True,
) -> dict[str, str]:
    """Let running requests end, and then free the GPU until a request needs the worker again."""
    workers = _require_running(workers)
    for worker in workers:
        if not worker.can_sleep:
            raise BadRequest(f"{worker.name} can't sleep. {_how_to_allow_sleep(worker)}")
    work = partial(_put_to_sleep, service=service, level=level, parks=False)
    await service.actions.perform("sleep", workers, work, wait=wait)
    return SUCCESS


@routes.post("/park")
async def park(workers: ChosenWorkers, service: ServiceDep, wait: bool = True) -> dict[str, str]:
    """Put workers to sleep, and move the rest of their GPU memory into RAM."""
    workers = _require_running(workers)
    _require_parking(workers)
    await service.actions.perform("park", workers, partial(_park, service=service), wait=wait)
    return SUCCESS


@routes.post("/wake_up")
async def wake_up(workers: ChosenWorkers, service: ServiceDep, wait: bool = True) -> dict[str, str]:
    """Wake or start the workers, making room if need be, and answer when they are awake."""
    _refuse_gateways(workers)
    # A spare replica runs on GPUs borrowed from another model, so it is woken only if named.
    workers = [worker for worker in workers if not worker.is_spare] or workers
    for worker in workers:
        if worker.desired.drained_by_operator:
            raise Unavailable(f"{worker.name} is drained, so it does not wake. Resume it first.")
    if down := [worker for worker in workers if not worker.may_queue_for]:
        raise unavailable("Only a running worker can wake", down)
    await service.actions.perform("wake_up", workers, partial(_wake, service=service), wait=wait)
    return SUCCESS


@routes.get("/is_sleeping")
async def is_sleeping(workers: ChosenWorkers) -> dict[str, bool]:
    """Say whether the worker is asleep, parked or stopped, or for a model, whether all are."""
    _refuse_gateways(workers)
    return {"is_sleeping": all(worker.phase in (*_NOT_AWAKE, *_STOPPED) for worker in workers)}


@routes.post("/drain")
async def drain(workers: ChosenWorkers, service: ServiceDep) -> dict[str, str]:
    """Send the workers no new request until /resume. Their running requests go on."""
    for worker in await service.capacity.members.forward("/drain", _require_hosts(workers)):
        service.controller.set_drained(worker, True)
    return SUCCESS


@routes.post("/resume")
async def resume(workers: ChosenWorkers, service: ServiceDep) -> dict[str, str]:
    """Put workers that /drain took out of rotation back in."""
    for worker in await service.capacity.members.forward("/resume", _require_hosts(workers)):
        service.controller.set_drained(worker, False)
    return SUCCESS


@routes.post("/restart")
async def restart(workers: ChosenWorkers, service: ServiceDep, wait: bool = True) -> dict[str, str]:
    """Restart launched workers once their requests have ended, or at once if they are down."""
    workers = [w for w in _require_hosts(workers) if not (w.is_spare and w.is_resting)]
    workers = [worker if worker.host else _require_launched(worker) for worker in workers]
    await service.actions.perform("restart", workers, partial(_restart, service=service), wait=wait)
    return SUCCESS


@routes.get("/log")
async def log_tail(
    service: ServiceDep,
    id: str | None = None,
    model: str | None = None,
    lines: Annotated[int, Query(ge=1, le=MAX_LINES)] = 200,
    after: Annotated[int, Query(ge=0)] = 0,
) -> dict[str, Any]:
    """Return the last lines of a launched worker's output, or else of the gateway's own log.

    To follow a log, give the reply's `cursor` as `after` in the next call.
    """
    history = logs.history
    if id or model:
        [worker, *_] = _require_hosts(await _chosen_workers(service, id, model))
        if worker.host:
            members = service.capacity.members
            return dict(await members.ask("GET", "/log", worker, lines=lines, after=after))
        history = _require_launched(worker).output.history
    found, cursor = history.read(lines, after)
    return {"lines": found, "cursor": cursor}


@routes.post("/reload")
async def reload_settings(service: ServiceDep) -> dict[str, Any]:
    """Read the settings again, and answer when any new workers are ready. Keys change at once."""
    try:
        return SUCCESS | {"needs_restart": await service.reloader.reload()}
    except SetupError as error:
        raise BadRequest(str(error)) from None


def _require_running(workers: list[Worker]) -> list[Worker]:
    """Drop the stopped workers, which hold no GPU memory, and raise if another is not running."""
    workers = [worker for worker in workers if worker.phase not in _STOPPED]
    if down := [worker for worker in workers if worker.phase not in RUNNING]:
        raise unavailable("Only a running worker can sleep", down[:1])
    return workers


def _require_hosts(workers: list[Worker]) -> list[Worker]:
    for worker in workers:
        if worker.is_vacancy:
            raise BadRequest(f"{worker.name} has no worker now: {worker.status.detail}")
    return workers


def _refuse_gateways(workers: list[Worker]) -> None:
    """Refuse a worker that is itself a kvgate, since it looks awake even if its engines sleep."""
    for worker in workers:
        if worker.client.is_gateway:
            raise BadRequest(
                f"{worker.name} is another kvgate, whose workers this one can't see. Send this "
                "request there, or run `kvgate join` on that host."
            )


def _require_parking(workers: list[Worker]) -> None:
    for worker in workers:
        if reason := worker.sleeper.why_not_park:
            raise BadRequest(f"{worker.name} can't be parked, because {reason}.")


async def _put_to_sleep(
    workers: list[Worker], service: Service, level: int | None, *, parks: bool
) -> None:
    seconds, controller = service.settings.queue_timeout, service.controller
    route = "/park" if parks else "/sleep"
    workers = await service.capacity.members.forward(route, workers, level=level)
    try:
        async with asyncio.timeout(seconds):
            slept = await asyncio.gather(
                *(controller.sleep(w, level, parks=parks) for w in workers)
            )
    except TimeoutError:
        raise Unavailable(f"A worker was still busy after {seconds:g} s (queue_timeout).") from None
    if not all(slept):
        raise WorkerFailed("A worker failed while falling asleep; see the gateway's log.")


async def _park(workers: list[Worker], service: Service) -> None:
    await _put_to_sleep(workers, service, None, parks=True)
    # Check again: only an attempt shows whether the GPU driver refuses. If so, the workers sleep.
    _require_parking(workers)


async def _wake(workers: list[Worker], service: Service) -> None:
    workers = await service.capacity.filled(workers)
    async with holding_awake(workers, service.settings.queue_timeout, is_use=True):
        pass


async def _restart(workers: list[Worker], service: Service) -> None:
    for worker in await service.capacity.members.forward("/restart", workers):
        service.controller.set_drained(worker, False)
        to_wake = [worker] if worker.phase in _NOT_AWAKE and not worker.is_silent else []
        incarnation = worker.incarnation
        async with holding_awake(to_wake, service.settings.queue_timeout):
            # A failed wake restarts the engine by itself, so do not restart it a second time.
            if worker.incarnation == incarnation:
                service.controller.restart(worker)


def _require_launched(worker: Worker) -> LaunchedWorker:
    if not worker.launch:
        raise BadRequest(f"{worker.name} is attached, so kvgate does not control its process.")
    return cast(LaunchedWorker, worker)


def _how_to_allow_sleep(worker: Worker) -> str:
    if worker.launch and worker.launch.nodes > 1:
        return "It spans hosts. To free its GPUs when it is idle, give it --idle-stop."
    if not worker.is_attached:
        return "Start kvgate with --enable-sleep-mode or --idle-sleep."
    return (
        "Start that engine with --enable-sleep-mode and VLLM_SERVER_DEV_MODE=1. If it is another "
        "kvgate, send this request to that gateway."
    )
