"""Models an engine's prefix cache from the prompts sent to it, to predict hits and evictions."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from operator import attrgetter

from msgspec import Struct

from gateway.request.fingerprint import Fingerprint, common_blocks

# This size is assumed if an engine reports none. It suits an 8B model on an 80 GB GPU.
DEFAULT_CAPACITY_TOKENS = 500_000
MAX_BLOCKS = 65_536
# A shorter match is ignored, because vLLM caches no prefix that is shorter than one block.
MIN_MATCH_TOKENS = 16

_HASHES = attrgetter("hashes")


class Span(Struct, eq=False):
    """Consecutive blocks of one prompt, which became idle together."""

    hashes: list[int]
    # `start` and `ends` are token positions in the prompt. `ends` has one for each block.
    start: int
    ends: list[int]
    idle_since: float


class PrefixIndex:
    """A cache of block hashes that evicts as vLLM does.

    The blocks of running requests stay. Of the others, those that have been idle for longest go
    first, starting at their prompt's end, so whatever remains of a prompt is a prefix.
    """

    def __init__(self) -> None:
        self.capacity_tokens: float = DEFAULT_CAPACITY_TOKENS
        self.max_idle_tokens = math.inf
        # A prefix that several running requests share counts once.
        self.running_tokens = 0
        self.idle_tokens = 0
        self.has_evicted = False
        # Maps each cached block's hash to its idle span, or to None while a request uses the block.
        self._span_of: dict[int, Span | None] = {}
        self._idle: OrderedDict[Span, None] = OrderedDict()
        # How many prompts matched up to each block and no further, as after a system prompt.
        self._branches: dict[int, int] = {}
        # Each of these blocks ends a prefix that a finished request shared with a running one. The
        # prefix stays cached even if the running request is aborted before its first token.
        self._forks: set[int] = set()
        # Sorted by hashes, so that a binary search finds the running prompt with the longest match.
        self._running: list[Fingerprint] = []

    def __len__(self) -> int:
        return len(self._span_of)

    @property
    def tokens(self) -> int:
        return self.running_tokens + self.idle_tokens

    def match(self, prompt: Fingerprint) -> int:
        """Return how many of the prompt's leading blocks are cached."""
        known, hashes = self._span_of, prompt.hashes
        if not hashes or hashes[0] not in known:
            return 0
        return bisect_left(hashes, True, key=lambda block: block not in known)

    def running_match(self, prompt: Fingerprint) -> int:
        """Return how many of the prompt's leading blocks a running request uses."""
        if not (self._running and prompt.hashes and prompt.hashes[0] in self._span_of):
            return 0
        at = bisect_left(self._running, prompt.hashes, key=_HASHES)
        neighbours = self._running[max(0, at - 1) : at + 1]
        return max(common_blocks(prompt.hashes, other.hashes) for other in neighbours)

    def users(self, prompt: Fingerprint, blocks: int) -> int:
        """Count the running requests that begin with the prompt's first `blocks` blocks."""
        prefix = prompt.hashes[:blocks]
        # A hash has 64 bits, so this key sorts after every prompt that begins with the prefix.
        after = bisect_left(self._running, [*prefix, 1 << 64], key=_HASHES)
        return after - bisect_left(self._running, prefix, key=_HASHES)

    def branches(self, prompt: Fingerprint, blocks: int) -> int:
        """Count the earlier prompts that found exactly the prompt's first `blocks` blocks here."""
        return self._branches.get(prompt.hashes[blocks - 1], 0)

    def last_span(self, prompt: Fingerprint, blocks: int) -> Span | None:
        """Return the span in which the prompt's first `blocks` blocks end, if they are idle."""
        return self._span_of[prompt.hashes[blocks - 1]] if blocks else None

    def cached_tokens(self, prompt: Fingerprint, matched_blocks: int) -> int:
        """Count the matched tokens, and those of the previous turn's reply if it is cached here."""
        tokens = prompt.tokens_in(matched_blocks)
        if prompt.answered_hash in self._span_of:
            return max(tokens, prompt.reply_end)
        return tokens if tokens >= MIN_MATCH_TOKENS else 0

    def newest_victim(self, new_tokens: float, spared: Span | None) -> Span | None:
        """Of the spans that `new_tokens` would evict, return the one that was used last."""
        excess, victim = self.tokens + new_tokens - self.capacity_tokens, None
        for span in self._idle:
            if excess <= 0:
                break
            if span is not spared:
                excess, victim = excess - (span.ends[-1] - span.start), span
        return victim

    def acquire(self, prompt: Fingerprint) -> None:
        """Count the prompt as running, and so as cached."""
        hashes, first = prompt.hashes, self.running_match(prompt)
        self.running_tokens += prompt.tokens - prompt.tokens_in(first)
        if reply := self._span_of.get(prompt.answered_hash):
            self._evict(reply, math.inf)
        if hashes:
            if matched := self.match(prompt):
                self._branches[hashes[matched - 1]] = self.branches(prompt, matched) + 1
                self._take_from_spans(prompt, first, matched)
            self._span_of.update(dict.fromkeys(hashes[first:]))
            insort(self._running, prompt, key=_HASHES)
        self._make_room()

    def release(
        self, prompt: Fingerprint, now: float, computed_blocks: int, reply_tokens: int = 0
    ) -> None:
        """Count the prompt as ended. Its first `computed_blocks` blocks, and its reply, stay."""
        hashes = prompt.hashes
        if hashes:
            start = bisect_left(self._running, hashes, key=_HASHES)
            del self._running[self._running.index(prompt, start)]
        first = self.running_match(prompt)
        last = max(first, computed_blocks)
        if forks := self._forks and self._forks.intersection(hashes[first:]):
            self._forks -= forks
            last = max(last, 1 + max(map(hashes.index, forks)))
        if first:
            self._forks.add(hashes[first - 1])
        self.running_tokens -= prompt.tokens - prompt.tokens_in(first)
        self._forget(hashes[last:])
        # The gateway does not hash replies, so one block, named by the whole prompt's hash, stands
        # for the reply's KV.
        if reply_tokens and prompt.whole_hash and prompt.whole_hash not in self._span_of:
            self._rest(
                Span([prompt.whole_hash], prompt.tokens, [prompt.tokens + reply_tokens], now)
            )
        if first < last:
            self._rest(
                Span(hashes[first:last], prompt.tokens_in(first), prompt.ends[first:last], now)
            )
        self._make_room()

    def add(self, prompt: Fingerprint, blocks: int | None = None, now: float = 0.0) -> None:
        """Mark the prompt's first `blocks` blocks, or all of them, as cached and just used."""
        ends = prompt.ends[:blocks]
        prefix = Fingerprint(prompt.hashes[:blocks], ends, ends[-1] if ends else 0)
        self.acquire(prefix)
        self.release(prefix, now, len(ends))

    def expire(self, until: float) -> None:
        """Remove every block that became idle at or before the time `until`."""
        while self._idle and (oldest := next(iter(self._idle))).idle_since <= until:
            self._evict(oldest, math.inf)

    def _forget(self, blocks: list[int]) -> None:
        for block in blocks:
            del self._span_of[block]
            self._branches.pop(block, None)

    def _rest(self, span: Span) -> None:
        self._idle[span] = None
        self._span_of.update(dict.fromkeys(span.hashes, span))
        self.idle_tokens += span.ends[-1] - span.start

    def _take_from_spans(self, prompt: Fingerprint, first: int, last: int) -> None:
        """Remove the prompt's blocks `first` to `last` from idle spans, as they are in use."""
        while first < last:
            span = self._span_of[prompt.hashes[first]]
            assert span
            count = common_blocks(span.hashes, prompt.hashes[first:last])
            self.idle_tokens -= span.ends[count - 1] - span.start
            span.start = span.ends[count - 1]
            del span.hashes[:count], span.ends[:count]
            if not span.hashes:
                del self._idle[span]
            first += count

    def _make_room(self) -> None:
        room_tokens = min(self.capacity_tokens - self.running_tokens, self.max_idle_tokens)
        while self._idle and (self.idle_tokens > room_tokens or len(self._span_of) > MAX_BLOCKS):
            self._evict(next(iter(self._idle)), max(1, self.idle_tokens - room_tokens))
            self.has_evicted = True

    def _evict(self, span: Span, tokens: float) -> None:
        """Drop whole blocks from the span's end, until they add up to `tokens` or none is left."""
        end = span.ends[-1]
        kept = bisect_right(span.ends, end - tokens)
        self._forget(span.hashes[kept:])
        del span.hashes[kept:], span.ends[kept:]
        self.idle_tokens -= end - (span.ends[-1] if kept else span.start)
        if not kept:
            del self._idle[span]
