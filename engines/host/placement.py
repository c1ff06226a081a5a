"""Which workers run, and on which GPUs."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engines.errors import SetupError

CPU_WORKERS = 2
USUAL_SHARE = 0.9  # of a GPU's memory; a worker that has one to itself is left vLLM's default
MAX_SHARES = 0.98  # each process also needs a CUDA context


@dataclass(frozen=True)
class Demand:
    """What one model asks for."""

    model: str
    gpus_per_worker: int = 1
    workers: int | None = None
    gpus: tuple[int, ...] = ()  # positions in the visible list
    share: float | None = None  # 0 for an elastic cache


@dataclass(frozen=True)
class Placement:
    """Where one worker runs."""

    gpus: tuple[str, ...]
    sharers: int  # workers on its busiest GPU (or on the CPU), itself included
    share: float = 0.0
    swaps: bool = False  # whether it and its neighbours can't all be awake


def place(demands: Sequence[Demand], visible: Sequence[str]) -> list[list[Placement]]:
    """Seat each model's workers. GPUs are shared only when there are too few to go round."""
    if not visible:
        return _place_on_cpu(demands)
    claimed = {gpu for demand in demands for gpu in _chosen(demand, visible)}
    unclaimed = [gpu for gpu in visible if gpu not in claimed]
    roaming = [demand for demand in demands if not demand.gpus]
    widest = max((demand.gpus_per_worker for demand in roaming), default=1)
    commons = unclaimed if len(unclaimed) >= widest else list(visible)
    counts = iter(_divide(roaming, len(commons)))

    rotation = itertools.cycle(commons)
    groups: list[list[tuple[str, ...]]] = []
    for demand in demands:
        own, width = _chosen(demand, visible), demand.gpus_per_worker
        if width > len(own or commons):
            raise SetupError(
                f"A worker of {demand.model} needs {width} GPUs but has {len(own or commons)}.",
                "Lower --tensor-parallel-size or --pipeline-parallel-size, or ask for more GPUs.",
            )
        source = itertools.cycle(own) if own else rotation
        count = (demand.workers or len(own) // width) if own else next(counts)
        groups.append([tuple(itertools.islice(source, width)) for _ in range(count)])

    return _with_shares(demands, groups)


def _divide(demands: Sequence[Demand], gpus: int) -> list[int]:
    """How many workers each gets: what it asks for or one, and then the poorest another."""
    counts = [demand.workers or 1 for demand in demands]
    while True:
        held = [count * d.gpus_per_worker for count, d in zip(counts, demands, strict=True)]
        spare = gpus - sum(held)
        growing = [n for n, d in enumerate(demands) if not d.workers and d.gpus_per_worker <= spare]
        if not growing:
            return counts
        counts[min(growing, key=held.__getitem__)] += 1


def _with_shares(
    demands: Sequence[Demand], groups: Sequence[Sequence[tuple[str, ...]]]
) -> list[list[Placement]]:
    users = Counter(gpu for model in groups for gpus in model for gpu in gpus)

    def seat(demand: Demand, gpus: tuple[str, ...]) -> Placement:
        sharers = max(users[gpu] for gpu in gpus)
        return Placement(
            gpus, sharers, USUAL_SHARE / sharers if demand.share is None else demand.share
        )

    seating = [[seat(d, gpus) for gpus in model] for d, model in zip(demands, groups, strict=True)]
    for demand, seats in zip(demands, seating, strict=True):
        if _overfull(seats):
            raise SetupError(
                f"The workers of {demand.model} share a GPU, and ask for more than all of it.",
                "Lower --gpu-memory-utilization or --workers.",
            )
    overfull = _overfull([seat for seats in seating for seat in seats])
    return [[replace(s, swaps=bool(overfull & set(s.gpus))) for s in seats] for seats in seating]


def _overfull(seats: Sequence[Placement]) -> set[str]:
    return {
        gpu
        for gpu in {gpu for seat in seats for gpu in seat.gpus}
        if not fit_together([seat.share for seat in seats if gpu in seat.gpus])
    }


def fit_together(shares: Sequence[float]) -> bool:
    return len(shares) < 2 or round(sum(shares), 6) <= MAX_SHARES


def _chosen(demand: Demand, visible: Sequence[str]) -> list[str]:
    for position in demand.gpus:
        if position >= len(visible):
            raise SetupError(
                f"gpus: {demand.model} asks for GPU {position}, but {len(visible)} are visible.",
                "Count from 0 within CUDA_VISIBLE_DEVICES.",
            )
    return [visible[position] for position in dict.fromkeys(demand.gpus)]


def _place_on_cpu(demands: Sequence[Demand]) -> list[list[Placement]]:
    for demand in demands:
        if demand.gpus or demand.gpus_per_worker > 1:
            raise SetupError(
                f"{demand.model} is set to run on GPUs, but none is visible.",
                "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or drop the GPU and parallel sizes.",
            )
    counts = [demand.workers or max(1, CPU_WORKERS // len(demands)) for demand in demands]
    return [[Placement((), sum(counts))] * count for count in counts]
