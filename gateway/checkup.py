"""What can be found wrong with a set-up in seconds, with no engine started."""

import asyncio
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import aclosing
from functools import cached_property, partial
from pathlib import Path

from engines import cards, flags, hub
from engines.cache.bucket import Bucket
from engines.cache.options import CacheOptions
from engines.cache.plan import choose_mode, ram_per_gpu
from engines.control import Control, EngineFault
from engines.endpoint import Endpoint
from engines.errors import SetupError
from engines.host import GIB, Host, free_memory
from engines.install import default_root, installed_program
from engines.installed import inspect
from engines.launch import find_program, inherited_environment
from engines.model import hub_cache
from engines.paths import expand
from engines.placement import Seat, place
from engines.sizing import Choices, Model
from engines.versions import CPU_SET, GPU_SET, release
from gateway.assembly import arguments_of, demand_of
from gateway.config import ModelSettings, Settings
from gateway.config.cache import cache_options
from gateway.server import Listener
from gateway.store import Connection

SPARE_DISK_BYTES = 2 * GIB  # for compiled kernels
CPU_WORKER_BYTES = 2 * GIB  # apart from its weights

# It returns what it found, or raises a SetupError.
Check = Callable[[], str]


class Doubt(SetupError):
    """Worth knowing, but no reason not to start."""


class Checkup:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._launched = [entry for entry in settings.deployments if entry.model]

    def checks(self) -> Iterator[tuple[str, Check]]:
        yield "port", self._port
        if self._launched:
            yield "GPUs", self._gpus
            yield "nvcc", self._nvcc
            yield "KV tiers", self._tiers
        for number, entry in enumerate(self._launched):
            model = _ModelCheckup(entry, partial(self._seats, number), self._host)
            yield f"engine for {entry.names[0]}", partial(self._engine, entry)
            yield f"disk for {entry.names[0]}", model.disk
            yield f"fit of {entry.names[0]}", model.fit
        for entry in self._settings.deployments:
            for url in entry.static_backends:
                yield url, partial(self._backend, entry, url)
        if self._settings.redis_url:
            yield "Redis", partial(self._redis, self._settings.redis_url.get_secret_value())

    @cached_property
    def _host(self) -> Host:
        return Host.detect(os.environ)

    @cached_property
    def _cache(self) -> CacheOptions | None:
        return cache_options(self._settings)

    def _seats(self, number: int) -> list[Seat]:
        return place(list(map(demand_of, self._launched)), self._host.gpus)[number]

    def _port(self) -> str:
        (listener := Listener(self._settings)).socket.close()
        return f"{listener.url} is free"

    def _gpus(self) -> str:
        workers = sum(len(self._seats(number)) for number in range(len(self._launched)))
        if not self._host.gpus:
            raise Doubt(
                f"None is visible, so {workers} worker(s) would run on the CPU.",
                "If that is not meant, check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
            )
        card = cards.smallest_of(self._host.gpus)
        return (
            f"{len(self._host.gpus)} x {card.name if card else 'unknown'}, for {workers} worker(s)"
        )

    def _nvcc(self) -> str:
        homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
        folders = [*(f"{home}/bin" for home in homes if home), os.environ.get("PATH", "")]
        if not self._host.gpus:
            return "not needed on a CPU"
        if found := shutil.which("nvcc", path=os.pathsep.join(folders)):
            return found
        raise SetupError(
            "vLLM compiles some kernels at their first use, and there is no CUDA compiler.",
            "Load one (`module load CUDA`), or set CUDA_HOME.",
        )

    def _engine(self, entry: ModelSettings) -> str:
        on_gpu = bool(self._host.gpus)
        if self._settings.install_engine and not entry.engine_command:
            engine_set = GPU_SET if on_gpu else CPU_SET
            if not (program := installed_program(engine_set, default_root())):
                return f"{', '.join(engine_set.requirements)} will be installed"
        else:
            program = find_program(entry.engine_command)
        installed = inspect(program, inherited_environment(program) | entry.engine_env)
        if self._cache and not entry.no_cache:
            choose_mode(installed, "gpu" if on_gpu else "cpu", self._cache)
        if not installed.python:
            raise Doubt(f"The versions behind {program} can't be read.", "Is it vLLM?")
        return ", ".join(f"{name} {version}" for name, version in installed.packages.items())

    def _tiers(self) -> str:
        if not (cache := self._cache):
            return "none is set"
        ram_per_gpu(cache, len(self._host.gpus) or 1, self._host)
        if cache.folder:
            _require_room(cache.folder, 0, "Choose another --cache-dir.")
        if not cache.s3:
            return "fine"
        asyncio.run((bucket := Bucket(cache.s3)).probe())
        if not asyncio.run(bucket.expires()):
            raise Doubt(
                f"S3 works, but {bucket.location} has no expiry rule.", "See docs/cache.md."
            )
        return f"S3 at {bucket.location} takes a write, a read and a delete"

    def _backend(self, entry: ModelSettings, url: str) -> str:
        async def probe() -> str:
            key = entry.backend_api_key or next(iter(self._settings.api_key), None)
            endpoint = Endpoint(url, key=key.get_secret_value() if key else None)
            async with aclosing(Control(endpoint)) as control:
                return ", ".join(card["id"] for card in (await control.probe()).models)

        try:
            return f"serves {asyncio.run(probe())}"
        except EngineFault as fault:
            raise SetupError(f"It is not usable: {fault}.", "Check that engine.") from None

    def _redis(self, url: str) -> str:
        async def version() -> str:
            connection = Connection(url)
            async with aclosing(connection.redis), connection.attempt():
                return str((await connection.redis.info("server"))["redis_version"])
            raise SetupError(f"It is unusable: {connection.problem}", "Check it, and redis_url.")

        if release(found := asyncio.run(version())) < (6, 2):
            raise SetupError(f"It is version {found}.", "kvgate needs 6.2 or newer.")
        return f"version {found}"


