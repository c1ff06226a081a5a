"""Limits the bytes of request bodies and replies that the gateway holds in memory.

Background work may use only a share of the limit. Its bytes are not counted against other requests,
so it never causes their refusal.
"""

import ctypes
from collections import defaultdict

from msgspec import Struct

from gateway.config import Settings
from gateway.config.live import LiveSettings
from gateway.errors import Busy
from gateway.http.loop_time import LoopTime
from gateway.priority import BACKGROUND_SHARE, Sender

# One API key may use this share of what the other keys have left free, so it can't take it all.
KEY_SHARE = 3 / 4
# Small requests get a larger share, so a key whose uploads fill its share can still chat.
SMALL_BYTES = 256 << 10
KEY_SHARE_IF_SMALL = 7 / 8
# The body of a waiting request is read early only while less than this share of the limit is used.
SPARE_SHARE = 1 / 4
# These values are from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class ByteBudget:
    """Counts the bytes that all requests hold. Only a MemoryClaim changes the counts."""

    def __init__(self, settings: LiveSettings) -> None:
        self.held_bytes = 0
        self.background_bytes = 0
        self.held_by_sender: defaultdict[Sender, int] = defaultdict(int)
        # Copying a large upload blocks the event loop with page faults, so uploads take turns.
        self.copying_time = LoopTime()
        settings.subscribe(self._use_settings)

    def _use_settings(self, settings: Settings) -> None:
        self.limit_bytes: int = max(settings.max_queue_size, settings.max_body_size)


class MemoryClaim(Struct, eq=False):
    """Counts the bytes that one request holds. As a `with` block, it releases them at the end."""

    _budget: ByteBudget
    _sender: Sender
    size: int = 0

    def __enter__(self) -> "MemoryClaim":
        return self

    def __exit__(self, *_: object) -> None:
        self.add(-self.size)

    def has_room(self, size: int) -> bool:
        budget, sender = self._budget, self._sender
        limit_bytes = budget.limit_bytes * (BACKGROUND_SHARE if sender.is_background else 1)
        own_bytes = budget.held_by_sender[sender]
        left_by_others = limit_bytes - (self._competing_bytes() - own_bytes)
        share = KEY_SHARE_IF_SMALL if self.size + size <= SMALL_BYTES else KEY_SHARE
        return own_bytes + size <= share * left_by_others

    def has_room_to_spare(self, size: int) -> bool:
        budget = self._budget
        return budget.held_bytes + size <= SPARE_SHARE * budget.limit_bytes and self.has_room(size)

    def require(self, size: int) -> None:
        """Count more bytes of a body, or raise Busy if there is no room for them."""
        # A request that is alone in holding bytes may exceed its share, so any legal body can pass.
        if not (self.has_room(size) or self.size == self._competing_bytes()):
            raise Busy(
                f"The gateway has no room for {size} more bytes from this key, beside the bodies "
                "and unread replies that it holds (max_queue_size)."
            )
        self.add(size)

    def add(self, size: int) -> None:
        """Count bytes even if that exceeds the limit. A negative size releases bytes."""
        budget = self._budget
        self.size += size
        budget.held_bytes += size
        budget.held_by_sender[self._sender] += size
        if self._sender.is_background:
            budget.background_bytes += size

    def _competing_bytes(self) -> int:
        budget = self._budget
        return budget.held_bytes - (0 if self._sender.is_background else budget.background_bytes)


def return_large_blocks() -> None:
    """Make malloc use mmap for blocks of 2 MiB or more, so that freeing one lowers the RSS.

    By default glibc raises that threshold as far as 32 MiB. Bodies would then be copied as they
    grow, and would leave holes in the heap that count as used memory. Other C libraries have no
    such option.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)
