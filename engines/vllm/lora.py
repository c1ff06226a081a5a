"""Keeps the LoRA adapters of one engine in step with those that an admin has asked for."""

import asyncio
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engines.tasks import now
from engines.text import one_line
from engines.vllm.client import BAD_JSON, EngineClient, ModelCard
from engines.vllm.flags import Flag, values_of

ALLOW_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
# An adapter may have to be downloaded first.
LOAD_SECONDS = 600
_MAX_CAUSE_CHARS = 400


@dataclass(frozen=True, eq=False)
class Adapter:
    """One request to load an adapter. Two are never equal, as the files may have changed."""

    name: str
    path: str
    is_3d_lora_weight: bool = False
    # The path that engines get instead of `path`. It is new for each load; see adapter_files.py.
    engine_path: str = ""
    # The hash of the adapter's files, if kvgate has copied them.
    digest: str | None = None
    # The JSON object that stands for the adapter in --lora-modules, if it has that form.
    module: Mapping[str, Any] | None = None

    @property
    def expanded_path(self) -> str:
        return os.path.expanduser(self.path)  # noqa: PTH111 (Path would respell a Hub name)

    def card(self, base_model: str) -> ModelCard:
        return {"id": self.name, "root": self.engine_path or self.path, "parent": base_model}


@dataclass
class WantedAdapters:
    """The adapters that admins have loaded and unloaded for one base model."""

    loaded: dict[str, Adapter] = field(default_factory=dict)
    # The adapters that admins have unloaded, and that came from --lora-modules or another client.
    removed: set[str] = field(default_factory=set)
    # The name and path of each adapter whose path kvgate could not make new, as with a Hugging Face
    # name. A second load of one is refused, since it could hit the KV of its older version.
    sent_unchanged: set[tuple[str, str]] = field(default_factory=set)


class AdapterRefusal(NamedTuple):
    """An engine's error reply to a load or an unload."""

    status: int
    cause: str


