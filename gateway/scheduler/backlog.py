"""Tracks the prefills that one engine has been sent and has not finished."""

import math
from collections import deque

from msgspec import Struct

from gateway.scheduler.ttft_model import Prefill

# A prefill this small delays nobody, so it does not wait for longer ones.
SHORT_TOKENS = 512


class PendingPrefill(Struct, eq=False):
    prefill: Prefill
    gpu_seconds: float
    # The time from the prefill's end until its first token reaches the gateway. It is None if no
    # first token will show that end, and the prefill then counts as ended when it is due.
    latency_seconds: float | None
    due: float = 0.0
    is_pending: bool = True


class PrefillBacklog:
    """An engine prefills in order of arrival, so this is a queue with a due time for each entry."""

    def __init__(self) -> None:
        self.short_seconds = 0.0
        self._pending: deque[PendingPrefill] = deque()

    def __len__(self) -> int:
        return len(self._pending)

    def seconds(self, now: float) -> float:
        """Estimate how long the engine needs for the prefills that it has already been sent."""
        pending = self._pending
        while pending and pending[0].latency_seconds is None and pending[0].due <= now:
            self._remove(pending[0])
        if not pending:
            return 0.0
        # If the first prefill is overdue, the later ones have not begun, and so count in full.
        first = pending[0]
        return max(0.0, pending[-1].due - min(now, first.due + (first.latency_seconds or 0)))

    def add(self, entry: PendingPrefill, now: float) -> PendingPrefill:
        is_drained = not self.seconds(now)
        pending = self._pending
        if pending and (late := now - pending[0].due - (pending[0].latency_seconds or 0)) > 0:
            self._reschedule(pending[0].due - pending[0].gpu_seconds + late)
        entry.due = (now if is_drained else pending[-1].due) + entry.gpu_seconds
        pending.append(entry)
        if entry.prefill.new_tokens <= SHORT_TOKENS:
            self.short_seconds += entry.gpu_seconds
        return entry

    def finish(self, entry: PendingPrefill, now: float) -> None:
        """Remove a prefill that has produced its first token, and the earlier ones that have ended.

        With chunked prefill, an earlier and longer prefill may still be running. So an earlier
        streamed one stays in the backlog until it is due.
        """
        while entry.is_pending and (first := self._pending[0]) is not entry:
            if first.latency_seconds is not None and first.due > now:
                break
            self._remove(first)
        self.cancel(entry, now - (entry.latency_seconds or 0))

    def cancel(self, entry: PendingPrefill, now: float) -> None:
        if entry.is_pending:
            first = self._pending[0]
            self._remove(entry)
            self._reschedule(now if entry is first else first.due - first.gpu_seconds)

    def note_empty_queue(self, now: float) -> None:
        """Drop the overdue prefills, because the engine reports that no request is waiting.

        They are no longer queued there, even if their first tokens have not arrived.
        """
        while self._pending and self._pending[0].due <= now:
            self._remove(self._pending[0])

    def _remove(self, entry: PendingPrefill) -> None:
        self._pending.remove(entry)
        entry.is_pending = False
        if not self._pending:
            # Reset the sum, so that floating-point errors do not add up.
            self.short_seconds = 0.0
        elif entry.prefill.new_tokens <= SHORT_TOKENS:
            self.short_seconds -= entry.gpu_seconds

    def _reschedule(self, start: float) -> None:
        """Work out when each pending prefill should end, if the first begins at `start`."""
        for entry in self._pending:
            start = entry.due = start + entry.gpu_seconds


class PrefillShare(Struct):
    """The share of its recent time that a GPU has spent on prefills."""

    _share: float = 0.0
    _added_at: float = 0.0
    _memory_seconds: float = math.inf

    def at(self, now: float) -> float:
        return self._share * math.exp((self._added_at - now) / self._memory_seconds)

    def add(self, seconds: float, memory_seconds: float, now: float) -> None:
        """Count a prefill. Its effect fades over about `memory_seconds`."""
        if memory_seconds:
            self._share = min(1, self.at(now) + seconds / memory_seconds)
            self._added_at, self._memory_seconds = now, memory_seconds
