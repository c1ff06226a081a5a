"""What this machine, or this job's share of it, has to offer."""

import os
import resource
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import pynvml

from engines.errors import SetupError

GIB = 1 << 30


@dataclass(frozen=True)
class Host:
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES spells them
    cpus: int
    memory_bytes: int

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> "Host":
        """Not every Slurm cluster fences a job in, so its variables count too."""

        def allotted(*names: str) -> int | None:
            values = (environ.get(f"SLURM_{name}", "") for name in names)
            return next((int(value) for value in values if value.isdecimal() and int(value)), None)

        job_cpus = allotted("CPUS_PER_TASK", "CPUS_ON_NODE")
        job_mib = allotted("MEM_PER_NODE") or (allotted("MEM_PER_CPU") or 0) * (job_cpus or 0)
        cpus = min(filter(None, [len(os.sched_getaffinity(0)), job_cpus]))
        return cls(visible_gpus(environ), cpus, min(filter(None, [memory_limit(), job_mib << 20])))


def visible_gpus(environ: Mapping[str, str]) -> tuple[str, ...]:
    """An inherited list is a scheduler's allocation, so it is trusted without asking NVML."""
    inherited = environ.get("CUDA_VISIBLE_DEVICES")
    if inherited is None:
        return _job_gpus(environ, _nvml_gpus())
    gpus: list[str] = []
    for entry in map(str.strip, inherited.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break  # as in CUDA, the list ends at its first invalid entry: "-1" means none
        gpus.append(entry)
    return tuple(dict.fromkeys(gpus))


def _job_gpus(environ: Mapping[str, str], present: tuple[str, ...]) -> tuple[str, ...]:
    if "SLURM_JOB_ID" not in environ:
        return present
    listed = environ.get("SLURM_STEP_GPUS") or environ.get("SLURM_JOB_GPUS") or ""
    allotted = tuple(filter(None, listed.split(",")))
    if not allotted:
        return present if environ.get("SLURM_GPUS_ON_NODE") == str(len(present)) else ()
    # Inside a fence, only the job's GPUs are present, and they are counted from 0.
    return allotted if len(present) > len(allotted) else present


def gpu_indices(gpus: Sequence[str]) -> tuple[str, ...] | None:
    """Whole-GPU UUIDs as indices in PCI order, or None if NVML can't translate them all."""
    with suppress(pynvml.NVMLError), _nvml():
        if all(gpu.startswith("GPU-") for gpu in gpus):
            handles = map(pynvml.nvmlDeviceGetHandleByUUID, gpus)
            return tuple(str(pynvml.nvmlDeviceGetIndex(handle)) for handle in handles)
    return None


def free_memory(gpu: str) -> int | None:
    """In bytes, or None where NVML can't tell, as for a MIG slice."""
    with suppress(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetMemoryInfo(_handle(gpu)).free)
    return None


def describe_gpu(gpu: str) -> tuple[str, int] | None:
    """Its name, and its memory in bytes."""
    with suppress(pynvml.NVMLError):
        handle = _handle(gpu)
        return str(pynvml.nvmlDeviceGetName(handle)), int(
            pynvml.nvmlDeviceGetMemoryInfo(handle).total
        )
    return None


@cache
def _handle(gpu: str) -> object:
    pynvml.nvmlInit()  # for good: it is slow, and a wake is waiting
    if gpu.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
    return pynvml.nvmlDeviceGetHandleByUUID(gpu)


def _nvml_gpus() -> tuple[str, ...]:
    try:
        with _nvml():
            return tuple(map(str, range(pynvml.nvmlDeviceGetCount())))
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return ()
    except pynvml.NVMLError as error:
        # A broken driver must not pass for a machine without GPUs.
        raise SetupError(
            f"The NVIDIA driver can't list the GPUs: {error}.",
            "Check `nvidia-smi`, or set CUDA_VISIBLE_DEVICES (empty for CPU workers).",
        ) from None


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def memory_limit(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """The machine's RAM, or the tightest limit on this process's cgroup and its ancestors."""
    limits = [psutil.virtual_memory().total]
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        base, name = (
            (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
        )
        group = Path(path.lstrip("/"))
        texts = (_read(base / folder / name).strip() for folder in (group, *group.parents))
        limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def allow_all_descriptors() -> None:
    """A request takes two, so the usual soft limit of 1024 would be a hidden cap."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
