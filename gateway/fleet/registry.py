"""The workers as a whole: which models they serve, and who can take a request now."""

import asyncio
import json
from collections.abc import Callable, Collection, Mapping, Sequence

from engines.errors import SetupError
from engines.vllm.client import ModelCard
from engines.workers.worker import State, Worker
from gateway.errors import BadRequest, UnknownModel, unavailable

_SHOWN_NAME_LENGTH = 200


class Fleet:
    def __init__(self, aliases: Mapping[str, str]) -> None:
        self.workers: list[Worker] = []
        self.available: list[Worker] = []  # ready, or able to be so for a request that waits
        self.launched = False  # whether the workers that were launched first have all been ready
        self.aliases = aliases
        self.coming_aliases: Mapping[str, str] = {}  # each holds once its old model has gone
        self.sole_model: str | None = None
        self._leaving: set[Worker] = set()
        self._serving: dict[str, tuple[Worker, ...]] = {}
        self._changed = asyncio.Event()

    @property
    def is_lost(self) -> bool:
        return bool(self.workers) and all(worker.gave_up for worker in self.workers)

    def add(self, workers: Sequence[Worker]) -> None:
        self.workers += workers
        for worker in workers:
            worker.subscribe(self._review)
        self._review()

    def withdraw(self, worker: Worker) -> None:
        """New requests no longer see it."""
        self._leaving.add(worker)
        self._review()

    def remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self._leaving.discard(worker)
        self._review()

    def resolve(self, asked: str | None, allowed: Collection[str] = ()) -> str:
        """The name under which engines serve what the client asked for. With `allowed`, any other
        model is as good as unknown."""
        if not self._serving:
            raise unavailable("No engine has answered yet", self.workers)
        if not (name := asked or self.sole_model):
            listing = self._listing(allowed)
            raise BadRequest(f"`model` is missing, and there are several. {listing}", "model")
        model = self.aliases.get(name, name) if asked else name
        if model not in self._serving or not self.permits(allowed, model):
            shown = json.dumps(name[:_SHOWN_NAME_LENGTH], ensure_ascii=False)
            cause = f"There is no model {shown}{' for this key' if allowed else ''}."
            raise UnknownModel(f"{cause} {self._listing(allowed)}", "model")
        return model

    def permits(self, allowed: Collection[str], model: str) -> bool:
        return not allowed or any(self.aliases.get(name, name) == model for name in allowed)

    def candidates(self, model: str) -> tuple[Worker, ...]:
        """Its workers, if one of them is worth waiting for."""
        for worker in (serving := self.serving(model)):
            if worker.may_queue_for:
                return serving
        raise unavailable(f"No worker of {model} is ready", serving)

    def serving(self, model: str) -> tuple[Worker, ...]:
        return self._serving.get(model, ())

    def cards(self, allowed: Collection[str] = ()) -> dict[str, ModelCard]:
        cards = {}
        for model, workers in self._serving.items():
            best = min(workers, key=lambda worker: worker.state is not State.READY)
            if self.permits(allowed, model):
                cards[model] = best.models[model]
        aliased = {
            alias: cards[model] | {"id": alias}
            for alias, model in self.aliases.items()
            if model in cards
        }
        return cards | aliased

    async def until_started(self, workers: Sequence[Worker]) -> None:
        """Launched workers must all come up. Attached ones need only have been tried."""

        def is_settled(worker: Worker) -> bool:
            tried = worker.state in (State.FAILED, State.STOPPED) and not worker.endpoint.socket
            return tried or worker.up_since is not None

        await self._until(lambda: any(w.gave_up for w in workers) or all(map(is_settled, workers)))
        for worker in workers:
            if worker.gave_up:
                raise worker.gave_up

    async def until_lost(self) -> SetupError:
        await self._until(lambda: self.is_lost)
        assert self.workers[0].gave_up
        return self.workers[0].gave_up

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _review(self, _changed: Worker | None = None) -> None:
        staying = [worker for worker in self.workers if worker not in self._leaving]
        self.available = [worker for worker in staying if worker.may_queue_for]
        self.launched |= all(w.up_since is not None for w in staying if w.endpoint.socket)
        self._serving = {}
        for worker in staying:
            for model in worker.models:
                self._serving[model] = (*self.serving(model), worker)
        due = (
            alias for alias in self.coming_aliases if self.aliases.get(alias) not in self._serving
        )
        self.aliases = {**self.aliases, **{alias: self.coming_aliases[alias] for alias in due}}
        # An engine lists its main name first; other names and adapters follow.
        mains = {next(iter(worker.models)) for worker in staying if worker.models}
        self.sole_model = mains.pop() if len(mains) == 1 else None
        self._changed.set()
        self._changed = asyncio.Event()

    def _listing(self, allowed: Collection[str]) -> str:
        return f"Known models: {', '.join(self.cards(allowed))}."
