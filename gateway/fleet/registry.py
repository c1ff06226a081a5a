"""Knows which workers serve which model, and which other names a model has."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import NoReturn

from engines.errors import SetupError
from engines.lifecycle.phases import Phase, State
from engines.lifecycle.pool import WorkerPool
from engines.lifecycle.readiness import readiness
from engines.lifecycle.worker import Worker, WorkerListener
from engines.tasks import Changes, first_of
from engines.vllm.client import ModelCard
from gateway.errors import BadRequest, UnknownModel, unavailable
from gateway.fleet.names import ModelNames, Target
from gateway.fleet.namesakes import Namesakes

_SHOWN_NAME_LENGTH = 200


class Fleet(WorkerListener):
    """An index of the worker pool by model. It is rebuilt whenever a worker changes."""

    def __init__(self, workers: WorkerPool, names: ModelNames) -> None:
        self.workers = workers
        # The workers in the pool, except those that are being drained for removal.
        self.staying: list[Worker] = []
        # The workers that serve, or that would wake or start for a request. None has failed.
        self.available: list[Worker] = []
        # This becomes true once each worker launched at start-up has been ready or given up.
        self.has_launched = False
        # The aliases and presets in effect. During a reload, they change only when the new models
        # serve.
        self.names = names
        # If all the workers serve one model, a request may leave its name out.
        self.sole_model: str | None = None
        self.namesakes = Namesakes()
        self._staged_names = ModelNames()
        self._withdrawn: set[Worker] = set()
        self._serving: dict[str, tuple[Worker, ...]] = {}
        self._changes = Changes()
        # `await fleet.until(condition)` tests the condition again whenever a worker changes.
        self.until = self._changes.until
        workers.subscribe(self)

    @property
    def is_lost(self) -> bool:
        """Return whether kvgate has given up on every worker."""
        return bool(self.workers) and all(w.status.error for w in self.workers)

    def stage_names(self, names: ModelNames) -> None:
        """Note the aliases and presets of a reload, until `set_names` switches to all of them.

        A new model may still be starting. So until then, a name that exists already keeps its old
        model for as long as that model has a worker.
        """
        self._staged_names = names

    def set_names(self, names: ModelNames) -> None:
        self.names = ModelNames(names.targets, self.names.served)
        self._staged_names = ModelNames()

    def withdraw(self, worker: Worker) -> None:
        """Stop offering the worker to new requests, because it is about to be removed."""
        self._withdrawn.add(worker)
        self._rebuild()

    def resolve(self, asked: str | None, allowed: Collection[str] = ()) -> str:
        """Return the name under which the engines serve the model that a client asked for.

        If the client's key has a list of `allowed` models, any other model is reported as unknown.
        """
        self._require_a_model()
        name = asked or self.sole_model
        if not name:
            listing = self._listing(allowed)
            raise BadRequest(f"`model` is missing, and there are several. {listing}", "model")
        target = self.names.target_of_request(asked, name)
        if target.model not in self._serving or not self._permits(allowed, target):
            shown = json.dumps(name[:_SHOWN_NAME_LENGTH], ensure_ascii=False)
            cause = f"There is no model {shown}{' for this key' if allowed else ''}."
            raise UnknownModel(f"{cause} {self._listing(allowed)}", "model")
        return target.model

    def served_models(self) -> list[str]:
        self._require_a_model()
        return list(self._serving)

    def target(self, name: str) -> Target:
        return self.names.target(name)

    def reaches(self, allowed: Collection[str], model: str) -> bool:
        """Return whether a key with this list of models can use the model, under any name."""
        return not allowed or any(self.target(name).model == model for name in allowed)

    def candidates(self, model: str) -> tuple[Worker, ...]:
        """Return the model's workers. Raise Unavailable if none serves now or is expected to."""
        serving = self.serving(model)
        for worker in serving:
            if worker.may_queue_for:
                return serving
        raise unavailable(f"No worker of {model} is ready", serving)

    def serving(self, model: str) -> tuple[Worker, ...]:
        return self._serving.get(model, ())

    def cards(self, allowed: Collection[str] = ()) -> dict[str, ModelCard]:
        """Return the entries of /v1/models by name, for the models, aliases and presets."""
        names = dict.fromkeys([*self._serving, *(n for n in self.names.targets if "*" not in n)])
        targets = {name: self.target(name) for name in names}
        return {
            name: self.card(name)
            for name, target in targets.items()
            if target.model in self._serving and self._permits(allowed, target)
        }

    def card(self, name: str) -> ModelCard:
        """Describe the model that a name stands for, which must be served."""
        model, preset = self.target(name)
        workers = self._serving[model]
        source = next((w for w in workers if w.phase is Phase.READY), workers[0])
        card = source.models[model] | {"id": name, "weights": self.weights_of(name) or None}
        card |= readiness(workers, self.workers)
        if preset and preset.max_tokens:
            card["max_tokens"] = preset.max_tokens
        return card

    def context_tokens(self, model: str) -> int | None:
        """Return the longest context among the model's workers, if they all say theirs."""
        lengths = [context_of(worker, model) for worker in self.serving(model)]
        return None if None in lengths else max(filter(None, lengths), default=None)

    def weights_of(self, name: str) -> str:
        """Identify the weights that a name stands for, or return "" while they are unknown.

        That is a hash of the files for a launched model, and only their path for a plain vLLM.
        """
        model = self.target(name).model
        cards = [worker.models[model] for worker in self.serving(model)]
        field = "weights" if any("weights" in card for card in cards) else "root"
        found = min((card[field] for card in cards if isinstance(card.get(field), str)), default="")
        # An adapter's answers depend on the model under it too.
        parent = next((card.get("parent") for card in cards), None)
        if found and field == "root" and isinstance(parent, str) and parent != model:
            return f"{self.weights_of(parent) or parent}+{found}"
        return found

    async def until_settled(self, workers: Sequence[Worker]) -> None:
        """Wait until each launched worker is ready or given up, and each attached one is probed.

        A worker that starts on demand is not waited for.
        """
        # `has_launched` is updated whenever a worker changes. Update it here too, or a gateway with
        # no workers, as when DNS lists no engine yet, would never become healthy.
        self._rebuild()
        await self.until(lambda: all(map(_is_settled, workers)))

    async def until_started(self, workers: Sequence[Worker]) -> None:
        """Wait as `until_settled` does, but raise SetupError as soon as a worker is given up."""
        await first_of(self.until_one_is_given_up(workers), self.until_settled(workers))

    async def until_one_is_given_up(self, workers: Sequence[Worker]) -> NoReturn:
        """Raise SetupError with the cause as soon as kvgate gives up on one of these workers."""
        await self.until(lambda: any(worker.status.error for worker in workers))
        raise _first_error(workers)

    async def until_lost(self) -> SetupError:
        """Wait until kvgate has given up on every worker, and return the first one's error."""
        await self.until(lambda: self.is_lost)
        return _first_error(self.workers)

    def worker_changed(self, worker: Worker) -> None:
        self._rebuild()

    worker_added = worker_changed

    def worker_removed(self, worker: Worker) -> None:
        self._withdrawn.discard(worker)
        self._rebuild()

    def _require_a_model(self) -> None:
        if not self._serving:
            raise unavailable("No engine has answered yet", list(self.workers))

    def _rebuild(self) -> None:
        self.staying = staying = [w for w in self.workers if w not in self._withdrawn]
        self.available = [worker for worker in staying if worker.is_available]
        if all(_is_settled(worker) for worker in staying if worker.launch):
            self.has_launched = True
        self._serving = self.namesakes.workers_by_name(staying)
        targets = dict(self.names.targets)
        for name, target in self._staged_names.targets.items():
            if name not in targets or targets[name].model not in self._serving:
                targets[name] = target
        self.names = ModelNames(targets, frozenset(self._serving))
        main_names = {worker.main_model for worker in staying if worker.models}
        self.sole_model = main_names.pop() if len(main_names) == 1 else None
        self._changes.notify()

    def _permits(self, allowed: Collection[str], target: Target) -> bool:
        """A key for a model may use its presets. A key for a preset may not use the bare model."""
        return not allowed or any(
            self.target(name) in (target, Target(target.model)) for name in allowed
        )

    def _listing(self, allowed: Collection[str]) -> str:
        return f"Known models: {', '.join(self.cards(allowed))}."


def context_of(worker: Worker, model: str) -> int | None:
    """Return the context that a worker reports for a model. An adapter has its parent's."""
    card = worker.models.get(model, {})
    parent = worker.models.get(str(card.get("parent")), {})
    tokens = card.get("max_model_len") or parent.get("max_model_len")
    return tokens if isinstance(tokens, int) else None


def _is_settled(worker: Worker) -> bool:
    if worker.has_started or worker.starts_on_demand or worker.status.error:
        return True
    return not worker.launch and worker.state in (State.FAILED, State.STOPPED)


def _first_error(workers: Iterable[Worker]) -> SetupError:
    return next(worker.status.error for worker in workers if worker.status.error)
