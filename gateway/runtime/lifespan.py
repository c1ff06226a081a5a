"""Starts and stops the gateway under an ASGI server that the user runs, such as uvicorn."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from types import FrameType

from starlette.types import Receive, Send

from engines.errors import SetupError
from engines.supervisor import Supervisor
from engines.tasks import background, first_of
from gateway.config import Settings, load_env_file, load_settings
from gateway.fleet.engine_choice import install_engine
from gateway.http.uvicorn_worker import UvicornWorker
from gateway.runtime.service import Service, run_service
from gateway.runtime.siblings import Siblings
from gateway.runtime.sighup import handling_sighup
from gateway.telemetry import logs

log = logging.getLogger(__name__)

_STANDBY_POLL_SECONDS = 0.1


async def run(
    settings: Settings | None, attach: Callable[[Service], None], receive: Receive, send: Send
) -> None:
    """Speak ASGI's lifespan protocol. Starlette's own would show a failed start as a traceback.

    Without `settings`, they are read from the environment, and SIGHUP reads them again.
    """
    await receive()
    try:
        async with AsyncExitStack() as stack:
            first = settings or await asyncio.to_thread(_first_settings)
            siblings = None
            if worker := UvicornWorker.find():
                await stack.enter_async_context(background(worker.send_heartbeats()))
                siblings = await asyncio.to_thread(Siblings.of, worker)
                stack.push_async_callback(asyncio.to_thread, siblings.leave)
                # After waiting as a standby, read the settings again: they may have changed.
                while await _stand_by(worker, siblings, first):
                    first = settings or await asyncio.to_thread(_first_settings)
            first = await asyncio.to_thread(install_engine, first)
            read_settings = None if settings else _from_environment
            running = run_service(first, read_settings, siblings=siblings)
            service = await stack.enter_async_context(running)
            attach(service)
            stopping = stack.enter_context(_stop_signals())
            if not (worker and worker.should_exit):
                await first_of(service.until_started(), stopping.wait())
            if worker and worker.should_exit:
                # Exit before accepting, so that a standby process gets the queued connections.
                await stack.aclose()
                worker.exit_before_start()
            await stack.enter_async_context(background(_end_reloads(service, stopping)))
            if read_settings:
                await stack.enter_async_context(handling_sighup(service, _stop_server))
            await stack.enter_async_context(background(_stop_if_fatal(service.supervisor)))
            await asyncio.to_thread(_announce_key, service, siblings)
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await service.drain()
    except SetupError as error:
        await send({"type": "lifespan.startup.failed", "message": f"kvgate: {error}"})
    except Exception as error:
        # Unless it is sent `lifespan.startup.failed`, uvicorn assumes that the app has no lifespan,
        # and starts serving.
        await send({"type": "lifespan.startup.failed", "message": f"kvgate: {error!r}"})
        raise
    else:
        await send({"type": "lifespan.shutdown.complete"})


async def _stand_by(worker: UvicornWorker, siblings: Siblings, settings: Settings) -> bool:
    """Wait while another process runs the engines, and return whether there was such a wait.

    uvicorn accepts no connection in this process until the start-up is complete. So during a
    takeover, new connections wait in the backlog of the socket.
    """
    launches_engines = settings.launches_any
    if launches_engines and worker.has_own_backlog:
        raise SetupError(
            "One process runs the engines, but SO_REUSEPORT would send clients to the others too.",
            "Leave out gunicorn's --reuse-port.",
        )
    has_waited = False
    while not await asyncio.to_thread(siblings.may_serve, launches_engines=launches_engines):
        if not has_waited:
            log.info("Another process runs the engines, so this one waits as a standby")
            worker.report_started()
            has_waited = True
        await asyncio.sleep(_STANDBY_POLL_SECONDS)
        if worker.should_exit:
            await asyncio.to_thread(siblings.leave)
            worker.exit_before_start()
    if has_waited:
        log.info("The process that ran the engines has left, so this one takes over")
    return has_waited


async def _end_reloads(service: Service, stopping: asyncio.Event) -> None:
    """Cancel reloads at a stop signal, or uvicorn's shutdown would wait for POST /reload."""
    try:
        await stopping.wait()
    finally:
        await service.reloader.aclose()


def _first_settings() -> Settings:
    logs.configure()
    settings = _from_environment()
    logs.configure(settings.log_level, settings.log_format)
    return settings


def _from_environment() -> Settings:
    load_env_file()
    return load_settings()


def _announce_key(service: Service, siblings: Siblings | None) -> None:
    logs.flush()
    key, key_file = service.authenticator.key_to_announce, service.run_dir.key_file
    if key and (not siblings or siblings.is_first_to_announce(key_file)):
        # The key is printed only on a terminal, since other users can often read a log file.
        where = f"API key file: {key_file}"
        with suppress(OSError):
            print(f"API key: {key}" if os.isatty(1) else where, flush=True)


async def _stop_if_fatal(supervisor: Supervisor) -> None:
    try:
        await supervisor.until_fatal()
    except SetupError as error:
        log.critical("Stopping: %s", error)
        _stop_server()


def _stop_server() -> None:
    """Ask the ASGI server to shut down. ASGI has no message for that, so this uses a signal."""
    signal.raise_signal(signal.SIGTERM)


@contextmanager
def _stop_signals() -> Iterator[asyncio.Event]:
    """Yield an event that Ctrl-C or SIGTERM sets.

    uvicorn acts on those signals only after start-up, which takes many minutes for a large model.
    And it tells the application of them only once all requests have ended.
    """
    stopped = asyncio.Event()
    loop = asyncio.get_running_loop()
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}

    def on_signal(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(stopped.set)
        handlers[number](number, frame)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, on_signal)
    try:
        yield stopped
    finally:
        for signal_number, previous in handlers.items():
            signal.signal(signal_number, previous)
