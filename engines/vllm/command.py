"""The command line and environment of one vLLM worker."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from engines.errors import SetupError
from engines.host.placement import Placement
from engines.host.resources import GIB, Host, gpu_indices
from engines.models.files import ModelFiles
from engines.paths import expand
from engines.vllm import flags as vllm_flags
from engines.vllm.endpoint import Endpoint

# Longer than the gateway keeps an idle connection, so that the worker never closes one first.
KEEP_ALIVE_SECONDS = 600
MAX_CPU_CACHE_BYTES = 2 * GIB
SLEEP_FLAG = "--enable-sleep-mode"

_WITHHELD = (
    "VLLM_PORT",  # starts vLLM's internal port scan; workers given the same one race for it
    "VLLM_API_KEY",  # a private socket needs no key
)


@dataclass(frozen=True)
class Launch:
    """Everything needed to start a process, and to start it again."""

    command: tuple[str, ...]
    environment: Mapping[str, str]
    socket: Path
    log: Path
    gpus: tuple[str, ...] = ()
    share: float = 0.0  # of each GPU's memory; none is set aside for an elastic cache
    swaps: bool = False
    cache_tokens: int | None = None  # a cap on its prefix cache that its metrics do not show

    @property
    def name(self) -> str:
        return self.log.stem

    @property
    def max_running(self) -> int | None:
        given = vllm_flags.value_of(vllm_flags.group(self.command), "--max-num-seqs")
        return int(given) if given and given.isdecimal() else None

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(socket=self.socket, key=self.environment.get("VLLM_API_KEY"))

    def with_gpu_indices(self) -> "Launch":
        """The same GPUs by index, for a vLLM that can't read UUIDs."""
        if not (indices := gpu_indices(self.gpus)):
            return self
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(indices), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return replace(self, environment={**self.environment, **devices})


@dataclass(frozen=True)
class Recipe:
    """What the workers of one model have in common."""

    program: Path
    model: str
    arguments: Sequence[str]
    environment: Mapping[str, str]
    # Names of the gateway's variables that these workers must not inherit.
    withheld: frozenset[str] = frozenset()

    def launch(self, seat: Placement, host: Host, socket: Path, log: Path) -> Launch:
        flags = vllm_flags.group(self.arguments)
        environment = self._environment(seat, host)
        arguments: list[str] = []
        for flag in flags:
            if flag.name in vllm_flags.SECRET_FLAGS and flag.values:
                environment[vllm_flags.SECRET_FLAGS[flag.name]] = flag.values[0]
            elif seat.gpus or flag.name != SLEEP_FLAG:  # a CPU build refuses it
                arguments += flag.words
        defaults = [
            word
            for default in _default_flags(seat, host, environment)
            if not vllm_flags.is_set(flags, default[0])
            for word in default
        ]
        command = (
            str(self.program),
            "serve",
            self.model,
            "--uds",
            str(socket),
            *defaults,
            *arguments,
        )
        return Launch(command, environment, socket, log, seat.gpus, seat.share, seat.swaps)

    def _environment(self, seat: Placement, host: Host) -> dict[str, str]:
        defaults = {
            "VLLM_ENABLE_RESPONSES_API_STORE": "1",  # or `previous_response_id` finds nothing
            "PYTHONUNBUFFERED": "1",
        }
        if not seat.gpus:
            defaults["OMP_NUM_THREADS"] = str(max(1, host.cpus // seat.sharers))
            defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or all bind to the same cores
        elif "CUDA_VISIBLE_DEVICES" not in os.environ:
            defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order in which NVML counted them
        return {
            **defaults,
            **inherited_environment(self.program, self.withheld),
            **self.environment,
            "CUDA_VISIBLE_DEVICES": ",".join(seat.gpus),
            "VLLM_SERVER_DEV_MODE": "1",  # the routes for sleep and cache; the socket is private
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_SECONDS),
        }


def inherited_environment(program: Path, withheld: frozenset[str] = frozenset()) -> dict[str, str]:
    """Ours, less the gateway's secrets. Proxy variables stay: workers download models."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in _WITHHELD and name not in withheld and not name.upper().startswith("KVGATE_")
    }
    # An engine in a virtual environment that nobody activated still needs its ninja.
    path = environment.get("PATH", os.defpath)
    if str(program.parent) not in path.split(os.pathsep):
        environment["PATH"] = os.pathsep.join([str(program.parent), path])
    return environment


def _default_flags(seat: Placement, host: Host, environment: Mapping[str, str]) -> list[list[str]]:
    flags = [["--enable-prompt-tokens-details"], ["--disable-uvicorn-access-log"]]
    if seat.gpus:
        if seat.sharers > 1 and seat.share:
            flags.append(["--gpu-memory-utilization", f"{seat.share:.3g}"])
        return flags
    flags += [
        ["--dtype", "float32"],  # bfloat16 is four times slower without hardware for it
        ["--enforce-eager"],
        ["--max-model-len", "auto"],
        ["--distributed-executor-backend", "uni"],
    ]
    if "VLLM_CPU_KVCACHE_SPACE" not in environment:
        cache_bytes = min(MAX_CPU_CACHE_BYTES, host.memory_bytes // (8 * seat.sharers))
        flags.append(["--kv-cache-memory-bytes", str(cache_bytes)])
    return flags


def with_sleep_flag(arguments: Sequence[str]) -> list[str]:
    if "--no-enable-sleep-mode" in (flag.name for flag in vllm_flags.group(arguments)):
        raise SetupError(
            "idle_sleep and swapping need sleep mode.", "Leave out --no-enable-sleep-mode."
        )
    return [*arguments] if has_sleep_flag(arguments) else [*arguments, SLEEP_FLAG]


def has_sleep_flag(arguments: Sequence[str]) -> bool:
    return any(flag.name == SLEEP_FLAG for flag in vllm_flags.group(arguments))


def model_files(
    model: str, flags: Sequence[vllm_flags.Flag], environment: Mapping[str, str]
) -> ModelFiles | None:
    """Find the files that a vLLM with these flags and variables would load."""
    revision = vllm_flags.value_of(flags, "--revision")
    download_dir = vllm_flags.value_of(flags, "--download-dir")
    return ModelFiles.find(model, environment, revision, download_dir)


def find_program(command: str | None) -> Path:
    """The `vllm` to run: the one named, else on PATH, else installed beside kvgate."""
    if command:
        if found := shutil.which(expand(command) if command[0] == "~" else command):
            return Path(found).absolute()
        raise SetupError(
            f"engine_command: {command} is not a program that can be run.",
            "Give the path of a `vllm` executable; its flags go in --engine-arg.",
        )
    if found := shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent):
        return Path(found).absolute()
    raise SetupError(
        "There is no `vllm` on PATH.",
        "Add --install-engine, or name yours with --engine-command PATH.",
    )
