"""The GPUs, CPUs, memory and file descriptors that this process may use."""

import os
import resource
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from engines.host import cgroup, nvml, slurm

GIB = 1 << 30


@dataclass(frozen=True)
class Host:
    """This machine, or the part of it that a container or a Slurm job was given."""

    # Each GPU is an index or a UUID, as in CUDA_VISIBLE_DEVICES.
    gpus: tuple[str, ...]
    cpus: int
    memory_bytes: int

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> "Host":
        cpus = len(os.sched_getaffinity(0))
        if job_cpus := slurm.job_cpus(environ):
            cpus = min(cpus, job_cpus)
        memory_bytes = cgroup.memory_limit_bytes()
        if job_bytes := slurm.job_memory_bytes(environ):
            memory_bytes = min(memory_bytes, job_bytes)
        return cls(visible_gpus(environ), cpus, memory_bytes)


def visible_gpus(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Return the usable GPUs. CUDA_VISIBLE_DEVICES is trusted, since a job scheduler sets it."""
    inherited = environ.get("CUDA_VISIBLE_DEVICES")
    if inherited is None:
        return slurm.job_gpus(environ, _nvml_gpus())
    gpus: list[str] = []
    for entry in map(str.strip, inherited.split(",")):
        # CUDA ends the list at its first invalid entry, so "-1" means no GPUs.
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        gpus.append(entry)
    return tuple(dict.fromkeys(gpus))


def _nvml_gpus() -> tuple[str, ...]:
    return tuple(str(index) for index in range(nvml.gpu_count()))


def allow_all_descriptors() -> None:
    """Raise the limit on open files to its maximum.

    Each request takes two descriptors, so the usual limit of 1024 would cap concurrent requests.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
