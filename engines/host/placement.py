"""Decides how many workers each model gets, and which GPUs each worker runs on."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from engines.errors import SetupError

CPU_WORKERS = 2
# By default, the workers on one GPU split this fraction of its memory equally. A worker that has a
# GPU to itself keeps vLLM's default.
USUAL_SHARE = 0.9
# The workers on a GPU can't use all of its memory, since each also needs a CUDA context.
MAX_SHARES = 0.98


@dataclass(frozen=True)
class Demand:
    """The workers and GPUs that one model's settings ask for."""

    model: str
    gpus_per_worker: int = 1
    workers: int | None = None
    # The GPUs that the model is pinned to, as positions in the list of visible GPUs.
    gpus: tuple[int, ...] = ()
    # A worker's --gpu-memory-utilization. It is 0 with kvcached, a library that allocates the KV
    # cache only as it is used.
    share: float | None = None
    # Whether the model starts only when asked for. Such models take turns on a GPU, so they do not
    # divide its memory among them.
    on_demand: bool = False
    # Whether the model's workers give up their GPU memory when they are idle.
    may_rest: bool = False
    # A worker spans this many hosts, and has `gpus_per_worker` on each.
    nodes: int = 1

    @property
    def is_flexible(self) -> bool:
        """Whether the model lends its GPUs when it is idle, and borrows others when it is busy."""
        is_bound = self.gpus or self.nodes > 1
        return (self.on_demand or self.may_rest) and not is_bound and self.share != 0


@dataclass(frozen=True)
class Placement:
    """Where one worker runs."""

    gpus: tuple[str, ...]
    # How many workers split this worker's busiest GPU, or the CPU, including this worker.
    sharers: int
    # The fraction of each GPU's memory that the worker gets.
    share: float = 0.0
    # Whether the worker takes turns with others on a GPU, as they don't all fit while awake.
    swaps: bool = False
    # The sets of GPUs among which the worker chooses at each start. If empty, it always uses
    # `gpus`.
    choices: tuple[tuple[str, ...], ...] = ()
    # This many more replicas may join the worker, on GPUs that other models leave idle.
    spares: int = 0