class AdapterSync:
    def __init__(self, client: EngineClient) -> None:
        self.is_allowed = False
        # The models that the engine has now.
        self.cards: Sequence[ModelCard] = ()
        # This is set whenever the wanted adapters or the engine's own may have changed.
        self.changed = asyncio.Event()
        # What the engine has refused since it started: an adapter to load, or a name to unload.
        self.refusals: dict[Adapter | str, AdapterRefusal] = {}
        # The adapters of --lora-modules with which a launched engine was started.
        self.from_flags: Mapping[str, Adapter] = {}
        self.wanted_by_model: Mapping[str, WantedAdapters] = {}
        self._client = client
        self._model = ""
        self._last_change_at = -math.inf
        self._sent: dict[str, Adapter] = {}

    @property
    def is_in_step(self) -> bool:
        return self._next_change() is None

    def note_cards(self, cards: Sequence[ModelCard], asked_at: float = math.inf) -> None:
        """Take note of the models that the engine lists. Its base model comes first."""
        # A list that was asked for during a load or an unload may not show it yet.
        if asked_at < self._last_change_at:
            return
        self.cards = cards
        self._model = cards[0]["id"] if cards else ""
        if not self.is_in_step:
            self.changed.set()

    def note_new_process(self) -> None:
        self.cards = [card for card in self.cards if card["id"] not in self._sent]
        self.refusals.clear()
        self._sent.clear()

    def added(self, name: str, *, once_in_step: bool) -> Adapter | None:
        """Return the adapter of this name that was loaded through the gateway's API, if any.

        With `once_in_step`, an adapter that the engine has yet to load counts too.
        """
        wanted = self._wanted().loaded.get(name) if once_in_step else None
        return wanted if wanted and wanted not in self.refusals else self._sent.get(name)

    def cards_once_in_step(self) -> list[ModelCard]:
        """Return the models that the engine will list when it next serves."""
        wanted = self._wanted()
        kept = [card for card in self.cards if not self._is_unwanted(card)]
        added = [one for one in wanted.loaded.values() if one not in self.refusals]
        return [*kept, *(adapter.card(self._model) for adapter in added)]

    async def catch_up(self) -> None:
        """Load and unload adapters until the engine is in step. It must be awake."""
        while (change := self._next_change()) is not None:
            if isinstance(change, Adapter):
                await self._load(change)
            else:
                await self._unload(change)
        still_asked = {*self._wanted().loaded.values(), *self._listed()}
        self.refusals = {one: self.refusals[one] for one in self.refusals if one in still_asked}

    def _wanted(self) -> WantedAdapters:
        wanted = self.wanted_by_model.get(self._model) if self.is_allowed else None
        return wanted or WantedAdapters()

    def _listed(self) -> set[str]:
        return {card["id"] for card in self.cards if card.get("parent")}

    def _is_unwanted(self, card: ModelCard) -> bool:
        name, wanted = card["id"], self._wanted()
        was_taken_back = name in self._sent or name in wanted.removed
        return bool(card.get("parent")) and was_taken_back and name not in wanted.loaded

    def _next_change(self) -> Adapter | str | None:
        """Return an adapter to load or a name to unload, or None if the engine is in step."""
        for card in self.cards:
            if self._is_unwanted(card) and card["id"] not in self.refusals:
                return str(card["id"])
        listed = self._listed()
        for name, adapter in self._wanted().loaded.items():
            is_there = name in listed and self._sent.get(name) is adapter
            if not is_there and adapter not in self.refusals:
                return adapter
        return None

    async def _load(self, adapter: Adapter) -> None:
        body = {
            "lora_name": adapter.name,
            "lora_path": adapter.engine_path or adapter.path,
            # With load_inplace, vLLM rereads the adapter at every step. So use it only to replace
            # one.
            "load_inplace": adapter.name in self._listed(),
        }
        if adapter.is_3d_lora_weight:
            body["is_3d_lora_weight"] = True
        if refusal := await self._post("/v1/load_lora_adapter", body):
            cause = refusal.cause.replace(str(body["lora_path"]), adapter.path)
            self.refusals[adapter] = refusal._replace(cause=cause)
            return
        self._sent[adapter.name] = adapter
        self.cards = [*self._without(adapter.name), adapter.card(self._model)]

    async def _unload(self, name: str) -> None:
        refusal = await self._post("/v1/unload_lora_adapter", {"lora_name": name})
        # An engine that does not know the adapter answers 404 with its name.
        if refusal and not (refusal.status == 404 and name in refusal.cause):
            self.refusals[name] = refusal
            return
        self._sent.pop(name, None)
        self.cards = self._without(name)

    def _without(self, name: str) -> list[ModelCard]:
        return [card for card in self.cards if card["id"] != name]

    async def _post(self, path: str, body: object) -> AdapterRefusal | None:
        status, reply = await self._client.call("POST", path, body, seconds=LOAD_SECONDS)
        self._last_change_at = now()
        if status == 200:
            return None
        cause = f"it answers {path} with {status}; is {ALLOW_VARIABLE} set for it?"
        with suppress(*BAD_JSON):
            cause = one_line(str(json.loads(reply)["error"]["message"]))[:_MAX_CAUSE_CHARS]
        return AdapterRefusal(status, cause)


def adapters_in(flags: Sequence[Flag]) -> list[Adapter]:
    """List the adapters of --lora-modules, each of which is NAME=PATH or a JSON object."""
    adapters = []
    for value in values_of(flags, "--lora-modules"):
        with suppress(*BAD_JSON):
            if value.lstrip().startswith("{"):
                module = json.loads(value)
                adapters.append(Adapter(str(module["name"]), str(module["path"]), module=module))
            else:
                name, path = value.split("=")
                adapters.append(Adapter(name, path))
    return adapters


def flag_for_copies(adapters: Collection[Adapter]) -> list[str]:
    """Return a --lora-modules that overrides the user's, and names the copies of its adapters."""
    if not any(adapter.engine_path for adapter in adapters):
        return []
    words = ["--lora-modules"]
    for adapter in adapters:
        path = adapter.engine_path or adapter.path
        as_json = adapter.module and json.dumps({**adapter.module, "path": path})
        words.append(as_json or f"{adapter.name}={path}")
    return words
