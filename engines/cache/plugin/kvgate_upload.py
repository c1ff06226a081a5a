"""Speeds up the copying of weights to the GPU, at a start and at a wake from level 2.

vLLM copies each tensor straight from its mapped file. One thread then takes every page fault and
feeds the driver, at a tenth of the speed of the bus. Here several threads fill a pinned buffer,
while the GPU fetches the buffer that they filled before.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.platforms import current_platform

BUFFER_BYTES = 64 << 20
SMALL_BYTES = 1 << 20
THREADS = min(8, len(os.sched_getaffinity(0)))
_MADV_POPULATE_READ = 22
_libc = ctypes.CDLL(None)


@contextmanager
def fast_uploads() -> Iterator[None]:
    """Within this block, send large `Tensor.copy_` calls to the GPU through pinned buffers."""
    if not (current_platform.is_cuda() and current_platform.is_pin_memory_available()):
        yield
        return
    # A pool of Python threads does the copying, as PyTorch's own can deadlock after vLLM's fork.
    with ThreadPoolExecutor(THREADS) as threads, Uploads(threads):
        yield
    torch.cuda.synchronize()


class Uploads(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, threads: ThreadPoolExecutor) -> None:
        super().__init__()
        self._threads = threads
        self._buffers = [
            torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            for _ in range(2)
        ]
        self._fetched = torch.cuda.Event()

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.copy_ or len(args) != 2 or not _is_plain_upload(*args):
            return func(*args, **(kwargs or {}))
        target, source = args
        address = source.data_ptr()
        for piece in target.detach().view(-1).view(torch.uint8).split(BUFFER_BYTES):
            self._upload(piece, address)
            address += len(piece)
        return target

    def _upload(self, piece: Any, address: int) -> None:
        self._buffers.reverse()
        buffer, size = self._buffers[0], len(piece)
        start, step = buffer.data_ptr(), -(-size // THREADS)

        def fill(offset: int) -> None:
            _copy_mapped(start + offset, address + offset, min(step, size - offset))

        list(self._threads.map(fill, range(0, size, step)))
        # The next call overwrites the other buffer, so wait until the GPU has finished reading it.
        self._fetched.synchronize()
        piece.copy_(buffer[:size], non_blocking=True)
        self._fetched.record()


def _copy_mapped(target: int, source: int, size: int) -> None:
    # One call maps the pages faster than page faults would. Before Linux 5.14, it does nothing.
    first_page = ctypes.c_void_p(source - source % mmap.PAGESIZE)
    _libc.madvise(first_page, ctypes.c_size_t(size), _MADV_POPULATE_READ)
    ctypes.memmove(target, source, size)


def _is_plain_upload(target: Any, source: Any) -> bool:
    """Return whether the copy moves one large run of bytes, and converts nothing."""
    return (
        type(target) in (torch.Tensor, torch.nn.Parameter)
        and type(source) is torch.Tensor
        and target.is_cuda
        and source.is_cpu
        and source.nbytes >= SMALL_BYTES
        and (target.dtype, target.shape) == (source.dtype, source.shape)
        and target.is_contiguous()
        and source.is_contiguous()
    )
