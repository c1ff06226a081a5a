"""Makes vLLM start faster, partly by reusing what its earlier starts on this host measured."""

import asyncio
import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

import msgspec

from engines.atomic import replacing
from engines.host import nvml
from engines.host.resources import GIB
from engines.lifecycle.launched import LaunchedWorker, WorkerHook
from engines.paths import cache_home
from engines.versions import GPU_SET, release
from engines.vllm import flags as vllm_flags
from engines.vllm.client import ModelCard, ProbeResult
from engines.vllm.command import Launch, model_files
from engines.vllm.config_file import with_config_file
from engines.vllm.packages import Installed

_FORK_VARIABLE = "VLLM_WORKER_MULTIPROC_METHOD"
_SIZE_FLAG = "--kv-cache-memory-bytes"
# With any of these flags, kvgate does not pass a remembered KV cache size. The first two set the
# size themselves. With the other two, vLLM takes memory for decoding media off any size that it is
# given, and the remembered size has had that taken off already.
_OWN_SIZING = ("--kv-cache-memory", "--num-gpu-blocks", "--mm-ipc", "--media-io")
# These flags and variables differ between equal workers, and don't affect the KV cache's size. So
# their values are left out of the hash that names a record's file.
_IGNORED_VALUES = ("--uds", "--kv-transfer-config", "--served-model-name")
_IGNORED_VARIABLES = ("VLLM_RPC_BASE_PATH", "VLLM_API_KEY", "CUDA_VISIBLE_DEVICES")
_ENGINE_VARIABLES = ("VLLM_", "PYTORCH_", "TORCH", "CUDA_", "CUBLAS", "NCCL_", "FLASHINFER_")

_LMCACHE = re.compile("(?<!kvgate_)lmcache", re.IGNORECASE)
_PROFILED = re.compile(r"Available KV cache memory: (\d+\.\d+) GiB")
_FAULT_OF_FORK = re.compile("forked subprocess|set to spawn|[Ii]nitialization error")
_FAULT_OF_SIZE = re.compile("out of memory|OutOfMemory")


class _Record(msgspec.Struct):
    """What earlier starts of a model, with the same flags and GPU, have measured."""

    start_seconds: float = 0.0
    context_tokens: int | None = None
    # The KV cache sizes from vLLM's memory profiling: that of the first start, which may have had
    # to compile, and then that of a start that found the compile cache full.
    kv_bytes: list[int] = []
    can_fork: bool = True


