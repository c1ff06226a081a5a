"""The workers as a whole: which models they serve, and who can take a request now."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence

from engines.control import ModelCard
from engines.errors import SetupError
from engines.worker import State, Worker
from gateway.errors import BadRequest, Unavailable, UnknownModel

_SHOWN_NAME_LENGTH = 200


class Fleet:
    def __init__(self, workers: Sequence[Worker], aliases: Mapping[str, str]) -> None:
        self.workers = workers
        self.available: list[Worker] = []  # ready, or able to be so for a request that waits
        self.launched = False  # whether every launched worker has been ready once
        self.aliases = aliases
        self.sole_model: str | None = None
        self._serving: dict[str, tuple[Worker, ...]] = {}
        self._changed = asyncio.Event()
        for worker in workers:
            worker.subscribe(self._review)
        self._review()

    @property
    def is_lost(self) -> bool:
        return all(worker.gave_up for worker in self.workers)

    def resolve(self, asked: str | None) -> str:
        """The name under which engines serve what the client asked for."""
        if not self._serving:
            raise unavailable("No engine has answered yet", self.workers)
        if not asked:
            if self.sole_model:
                return self.sole_model
            raise BadRequest(
                f"`model` is missing, and there are several. {self._listing()}", "model"
            )
        model = self.aliases.get(asked, asked)
        if model not in self._serving:
            shown = json.dumps(asked[:_SHOWN_NAME_LENGTH], ensure_ascii=False)
            raise UnknownModel(f"There is no model {shown}. {self._listing()}", "model")
        return model

    def candidates(self, model: str) -> tuple[Worker, ...]:
        """Its workers, if one of them is worth waiting for."""
        for worker in (serving := self.serving(model)):
            if worker.is_expected:
                return serving
        raise unavailable(f"No worker of {model} is ready", serving)

    def serving(self, model: str) -> tuple[Worker, ...]:
        return self._serving.get(model, ())

    def cards(self) -> dict[str, ModelCard]:
        cards = {}
        for model, workers in self._serving.items():
            best = min(workers, key=lambda worker: worker.state is not State.READY)
            cards[model] = best.models[model]
        aliased = {
            alias: cards[model] | {"id": alias}
            for alias, model in self.aliases.items()
            if model in cards
        }
        return cards | aliased

    async def until_started(self) -> None:
        """Launched workers must all come up. Attached ones need only have been tried."""
        await self._until(
            lambda: (
                any(worker.gave_up for worker in self.workers)
                or all(
                    w.up_since or (w.state is State.FAILED and not w.endpoint.socket)
                    for w in self.workers
                )
            )
        )
        for worker in self.workers:
            if worker.gave_up:
                raise worker.gave_up

    async def until_lost(self) -> SetupError:
        await self._until(lambda: self.is_lost)
        assert self.workers[0].gave_up
        return self.workers[0].gave_up

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _review(self, _changed: Worker | None = None) -> None:
        self.available = [worker for worker in self.workers if worker.is_expected]
        self.launched = all(w.up_since is not None for w in self.workers if w.endpoint.socket)
        self._serving = {}
        for worker in self.workers:
            for model in worker.models:
                self._serving[model] = (*self.serving(model), worker)
        # An engine lists its main name first; other names and adapters follow.
        mains = {next(iter(worker.models)) for worker in self.workers if worker.models}
        self.sole_model = mains.pop() if len(mains) == 1 else None
        self._changed.set()

    def _listing(self) -> str:
        return f"Known models: {', '.join(self.cards())}."


def unavailable(what: str, workers: Sequence[Worker]) -> Unavailable:
    states = "; ".join(f"{w.name} {w.state}: {w.detail}".rstrip(": ") for w in workers[:8])
    return Unavailable(f"{what} ({states}).")
