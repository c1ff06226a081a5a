"""Takes the RAM tier's memory from the host in the background, and gives it back when told to.

vLLM and LMCache would take all of it before the engine serves, at up to a second for each GiB.
"""

import ctypes
import logging
import mmap
import threading
from pathlib import Path
from typing import Protocol

log = logging.getLogger(__name__)

PIECE_BYTES = 256 << 20
# A RAM tier of no set size grows until this much of it is free, so that a burst of prefills evicts
# nothing.
HEADROOM_BYTES = 8 << 30
# The tier grows only to this share of its limit. The limit wavers with the host's free memory, and
# without a margin the tier would keep growing and shrinking.
FILLED_SHARE = 0.95
# The tier reports itself ready at this size, which holds the prompts that the gateway tests it
# with.
READY_BYTES = 4 << 30
IDLE_SECONDS = 0.1
CLOSE_SECONDS = 2

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Resizable(Protocol):
    """A RAM tier that reserves addresses for its largest size, and uses only the first part."""

    memory: memoryview
    piece_bytes: int
    # Whether other processes map this memory too.
    is_shared: bool

    def usage_bytes(self) -> tuple[int, int]: ...

    def extend(self, start: int, end: int) -> bool:
        """Pin these bytes for the GPU, and begin to use them. Return False if that fails."""

    def retreat(self, start: int, end: int) -> bool:
        """Evict what these bytes hold, and unpin them. Return False while a transfer uses them."""


class Resizer:
    def __init__(self, ram: Resizable) -> None:
        self._ram = ram
        self._limit_bytes: int | None = None
        self._is_stuck = False
        # The offsets of the pieces that have been added. The last one is the first to be given
        # back.
        self._starts: list[int] = []
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvgate-resizer", daemon=True)

    @property
    def is_ready(self) -> bool:
        return self._ram.usage_bytes()[1] >= READY_BYTES or not self._next_end()

    def follow(self, limit_bytes: int | None) -> None:
        """Let the tier grow as it fills, up to this limit. With None, grow to full size at once."""
        self._limit_bytes = limit_bytes
        if not self._thread.ident:
            self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        if self._thread.ident:
            self._thread.join(CLOSE_SECONDS)

    def step(self) -> bool:
        """Add or give back one piece, if that is due. Return whether the size has changed."""
        _, capacity_bytes = self._ram.usage_bytes()
        if self._starts and self._limit_bytes is not None and capacity_bytes > self._limit_bytes:
            if not self._ram.retreat(self._starts[-1], capacity_bytes):
                return False
            self._release(self._starts.pop(), capacity_bytes)
            return True
        if not (end := self._next_end()):
            return False
        if self._populate(capacity_bytes, end) and self._ram.extend(capacity_bytes, end):
            self._starts.append(capacity_bytes)
            return True
        log.error("The RAM tier stays at %d MiB, as no more can be pinned", capacity_bytes >> 20)
        self._release(capacity_bytes, end)
        self._is_stuck = True
        return False

    def _run(self) -> None:
        while not self._is_closed.is_set():
            if not self.step():
                self._is_closed.wait(IDLE_SECONDS)

    def _next_end(self) -> int | None:
        """Return where the next piece would end, or None if the tier should not grow."""
        used_bytes, capacity_bytes = self._ram.usage_bytes()
        end = min(capacity_bytes + self._ram.piece_bytes, len(self._ram.memory))
        is_wanted = self._limit_bytes is None or (
            end <= FILLED_SHARE * self._limit_bytes and capacity_bytes - used_bytes < HEADROOM_BYTES
        )
        return end if is_wanted and end > capacity_bytes and not self._is_stuck else None

    def _populate(self, start: int, end: int) -> bool:
        """Fault the pages in without holding the GIL, or the lock that CUDA takes to pin them."""
        with Path("/dev/zero").open("rb") as zeros:
            is_filled = zeros.readinto(self._ram.memory[start:end]) == end - start
        if self._ram.is_shared:
            # This unmaps the pages here, but shared memory keeps them allocated. If they stayed
            # mapped, the engine's resident size would count them twice.
            self._advise(start, end, mmap.MADV_DONTNEED)
        return is_filled

    def _release(self, start: int, end: int) -> None:
        self._advise(start, end, mmap.MADV_REMOVE if self._ram.is_shared else mmap.MADV_DONTNEED)

    def _advise(self, start: int, end: int, advice: int) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._ram.memory, start))
        _madvise(address, end - start, advice)
