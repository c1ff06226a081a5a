"""Builds the command line and environment of a launched vLLM worker."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from engines.errors import SetupError
from engines.host.nvml import gpu_indices
from engines.host.placement import Placement
from engines.host.resources import GIB, Host
from engines.models.files import ModelFiles
from engines.paths import PLUGIN_FOLDER, cache_home, expand
from engines.vllm import flags as vllm_flags
from engines.vllm import parking
from engines.vllm.config_file import with_config_file
from engines.vllm.endpoint import Endpoint
from engines.vllm.flags import Flag
from engines.vllm.stored_responses import MIDDLEWARE, STORE_VARIABLE

# vLLM keeps an idle connection for this long, so the gateway is always the side that closes it.
KEEP_ALIVE_SECONDS = 600
MAX_CPU_CACHE_BYTES = 2 * GIB
SLEEP_FLAG = "--enable-sleep-mode"
# vLLM uses its V2 model runner if this variable is "1", and its V1 runner if it is "0".
RUNNER_VARIABLE = "VLLM_USE_V2_MODEL_RUNNER"

_NEVER_INHERITED = (
    # vLLM looks for internal ports from VLLM_PORT up, so workers that share it would collide.
    "VLLM_PORT",
    # A worker listens on a private socket, so it needs no API key.
    "VLLM_API_KEY",
)
_RECOUNTING_PARSERS = frozenset(
    """
    deepseek_r1 deepseek_v3 cohere_command3 cohere_command4 ernie45 holo2 hy_v3 k2_horizon kimi_k3
    minimax_m3 muse muse_glimmer musespark1x poolside_v1 step5
    """.split()  # noqa: SIM905 - a list would take a line for each name
)


@dataclass(frozen=True)
class Launch:
    """Everything that is needed to start or restart one worker's process."""

    command: tuple[str, ...]
    environment: Mapping[str, str]
    socket: Path
    log: Path
    gpus: tuple[str, ...] = ()
    # The fraction of each GPU's memory that the worker reserves. It is 0 with kvcached.
    share: float = 0.0
    # Whether the worker may have to sleep so that another worker on its GPU can wake.
    swaps: bool = False
    # The sets of GPUs among which the worker chooses at each start. If empty, it stays on `gpus`.
    choices: tuple[tuple[str, ...], ...] = ()
    is_spare: bool = False
    # The number of data-parallel ranks in the engine, each with its own batch and prefix cache.
    ranks: int = 1
    # The engine spans this many hosts, and `gpus` are those on this one.
    nodes: int = 1
    # kvcached's cap on the worker's prefix cache, in tokens. vLLM's metrics do not show this cap.
    cache_tokens: int | None = None
    # The engine's --allowed-media-domains.
    media_domains: tuple[str, ...] = ()
    # The flags in the engine's `--config` file, as that was when kvgate last read its settings.
    file_flags: tuple[Flag, ...] = ()

    @property
    def name(self) -> str:
        return self.log.stem

    @property
    def model(self) -> str:
        return self.command[2]

    @property
    def flags(self) -> list[Flag]:
        return [*self.file_flags, *vllm_flags.group(self.command)]

    @property
    def max_running(self) -> int | None:
        given = vllm_flags.value_of(self.flags, "--max-num-seqs")
        return int(given) if given and given.isdecimal() else None

    @cached_property
    def has_slow_running_counts(self) -> bool:
        """Whether `continuous_usage_stats` would slow this engine down.

        To count reasoning tokens for each chunk, vLLM calls the reasoning parser at every step.
        Most parsers keep a count. Some scan the whole output in Python each time, so a few long
        answers would take all the time of the engine's API server.
        """
        parser = vllm_flags.value_of(self.flags, "--reasoning-parser")
        return parser in _RECOUNTING_PARSERS

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(socket=self.socket, key=self.environment.get("VLLM_API_KEY"))

    def on(self, gpus: tuple[str, ...]) -> "Launch":
        environment = {**self.environment, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        return replace(self, gpus=gpus, environment=environment)

    def with_flags(self, *words: str) -> "Launch":
        return replace(self, command=(*self.command, *words))

    def with_gpu_indices(self) -> "Launch":
        """Return a copy that names the GPUs by index, for a vLLM that can't read UUIDs."""
        if not (indices := gpu_indices(self.gpus)):
            return self
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(indices), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return replace(self, environment={**self.environment, **devices})


@dataclass(frozen=True)
class Recipe:
    """The program, flags and variables that all workers of one model share."""

    program: Path
    model: str
    arguments: Sequence[str]
    environment: Mapping[str, str]
    # These are the names of the gateway's variables that the workers must not inherit.
    withheld: frozenset[str] = frozenset()
    nodes: int = 1
    # The gateway's own environment. A reload restarts the workers whose recipe has another repr.
    # This field is left out of the repr, so that a change to it restarts none.
    inherited: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)

    def launch(self, placement: Placement, host: Host, socket: Path, log: Path) -> Launch:
        flags = vllm_flags.group(self.arguments)
        environment = self._environment(placement, host, socket.parent)
        arguments: list[str] = []
        for flag in flags:
            if flag.name in vllm_flags.SECRET_FLAGS and flag.values:
                environment[vllm_flags.SECRET_FLAGS[flag.name]] = flag.values[0]
            elif flag.name == SLEEP_FLAG and not placement.gpus:
                continue  # A CPU build of vLLM refuses sleep mode.
            else:
                arguments += flag.words
        given = with_config_file(flags)
        ranks = vllm_flags.data_parallel_ranks(given)
        defaults = [
            word
            for default in _default_flags(placement, host, environment, ranks)
            if not vllm_flags.is_set(given, default[0])
            for word in default
        ]
        if environment[STORE_VARIABLE] != "0":
            defaults += ["--middleware", MIDDLEWARE]
        if placement.gpus and placement.share and has_sleep_flag(arguments):
            defaults += ["--middleware", parking.MIDDLEWARE]
            if not vllm_flags.is_set(given, "--worker-extension-cls"):
                defaults += ["--worker-extension-cls", parking.WORKER_EXTENSION]
        return Launch(
            (str(self.program), "serve", self.model, "--uds", str(socket), *defaults, *arguments),
            environment,
            socket,
            log,
            placement.gpus,
            placement.share,
            placement.swaps,
            placement.choices,
            ranks=ranks,
            nodes=self.nodes,
            media_domains=vllm_flags.values_of(given, "--allowed-media-domains"),
            file_flags=tuple(given[: len(given) - len(flags)]),
        )

    def _environment(self, placement: Placement, host: Host, run_folder: Path) -> dict[str, str]:
        defaults = {
            # vLLM must store responses, or a request's `previous_response_id` finds nothing.
            STORE_VARIABLE: "1",
            "PYTHONUNBUFFERED": "1",
            # By default, PyTorch runs compiled code from a folder in /tmp, which another user could
            # create first.
            "TORCHINDUCTOR_CACHE_DIR": str(cache_home() / "torchinductor"),
        }
        if not placement.gpus:
            defaults["OMP_NUM_THREADS"] = str(max(1, host.cpus // placement.sharers))
            # By default, every CPU worker would bind its threads to the same cores.
            defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        elif "CUDA_VISIBLE_DEVICES" not in os.environ:
            # The GPU indices came from NVML, which numbers GPUs in PCI order.
            defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        environment = {
            **defaults,
            **inherited_environment(self.program, self.withheld, self.inherited),
            **private_variables(run_folder, self.nodes),
            **self.environment,
            "CUDA_VISIBLE_DEVICES": ",".join(placement.gpus),
            # Dev mode adds vLLM's sleep and cache routes, which are safe on a private socket.
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_SECONDS),
        }
        if not placement.gpus:
            # vLLM's ROCm build takes an empty CUDA_VISIBLE_DEVICES to mean all GPUs.
            environment["HIP_VISIBLE_DEVICES"] = "-1"
            # On a CPU, vLLM replaces the `uni` executor with `mp`, whose extra process is only
            # there to bind threads to cores. This variable prevents that.
            if environment["VLLM_CPU_OMP_THREADS_BIND"] == "nobind":
                environment.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        paths = filter(None, [str(PLUGIN_FOLDER), environment.get("PYTHONPATH")])
        return environment | {"PYTHONPATH": os.pathsep.join(paths)}


def private_variables(run_folder: Path, nodes: int = 1) -> dict[str, str]:
    """Return the variables that keep other users away from an engine's internal sockets.

    engines/cache/plugin/sitecustomize.py protects the sockets for which there is no variable.
    """
    return {
        # vLLM's processes talk to each other through ZMQ sockets in this folder.
        "VLLM_RPC_BASE_PATH": str(run_folder),
        # On one host, the ranks talk over loopback, whatever interface the cluster has set.
        **({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if nodes == 1 else {}),
        # kvgate's plugin closes Gloo's port right after set-up, so the ranks must connect by then.
        "TORCH_GLOO_LAZY_INIT": "0",
        # NCCL's diagnostics would answer anyone on port 28028.
        "NCCL_RAS_ENABLE": "0",
    }


def inherited_environment(
    program: Path, withheld: frozenset[str] = frozenset(), variables: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """Return the gateway's environment without its secrets and the `withheld` variables.

    Proxy variables are kept, because workers download models.
    """
    environment = {
        name: value
        for name, value in variables.items()
        if name not in _NEVER_INHERITED
        and name not in withheld
        and not name.upper().startswith("KVGATE_")
    }
    # vLLM runs ninja from its own virtual environment, which the user may not have activated.
    path = environment.get("PATH", os.defpath)
    if str(program.parent) not in path.split(os.pathsep):
        environment["PATH"] = os.pathsep.join([str(program.parent), path])
    return environment


def _default_flags(
    placement: Placement, host: Host, environment: Mapping[str, str], ranks: int
) -> list[list[str]]:
    """Return the flags that kvgate gives vLLM, unless the user has set them."""
    flags = [
        # Replies then report cached_tokens, which corrects the gateway's idea of what is cached.
        ["--enable-prompt-tokens-details"],
        # kvgate's probes would fill the engine's log.
        ["--disable-uvicorn-access-log"],
    ]
    if ranks > 1:
        # By default vLLM starts an API server for each rank, and they share no stored response or
        # LoRA adapter.
        flags.append(["--api-server-count", "1"])
    if placement.gpus:
        if placement.share and (placement.sharers > 1 or placement.swaps):
            flags.append(["--gpu-memory-utilization", f"{placement.share:.3g}"])
        return flags
    flags += [
        # On a CPU without bfloat16 instructions, bfloat16 is four times slower than float32.
        ["--dtype", "float32"],
        ["--enforce-eager"],
        ["--max-model-len", "auto"],
        ["--distributed-executor-backend", "uni"],
    ]
    if "VLLM_CPU_KVCACHE_SPACE" not in environment:
        cache_bytes = min(MAX_CPU_CACHE_BYTES, host.memory_bytes // (8 * placement.sharers))
        flags.append(["--kv-cache-memory-bytes", str(cache_bytes)])
    return flags


def with_sleep_flag(arguments: Sequence[str]) -> list[str]:
    if refuses_sleep_mode(arguments):
        raise SetupError(
            "idle_sleep, idle_park and swapping need sleep mode.",
            "Leave out --no-enable-sleep-mode.",
        )
    return [*arguments] if has_sleep_flag(arguments) else [*arguments, SLEEP_FLAG]


def refuses_sleep_mode(arguments: Sequence[str]) -> bool:
    return vllm_flags.switch(vllm_flags.group(arguments), SLEEP_FLAG) is False


def has_sleep_flag(arguments: Sequence[str]) -> bool:
    return bool(vllm_flags.switch(vllm_flags.group(arguments), SLEEP_FLAG))


def model_files(
    model: str, flags: Sequence[vllm_flags.Flag], environment: Mapping[str, str]
) -> ModelFiles | None:
    """Find the files that a vLLM with these flags and variables would load."""
    revision = vllm_flags.value_of(flags, "--revision")
    download_dir = vllm_flags.value_of(flags, "--download-dir")
    return ModelFiles.find(model, environment, revision, download_dir)


def find_program(command: str | None) -> Path:
    """Find the vLLM executable: the configured one, or else `vllm` on PATH or beside kvgate."""
    if command:
        name = expand(command) if command.startswith("~") else command
        if found := shutil.which(name):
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
