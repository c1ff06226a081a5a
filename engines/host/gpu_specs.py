"""The GPUs that sizing knows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engines.errors import SetupError
from engines.host.resources import GIB, describe_gpu


@dataclass(frozen=True)
class Card:
    name: str
    gibibytes: float  # as CUDA sees it, which is less than the name on the box
    teraflops: float | None  # dense, in 16 bits
    has_fp8: bool = True  # as far as is known

    @property
    def memory_bytes(self) -> int:
        return int(self.gibibytes * GIB)


CARDS = {
    card.name: card
    for card in (
        Card("a5000", 23.5, 111, has_fp8=False),
        Card("rtx_5000_ada", 31.5, 260),
        Card("a40", 44.4, 150, has_fp8=False),
        Card("l40s", 44.4, 362),
        Card("a100", 79.2, 312, has_fp8=False),
        Card("h100", 79.2, 989),
        Card("rtx_pro_6000_blackwell", 95.0, 500),
        Card("h200", 139.8, 989),
        Card("b200", 178.4, 2250),
    )
}
_RESERVED_GIB = 0.5  # of what NVML reports


def parse(text: str) -> tuple[Card, int]:
    """As Slurm's --gpus has it, `l40s:2`; or by size, `24g:2`."""
    name, _, count = text.strip().lower().replace("-", "_").removeprefix("gpu:").partition(":")
    size = re.fullmatch(r"([1-9]\d{0,3})gi?b?", name)
    card = Card(name, int(size[1]) * 0.95, None, has_fp8=False) if size else CARDS.get(name)
    if not card or not re.fullmatch(r"([1-9]\d{0,2})?", count):
        raise SetupError(
            f"--gpus {text} is not understood.",
            f"Write NAME:COUNT, with a size such as 24g, or one of {', '.join(CARDS)}.",
        )
    return card, int(count or 1)


def smallest_of(gpus: Sequence[str]) -> Card | None:
    """None if there are none, or NVML can't describe them."""
    cards = [_local(*found) for found in map(describe_gpu, gpus) if found]
    return min(cards, key=lambda card: card.gibibytes, default=None)


def _local(name: str, total_bytes: int) -> Card:
    words = re.split(r"[^a-z0-9]+", name.lower())
    known = (card for card in CARDS.values() if set(card.name.split("_")) <= set(words))
    card = next(known, Card(name, 0, None, has_fp8=False))
    return replace(card, gibibytes=total_bytes / GIB - _RESERVED_GIB)
