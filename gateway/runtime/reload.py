"""Applies changed settings, and changed DNS answers, while the gateway serves."""

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

from engines.errors import SetupError
from gateway.config import Settings
from gateway.config.live import LiveSettings
from gateway.config.loading import changed_worker_variables
from gateway.fleet import dns
from gateway.fleet.engine_choice import install_engine
from gateway.fleet.reconciler import Reconciler
from gateway.fleet.registry import Fleet
from gateway.ingress.auth import Authenticator
from gateway.runtime.connection_file import ConnectionFile
from gateway.telemetry import logs

log = logging.getLogger(__name__)

# These settings, and those that begin with these prefixes, change only with a restart.
_FIXED = ("host", "port", "redis_url", "routing_logic", "log_dir", "no_auth", "no_cache_verify")
_FIXED_PREFIXES = ("ssl_", "cache_", "s3_", "connection_", "exit_")


class Reloader:
    """Makes every change to the running settings and workers, one change at a time."""

    def __init__(
        self,
        settings: LiveSettings,
        *,
        read_settings: Callable[[], Settings] | None,
        reconciler: Reconciler,
        fleet: Fleet,
        authenticator: Authenticator,
        connection_file: ConnectionFile | None,
    ) -> None:
        # Says why the last reload by SIGHUP failed, since a signal's sender gets no reply.
        self.problem: str | None = None
        self._settings = settings
        self._read_settings = read_settings
        self._reconciler = reconciler
        self._fleet = fleet
        self._authenticator = authenticator
        self._connection_file = connection_file
        self._enabled = asyncio.Event()
        self._changing = asyncio.Lock()

    @property
    def is_reloading(self) -> bool:
        return self._changing.locked()

    def enable(self) -> None:
        """Allow reloads, now that the first workers have started."""
        self._enabled.set()
        self._warn_of_missing_models()

    async def reload(self) -> list[str]:
        """Read the settings again, and return the names of changed ones that need a restart.

        If this raises, the old settings stay in force.
        """
        if not (self._enabled.is_set() and self._read_settings):
            raise SetupError(
                "This gateway can't reload: it is still starting, or is one of several processes.",
                "Try again later, or restart it.",
            )
        async with self._changing:
            old = self._settings.current
            had_key_to_announce = self._authenticator.key_to_announce is not None
            new = await asyncio.to_thread(self._read_settings)
            changed_variables = await asyncio.to_thread(changed_worker_variables)
            needs_restart = _changed_fixed_settings(old, new)
            old_values = {name: getattr(old, name) for name in needs_restart}
            # The vLLM version to install depends on the cache settings. A reload can't change
            # those, so the choice is made with their values from start-up.
            new = await asyncio.to_thread(install_engine, new.model_copy(update=old_values))
            try:
                await self._apply(new)
            except Exception:
                await self._apply(old)
                raise
            finally:
                self._reconciler.stop_awaiting()
        if any(worker.launch for worker in self._fleet.workers):
            needs_restart += changed_variables
        self._report_success(needs_restart, had_key_to_announce)
        return needs_restart

    async def reload_for_signal(self) -> None:
        """Reload on SIGHUP. A failure's message is kept until a later reload succeeds."""
        if not self._read_settings:
            log.warning("SIGHUP is ignored, because this gateway is one of several processes")
            return
        # A signal that comes during start-up takes effect when the first workers are ready.
        await self._enabled.wait()
        try:
            await self.reload()
        except SetupError as error:
            log.error("The old settings stay in force: %s", error)
            self.problem = f"The last reload failed, so the old settings stay in force: {error}"

    async def follow_dns(self) -> None:
        """Keep the attached engines in step with the addresses that their DNS names have."""
        while True:
            await asyncio.sleep(dns.INTERVAL_SECONDS)
            async with self._changing:
                settings = self._settings.current
                if any(entry.service_discovery == "dns" for entry in settings.deployments):
                    await self._reconciler.update_attached(settings)
                    self._reconciler.retire_unwanted()

    async def until_workers_are_lost(self) -> NoReturn:
        """Raise SetupError once kvgate has given up on every worker, and no reload is under way."""
        while True:
            error = await self._fleet.until_lost()
            # Let a running reload end before giving up. If the reload fails, it restores the old
            # workers, and the gateway can serve again.
            async with self._changing:
                if self._fleet.is_lost:
                    raise error

    async def _apply(self, settings: Settings) -> None:
        plan = await self._reconciler.plan(settings)
        self._settings.replace(settings)
        self._fleet.stage_aliases(settings.aliases)
        logs.configure(settings.log_level, settings.log_format)
        if self._connection_file:
            await self._connection_file.write(self._authenticator.admin_key)
        await self._reconciler.update_attached(settings)
        await self._reconciler.update_launched(plan)
        self._fleet.set_aliases(settings.aliases)
        self._reconciler.retire_unwanted()

    def _report_success(self, needs_restart: list[str], had_key_to_announce: bool) -> None:
        self.problem = None
        if self._authenticator.key_to_announce and not had_key_to_announce:
            where = self._connection_file.path if self._connection_file else "the run folder"
            log.warning("No admin's key is set now, so one was made; it is in %s", where)
        if needs_restart:
            log.warning("These change only with a restart: %s", ", ".join(needs_restart))
        self._warn_of_missing_models()
        log.info("Reloaded the settings")

    def _warn_of_missing_models(self) -> None:
        settings, served = self._settings.current, self._fleet.cards()
        if not served:
            return
        named_by = {model: f"The alias {alias}" for alias, model in settings.aliases.items()}
        for key in settings.keys:
            named_by |= dict.fromkeys(key.models, f"The key {key.name}")
        for entry in settings.deployments:
            named_by |= dict.fromkeys(entry.static_models, "static_models")
        for model in named_by.keys() - served.keys():
            log.warning("%s names %s, which no engine serves", named_by[model], model)


def _changed_fixed_settings(old: Settings, new: Settings) -> list[str]:
    fixed = [n for n in Settings.model_fields if n in _FIXED or n.startswith(_FIXED_PREFIXES)]
    return [name for name in fixed if getattr(new, name) != getattr(old, name)]
