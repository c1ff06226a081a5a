"""Loads from disk or S3 for models with sliding-window or recurrent layers.

To resume at some token, a sliding-window layer needs only its last few chunks, and a recurrent
layer only its state there. Either is called a "window" here. vLLM stores windows at some chunk
boundaries, and not at the others.
"""

import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from .link import Link
from .lookup import Lookup, Price
from .policy import CHECK_SECONDS, OVERRUN, Policy

# The search for a boundary at which the prompt can resume goes back this many chunks.
MAX_BOUNDARIES = 32


@dataclass(frozen=True)
class Group:
    """The keys of a prompt's chunks for one of vLLM's KV cache groups."""

    keys: Sequence[Hashable]
    chunk_tokens: int
    # How many of its latest chunks the group needs, or None if it needs them all.
    window_chunks: int | None

    def window(self, start_token: int, end_token: int) -> Sequence[Hashable]:
        keys = self.keys[start_token // self.chunk_tokens : end_token // self.chunk_tokens]
        return keys[-(self.window_chunks or 0) :]


@dataclass(frozen=True)
class Prompt:
    groups: Sequence[Group]
    gpu_tokens: int
    # The most tokens that vLLM would take from its caches.
    max_tokens: int

    def lookup(self, object_bytes: int, price: Price) -> Lookup:
        """Describe the chunks of the full-attention groups, in the order of their last tokens."""
        ends = [
            (end, key)
            for group in self.full_groups
            for end, key in zip(
                range(group.chunk_tokens, self.max_tokens + 1, group.chunk_tokens),
                group.keys,
                strict=False,
            )
        ]
        ends.sort(key=lambda pair: pair[0])
        on_gpu = sum(end <= self.gpu_tokens for end, _ in ends)
        object_tokens = 1 / sum(1 / group.chunk_tokens for group in self.full_groups or self.groups)
        return Lookup([key for _, key in ends], on_gpu, object_bytes, object_tokens, price)

    def windows(self, tokens: int) -> dict[int, list[Hashable]]:
        """Map each chunk boundary, going back from `tokens`, to the keys needed to resume there.

        These are only the keys of the sliding-window and recurrent layers.
        """
        partial = [group for group in self.groups if group.window_chunks]
        step = max(group.chunk_tokens for group in self.groups)
        ends = range(min(tokens, self.max_tokens) // step * step, self.gpu_tokens, -step)
        return {
            end: [key for group in partial for key in group.window(self.gpu_tokens, end)]
            for end in ends[: MAX_BOUNDARIES if partial else 0]
        }

    @property
    def full_groups(self) -> list[Group]:
        return [group for group in self.groups if not group.window_chunks]


class WindowPolicy(Policy):
    async def prepare_prompt(self, prompt: Prompt, lookup: Lookup) -> None:
        """Load the full-attention layers' chunks if that pays, and then the other layers' state."""
        await self.prepare(lookup)
        objects = lookup.on_gpu + self._count_in_ram(lookup.keys[lookup.on_gpu :])
        tokens = round(objects * lookup.object_tokens) if lookup.keys else prompt.max_tokens
        # If the sliding-window or recurrent state is missing, vLLM recomputes the whole prefix that
        # RAM holds. So loading that state may take as long as recomputing the prefix would.
        at_stake = replace(lookup, object_tokens=tokens - prompt.gpu_tokens).budget_seconds(1)
        windows = list(prompt.windows(tokens).values())
        for tier in self._shared.values():
            if windows and not self._is_in_ram(windows[0]) and not tier.link.is_stalled:
                loading = tier.link.spawn(self._load_latest(tier.link, windows, lookup))
                seconds = CHECK_SECONDS if lookup.check else OVERRUN * at_stake
                await asyncio.wait([loading], timeout=seconds)
                loading.cancel()

    async def _load_latest(self, link: Link, windows: list[list[Hashable]], lookup: Lookup) -> None:
        for keys in windows:
            if self._is_in_ram(keys):
                return
            missing = [key for key in keys if not self._ram.holds(key)]
            if await link.has(missing[0]):
                await link.load(missing, lookup.object_bytes)
                if self._is_in_ram(keys):
                    return

    def _is_in_ram(self, keys: Sequence[Hashable]) -> bool:
        return all(map(self._ram.holds, keys))
