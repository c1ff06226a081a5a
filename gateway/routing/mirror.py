"""What one worker is believed to have cached."""

from bisect import bisect_left
from collections import OrderedDict

from gateway.routing.fingerprint import Fingerprint

DEFAULT_CAPACITY_TOKENS = 500_000  # for an engine that does not say; about an 8B model on 80 GB
MAX_BLOCKS = 65_536


class Mirror:
    """An LRU of blocks. As in vLLM, a prompt is evicted from its tail, so whatever remains of it
    is a prefix."""

    def __init__(self) -> None:
        self.capacity = DEFAULT_CAPACITY_TOKENS
        self.tokens = 0
        self.has_evicted = False
        self._sizes: OrderedDict[int, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._sizes)

    def match(self, prompt: Fingerprint) -> int:
        """How many of the prompt's leading blocks are here."""
        sizes, hashes = self._sizes, prompt.hashes
        if not hashes or hashes[0] not in sizes:
            return 0
        return bisect_left(hashes, True, key=lambda block: block not in sizes)

    def add(self, prompt: Fingerprint, blocks: int | None = None) -> None:
        """Note the use of the prompt's first `blocks` blocks, or all of them."""
        sizes, hashes = self._sizes, prompt.hashes
        for index in reversed(range(len(hashes) if blocks is None else blocks)):
            if (block := hashes[index]) in sizes:
                sizes.move_to_end(block)
            else:
                size = sizes[block] = prompt.ends[index] - prompt.tokens_in(index)
                self.tokens += size
        while self.tokens > self.capacity or len(sizes) > MAX_BLOCKS:
            self.tokens -= sizes.popitem(last=False)[1]
            self.has_evicted = True

    def discard(self, prompt: Fingerprint, keep: int) -> None:
        """Take back the blocks after the first `keep`: the engine never computed them."""
        for block in prompt.hashes[keep:]:
            self.tokens -= self._sizes.pop(block, 0)
