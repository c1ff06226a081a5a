"""When workers serve different weights under one model name, decides which get its requests."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from engines.lifecycle.phases import RUNNING
from engines.lifecycle.worker import Worker
from engines.vllm.client import ModelCard


class Namesakes:
    """The weights that had a name first keep it, for as long as any worker runs them."""

    def __init__(self) -> None:
        # For each model name, the workers that get no request for it because their weights differ.
        self._left_out: dict[str, list[Worker]] = {}
        # For each model name, the /v1/models entry of the weights that it stands for.
        self._holders: dict[str, ModelCard] = {}

    @property
    def problems(self) -> Iterator[str]:
        for name, workers in self._left_out.items():
            for worker in workers:
                if worker.phase in RUNNING and not worker.is_outdated and name in worker.models:
                    yield (
                        f"{worker.name} gets no request for {name}, because it has "
                        f"{_describe(worker.models[name])}, and that name stands for "
                        f"{_describe(self._holders[name])}. Give it another name"
                        + ", or list it in static_models if they match" * worker.is_attached
                        + "."
                    )

    def workers_by_name(self, workers: Iterable[Worker]) -> dict[str, tuple[Worker, ...]]:
        claims: defaultdict[str, list[Worker]] = defaultdict(list)
        for worker in workers:
            for name in worker.models:
                claims[name].append(worker)
        holders_before, self._holders, self._left_out = self._holders, {}, {}
        serving: dict[str, tuple[Worker, ...]] = {}
        # Base models come first: if a worker's base model is left out, so are its adapters.
        for name in sorted(claims, key=lambda name: _is_only_an_adapter(name, claims[name])):
            if claimants := [w for w in claims[name] if not self._has_lost_base(w, name)]:
                serving[name] = self._settle(name, claimants, holders_before)
        return {name: serving[name] for name in claims if name in serving}

    def _has_lost_base(self, worker: Worker, name: str) -> bool:
        return worker in self._left_out.get(str(worker.models[name].get("parent")), ())

    def _settle(
        self, name: str, claimants: Sequence[Worker], holders_before: Mapping[str, ModelCard]
    ) -> tuple[Worker, ...]:
        def weakness(worker: Worker) -> tuple[bool, ...]:
            return (
                bool(worker.models[name].get("parent")),
                worker.is_outdated,
                worker.phase not in RUNNING,
                name in holders_before and not _has_model(worker, holders_before[name]),
            )

        holder = self._holders[name] = min(claimants, key=weakness).models[name]
        self._left_out[name] = left_out = [w for w in claimants if not _has_model(w, holder)]
        return tuple(worker for worker in claimants if worker not in left_out)


def _is_only_an_adapter(name: str, workers: Iterable[Worker]) -> bool:
    return all(worker.models[name].get("parent") for worker in workers)


def _has_model(worker: Worker, other: ModelCard) -> bool:
    """Return whether the worker has these weights, by digest or else path. If unknown, say yes."""
    own = worker.models[other["id"]]
    if (own.get("parent") or None) != (other.get("parent") or None):
        return False
    field = "weights" if "weights" in own and "weights" in other else "root"
    is_known = own.get(field) and other.get(field)
    return worker.is_vouched_for or not is_known or bool(own[field] == other[field])


def _describe(card: ModelCard) -> str:
    what = f"an adapter of {card['parent']}" if card.get("parent") else "the weights"
    digest = f" ({card['weights']})" if card.get("weights") else ""
    return f"{what} at {card.get('root')}{digest}"
