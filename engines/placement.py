"""Which workers run, and on which GPUs."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from engines.errors import SetupError

CPU_WORKERS = 2


@dataclass(frozen=True)
class Demand:
    """What one model asks for."""

    model: str
    gpus_per_worker: int = 1
    workers: int | None = None
    gpus: tuple[int, ...] = ()  # positions in the visible list


@dataclass(frozen=True)
class Seat:
    """Where one worker runs."""

    gpus: tuple[str, ...]
    sharers: int  # workers on its busiest GPU (or on the CPU), itself included


def place(demands: Sequence[Demand], visible: Sequence[str]) -> list[list[Seat]]:
    """Seat each model's workers. GPUs are shared only when there are too few to go round."""
    if not visible:
        return _place_on_cpu(demands)
    claimed = {gpu for demand in demands for gpu in _chosen(demand, visible)}
    unclaimed = [gpu for gpu in visible if gpu not in claimed]
    roaming = [demand for demand in demands if not demand.gpus]
    widest = max((demand.gpus_per_worker for demand in roaming), default=1)
    commons = unclaimed if len(unclaimed) >= widest else list(visible)
    spare = len(commons) - sum((d.workers or 0) * d.gpus_per_worker for d in roaming)
    fair_share = spare // max(1, sum(demand.workers is None for demand in roaming))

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
        count = demand.workers or max(1, (len(own) or fair_share) // width)
        groups.append([tuple(itertools.islice(source, width)) for _ in range(count)])

    users = Counter(gpu for model in groups for gpus in model for gpu in gpus)
    return [[Seat(gpus, max(users[gpu] for gpu in gpus)) for gpus in model] for model in groups]


def _chosen(demand: Demand, visible: Sequence[str]) -> list[str]:
    for position in demand.gpus:
        if position >= len(visible):
            raise SetupError(
                f"gpus: {demand.model} asks for GPU {position}, but {len(visible)} are visible.",
                "Count from 0 within CUDA_VISIBLE_DEVICES.",
            )
    return [visible[position] for position in dict.fromkeys(demand.gpus)]


def _place_on_cpu(demands: Sequence[Demand]) -> list[list[Seat]]:
    for demand in demands:
        if demand.gpus or demand.gpus_per_worker > 1:
            raise SetupError(
                f"{demand.model} is set to run on GPUs, but none is visible.",
                "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or drop the GPU and parallel sizes.",
            )
    counts = [demand.workers or max(1, CPU_WORKERS // len(demands)) for demand in demands]
    return [[Seat((), sum(counts))] * count for count in counts]
