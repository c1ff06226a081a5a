"""Takes up changed settings while serving."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from engines.errors import SetupError
from engines.tasks import background, until_set
from gateway.config import Settings
from gateway.config.loading import changed_worker_variables
from gateway.fleet.builder import install_engine
from gateway.runtime import connection_file
from gateway.runtime.service import Service
from gateway.telemetry import logs

log = logging.getLogger(__name__)

_FIXED = ("host", "port", "redis_url", "routing_logic", "log_dir", "no_auth", "no_cache_verify")
_FIXED_FAMILIES = ("ssl_", "cache_", "s3_", "connection_", "exit_")


async def reload(service: Service) -> list[str]:
    """Return the changed settings that need a restart. On a SetupError, the old ones hold."""
    if service.run.is_shared or not service.read_settings:
        raise SetupError(
            "This gateway can't reload: it is still starting, or is one of several processes.",
            "Try again later, or restart it.",
        )
    async with service.reloading:
        old, old_key = service.settings, service.new_key
        changed_variables = await asyncio.to_thread(changed_worker_variables)
        new = await asyncio.to_thread(install_engine, service.read_settings())
        fixed = [n for n in Settings.model_fields if n in _FIXED or n.startswith(_FIXED_FAMILIES)]
        ignored = [name for name in fixed if getattr(new, name) != getattr(old, name)]
        try:
            await _apply(service, new.model_copy(update={n: getattr(old, n) for n in ignored}))
        except SetupError:
            await _apply(service, old)
            raise
        finally:
            service.reconciler.stop_awaiting()
    if any(worker.launch for worker in service.fleet.workers):  # they keep their environment
        ignored += changed_variables
    if service.new_key and not old_key:
        log.warning(
            "No admin's key is set now, so one was made; it is in %s", connection_file.folder()
        )
    if ignored:
        log.warning("These change only with a restart: %s", ", ".join(ignored))
    service.warn_of_missing_models()
    log.info("Reloaded the settings")
    return ignored


async def _apply(service: Service, settings: Settings) -> None:
    launched = service.reconciler.draft(settings)
    # An alias may lead to a model that has yet to start, so the old ones hold until it has.
    service.adopt(settings.model_copy(update={"aliases": service.fleet.aliases}))
    service.fleet.coming_aliases = settings.aliases
    logs.configure(settings.log_level, settings.log_format)
    await service.reconciler.add_attached(settings, service.backend_key)
    await service.reconciler.add_launched(launched)
    service.adopt(settings)
    service.reconciler.retire_the_rest()


@asynccontextmanager
async def on_hangup(service: Service, stop: Callable[[], None]) -> AsyncIterator[None]:
    """SIGHUP reloads; unless it means what it used to, that the terminal has gone."""
    loop, asked = asyncio.get_running_loop(), asyncio.Event()
    bound = _has_terminal() and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN

    async def obey() -> None:
        while True:
            await until_set(asked)
            try:
                await reload(service)
            except SetupError as error:
                log.error("The old settings stay in force: %s", error)

    def notice(*_: object) -> None:
        loop.call_soon_threadsafe(stop if bound and not _has_terminal() else asked.set)

    with suppress(ValueError):  # outside the main thread there are no signals
        signal.signal(signal.SIGHUP, notice)
    async with background(obey()):
        yield


def _has_terminal() -> bool:
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    return False
