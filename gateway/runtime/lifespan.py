"""Starts and stops the gateway under somebody else's ASGI server."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from types import FrameType

from starlette.types import Receive, Send

from engines.errors import SetupError
from engines.tasks import first_of
from gateway.config import Settings, load_env_file, load_settings
from gateway.fleet.builder import install_engine
from gateway.runtime.reload import on_hangup
from gateway.runtime.service import Service, run_service
from gateway.telemetry import logs


async def run(
    settings: Settings | None, adopt: Callable[[Service], None], receive: Receive, send: Send
) -> None:
    """Speaks the protocol itself, because Starlette reports a failed start as a traceback."""
    await receive()
    try:
        async with AsyncExitStack() as stack:
            first = await asyncio.to_thread(install_engine, settings or _first_settings())
            service = await stack.enter_async_context(run_service(first))
            adopt(service)
            with _stop_signals() as stopped:
                await first_of(service.until_started(), stopped.wait())
            if not settings:
                service.read_settings = _from_environment
                stop = partial(signal.raise_signal, signal.SIGTERM)
                await stack.enter_async_context(on_hangup(service, stop))
            logs.flush()
            if service.new_key and service.run.leads:
                print(f"API key: {service.new_key}", flush=True)
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await service.drain()
    except SetupError as error:
        await send({"type": "lifespan.startup.failed", "message": f"kvgate: {error}"})
    except Exception as error:
        # Left to itself, uvicorn would take this for an app without a lifespan, and serve.
        await send({"type": "lifespan.startup.failed", "message": f"kvgate: {error!r}"})
        raise
    else:
        await send({"type": "lifespan.shutdown.complete"})


def _first_settings() -> Settings:
    logs.configure()
    settings = _from_environment()
    logs.configure(settings.log_level, settings.log_format)
    return settings


def _from_environment() -> Settings:
    load_env_file()
    return load_settings()


@contextmanager
def _stop_signals() -> Iterator[asyncio.Event]:
    """uvicorn acts on Ctrl-C only after start-up, which for a large model is many minutes."""
    stopped, loop = asyncio.Event(), asyncio.get_running_loop()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    handlers = {int(n): handler for n in numbers if callable(handler := signal.getsignal(n))}

    def notice(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(stopped.set)
        handlers[number](number, frame)

    for number in handlers:
        signal.signal(number, notice)
    try:
        yield stopped
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
