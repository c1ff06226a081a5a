"""Applies changed settings, and changed DNS answers, while the gateway serves."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from engines.errors import SetupError
from engines.tasks import Changes, cancel, first_of
from gateway.access.auth import Authenticator
from gateway.config import ModelSettings, Settings
from gateway.config.environment import changed_worker_variables
from gateway.config.live import LiveSettings
from gateway.errors import Unavailable
from gateway.fleet import attached
from gateway.fleet.adapters import Adapters
from gateway.fleet.engine_choice import install_engine
from gateway.fleet.names import ModelNames
from gateway.fleet.reconciler import Reconciler
from gateway.fleet.registry import Fleet
from gateway.runtime.connection_file import ConnectionFile
from gateway.telemetry import logs

log = logging.getLogger(__name__)

# These settings, and those that begin with these prefixes, change only with a restart.
_FIXED = (
    *("host", "port", "redis_url", "routing_logic", "log_dir", "data_dir"),
    *("no_auth", "no_cache_verify"),
)
_FIXED_PREFIXES = ("ssl_", "cache_", "s3_", "connection_", "exit_")

# A reload's result is the names of the changed settings that need a restart.
_ReloadTask = asyncio.Task[list[str]]


class Reloader:
    """Makes every change to the running settings and workers.

    A reload has two steps. The first reads the settings and applies their API keys at once. The
    second applies the rest, and may wait minutes for workers. Reloads that arrive meanwhile are
    merged into one more second step, with the latest settings.
    """

    def __init__(
        self,
        settings: LiveSettings,
        *,
        read_settings: Callable[[], Settings] | None,
        reconciler: Reconciler,
        fleet: Fleet,
        adapters: Adapters,
        authenticator: Authenticator,
        connection_file: ConnectionFile | None,
        key_file: Path,
    ) -> None:
        self._settings = settings
        self._read_settings = read_settings
        self._reconciler = reconciler
        self._fleet = fleet
        self._adapters = adapters
        self._authenticator = authenticator
        self._connection_file = connection_file
        self._key_file = key_file
        self._enabled = asyncio.Event()
        self._reading = asyncio.Lock()
        self._changing = asyncio.Lock()
        self._is_closed = False
        self._last_read = settings.current
        self._reads = Changes()
        self._tasks: set[_ReloadTask] = set()
        self._waiting_task: _ReloadTask | None = None
        self._read_problem: str | None = None
        self._apply_problem: str | None = None

    @property
    def problem(self) -> str | None:
        """Say why the last reload by SIGHUP failed, since a signal's sender gets no reply."""
        problem = self._read_problem or self._apply_problem
        return problem and f"The last reload failed. {problem}"

    @property
    def is_reloading(self) -> bool:
        return self._changing.locked()

    def enable(self) -> None:
        """Let reloads change the workers, now that the first workers have started."""
        self._enabled.set()
        self._warn_of_missing_models()

    async def reload(self) -> list[str]:
        """Read the settings again, and return the names of changed ones that need a restart.

        On a failure, a SetupError says which settings stay in force. The reload goes on if the
        caller is cancelled, since stopping it would leave a mix of old and new workers.
        """
        task = await self._begin()
        await asyncio.wait([task])
        if task.cancelled():
            raise Unavailable("The gateway is shutting down, so the reload was not finished.")
        return task.result()

    async def reload_for_signal(self) -> None:
        """Begin a reload on SIGHUP. A failure's message is kept until a later reload succeeds."""
        if not self._read_settings:
            log.warning("SIGHUP is ignored, because several processes serve this gateway")
            return
        try:
            task = await self._begin()
        except SetupError as error:
            log.error("%s", error)
            self._read_problem = str(error)
        else:
            # Several signals can share one task, whose failure is reported only once.
            task.remove_done_callback(self._report_failure)
            task.add_done_callback(self._report_failure)

    async def aclose(self) -> None:
        """End the reloads that are under way, because the gateway is stopping."""
        self._is_closed = True
        await cancel(self._tasks)

    async def follow_dns(self) -> None:
        """Keep the attached engines in step with the addresses that their DNS names have."""
        while True:
            await asyncio.sleep(attached.DNS_INTERVAL_SECONDS)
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

    async def _begin(self) -> _ReloadTask:
        """Read the settings and apply their keys. Return the task that applies the rest."""
        if not self._read_settings:
            cause = "This gateway can't reload: several processes serve it, or it reads no file."
            raise SetupError(cause, "Restart it.")
        async with self._reading:
            try:
                self._last_read = await asyncio.to_thread(self._read_settings)
            except SetupError as error:
                raise SetupError(f"The old settings stay in force: {error}", "") from None
            self._read_problem = None
            self._reads.notify()
            await self._apply_keys()
        if not self._waiting_task:
            self._waiting_task = task = asyncio.create_task(self._finish())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        if self._is_closed:
            self._waiting_task.cancel()
        return self._waiting_task

    async def _apply_keys(self) -> None:
        authenticator, file = self._authenticator, self._connection_file
        had_key_to_announce = authenticator.key_to_announce is not None
        self._settings.use_keys_of(self._last_read)
        if file and not self._is_closed:
            await file.write(authenticator.admin_key)
        if authenticator.key_to_announce and not had_key_to_announce:
            where = file.path if file else self._key_file
            log.warning("No admin's key is set now, so one was made; it is in %s", where)

    async def _finish(self) -> list[str]:
        await self._enabled.wait()
        async with self._changing:
            self._waiting_task = None
            try:
                needs_restart = await self._change_to(self._last_read)
            except SetupError as error:
                cause = f"The old settings stay in force, apart from the keys: {error}"
                raise SetupError(cause, "") from None
        self._apply_problem = None
        if needs_restart:
            log.warning("These change only with a restart: %s", ", ".join(needs_restart))
        self._warn_of_missing_models()
        log.info("Reloaded the settings")
        return needs_restart

    async def _change_to(self, read: Settings) -> list[str]:
        """Apply the new settings, or restore the old ones and raise."""
        old = self._settings.current
        changed_variables = await asyncio.to_thread(changed_worker_variables)
        needs_restart = _changed_fixed_settings(old, read)
        old_values = {name: getattr(old, name) for name in needs_restart}
        # The vLLM version to install depends on the cache settings. A reload can't change those, so
        # the choice is made with their values from start-up.
        new = await asyncio.to_thread(install_engine, read.model_copy(update=old_values))
        # Find the models that this reload starts. They are kept as read, without the engine_command
        # that --install-engine adds, since `_until_taken_back` compares them with later reads.
        models, running = zip(read.launched_here, new.launched_here, strict=True), old.launched_here
        added_models = [as_read for as_read, installed in models if installed not in running]
        async with self._adapters.reloading(old, new):
            try:
                await first_of(self._apply(new), self._until_taken_back(added_models))
            except Exception:
                await self._apply(old)
                raise
            finally:
                self._reconciler.stop_awaiting()
        if any(worker.launch for worker in self._fleet.workers):
            needs_restart += changed_variables
        return needs_restart

    async def _apply(self, settings: Settings) -> None:
        plan = await self._reconciler.plan(settings)
        self._settings.replace(settings)
        self._fleet.stage_names(ModelNames.of(settings))
        logs.configure(settings.log_level, settings.log_format)
        await self._reconciler.update_attached(settings)
        await self._reconciler.update_launched(plan)
        self._fleet.set_names(ModelNames.of(settings))
        self._reconciler.retire_unwanted()

    async def _until_taken_back(self, models: list[ModelSettings]) -> NoReturn:
        """Raise SetupError once a later reload no longer asks for one of these models."""
        await self._reads.until(lambda: any(m not in self._last_read.launched_here for m in models))
        raise SetupError("A later reload has changed a model that this one was starting.", "")

    def _report_failure(self, task: _ReloadTask) -> None:
        if not task.cancelled() and (error := task.exception()):
            is_expected = isinstance(error, SetupError)
            log.error("%s", error, exc_info=None if is_expected else error)
            self._apply_problem = str(error)

    def _warn_of_missing_models(self) -> None:
        settings, served = self._settings.current, self._fleet.cards()
        if not served:
            return
        named_by = {model: f"The alias {alias}" for alias, model in settings.aliases.items()}
        named_by |= {preset.model: f"The preset {preset.name}" for preset in settings.presets}
        for key in settings.keys:
            named_by |= dict.fromkeys(key.models, f"The key {key.name}")
        for entry in settings.deployments:
            named_by |= dict.fromkeys(entry.static_models, "static_models")
        for model in named_by.keys() - served.keys():
            if not self._fleet.serving(self._fleet.target(model).model):
                log.warning("%s names %s, which no engine serves", named_by[model], model)


def _changed_fixed_settings(old: Settings, new: Settings) -> list[str]:
    fixed = [n for n in Settings.model_fields if n in _FIXED or n.startswith(_FIXED_PREFIXES)]
    return [name for name in fixed if getattr(new, name) != getattr(old, name)]