def place(
    demands: Sequence[Demand], visible: Sequence[str], kind_of: Callable[[str], object] = bool
) -> list[list[Placement]]:
    """Place each model's workers. Workers share a GPU only when there are too few GPUs.

    `kind_of` gives a GPU's type, such as H100. A worker that may change GPUs stays on one type,
    since another type may be too small for it.
    """
    if not visible:
        return _place_on_cpu(demands)
    pins = [_pinned_gpus(demand, visible) for demand in demands]
    unpinned = [demand for demand in demands if not demand.gpus]
    pool = [gpu for gpu in visible if not any(gpu in pinned for pinned in pins)]
    if len(pool) < max((demand.gpus_per_worker for demand in unpinned), default=1):
        pool = list(visible)
    counts, rotation = iter(_worker_counts(unpinned, len(pool))), itertools.cycle(pool)
    groups: list[list[tuple[str, ...]]] = []
    for demand, pinned in zip(demands, pins, strict=True):
        width = demand.gpus_per_worker
        if width > len(pinned or pool):
            raise SetupError(
                f"A worker of {demand.model} needs {width} GPUs but has {len(pinned or pool)}.",
                "Lower its tensor, pipeline or data parallel size, or ask for more GPUs.",
            )
        count = (demand.workers or len(pinned) // width) if pinned else next(counts)
        source = itertools.cycle(pinned) if pinned else rotation
        groups.append([tuple(itertools.islice(source, width)) for _ in range(count)])
    placed = _with_swaps(demands, _with_shares(demands, groups))
    placed = _with_choices(demands, placed, {gpu: kind_of(gpu) for gpu in pool})
    for demand, own in zip(demands, placed, strict=True):
        if demand.nodes > 1 and (own[0].sharers > 1 or own[0].swaps):
            raise SetupError(
                f"{demand.model} spans hosts, so it can't share its GPUs with another model.",
                "Give each model `gpus` of its own.",
            )
    return placed


def _worker_counts(demands: Sequence[Demand], gpus: int) -> list[int]:
    """Return the number of workers for each model.

    A model gets the number that it asks for. The other models start with one worker, and spare
    GPUs go to whichever of them has the fewest GPUs.
    """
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
    def placement_of(demand: Demand, gpus: tuple[str, ...]) -> Placement:
        counts = ([sum(gpu in group for group in model) for model in groups] for gpu in gpus)
        sharers = max(_sharers(demands, count) for count in counts)
        share = USUAL_SHARE / sharers if demand.share is None else demand.share
        return Placement(gpus, sharers, share)

    models = zip(demands, groups, strict=True)
    return [[placement_of(demand, gpus) for gpus in model] for demand, model in models]


def _with_swaps(demands: Sequence[Demand], placed: list[list[Placement]]) -> list[list[Placement]]:
    models = list(zip(demands, placed, strict=True))
    residents = [one for demand, own in models if not demand.on_demand for one in own]
    # The GPUs on which an always-on worker must be able to sleep: those where the always-on workers
    # do not fit together, or do not leave room for one of the on-demand models.
    crowded = _overfull_gpus(residents)
    for demand, own in models:
        if _overfull_gpus(own):
            raise SetupError(
                f"The workers of {demand.model} share a GPU, and ask for more than all of it.",
                "Lower --gpu-memory-utilization or --workers.",
            )
        crowded |= _overfull_gpus(residents + own) if demand.on_demand else set()
    overfull = {False: crowded, True: _overfull_gpus([one for own in placed for one in own])}
    return [
        [replace(one, swaps=not overfull[demand.on_demand].isdisjoint(one.gpus)) for one in own]
        for demand, own in models
    ]


def _with_choices(
    demands: Sequence[Demand], placed: list[list[Placement]], kinds: dict[str, object]
) -> list[list[Placement]]:
    """Let the models that free their GPUs when idle start their workers on each other's GPUs."""
    models = list(zip(demands, placed, strict=True))
    firm = [one for demand, own in models if not demand.is_flexible for one in own]

    def choices_of(one: Placement) -> tuple[tuple[str, ...], ...]:
        alike = [gpu for gpu, kind in kinds.items() if kind == kinds[one.gpus[0]]]
        groups = zip(*[iter(alike)] * len(one.gpus), strict=False)
        crowded = _overfull_gpus([*firm, replace(one, gpus=tuple(alike))])
        return tuple(dict.fromkeys([one.gpus, *filter(crowded.isdisjoint, groups)]))

    def flexible(demand: Demand, own: list[Placement]) -> list[Placement]:
        first, *others = (replace(one, swaps=True, choices=choices_of(one)) for one in own)
        spares = 0 if demand.workers else max(0, len(first.choices) - len(own))
        return [replace(first, spares=spares), *others]

    if len(kinds) < 2 or sum(demand.is_flexible for demand in demands) < 2:
        return placed
    return [flexible(demand, own) if demand.is_flexible else own for demand, own in models]


def _sharers(demands: Sequence[Demand], counts: Sequence[int]) -> int:
    """Count the workers that may be awake on one device, given each model's workers on it.

    On-demand models take turns, so only the one with the most workers there counts.
    """
    models = list(zip(demands, counts, strict=True))
    always = sum(count for demand, count in models if not demand.on_demand)
    return always + max((count for demand, count in models if demand.on_demand), default=0)


def _overfull_gpus(placements: Sequence[Placement]) -> set[str]:
    return {
        gpu
        for gpu in {gpu for placement in placements for gpu in placement.gpus}
        if not fit_together([placement.share for placement in placements if gpu in placement.gpus])
    }


def fit_together(shares: Sequence[float]) -> bool:
    return len(shares) < 2 or round(sum(shares), 6) <= MAX_SHARES


def _pinned_gpus(demand: Demand, visible: Sequence[str]) -> list[str]:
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
    return [[Placement((), _sharers(demands, counts))] * count for count in counts]
