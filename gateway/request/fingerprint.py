"""Turns a prompt into chained block hashes, each of which identifies a whole prefix."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from gateway.request.prompt import BYTES_PER_TOKEN, segments, size_of_pairs, template_options

# Hashing a block costs CPU time on every request, so later blocks are larger: each is 1/8 of the
# text before it, within these bounds. A prefix match is therefore underestimated by at most 12% or
# 1,024 tokens, whichever is less.
MIN_BLOCK_BYTES = 128
MAX_BLOCK_BYTES = 4096
_GROWTH_SHIFT = 3
MAX_BLOCKS = 2048


class Fingerprint(Struct):
    hashes: list[int] = []
    # The position in the prompt, in tokens, at which each block ends.
    ends: list[int] = []
    # The gateway has no tokenizer, so every count of tokens in routing is an estimate.
    tokens: int = 0
    # The number of images, sounds and videos. `tokens` includes a guess at their size.
    media: int = 0
    # An engine also caches the KV of its reply, which the next turn's prompt repeats. That turn is
    # recognized because its `answered_hash`, of the text before its last assistant message, equals
    # this turn's `whole_hash`. `reply_end` is the token position at which that message ends.
    whole_hash: int = 0
    answered_hash: int = 0
    reply_end: int = 0

    def tokens_in(self, blocks: int) -> int:
        return self.ends[blocks - 1] if blocks else 0


def common_blocks(ours: list[int], theirs: list[int]) -> int:
    """Return how many leading hashes are equal. They are chained, so a binary search will do."""
    if not ours or not theirs or ours[0] != theirs[0]:
        return 0
    both = range(min(len(ours), len(theirs)))
    return bisect_left(both, True, key=lambda index: ours[index] != theirs[index])


def fingerprint(model: str, body: Mapping[str, Any]) -> Fingerprint:
    scope = ascii((model, body.get("cache_salt") or None)).encode() + template_options(body)
    found, media = segments(body)
    prompt = chain(xxh3_64_intdigest(scope), [piece for _, _, piece in found])
    prompt.media = media
    return prompt


def weigh_pairs(body: Mapping[str, Any]) -> Fingerprint:
    """Return the size of a score or rerank request. It has no hashes, so it is routed by load."""
    size_bytes, media = size_of_pairs(body)
    return Fingerprint(tokens=size_bytes // BYTES_PER_TOKEN, media=media)


def chain(link: int, pieces: Iterable[bytes]) -> Fingerprint:
    """Cut the pieces of a prompt into blocks, and hash each block together with the hash before.

    A block's end depends only on the text before it, so a longer prompt repeats the same blocks.
    """
    hashes: list[int] = []
    ends: list[int] = []
    offset = 0
    size = MIN_BLOCK_BYTES
    blocks_left = MAX_BLOCKS
    carried = b""
    answered_hash = reply_end = 0
    for piece in pieces:
        if piece.startswith(b"<assistant>") and blocks_left:
            answered_hash = xxh3_64_intdigest(carried, link)
            reply_end = (offset + len(carried) + len(piece)) // BYTES_PER_TOKEN
        text, start = carried + piece, 0
        length = len(text)
        # The end of a message closes a block early if at least a quarter of the block is filled.
        while length - start >= size >> 2 and blocks_left:
            end = start + size
            if end > length:
                end = length
            link = xxh3_64_intdigest(text[start:end], link)
            offset += end - start
            start = end
            blocks_left -= 1
            hashes.append(link)
            ends.append(offset // BYTES_PER_TOKEN)
            if size < MAX_BLOCK_BYTES and (grown := offset >> _GROWTH_SHIFT) > size:
                size = grown if grown < MAX_BLOCK_BYTES else MAX_BLOCK_BYTES
        carried = text[start:]
        if not blocks_left:
            offset, carried = offset + len(carried), b""
    tokens = (offset + len(carried)) // BYTES_PER_TOKEN
    whole_hash = xxh3_64_intdigest(carried, link)
    return Fingerprint(hashes, ends, tokens, 0, whole_hash, answered_hash, reply_end)
