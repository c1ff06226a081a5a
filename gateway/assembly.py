"""Turns the settings into workers."""

import asyncio
import logging
import os
import re
import socket
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from engines import flags
from engines.endpoint import Endpoint
from engines.host import Host
from engines.install import default_root, install
from engines.launch import Recipe, find_program
from engines.placement import Demand, Seat, place
from engines.versions import CPU_SET, GPU_SET
from engines.worker import Patience, Worker
from gateway.config import ModelSettings, Settings
from gateway.folders import RunFolder, new_log_folder

log = logging.getLogger(__name__)


def install_engine(settings: Settings) -> Settings:
    """The settings with `install_engine` carried out. This blocks, for minutes the first time."""
    launched = [entry for entry in settings.deployments if entry.model]
    if not settings.install_engine or all(entry.engine_command for entry in launched):
        return settings
    engine_set = GPU_SET if Host.detect(os.environ).gpus else CPU_SET
    program = install(engine_set, default_root(), partial(print, file=sys.stderr))
    return settings.model_copy(update={"engine_command": str(program)})


def build_workers(settings: Settings, run: RunFolder, gateway_key: str | None) -> list[Worker]:
    launched = [entry for entry in settings.deployments if entry.model]
    workers = list(_launched(launched, settings, run)) if launched else []
    attached = {url: entry for entry in settings.deployments for url in entry.static_backends}
    for url, entry in attached.items():
        key = entry.backend_api_key.get_secret_value() if entry.backend_api_key else gateway_key
        name = _slug(url.partition("://")[2])
        workers.append(Worker(name, url, Endpoint(url, key=key), _patience(entry)))
    return workers


def _launched(
    entries: Sequence[ModelSettings], settings: Settings, run: RunFolder
) -> Iterator[Worker]:
    host = Host.detect(os.environ)
    recipes = [_recipe(entry) for entry in entries]
    demands = [
        Demand(r.model, flags.gpus_per_worker(flags.group(r.arguments)), e.workers, tuple(e.gpus))
        for e, r in zip(entries, recipes, strict=True)
    ]
    seating = place(demands, host.gpus)
    logs = new_log_folder(settings.log_dir) if run.leads else run.path
    if run.leads:
        _announce(host, [seat for seats in seating for seat in seats], logs)

    locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
    numbers: Counter[str] = Counter()
    for entry, recipe, seats in zip(entries, recipes, seating, strict=True):
        stem = _slug(entry.names[0].rstrip("/").rpartition("/")[2])
        for seat in seats:
            name, path = f"{stem}-{numbers[stem]}", run.path / f"{numbers.total()}.sock"
            numbers[stem] += 1
            launch = recipe.launch(seat, host, path, logs / f"{name}.log")
            yield Worker(
                name,
                f"{socket.gethostname()}/{name}",
                Endpoint(socket=path, key=launch.environment.get("VLLM_API_KEY")),
                _patience(entry),
                launch=launch if run.leads else None,
                start_locks=[locks[gpu] for gpu in sorted(seat.gpus) if seat.sharers > 1],
                expected_models=entry.names,
            )


def _recipe(entry: ModelSettings) -> Recipe:
    assert entry.model
    arguments = ["--served-model-name", *entry.names] if entry.served_model_name else []
    if entry.tensor_parallel_size > 1:
        arguments += ["--tensor-parallel-size", str(entry.tensor_parallel_size)]
    if entry.pipeline_parallel_size > 1:
        arguments += ["--pipeline-parallel-size", str(entry.pipeline_parallel_size)]
    program = find_program(entry.engine_command)
    return Recipe(program, entry.model, arguments + entry.engine_args, entry.engine_env)


def _announce(host: Host, seats: Sequence[Seat], logs: Path) -> None:
    used = {gpu for seat in seats for gpu in seat.gpus}
    where = f"GPU {', '.join(sorted(used))}" if used else "the CPU, as no GPU is visible"
    log.info("Starting %d worker(s) on %s; their logs are in %s", len(seats), where, logs)
    if idle := [gpu for gpu in host.gpus if gpu not in used]:
        log.warning("No worker will use GPU %s", ", ".join(idle))
    if any(seat.gpus and seat.sharers > 1 for seat in seats):
        log.info("Workers that share a GPU split its memory, and start one at a time")


def _patience(entry: ModelSettings) -> Patience:
    return Patience(entry.start_timeout, entry.stall_timeout)


def _slug(text: str) -> str:
    """Safe in a header, a query and a file name."""
    return re.sub(r"[^A-Za-z0-9.:_]+", "-", text).strip("-.")[:100] or "worker"
