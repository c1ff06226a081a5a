"""Knows which weights each replica of a launched model has loaded, and keeps them all the same."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from engines.errors import SetupError, StartError
from engines.lifecycle.launched import LaunchedWorker, WorkerHook
from engines.lifecycle.phases import AWAKE, Phase
from engines.models.files import ModelFiles
from engines.models.identity import Stamp, WeightsChanged, read_weights_digest, stamps
from engines.vllm import adapter_files, flags, lora
from engines.vllm.client import EngineFault, ModelCard, ProbeResult
from engines.vllm.command import Launch, model_files
from engines.vllm.config_file import with_config_file

log = logging.getLogger(__name__)

POLL_SECONDS = 5
_ATTEMPTS = 3


class _Version(NamedTuple):
    """The digest of a model, and that of each adapter in its --lora-modules."""

    model: str | None
    adapters: dict[str, str | None]


class Weights(WorkerHook):
    """Hashes a model's files. All of the model's replicas share one instance.

    The files can change between two starts. The newest replica's weights then count as the model's,
    and the other replicas are outdated: they get no new request, and restart.
    """

    def __init__(self, dormant_reading: asyncio.Lock) -> None:
        """All models share `dormant_reading`, so the files of stopped ones are hashed in turn."""
        self._dormant_reading = dormant_reading
        self._reading = asyncio.Lock()
        self._replicas: WeakSet[LaunchedWorker] = WeakSet()
        self._stamps: WeakKeyDictionary[LaunchedWorker, dict[str, Stamp]] = WeakKeyDictionary()
        # What each running replica has loaded. One that is not listed will load `_latest`.
        self._loaded: dict[LaunchedWorker, _Version] = {}
        self._latest = _Version(None, {})

    def attach(self, worker: LaunchedWorker) -> None:
        self._replicas.add(worker)

    def describe(self, worker: LaunchedWorker, card: ModelCard) -> ModelCard:
        name, version = card["id"], self._loaded.get(worker, self._latest)
        if not card.get("parent"):
            return card | {"weights": version.model}
        added = worker.adapters.added(name, once_in_step=worker.phase not in AWAKE)
        adapter = added or worker.adapters.from_flags.get(name)
        root = adapter.path if adapter else card.get("root")
        digest = (added.digest if added else version.adapters.get(name)) or root
        return card | {"root": root, "weights": version.model and f"{version.model}+{digest}"}

    async def accompany(self, worker: LaunchedWorker) -> None:
        """Keep the digest up to date while no replica runs, since /v1/models shows it."""
        while True:
            async with self._dormant_reading if worker.phase is Phase.DORMANT else nullcontext():
                # Errors are ignored here, since the next start reports them.
                with suppress(SetupError, OSError):
                    version = None if self._loaded else await self._read(worker.launch)
                    if version and version.model and not self._loaded:
                        self._publish(version)
            await asyncio.sleep(POLL_SECONDS)

    async def before_start(self, worker: LaunchedWorker) -> None:
        launch = worker.launch
        self._stamps[worker] = await asyncio.to_thread(_stamps_of, launch, downloads=False)
        given = lora.adapters_in(flags.group(launch.command))
        try:
            copies = [await adapter_files.shared_copy(one, launch.socket.parent) for one in given]
        except SetupError as error:
            raise _as_start_error(error) from None
        worker.adapters.from_flags = {adapter.name: adapter for adapter in copies}

    def adjust(self, worker: LaunchedWorker, launch: Launch) -> Launch:
        return launch.with_flags(*lora.flag_for_copies(worker.adapters.from_flags.values()))

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        launch = worker.launch
        try:
            read = await self._read(launch)
            loaded = await asyncio.to_thread(_stamps_of, launch)
            if self._stamps[worker] and self._stamps[worker] != loaded:
                raise WeightsChanged(
                    "The model's files changed while it loaded them.",
                    "Wait until they are written.",
                )
        except SetupError as error:
            raise _as_start_error(error) from None
        self._stamps[worker] = loaded
        copied = {a.name: a.digest for a in worker.adapters.from_flags.values() if a.digest}
        # A model that vLLM streams, as from S3, has no files to hash, so its name must do.
        self._publish(_Version(read.model or launch.model, read.adapters | copied))
        self._loaded[worker] = self._latest

    async def after_reading_weights(self, worker: LaunchedWorker) -> None:
        if await asyncio.to_thread(_stamps_of, worker.launch) != self._stamps[worker]:
            raise EngineFault("the model's files changed while it slept")

    def after_exit(self, worker: LaunchedWorker) -> None:
        self._loaded.pop(worker, None)
        worker.is_outdated = False
        worker.list_models()

    def restart_reason(self, worker: LaunchedWorker) -> str | None:
        return "to load the model's new files" if worker.is_outdated else None

    async def _read(self, launch: Launch) -> _Version:
        environment, given = launch.environment, flags.group(launch.command)
        async with self._reading:
            files = await asyncio.to_thread(_files_of, launch)
            model = await read_weights_digest(files, environment) if files else None
            adapters = {
                adapter.name: await read_weights_digest(adapter.expanded_path, environment)
                for adapter in lora.adapters_in(given)
            }
        return _Version(model, adapters)

    def _publish(self, version: _Version) -> None:
        if version == self._latest:
            return
        self._latest = version
        for worker in list(self._replicas):
            if worker in self._loaded:
                log.warning("%s restarts, because its model's files have changed", worker.name)
                worker.is_outdated = True
                worker.announce_change()
            worker.list_models()


async def weights_of(launch: Launch) -> str:
    """Return the digest of the model's files, or only its name if it has none on this host."""
    files = await asyncio.to_thread(_files_of, launch)
    return (files and await read_weights_digest(files, launch.environment)) or launch.model


def _files_of(launch: Launch) -> ModelFiles | None:
    given = with_config_file(flags.group(launch.command))
    return model_files(launch.model, given, launch.environment)


def _stamps_of(launch: Launch, *, downloads: bool = True) -> dict[str, Stamp]:
    """Return the sizes and times of the model's files, by which a change is noticed.

    With `downloads=False`, the result is empty for a model from Hugging Face. That is used before a
    start, since vLLM's own download of the files during the start must not count as a change.
    """
    with suppress(OSError):
        if (files := _files_of(launch)) and (downloads or not files.commit):
            return stamps(files)
    return {}


def _as_start_error(error: SetupError) -> StartError:
    attempts = _ATTEMPTS if isinstance(error, WeightsChanged) else 1
    return StartError(error.cause, error.hint, attempts=attempts)
