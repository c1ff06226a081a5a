"""Reloads the settings on SIGHUP, unless the signal means that the terminal has closed."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from engines.tasks import cancel, until_set
from gateway.runtime.service import Service


@asynccontextmanager
async def handling_sighup(service: Service, stop: Callable[[], None]) -> AsyncIterator[None]:
    """While the block runs, SIGHUP reloads the settings, or calls `stop` if the terminal closed."""
    loop = asyncio.get_running_loop()
    reload_wanted = asyncio.Event()
    # Under nohup, SIGHUP starts out ignored, and the gateway is meant to outlive its terminal.
    ends_with_terminal = _has_terminal() and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN

    async def reload_on_request() -> None:
        while True:
            await until_set(reload_wanted)
            await service.reloader.reload_for_signal()

    def on_signal(*_: object) -> None:
        if ends_with_terminal and not _has_terminal():
            loop.call_soon_threadsafe(stop)
        else:
            loop.call_soon_threadsafe(reload_wanted.set)

    # Python refuses a signal handler outside the main thread, where an ASGI server may run kvgate.
    with suppress(ValueError):
        signal.signal(signal.SIGHUP, on_signal)
    task = service.supervisor.start("reload on SIGHUP", reload_on_request)
    try:
        yield
    finally:
        await cancel([task])
        await service.reloader.aclose()


def _has_terminal() -> bool:
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    return False
