"""Fetches a model's weights while vLLM is busy with other steps of a start or a wake."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from engines.host.cgroup import available_memory_bytes
from engines.lifecycle.launched import LaunchedWorker, WorkerHook
from engines.models import hub
from engines.vllm import flags as vllm_flags
from engines.vllm.command import Launch, model_files

# This many threads read at once. vLLM's single reader can't saturate an NVMe drive or NFS.
READERS = 4
PIECE_BYTES = 64 << 20
# With these flags, vLLM may load other files than the usual ones, or from another place.
_OTHER_FILES = ("--load-format", "--download-dir", "--ignore-patterns", "--config-format")


class ReadAhead(WorkerHook):
    """Downloads the weights, or reads them into the page cache. A model's replicas share one."""

    def __init__(self, *, may_download: bool) -> None:
        self._may_download = may_download
        self._fetching = asyncio.Lock()

    async def while_loading(self, worker: LaunchedWorker) -> None:
        launch = worker.launch
        # Errors are ignored, since vLLM reads the same files and reports what is wrong with them.
        async with self._fetching:
            with suppress(OSError):
                flags = launch.flags
                if any(flag.name.startswith(_OTHER_FILES) for flag in flags):
                    return
                if (pieces := await asyncio.to_thread(_pieces, launch, flags)) is not None:
                    await asyncio.gather(*(_read_all(pieces) for _ in range(READERS)))
                elif self._may_download and "VLLM_USE_MODELSCOPE" not in launch.environment:
                    revision = vllm_flags.value_of(flags, "--revision")
                    await hub.download_weights(launch.model, launch.environment, revision)


def _pieces(launch: Launch, flags: list[vllm_flags.Flag]) -> Iterator[tuple[Path, int]] | None:
    """List the offsets to read in each file, or return None if the files are not downloaded."""
    files = model_files(launch.model, flags, launch.environment)
    if not files or (files.commit and not files.weight_bytes):
        return None
    sizes = {path: path.stat().st_size for path in files.loaded_weights}
    # Weights that don't fit in the page cache would be evicted before vLLM reads them, so skip
    # them.
    if sum(sizes.values()) > available_memory_bytes() / 2:
        sizes = {}
    return ((path, start) for path, size in sizes.items() for start in range(0, size, PIECE_BYTES))


async def _read_all(pieces: Iterator[tuple[Path, int]]) -> None:
    for path, start in pieces:
        await asyncio.to_thread(_read_into_page_cache, path, start)


def _read_into_page_cache(path: Path, start: int) -> None:
    with path.open("rb") as source, Path(os.devnull).open("wb") as nowhere:
        os.sendfile(nowhere.fileno(), source.fileno(), start, PIECE_BYTES)
