"""Loads and unloads a LoRA adapter on all of a model's workers, or on none of them."""

import asyncio
from collections.abc import Iterator, Sequence

from engines.vllm.lora import Adapter, WantedAdapters
from engines.workers.phases import AWAKE
from engines.workers.pool import WorkerPool
from engines.workers.worker import Worker, WorkerListener
from gateway.errors import BadRequest, UnknownModel, WorkerFailed, unavailable
from gateway.fleet.registry import Fleet
from gateway.routing.router import Router

MAX_ADAPTERS = 256
_POLL_SECONDS = 0.02


class Adapters(WorkerListener):
    """The only writer of the adapters that each model should have. Each worker loads its own."""

    def __init__(
        self, workers: WorkerPool, fleet: Fleet, router: Router, *, is_shared: bool
    ) -> None:
        """`is_shared` says that this is one of several processes, as under `uvicorn --workers`."""
        self._is_shared = is_shared
        self._workers = workers
        self._fleet = fleet
        self._router = router
        self._wanted: dict[str, WantedAdapters] = {}
        self._changing = asyncio.Lock()
        workers.subscribe(self)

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
        worker.adapters.follow(self._wanted)
        # A worker that replaces another in a reload takes over its adapters.
        worker.note_wanted_adapters()

    async def load(self, adapter: Adapter, model: str | None, *, replace: bool) -> None:
        self._require_one_process()
        async with self._changing:
            base = self._base_model(model)
            wanted = self._wanted.setdefault(base, WantedAdapters())
            previous = self._previous(adapter.name, base, replace=replace)
            if not previous and len(wanted.loaded) >= MAX_ADAPTERS:
                raise BadRequest(f"{base} has {MAX_ADAPTERS} adapters already; unload one.")
            # Only a running engine can tell whether the adapter is any good.
            async with self._router.keeping_one_awake(self._fleet.candidates(base)) as worker:
                wanted.loaded[adapter.name] = adapter
                try:
                    await self._until_in_step(base, adapter)
                    if worker.phase not in AWAKE:
                        raise unavailable("A worker failed while it loaded the adapter", [worker])
                except BaseException:
                    del wanted.loaded[adapter.name]
                    if previous:
                        wanted.loaded[adapter.name] = previous
                    self._announce(base)
                    raise

    async def unload(self, name: str) -> None:
        self._require_one_process()
        async with self._changing:
            base = self._base_of_adapter(name)
            if base is None:
                raise UnknownModel(f"There is no LoRA adapter {name!a}.", "lora_name")
            self._require_allowed(base)
            wanted = self._wanted.setdefault(base, WantedAdapters())
            if name not in wanted.loaded:
                wanted.removed.add(name)
            wanted.loaded.pop(name, None)
            await self._until_in_step(base, name)

    def _require_one_process(self) -> None:
        if self._is_shared:
            raise BadRequest("Adapters can be changed only in a gateway with a single process.")

    def _base_model(self, asked: str | None) -> str:
        allowing = {_main_name(w) for w in self._workers if w.adapters.is_allowed and w.models}
        if not asked and len(allowing) == 1:
            asked = allowing.pop()
        base = _main_name(self._fleet.serving(self._fleet.resolve(asked))[0])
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
        return next(map(_main_name, holders), None)

    def _previous(self, name: str, base: str, *, replace: bool) -> Adapter | None:
        """Return the adapter that has this name now. Raise BadRequest if it can't be replaced."""
        owner = self._base_of_adapter(name)
        if owner is None and not (self._fleet.serving(name) or name in self._fleet.names.targets):
            return None
        if owner != base:
            raise BadRequest(f"The name {name!a} is taken by another model.", "lora_name")
        if not replace:
            cause = f"The adapter {name!a} is loaded already. Set load_inplace to replace it."
            raise BadRequest(cause, "lora_name")
        if known := self._wanted[base].loaded.get(name):
            return known
        self._wanted[base].removed.add(name)
        return Adapter(name, self._fleet.card(name)["root"])

    def _announce(self, base: str) -> Sequence[Worker]:
        workers = self._fleet.serving(base)
        for worker in workers:
            worker.note_wanted_adapters()
        return workers

    async def _until_in_step(self, base: str, change: Adapter | str) -> None:
        """Wait for the workers that are awake. Any other catches up before it next serves."""
        workers = self._announce(base)
        while any(worker.phase in AWAKE and not worker.adapters.is_in_step for worker in workers):
            await asyncio.sleep(_POLL_SECONDS)
        for worker in workers:
            if refusal := worker.adapters.refusals.pop(change, None):
                error = BadRequest if refusal.status < 500 else WorkerFailed
                raise error(f"{worker.name} refused: {refusal.cause}")


def _main_name(worker: Worker) -> str:
    return next(iter(worker.models))