class Shortcuts(WorkerHook):
    """Speeds up starts by forking vLLM's engine core, and by skipping its memory profiling.

    All replicas of a model share one instance. The constructor reads files, so it blocks.
    """

    def __init__(self, launch: Launch, installed: Installed) -> None:
        self._installed = installed
        self._profiled_bytes: WeakKeyDictionary[LaunchedWorker, int] = WeakKeyDictionary()
        self._began_warm: WeakSet[LaunchedWorker] = WeakSet()
        self._path = Path()
        self._record = _Record()
        self._may_fork = self._may_skip_profiling = False
        # Whether a failed start has changed the record. Reading the file would undo that change.
        self._is_unsaved = False
        self._read(launch)

    def attach(self, worker: LaunchedWorker) -> None:
        worker.start_seconds = self._record.start_seconds

    def describe(self, worker: LaunchedWorker, card: ModelCard) -> ModelCard:
        tokens = None if card.get("parent") else self._record.context_tokens
        return card | {"max_model_len": tokens} if tokens and not worker.has_started else card

    async def before_start(self, worker: LaunchedWorker) -> None:
        self._profiled_bytes.pop(worker, None)
        await asyncio.to_thread(self._read, worker.launch)
        (self._began_warm.add if self._record.kv_bytes else self._began_warm.discard)(worker)

    def adjust(self, worker: LaunchedWorker, launch: Launch) -> Launch:
        record = self._record
        if self._may_fork and record.can_fork:
            # By default vLLM spawns its engine core, which then imports PyTorch all over again.
            launch = replace(launch, environment={**launch.environment, _FORK_VARIABLE: "fork"})
        # Compiling takes GPU memory, so the first start's KV cache is too small to be reused.
        if self._may_skip_profiling and len(record.kv_bytes) > 1:
            launch = launch.with_flags(_SIZE_FLAG, str(max(record.kv_bytes)))
        return launch

    def on_line(self, worker: LaunchedWorker, line: str) -> None:
        if found := _PROFILED.search(line):
            # vLLM logs the size to 0.01 GiB. Round it up, so that a later start's cache is no
            # smaller.
            self._profiled_bytes[worker] = int((float(found[1]) + 0.005) * GIB)

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        await asyncio.to_thread(self._read, worker.launch)
        record, tokens = self._record, report.models[0].get("max_model_len")
        record.start_seconds = worker.seconds_in_phase
        record.context_tokens = tokens if isinstance(tokens, int) else None
        if profiled_bytes := self._profiled_bytes.pop(worker, None):
            first = record.kv_bytes[:1] if worker in self._began_warm else []
            record.kv_bytes = [*first, profiled_bytes]
        await asyncio.to_thread(_write, self._path, msgspec.json.encode(record))
        self._is_unsaved = False

    def mends_start(self, worker: LaunchedWorker) -> bool:
        record, output = self._record, "\n".join(worker.output.tail)
        if self._may_fork and record.can_fork and _FAULT_OF_FORK.search(output):
            record.can_fork = False
        elif len(record.kv_bytes) > 1 and _FAULT_OF_SIZE.search(output):
            record.kv_bytes = []
        else:
            return False
        self._is_unsaved = True
        return True

    def after_exit(self, worker: LaunchedWorker) -> None:
        if worker.status.is_down:
            self.mends_start(worker)

    def _read(self, launch: Launch) -> None:
        """Find the record for the model's files as they are now, and see which shortcuts apply."""
        flags, config, weight_bytes = vllm_flags.group(launch.command), {}, 0
        with suppress(OSError):
            flags = list(with_config_file(flags))
            if files := model_files(launch.model, flags, launch.environment):
                config, weight_bytes = files.config, files.weight_bytes
        path = self._path_for(launch, flags, (config, weight_bytes))
        if path != self._path:
            self._path, self._record = path, _Record(can_fork=self._record.can_fork)
            self._is_unsaved = False
        # Another gateway, or another model with the same weights, may have updated the file.
        if not self._is_unsaved:
            with suppress(OSError, msgspec.DecodeError):
                self._record = msgspec.json.decode(path.read_bytes(), type=_Record)
        # Forking and skipping the profiling rely on vLLM's internals, so they need the tested
        # version.
        is_known = release(self._installed.versions.vllm)[:2] == release(GPU_SET.vllm)[:2]
        applies = is_known and len(launch.gpus) * launch.nodes == 1 and bool(config)
        self._may_skip_profiling = applies and not any(
            f.name.startswith(_OWN_SIZING) for f in flags
        )
        # vLLM warns that Whisper may hang after a fork, and a forked core fails with LMCache.
        may_fail = config.get("is_encoder_decoder") or _LMCACHE.search(" ".join(launch.command))
        self._may_fork = applies and not may_fail and _FORK_VARIABLE not in launch.environment

    def _path_for(self, launch: Launch, flags: Sequence[vllm_flags.Flag], model: object) -> Path:
        """Name the record's file by a hash of everything that affects the KV cache's size."""
        words = [(f.name, f.values * (f.name not in _IGNORED_VALUES)) for f in flags]
        variables = sorted(
            (name, value)
            for name, value in launch.environment.items()
            if name.startswith(_ENGINE_VARIABLES) and name not in _IGNORED_VARIABLES
        )
        cards = [nvml.describe_gpu(gpu) for gpu in launch.gpus]
        driver = nvml.driver_version() if launch.gpus else None
        set_up = repr((words, variables, model, cards, driver, self._installed))
        return cache_home() / "starts-v1" / f"{hashlib.sha256(set_up.encode()).hexdigest()}.json"


def _write(path: Path, content: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(content)
