"""Starts and stops the gateway under an ASGI server that the user runs, such as uvicorn."""

import asyncio
import logging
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
from gateway.fleet.succession import Succession
from gateway.runtime.service import Service, run_service
from gateway.runtime.sighup import handling_sighup
from gateway.telemetry import logs

log = logging.getLogger(__name__)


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
            first = await asyncio.to_thread(install_engine, first)
            read_settings = None if settings else _from_environment
            service = await stack.enter_async_context(run_service(first, read_settings))
            attach(service)
            stopping = stack.enter_context(_stop_signals())
            await first_of(_start(service, stack, stopping), stopping.wait())
            await stack.enter_async_context(background(_end_reloads(service, stopping)))
            if read_settings:
                sighup = handling_sighup(service.reloader, service.supervisor, _stop_server)
                await stack.enter_async_context(sighup)
            await stack.enter_async_context(background(_stop_if_fatal(service.supervisor)))
            await asyncio.to_thread(_announce_key, service)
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


async def _start(service: Service, stack: AsyncExitStack, stopping: asyncio.Event) -> None:
    if not service.run_dir.is_shared:
        await service.until_started()
        return
    succession = Succession(
        service.settings,
        service.run_dir,
        service.workers,
        reconciler=service.reconciler,
        sleep_controller=service.sleep_controller,
        stopping=stopping,
    )
    await stack.enter_async_context(succession.taking_part(service.supervisor))
    await first_of(service.until_started(), succession.until_others_have_started())
    await succession.note_started()


async def _end_reloads(service: Service, stopping: asyncio.Event) -> None:
    """End the reloads at a stop signal, or uvicorn would wait for POST /reload to be answered."""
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


def _announce_key(service: Service) -> None:
    logs.flush()
    key = service.authenticator.key_to_announce
    if key and service.run_dir.leads:
        with suppress(OSError):
            print(f"API key: {key}", flush=True)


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
