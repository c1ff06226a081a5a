"""Finds the chunks in RAM that a running request also holds on the GPU.

RAM evicts those first, and the connector copies them back when the request ends. Otherwise RAM
would mostly repeat the GPU, and the two together would cache no more than the larger one.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

# An engine that is killed never ends its requests, so the oldest ones are forgotten.
MAX_REQUESTS = 4096


class Duplicates:
    """Tracks which of the chunks in RAM are on the GPU too. Any thread may call these methods."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._prompts: dict[str, Sequence[Hashable]] = {}
        self._users: Counter[Hashable] = Counter()
        # An ordered set. The oldest are evicted first, as they have had the most time to upload.
        self._on_gpu: dict[Hashable, None] = {}

    def begin(self, request_id: str, keys: Sequence[Hashable]) -> None:
        """Track a request whose chunks will be copied from the GPU to RAM again when it ends."""
        with self._lock:
            self._end(request_id)
            if len(self._prompts) >= MAX_REQUESTS:
                self._end(next(iter(self._prompts)))
            self._prompts[request_id] = keys
            self._users.update(keys)
            for key in keys:
                self._on_gpu.pop(key, None)

    def note_on_gpu(self, keys: Iterable[Hashable]) -> None:
        """Mark chunks as being on the GPU too, so that RAM evicts them first.

        Chunks that several running requests share are left out, since each of those requests would
        copy them back to RAM at its end.
        """
        with self._lock:
            self._on_gpu |= dict.fromkeys(key for key in keys if self._users[key] == 1)

    def end(self, request_id: str) -> None:
        with self._lock:
            self._end(request_id)

    def take(self, count: int, is_evictable: Callable[[Hashable], bool]) -> list[Hashable]:
        """Return up to `count` chunks, which the caller evicts."""
        with self._lock:
            keys = list(itertools.islice(filter(is_evictable, self._on_gpu), count))
            for key in keys:
                del self._on_gpu[key]
            return keys

    def _end(self, request_id: str) -> None:
        for key in self._prompts.pop(request_id, ()):
            self._on_gpu.pop(key, None)
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
