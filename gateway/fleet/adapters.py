"""Loads and unloads a LoRA adapter on all of a model's workers, or on none of them."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager

from engines.errors import SetupError
from engines.lifecycle.phases import AWAKE, RUNNING, Phase
from engines.lifecycle.worker import Worker, WorkerListener
from engines.tasks import now
from engines.vllm import adapter_files
from engines.vllm.lora import Adapter, WantedAdapters
from gateway.config import Settings
from gateway.config.live import LiveSettings
from gateway.errors import BadRequest, UnknownModel, WorkerFailed, unavailable
from gateway.fleet.holds import holding_awake
from gateway.fleet.model_entry import names_of
from gateway.fleet.registry import Fleet

MAX_ADAPTERS = 256
_KEEP_COPY_SECONDS = 3600


class Adapters(WorkerListener):
    """Records which adapters each model should have. Each worker's `AdapterSync` loads them."""

    def __init__(self, fleet: Fleet, settings: LiveSettings, *, is_shared: bool) -> None:
        """`is_shared` says that this is one of several processes, as under `uvicorn --workers`."""
        self._is_shared = is_shared
        self._workers = fleet.workers
        self._fleet = fleet
        self._settings = settings
        self._wanted: defaultdict[str, WantedAdapters] = defaultdict(WantedAdapters)
        # The adapters whose files kvgate has copied for its engines, and when each was last in use.
        self._copies: dict[Adapter, float] = {}
        # A reload of the settings is about to use these names, so no new adapter may take one.
        self._reserved_names: set[str] = set()
        self._changing = asyncio.Lock()
        fleet.workers.subscribe(self)

    @property
    def is_allowed(self) -> bool:
        return any(worker.adapters.is_allowed for worker in self._workers)

    @property
    def problems(self) -> Iterator[str]:
        for worker in self._workers:
            for change, refusal in worker.adapters.refusals.items():
                what = f"load {change.name}" if isinstance(change, Adapter) else f"unload {change}"
                yield f"{worker.name} could not {what}: {refusal.cause}"

    def worker_added(self, worker: Worker) -> None:
        worker.adapters.wanted_by_model = self._wanted
        # A worker that replaces another in a reload takes over its adapters.
        _announce([worker])

    async def load(self, asked: Adapter, model: str | None, *, replace: bool) -> None:
        self._require_one_process()
        async with self._changing:
            base = self._base_model(model)
            wanted = self._wanted[base]
            previous = self._previous(asked.name, base, replace=replace)
            if not previous and len(wanted.loaded) >= MAX_ADAPTERS:
                raise BadRequest(f"{base} has {MAX_ADAPTERS} adapters already; unload one.")
            await self._remove_unused_copies()
            if adapter := await self._copy(asked, base) or adapter_files.respelled(asked):
                await self._load(base, adapter, previous)
            else:
                _require_first_load(asked, wanted, previous)
                await self._load(base, asked, previous)
                wanted.sent_unchanged.add((asked.name, asked.path))

    async def unload(self, name: str) -> None:
        self._require_one_process()
        async with self._changing:
            base = self._base_of_adapter(name)
            if base is None:
                raise UnknownModel(f"There is no LoRA adapter {name!a}.", "lora_name")
            self._require_allowed(base)
            await self._remove_unused_copies()
            await self._unload(base, name)

    @asynccontextmanager
    async def reloading(self, old: Settings, new: Settings) -> AsyncIterator[None]:
        """Guard the adapters' names during a reload, and then forget those of removed models.

        Raise SetupError if the new settings give a loaded adapter's name to something else.
        """
        async with self._changing:
            staying = {name for entry in new.deployments for name in entry.names}
            leaving = {name for entry in old.deployments for name in entry.names} - staying
            for base, wanted in self._wanted.items():
                taken = wanted.loaded.keys() & _names_in(new, but_adapters_of=base)
                if taken and base not in leaving:
                    cause = f"The name {min(taken)} is taken by a LoRA adapter of {base}."
                    raise SetupError(cause, "Unload that adapter first, or choose another name.")
            self._reserved_names = _names_in(new)
        try:
            yield
        finally:
            self._reserved_names = set()
        for base in [base for base in self._wanted if not self._fleet.serving(base)]:
            del self._wanted[base]

    async def _load(self, base: str, adapter: Adapter, previous: Adapter | None) -> None:
        wanted = self._wanted[base]
        # Only an awake engine can show that the adapter loads, so one is woken if necessary.
        expected = (worker for worker in self._fleet.candidates(base) if worker.may_queue_for)
        worker = min(expected, key=_distance_from_serving)
        async with holding_awake([worker], self._settings.current.queue_timeout, is_use=True):
            if previous and adapter.name not in wanted.loaded:
                # If the replaced adapter is from --lora-modules, a restart must not bring it back.
                wanted.removed.add(adapter.name)
            wanted.loaded[adapter.name] = adapter
            try:
                await self._until_in_step(base, adapter)
                if worker.phase not in AWAKE:
                    raise unavailable("A worker failed while it loaded the adapter", [worker])
            except BaseException:
                del wanted.loaded[adapter.name]
                if previous:
                    wanted.loaded[adapter.name] = previous
                _announce(self._fleet.serving(base))
                raise

    async def _unload(self, base: str, name: str) -> None:
        if not self._wanted[base].loaded.pop(name, None):
            self._wanted[base].removed.add(name)
        await self._until_in_step(base, name)

    async def _copy(self, adapter: Adapter, base: str) -> Adapter | None:
        """Copy the adapter to the run folder, unless its files or an engine are on another host."""
        workers = self._fleet.serving(base)
        if not (all(worker.launch for worker in workers) and (launch := workers[0].launch)):
            return None
        is_folder = await asyncio.to_thread(os.path.exists, adapter.expanded_path)
        if adapter_files.may_be_hub_name(adapter) and not is_folder:
            # A load under a temporary name makes vLLM download the latest revision, to be copied.
            download = Adapter(f"{adapter.name}.download", adapter.path, adapter.is_3d_lora_weight)
            await self._load(base, download, None)
            await self._unload(base, download.name)
        try:
            copy = await adapter_files.own_copy(adapter, launch.socket.parent, launch.environment)
        except SetupError as error:
            raise BadRequest(str(error), "lora_path") from None
        if copy:
            self._copies[copy] = now()
        return copy

    async def _remove_unused_copies(self) -> None:
        """Delete the copies of unloaded adapters, once no running request can still need them."""
        in_use = {one for wanted in self._wanted.values() for one in wanted.loaded.values()}
        is_idle = not any(worker.activity.in_flight for worker in self._workers)
        for copy, last_used_at in list(self._copies.items()):
            if copy in in_use:
                self._copies[copy] = now()
            elif is_idle or now() - last_used_at > _KEEP_COPY_SECONDS:
                del self._copies[copy]
                await asyncio.to_thread(adapter_files.remove, copy)

    def _require_one_process(self) -> None:
        if self._is_shared:
            raise BadRequest("Adapters can be changed only in a gateway with a single process.")

    def _base_model(self, asked: str | None) -> str:
        allowing = {w.main_model for w in self._workers if w.adapters.is_allowed and w.models}
        if not asked and len(allowing) == 1:
            asked = allowing.pop()
        base = str(self._fleet.serving(self._fleet.resolve(asked))[0].main_model)
        self._require_allowed(base)
        return base

    def _require_allowed(self, base: str) -> None:
        if not all(worker.adapters.is_allowed for worker in self._fleet.serving(base)):
            raise BadRequest(f"Not every worker of {base} has runtime_lora set.", "model")

    def _base_of_adapter(self, name: str) -> str | None:
        for base, wanted in self._wanted.items():
            if name in wanted.loaded and self._fleet.serving(base):
                return base
        holders = (w for w in self._fleet.serving(name) if w.models[name].get("parent"))
        return next((worker.main_model for worker in holders), None)

    def _previous(self, name: str, base: str, *, replace: bool) -> Adapter | None:
        """Return the adapter that has this name now. Raise BadRequest if it can't be replaced."""
        owner = self._base_of_adapter(name)
        is_taken = name in self._fleet.names.targets or name in self._reserved_names
        if owner is None and not (is_taken or self._fleet.serving(name)):
            return None
        if owner != base:
            raise BadRequest(f"The name {name!a} is taken by another model.", "lora_name")
        if not replace:
            cause = f"The adapter {name!a} is loaded already. Set load_inplace to replace it."
            raise BadRequest(cause, "lora_name")
        if known := self._wanted[base].loaded.get(name):
            return known
        worker = self._fleet.serving(name)[0]
        return worker.adapters.from_flags.get(name) or Adapter(name, worker.models[name]["root"])

    async def _until_in_step(self, base: str, change: Adapter | str) -> None:
        """Wait for the workers that are awake. Any other catches up before it next serves."""
        workers = self._fleet.serving(base)
        _announce(workers)
        for worker in workers:
            await worker.until(lambda: worker.phase not in AWAKE or worker.adapters.is_in_step)  # noqa: B023
        for worker in workers:
            if refusal := worker.adapters.refusals.pop(change, None):
                error = BadRequest if refusal.status < 500 else WorkerFailed
                raise error(f"{worker.name} refused: {refusal.cause}")


def _announce(workers: Sequence[Worker]) -> None:
    """Have each engine catch up now if it is awake, and otherwise before it next serves."""
    for worker in workers:
        worker.adapters.changed.set()
        worker.list_models()


def _distance_from_serving(worker: Worker) -> tuple[bool, ...]:
    is_down, is_dormant = worker.status.is_down, worker.phase is Phase.DORMANT
    return not worker.accepts_requests, worker.phase not in RUNNING, is_dormant, is_down


def _names_in(settings: Settings, but_adapters_of: str | None = None) -> set[str]:
    """Return the names that the settings give to models, adapters, aliases and presets."""
    names = {*settings.aliases, *(preset.name for preset in settings.presets)}
    for entry in settings.deployments:
        names.update(entry.names if but_adapters_of in entry.names else names_of(entry))
    return names


def _require_first_load(adapter: Adapter, wanted: WantedAdapters, previous: Adapter | None) -> None:
    is_loaded = previous is not None and previous.path == adapter.path
    if is_loaded or (adapter.name, adapter.path) in wanted.sent_unchanged:
        raise BadRequest(
            f"An engine may hold KV of an older {adapter.path!a} under this name. Choose "
            "another name, or give a folder whose path begins with / or ./.",
            "lora_path",
        )
