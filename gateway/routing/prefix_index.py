"""What one worker is believed to have cached."""

import math
from bisect import bisect_left
from collections import OrderedDict

from gateway.routing.fingerprint import Fingerprint

DEFAULT_CAPACITY_TOKENS = 500_000  # for an engine that does not say; about an 8B model on 80 GB
MAX_BLOCKS = 65_536


class PrefixIndex:
    """An LRU of blocks. As in vLLM, a prompt is evicted from its tail, so whatever remains of it
    is a prefix."""

    def __init__(self) -> None:
        self.capacity = DEFAULT_CAPACITY_TOKENS
        self.tokens = 0
        self.has_evicted = False
        self._sizes: OrderedDict[int, int] = OrderedDict()
        self._used: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._sizes)

    def match(self, prompt: Fingerprint) -> int:
        """How many of the prompt's leading blocks are here."""
        sizes, hashes = self._sizes, prompt.hashes
        if not hashes or hashes[0] not in sizes:
            return 0
        return bisect_left(hashes, True, key=lambda block: block not in sizes)

    def last_use(self, prompt: Fingerprint, blocks: int) -> float:
        """Of the last of that many matched blocks."""
        return self._used[prompt.hashes[blocks - 1]]

    def oldest_use(self) -> float:
        return self._used[next(iter(self._sizes))] if self._sizes else -math.inf

    def add(self, prompt: Fingerprint, blocks: int | None = None, now: float = 0.0) -> None:
        """Note the use of the prompt's first `blocks` blocks, or all of them."""
        sizes, hashes, ends = self._sizes, prompt.hashes[:blocks], prompt.ends
        for index in reversed(range(len(hashes))):
            if (block := hashes[index]) in sizes:
                sizes.move_to_end(block)
            else:
                size = sizes[block] = ends[index] - (ends[index - 1] if index else 0)
                self.tokens += size
        self._used.update(dict.fromkeys(hashes, now))
        while self.tokens > self.capacity or len(sizes) > MAX_BLOCKS:
            self._evict()
            self.has_evicted = True

    def discard(self, prompt: Fingerprint, keep: int) -> None:
        """Take back the blocks after the first `keep`: the engine never computed them."""
        for block in prompt.hashes[keep:]:
            self.tokens -= self._sizes.pop(block, 0)
            self._used.pop(block, None)

    def expire(self, until: float) -> None:
        """The engine has lost a block that was last used then, and so all older ones too."""
        while self._sizes and self.oldest_use() <= until:
            self._evict()

    def _evict(self) -> None:
        block, size = self._sizes.popitem(last=False)
        self.tokens -= size
        del self._used[block]
