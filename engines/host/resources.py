"""The GPUs, CPUs, memory and file descriptors that this process may use."""

import os
import resource
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from engines.errors import SetupError
from engines.host import cgroup, nvml, slurm

GIB = 1 << 30
# ROCm reaches every AMD GPU through this device.
AMD_DEVICE = "/dev/kfd"


@dataclass(frozen=True)
class Host:
    """This machine, or the part of it that a container or a Slurm job was given."""

    # Each GPU is an index or a UUID, as in CUDA_VISIBLE_DEVICES.
    gpus: tuple[str, ...]
    cpus: int
    memory_bytes: int

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> "Host":
        cpus = min(filter(None, [len(os.sched_getaffinity(0)), slurm.job_cpus(environ)]))
        memory_limits = [cgroup.memory_limit_bytes(), slurm.job_memory_bytes(environ)]
        return cls(visible_gpus(environ), cpus, min(filter(None, memory_limits)))


def visible_gpus(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Return the usable GPUs. CUDA_VISIBLE_DEVICES is trusted, since a job scheduler sets it."""
    inherited = environ.get("CUDA_VISIBLE_DEVICES")
    gpus = slurm.job_gpus(environ, _nvml_gpus()) if inherited is None else _listed(inherited)
    if os.access(AMD_DEVICE, os.R_OK | os.W_OK):
        _require_amd_gpus_listed(environ, gpus)
    return gpus


def _require_amd_gpus_listed(environ: Mapping[str, str], gpus: tuple[str, ...]) -> None:
    """On an AMD host, require CUDA_VISIBLE_DEVICES, since kvgate can't detect AMD GPUs itself."""
    if not (gpus or "CUDA_VISIBLE_DEVICES" in environ or _nvml_gpus()):
        raise SetupError(
            "This host has an AMD GPU, and kvgate finds only NVIDIA's by itself.",
            "List the GPUs, as in CUDA_VISIBLE_DEVICES=0,1, and use a vLLM built for ROCm. "
            "For CPU workers, set that variable to nothing.",
        )
    for_hip = environ.get("HIP_VISIBLE_DEVICES")
    if for_hip and gpus and gpus != (for_hip,):
        raise SetupError(
            "HIP_VISIBLE_DEVICES would overrule the GPUs that kvgate gives each worker.",
            "Unset it, and list the GPUs in CUDA_VISIBLE_DEVICES alone.",
        )


def _listed(variable: str) -> tuple[str, ...]:
    gpus: list[str] = []
    for entry in map(str.strip, variable.split(",")):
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
