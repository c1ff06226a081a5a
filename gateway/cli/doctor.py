"""The command `kvgate doctor`, which checks a set-up in seconds, without starting an engine."""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from functools import cached_property, partial

import typer

from engines.cache.configure import choose_mode, ram_per_gpu
from engines.cache.options import CacheOptions
from engines.cache.s3 import S3Store
from engines.errors import SetupError
from engines.host import gpu_specs, nvml
from engines.host.placement import Placement
from engines.host.resources import GIB, Host
from engines.versions import CUDA_MAJOR
from engines.vllm import parking
from engines.vllm.client import EngineClient, EngineFault
from engines.vllm.command import find_program, has_sleep_flag, inherited_environment
from engines.vllm.install import default_root, installed_program
from engines.vllm.packages import inspect
from gateway import redis_client
from gateway.cli import arguments
from gateway.config import ModelSettings, Settings
from gateway.config.lmcache import cache_options
from gateway.fleet.attached import Backends
from gateway.fleet.engine_choice import choose_engines
from gateway.fleet.model_entry import arguments_of, gets_sleep_mode
from gateway.fleet.planner import placements_of
from gateway.http.server import Listener
from gateway.redis_client import RedisClient
from gateway.tools.model_checks import ModelCheckup, Note, require_room
from gateway.tools.terminal import show, text

# A check returns a description of what it found, or raises a SetupError if it fails.
_Check = Callable[[], str]


def doctor(context: typer.Context) -> None:
    """Check the settings that `serve` would take, and say how to fix each failure."""
    # The Redis check reports a failure itself, so the Redis client's warning would repeat it.
    logging.getLogger("gateway.redis_client").disabled = True
    status = 0
    for subject, check in Doctor(arguments.read_settings(context.args)).checks():
        try:
            verdict, finding = text("ok     ", "green"), check()
        except Note as note:
            verdict, finding = text("note   ", "yellow"), str(note)
        except SetupError as error:
            verdict, finding, status = text("FAILED ", "red"), str(error), 1
        show(verdict + text(f"{subject}: {finding}"))
    raise typer.Exit(status)