class _ModelCheckup:
    def __init__(self, entry: ModelSettings, seats: Callable[[], list[Seat]], host: Host) -> None:
        self._name, self._seats, self._host = str(entry.model), seats, host
        self._flags = flags.group(arguments_of(entry))
        self._environment = {**os.environ, **entry.engine_env}

    @cached_property
    def _description(self) -> hub.Description:
        return hub.describe(
            self._name, self._environment, flags.value_of(self._flags, "--revision")
        )

    def disk(self) -> str:
        if self._description.is_here:
            return "its weights are here"
        folder = Path(flags.value_of(self._flags, "--download-dir") or hub_cache(self._environment))
        needed = self._description.weight_bytes
        free = _require_room(
            folder, needed + SPARE_DISK_BYTES, "Set HF_HOME to a folder with room."
        )
        return f"{needed / GIB:.1f} GiB to download into {folder}, which has {free / GIB:.0f} GiB"

    def fit(self) -> str:
        seats = self._seats()
        if not (gpus := seats[0].gpus):
            # On a CPU, weights of 16 bits are widened to 32.
            needed = len(seats) * (2 * self._description.weight_bytes + CPU_WORKER_BYTES)
            if needed > self._host.memory_bytes:
                cause = f"Its workers need about {needed / GIB:.0f} GiB of RAM, more than there is."
                raise SetupError(cause, "Use a GPU, fewer --workers or a smaller model.")
            return f"about {needed / GIB:.0f} of {self._host.memory_bytes / GIB:.0f} GiB of RAM"
        if not (card := cards.smallest_of(gpus)):
            raise Doubt("NVML can't describe the GPUs.", "Try `kvgate plan` with --gpus.")
        model = self._sized(seats[0].share or Choices.share)
        if (tokens := model.kv_tokens(card, len(gpus))) < model.context:
            raise SetupError(
                f"A worker holds {tokens:,} tokens, and a request may take {model.context:,}.",
                f"Do one of these: {'; '.join(model.mends(card, len(gpus)))}.",
            )
        for gpu in {gpu for seat in seats for gpu in seat.gpus}:
            if (free := free_memory(gpu)) is not None and free < seats[0].share * card.memory_bytes:
                raise SetupError(
                    f"Something else is using GPU {gpu}: only {free / GIB:.1f} GiB are free.",
                    "End it (`nvidia-smi` lists it), or lower --gpu-memory-utilization.",
                )
        return f"room for about {tokens:,} tokens a worker"

    def _sized(self, share: float) -> Model:
        length, dtype, cache_dtype, quantization = (
            flags.value_of(self._flags, f"--{name}")
            for name in ("max-model-len", "dtype", "kv-cache-dtype", "quantization")
        )
        description = self._description
        choices = Choices(
            flags.token_count("--max-model-len", length),
            share,
            dtype or "auto",
            cache_dtype or "auto",
            quantization,
        )
        try:
            return Model(self._name, description, choices)
        except SetupError as error:
            raise Doubt(error.cause, error.mend) from None


def _require_room(folder: Path, needed: int, mend: str) -> int:
    folder = expand(folder).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise SetupError(f"You can't write in {existing}.", mend)
    if (free := shutil.disk_usage(existing).free) < needed:
        raise SetupError(
            f"{folder} has {free / GIB:.1f} GiB free, and needs {needed / GIB:.1f}.", mend
        )
    return free
