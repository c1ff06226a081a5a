"""A prompt as chained block hashes: equal hashes mean equal prompts up to that block's end."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_64_intdigest

from gateway.routing.prompt import BYTES_PER_TOKEN, segments

# Every block costs CPU on every request. So a block is 1/8 of the text before it, within these
# bounds, and a match is exact to 12% or to 1,024 tokens, whichever is less.
MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 128, 4096
_GROWTH_SHIFT = 3
MAX_BLOCKS = 2048


@dataclass(slots=True)
class Fingerprint:
    hashes: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # in tokens, where each block ends
    tokens: int = 0  # an estimate, like every count of tokens in this package

    def tokens_in(self, blocks: int) -> int:
        return self.ends[blocks - 1] if blocks else 0

    def blocks_shared_with(self, other: "Fingerprint") -> int:
        ours, theirs = self.hashes, other.hashes
        if not ours or not theirs or ours[0] != theirs[0]:
            return 0
        common = range(min(len(ours), len(theirs)))
        return bisect_left(common, True, key=lambda index: ours[index] != theirs[index])


def fingerprint(model: str, body: Mapping[str, Any]) -> Fingerprint:
    scope = ascii((model, body.get("cache_salt") or None))
    return chain(xxh3_64_intdigest(scope.encode()), segments(body))


def chain(link: int, pieces: Iterable[bytes]) -> Fingerprint:
    """Where blocks end depends only on what came before, so a longer prompt repeats them."""
    hashes: list[int] = []
    ends: list[int] = []
    offset, size, carried = 0, MIN_BLOCK_BYTES, b""
    for piece in pieces:
        text, start = carried + piece, 0
        length = len(text)
        # A message's end closes a block early, unless too little is left to be worth a hash.
        while length - start >= size >> 2 and len(hashes) < MAX_BLOCKS:
            block = text[start : start + size]
            link = xxh3_64_intdigest(block, link)
            start += len(block)
            offset += len(block)
            hashes.append(link)
            ends.append(offset // BYTES_PER_TOKEN)
            if (grown := offset >> _GROWTH_SHIFT) > size:
                size = grown if grown < MAX_BLOCK_BYTES else MAX_BLOCK_BYTES
        carried = text[start:]
        if len(hashes) == MAX_BLOCKS:
            offset, carried = offset + len(carried), b""
    return Fingerprint(hashes, ends, (offset + len(carried)) // BYTES_PER_TOKEN)
