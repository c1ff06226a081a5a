"""How much KV memory a worker's running requests hold, counting a shared prefix once."""

from bisect import bisect_left, insort
from operator import attrgetter

from gateway.routing.fingerprint import Fingerprint

_HASHES = attrgetter("hashes")


class KvUsage:
    """In sorted order, whatever a prompt shares with any other, it shares with a neighbour."""

    def __init__(self) -> None:
        self.tokens = 0
        self._prompts: list[Fingerprint] = []

    def add(self, prompt: Fingerprint) -> None:
        self.tokens += self.extra(prompt)
        insort(self._prompts, prompt, key=_HASHES)

    def remove(self, prompt: Fingerprint) -> None:
        start = bisect_left(self._prompts, prompt.hashes, key=_HASHES)
        del self._prompts[self._prompts.index(prompt, start)]
        self.tokens -= self.extra(prompt)

    def extra(self, prompt: Fingerprint) -> int:
        """The tokens that it would add."""
        if not self._prompts:
            return prompt.tokens
        at = bisect_left(self._prompts, prompt.hashes, key=_HASHES)
        neighbours = self._prompts[max(0, at - 1) : at + 1]
        return prompt.tokens - prompt.tokens_in(max(map(prompt.blocks_shared_with, neighbours)))

    def users(self, prompt: Fingerprint, blocks: int) -> int:
        """How many begin with the prompt's first `blocks` blocks."""
        prefix = prompt.hashes[:blocks]
        after = bisect_left(self._prompts, [*prefix, 1 << 64], key=_HASHES)
        return after - bisect_left(self._prompts, prefix, key=_HASHES)
