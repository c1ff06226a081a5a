"""Holds each key and person to their `max_concurrent` and `requests_per_minute`.

Every gateway counts its own requests, and those that share a Redis also count together. Background
work may use only a share of each limit. If it keeps another request out, that request waits instead
of getting a 429.
"""

import math
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from engines.tasks import now
from gateway.access.shared_limits import Excess, RateLimits, SharedLimits
from gateway.access.waiting import WaitingLine
from gateway.config import Settings
from gateway.config.keys import NamedKey
from gateway.errors import OverQuota
from gateway.priority import BACKGROUND_SHARE, Priority

WINDOW_SECONDS = 60
# One key may have at most this share of `max_requests` waiting for its limits, at each priority.
WAITING_SHARE = 1 / 4


@dataclass(slots=True)
class Slot:
    """One request's place under the rate limits of its key, or of its person."""

    account: str
    # This looks the key up afresh, since it may be edited, and raises if it has been revoked.
    key: Callable[[], NamedKey]
    priority: Priority
    # The request fetches or cancels a stored response. It is exempt from `max_concurrent`, since
    # that response may still be running in the key's last slot.
    is_follow_up: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    def limits(self) -> RateLimits:
        key = self.key()
        # A key whose own priority is background may use its whole limits.
        is_background = self.priority is Priority.BACKGROUND and self.priority is not key.priority
        share = BACKGROUND_SHARE if is_background else 1
        running = 0 if self.is_follow_up else math.ceil(share * (key.max_concurrent or 0))
        per_minute = math.ceil(share * (key.requests_per_minute or 0))
        return RateLimits(self.account, running, per_minute, is_background)

    def require_may_wait(self, excess: Excess) -> None:
        is_kept_out = excess.includes_background and self.priority is not Priority.BACKGROUND
        if not (is_kept_out or (excess.too_many_running and self.key().queue)):
            raise self.error(excess)

    def error(self, excess: Excess, more: str = "") -> OverQuota:
        limits = self.limits()
        rule = f"send {limits.requests_per_minute} requests a minute"
        if excess.too_many_running:
            rule = f"run {limits.max_concurrent} at once"
        if limits.is_background:
            rule += " before its background work must wait"
        seconds = max(1, math.ceil(excess.wait_seconds))
        return OverQuota(f"{self.key().title} may {rule}{more}.", seconds)


class _KeyRequests(WaitingLine):
    """The running and recent requests of one key or person on this gateway."""

    def __init__(self) -> None:
        super().__init__()
        # This maps the slot id of each running request to whether it is background work.
        self.running: dict[str, bool] = {}
        self.start_times: deque[float] = deque()
        self.background_started_at = -math.inf

    @property
    def is_idle(self) -> bool:
        is_recent = self.start_times and self.start_times[-1] > now() - WINDOW_SECONDS
        return not (is_recent or self.running or any(self.waiting.values()))

    def excess(self, limits: RateLimits, priority: Priority) -> Excess | None:
        start_times, window_start = self.start_times, now() - WINDOW_SECONDS
        while start_times and start_times[0] <= window_start:
            start_times.popleft()
        is_full = len(self.running) >= limits.max_concurrent
        if limits.max_concurrent and (is_full or self.has_waiters_above(priority)):
            return Excess(too_many_running=True, includes_background=any(self.running.values()))
        if limits.requests_per_minute and len(start_times) >= limits.requests_per_minute:
            wait_seconds = start_times[-limits.requests_per_minute] - window_start
            return Excess(False, wait_seconds, self.background_started_at > window_start)
        return None


class KeyLimiter:
    def __init__(self, shared: SharedLimits | None) -> None:
        self._shared = shared
        self._requests: defaultdict[str, _KeyRequests] = defaultdict(_KeyRequests)
        self._waiting_by_key: Counter[tuple[str, Priority]] = Counter()

    async def take(self, slot: Slot, settings: Settings) -> float:
        """Count a request against its key, or raise OverQuota. Return the seconds that it waited.

        The caller must `release` the slot, however this ends.
        """
        requests, began = self._requests[slot.account], now()
        is_behind = requests.waiting[slot.priority] and slot.key().queue and not slot.is_follow_up
        excess = Excess(too_many_running=True) if is_behind else await self._try(slot)
        if not excess:
            return 0.0
        slot.require_may_wait(excess)
        line = slot.key().name, slot.priority
        if (waiting := self._waiting_by_key[line]) >= WAITING_SHARE * settings.max_requests:
            raise slot.error(excess, f", and {waiting} more are waiting")

        async def try_again() -> bool:
            if new_excess := await self._try(slot):
                slot.require_may_wait(new_excess)
            return not new_excess

        self._waiting_by_key[line] += 1
        try:
            if await requests.wait(slot.priority, try_again, seconds := settings.queue_timeout):
                return now() - began
        finally:
            self._waiting_by_key[line] -= 1
        raise slot.error(excess, f", and its turn did not come in {seconds:g} s (queue_timeout)")

    def release(self, slot: Slot) -> None:
        if self._uncount(slot):
            self._requests[slot.account].room_was_made.set()

    def forget_idle(self) -> None:
        for account in [name for name, each in self._requests.items() if each.is_idle]:
            del self._requests[account]

    async def _try(self, slot: Slot) -> Excess | None:
        limits, requests, began = slot.limits(), self._requests[slot.account], now()
        if excess := requests.excess(limits, slot.priority):
            return excess
        # Count the request locally before asking Redis, or a burst could pass the limit meanwhile.
        if not slot.is_follow_up:
            requests.running[slot.id] = limits.is_background
        if limits.requests_per_minute:
            requests.start_times.append(began)
        if self._shared and (excess := await self._shared.admit(limits, slot.id)):
            self._uncount(slot)
            with suppress(ValueError):
                requests.start_times.remove(began)
        elif limits.is_background:
            requests.background_started_at = began
        return excess

    def _uncount(self, slot: Slot) -> bool:
        """Stop counting a request as running, and return whether it was."""
        if self._shared:
            self._shared.release(slot.id)
        return self._requests[slot.account].running.pop(slot.id, None) is not None
