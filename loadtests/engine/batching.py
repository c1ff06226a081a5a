"""Simulates how vLLM spends its time: continuous batching, chunked prefill and a prefix cache.

This module has no clock. `step` says how long a step takes, and the caller lets that time pass.
"""

from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

TOKEN_BYTES = 4


@dataclass(frozen=True)
class Card:
    """A GPU's capacities, and its costs in seconds. The defaults are an 8B model's on an H100."""

    kv_tokens: int = 396_864
    block_tokens: int = 16
    batch_tokens: int = 8192
    max_sequences: int = 1024
    step: float = 0.0068
    per_prefill_token: float = 25e-6
    per_attention_pair: float = 1e-9
    per_context_token: float = 6e-8

    def slowed(self, factor: float) -> "Card":
        costs = ("step", "per_prefill_token", "per_attention_pair", "per_context_token")
        slower: dict[str, Any] = {name: getattr(self, name) * factor for name in costs}
        return replace(self, **slower)

    def prefill_seconds(self, done: int, more: int) -> float:
        return more * (self.per_prefill_token + (done + more / 2) * self.per_attention_pair)


@dataclass(eq=False)
class Sequence:
    prompt_tokens: int
    max_tokens: int
    blocks: list[int] = field(default_factory=list)
    offered: int = 0  # the number of prompt tokens that the KV connector reports as cached
    loaded: int = 0  # the number of prompt tokens loaded from the connector, as the GPU lacked them
    cached: int = 0
    prefilled: int = 0
    generated: int = 0
    aborted: bool = False
    # The number of KV blocks that no other sequence can share: those of the output, and the
    # prompt's last block if it is not full.
    own_blocks: int = 0

    @classmethod
    def of(cls, prompt: bytes, scope: str, max_tokens: int, card: Card) -> "Sequence":
        size, link = card.block_tokens * TOKEN_BYTES, xxhash.xxh64_intdigest(scope.encode())
        blocks = [
            link := xxhash.xxh64_intdigest(prompt[end - size : end], link)
            for end in range(size, len(prompt) + 1, size)
        ]
        return cls(max(1, len(prompt) // TOKEN_BYTES), max_tokens, blocks)

    @property
    def finished(self) -> bool:
        return self.generated >= self.max_tokens


class Batcher:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.paused = False  # A paused batcher admits no new sequence.
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.prompt_tokens = self.cached_tokens = self.loaded_tokens = self.generated_tokens = 0
        self._capacity = card.kv_tokens // card.block_tokens
        self._in_use: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._reserved = 0  # the number of unshareable KV blocks that running sequences hold

    @property
    def kv_usage(self) -> float:
        return (len(self._in_use) + self._reserved) / self._capacity

    def step(self) -> float:
        """Admit and prefill what fits in one batch, and return the seconds that the step takes.

        The caller waits that long, and then calls `emit` to get the step's output tokens.
        """
        card, budget = self.card, self.card.batch_tokens
        seconds, index = card.step, 0
        while index < len(self.running) or (budget and self._admit()):
            sequence, index = self.running[index], index + 1
            if sequence.prefilled == sequence.prompt_tokens:
                seconds += (sequence.prompt_tokens + sequence.generated) * card.per_context_token
                continue
            chunk = min(budget, sequence.prompt_tokens - sequence.prefilled)
            seconds += card.prefill_seconds(sequence.prefilled, chunk)
            sequence.prefilled += chunk
            budget -= chunk
        return seconds

    @property
    def quiet_steps(self) -> int:
        """The steps until any sequence may emit its first or last token, if no request arrives."""
        return min(
            (s.max_tokens - s.generated if s.generated else 1 for s in self.running), default=1
        )

    def emit(self, steps: int = 1) -> list[Sequence]:
        """Give each prefilled sequence one token for each step, and return those sequences."""
        decoding = [s for s in self.running if s.prefilled == s.prompt_tokens]
        for sequence in decoding:
            if not sequence.generated:
                self.prompt_tokens += sequence.prompt_tokens
                self.cached_tokens += sequence.cached - sequence.loaded
                self.loaded_tokens += sequence.loaded
            sequence.generated += steps
            if sequence.finished:
                self.remove(sequence)
        self.generated_tokens += len(decoding) * steps
        return decoding

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self.running.remove(sequence)
            self._reserved -= sequence.own_blocks
            computed = sequence.prefilled // self.card.block_tokens
            for depth, block in reversed(list(enumerate(sequence.blocks))):
                self._in_use[block] -= 1
                if not self._in_use[block]:
                    del self._in_use[block]
                    if depth < computed:
                        self._idle[block] = None

    def cached_prefix_tokens(self, sequence: Sequence) -> int:
        present = [block in self._in_use or block in self._idle for block in sequence.blocks]
        return [*present, False].index(False) * self.card.block_tokens

    def reset_cache(self) -> None:
        self._idle.clear()

    def _admit(self) -> bool:
        if self.paused or not self.waiting or len(self.running) >= self.card.max_sequences:
            return False
        sequence = self.waiting[0]
        total = -(-(sequence.prompt_tokens + sequence.max_tokens) // self.card.block_tokens)
        sequence.own_blocks = total - len(sequence.blocks)
        needed = sequence.own_blocks + sum(b not in self._in_use for b in sequence.blocks)
        if self.running and len(self._in_use) + self._reserved + needed > self._capacity:
            return False
        hit_tokens = self.cached_prefix_tokens(sequence)
        usable = min(max(hit_tokens, sequence.offered), sequence.prompt_tokens - 1)
        sequence.cached = sequence.prefilled = usable
        sequence.loaded = max(0, usable - hit_tokens)
        for block in sequence.blocks:
            self._idle.pop(block, None)
        self._in_use.update(sequence.blocks)
        self._reserved += sequence.own_blocks
        while self._idle and len(self._idle) + len(self._in_use) + self._reserved > self._capacity:
            self._idle.popitem(last=False)
        self.running.append(self.waiting.popleft())
        return True