class Doctor:
    """The checks that apply to one set of settings."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._launched = settings.launched_here

    def checks(self) -> Iterator[tuple[str, _Check]]:
        """Yield each check's subject, and the function that runs the check."""
        yield "port", self._port
        if self._launched:
            yield "GPUs", self._gpus
            # A broken driver or a bad vLLM config raises here, after the GPU check has reported it.
            with suppress(SetupError):
                yield from self._checks_on(self._host)
        for entry in self._settings.deployments:
            for url in entry.static_backends:
                yield url, partial(self._backend, entry, url)
        if self._settings.redis_url:
            yield "Redis", partial(self._redis, self._settings.redis_url.get_secret_value())

    def _checks_on(self, host: Host) -> Iterator[tuple[str, _Check]]:
        yield "nvcc", self._nvcc
        yield "KV tiers", self._tiers
        for entry in self._launched:
            model = ModelCheckup(entry, partial(self._placements, entry), host)
            yield f"engine for {entry.names[0]}", partial(self._engine, entry)
            yield f"disk for {entry.names[0]}", model.disk
            yield f"fit of {entry.names[0]}", model.fit
            if entry.may_rest or self._has_sleep_mode(entry):
                yield f"parking of {entry.names[0]}", partial(self._parking, entry)

    @cached_property
    def _host(self) -> Host:
        return Host.detect(os.environ)

    @cached_property
    def _cache(self) -> CacheOptions | None:
        return cache_options(self._settings)

    def _placements(self, entry: ModelSettings) -> list[Placement]:
        return placements_of(self._launched, self._host)[self._launched.index(entry)]

    @cached_property
    def _why_driver_cannot_park(self) -> str | None:
        return parking.why_driver_cannot_park(os.environ)

    def _has_sleep_mode(self, entry: ModelSettings) -> bool:
        is_asked_for = has_sleep_flag(arguments_of(entry))
        return gets_sleep_mode(entry, self._placements(entry)) or is_asked_for

    def _parking(self, entry: ModelSettings) -> str:
        gpus, has_sleep_mode = self._placements(entry)[0].gpus, self._has_sleep_mode(entry)
        reason = parking.why_not_park(gpus, has_sleep_mode=has_sleep_mode, kvcached=entry.kvcached)
        if reason := reason or self._why_driver_cannot_park:
            raise Note(f"It can't be parked, because {reason}.", "It sleeps or stops instead.")
        return "the driver can checkpoint its CUDA state"

    def _port(self) -> str:
        listener = Listener(self._settings)
        listener.socket.close()
        return f"{listener.url} is free"

    def _gpus(self) -> str:
        workers = sum(map(len, placements_of(self._launched, self._host)))
        if not self._host.gpus:
            raise Note(
                f"None is visible, so {workers} worker(s) would run on the CPU.",
                "If that is not intended, check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
            )
        card = gpu_specs.smallest_of(self._host.gpus)
        absent = [gpu for gpu in self._host.gpus if not gpu_specs.smallest_of([gpu])]
        if card and absent:
            cause = f"CUDA_VISIBLE_DEVICES names GPU {', '.join(absent)}, which NVML does not find."
            raise SetupError(cause, "List only those that `nvidia-smi -L` shows.")
        name = card.name if card else "unknown"
        return f"{len(self._host.gpus)} x {name}, for {workers} worker(s)"

    def _nvcc(self) -> str:
        homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
        folders = [*(f"{home}/bin" for home in homes if home), os.environ.get("PATH", "")]
        if not self._host.gpus:
            return "not needed on a CPU"
        if found := shutil.which("nvcc", path=os.pathsep.join(folders)):
            return found
        hint = "Load one (`module load CUDA`), or set CUDA_HOME."
        environments = (os.environ | entry.engine_env for entry in self._launched)
        if all(each.get("VLLM_USE_FLASHINFER_SAMPLER") == "0" for each in environments):
            raise Note("There is no CUDA compiler, which some models need for their kernels.", hint)
        cause = "vLLM compiles some kernels at their first use, and there is no CUDA compiler."
        raise SetupError(cause, hint)

    def _engine(self, entry: ModelSettings) -> str:
        on_gpu = bool(self._host.gpus)
        if choice := choose_engines(self._settings)[self._settings.deployments.index(entry)]:
            program = installed_program(choice.engine_set, default_root())
            if not program:
                if on_gpu and choice.engine_set.lmcache:
                    _require_driver_for(CUDA_MAJOR)
                plan = f"{', '.join(choice.engine_set.requirements)} will be installed"
                return f"{plan}, because {choice.reason}" if choice.reason else plan
        else:
            program = find_program(entry.engine_command)
        installed = inspect(program, inherited_environment(program) | entry.engine_env)
        if self._cache and not entry.no_cache:
            choose_mode(installed, "gpu" if on_gpu else "cpu", self._cache)
        if on_gpu and installed.cuda_major:
            _require_driver_for(installed.cuda_major)
        if not installed.python:
            raise Note(f"The versions behind {program} can't be read.", "Is it vLLM?")
        return ", ".join(f"{name} {version}" for name, version in installed.packages.items())

    def _tiers(self) -> str:
        if not (cache := self._cache):
            return "RAM, as far as the host can spare it" if self._host.gpus else "none is set"
        ram_per_gpu(cache, len(self._host.gpus) or 1, self._host)
        bucket = S3Store(cache.s3) if cache.s3 else None
        if bucket:
            asyncio.run(bucket.probe())
        if cache.folder:
            free_bytes = require_room(cache.folder, 0, "Choose another --cache-dir.")
            if free_bytes < cache.folder_bytes:
                cause = f"{cache.folder} has {free_bytes / GIB:.0f} GiB free, less than its limit."
                raise Note(cause, "Lower --cache-dir-size, unless cached chunks fill the rest.")
        return f"S3 at {bucket.location} accepts a write, a read and a delete" if bucket else "fine"

    def _backend(self, entry: ModelSettings, url: str) -> str:
        async def probe() -> str:
            endpoint = Backends(self._settings).endpoint(url, entry)
            async with aclosing(EngineClient(endpoint)) as client:
                return ", ".join(card["id"] for card in (await client.probe()).models)

        try:
            return f"serves {asyncio.run(probe())}"
        except EngineFault as fault:
            raise SetupError(f"It is not usable: {fault}.", "Check that engine.") from None

    def _redis(self, url: str) -> str:
        async def problem() -> str | None:
            async with aclosing(RedisClient(url)) as client:
                await client.check()
                return client.problem

        if found := asyncio.run(problem()):
            raise SetupError(f"It is unusable: {found.rstrip('.')}.", redis_client.HINT)
        return "runs the gateway's commands and scripts"


def _require_driver_for(cuda_major: int) -> None:
    driver_major = nvml.driver_cuda_major()
    if driver_major and driver_major < cuda_major:
        raise SetupError(
            f"This vLLM is built for CUDA {cuda_major}, and the driver runs CUDA {driver_major}.",
            "Upgrade the driver, or give --engine-command a vLLM that is built for the older CUDA.",
        )
