"""The memory and speed of the GPU models that `kvgate plan` and `kvgate doctor` know."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from engines.errors import SetupError
from engines.host.nvml import describe_gpu
from engines.host.resources import GIB


@dataclass(frozen=True)
class Card:
    """One model of GPU."""

    name: str
    # The memory that CUDA can use, which is less than the advertised size.
    gibibytes: float
    # The peak speed on dense 16-bit matrices, or None if it is unknown.
    teraflops: float | None
    has_fp8: bool = True
    # The major compute capability, which decides vLLM's kernels. Older cards are given Hopper's 9,
    # since the estimates differ only for newer ones.
    capability: int = 9

    @property
    def memory_bytes(self) -> int:
        return int(self.gibibytes * GIB)

    @property
    def batch_tokens(self) -> int:
        """vLLM's default for --max-num-batched-tokens on this card."""
        if self.gibibytes >= 160:
            return 16384
        return 8192 if self._is_large else 2048

    @property
    def batch_requests(self) -> int:
        """vLLM's default for --max-num-seqs on this card."""
        return 1024 if self._is_large else 256

    @property
    def _is_large(self) -> bool:
        return self.gibibytes >= 70 and self.name != "a100"


CARDS = {
    card.name: card
    for card in (
        Card("l4", 22.0, 121),
        Card("a5000", 23.5, 111, has_fp8=False),
        Card("rtx4090", 23.5, 165),
        Card("rtx5090", 31.4, 210, capability=12),
        Card("rtx_5000_ada", 31.5, 260),
        Card("a100-40g", 39.4, 312, has_fp8=False),
        Card("a40", 44.4, 150, has_fp8=False),
        Card("l40s", 44.4, 362),
        Card("a100", 79.2, 312, has_fp8=False),
        Card("h100", 79.2, 989),
        Card("rtx_pro_6000_blackwell", 95.0, 500, capability=12),
        Card("h200", 139.8, 989),
        Card("b200", 178.4, 2250, capability=10),
    )
}
# CUDA can use about this much less memory than NVML reports.
_RESERVED_GIB = 0.5


def parse(text: str) -> tuple[Card, int]:
    """Parse a GPU model and count, written as for Slurm (`l40s:2`) or by size (`24g:2`)."""
    name, _, count = text.strip().lower().removeprefix("gpu:").partition(":")
    size = re.fullmatch(r"([1-9]\d{0,3})gi?b?", name)
    card = Card(name, int(size[1]) * 0.95, None, has_fp8=False) if size else None
    by_spelling = {re.sub("[-_]", "", known.name): known for known in CARDS.values()}
    card = by_spelling.get(re.sub("[-_]", "", name).removesuffix("b"), card)
    if not card or not re.fullmatch(r"([1-9]\d{0,2})?", count):
        raise SetupError(
            f"--gpus {text} is not understood.",
            f"Write NAME:COUNT, with a size such as 24g, or one of {', '.join(CARDS)}.",
        )
    return card, int(count or 1)


def smallest_of(gpus: Sequence[str]) -> Card | None:
    """Return the GPU with the least memory, or None if NVML can describe none of the GPUs."""
    cards = [_local(*found) for found in map(describe_gpu, gpus) if found]
    return min(cards, key=lambda card: card.gibibytes, default=None)


def _local(name: str, total_bytes: int) -> Card:
    words = re.split(r"[^a-z0-9]+", name.lower())
    # Also join neighbouring words, so that NVML's "RTX 4090" matches the name "rtx4090".
    words += map("".join, pairwise(words.copy()))
    known = (card for card in CARDS.values() if set(card.name.split("_")) <= set(words))
    card = next(known, Card(name, 0, None, has_fp8=False))
    return replace(card, gibibytes=total_bytes / GIB - _RESERVED_GIB)
