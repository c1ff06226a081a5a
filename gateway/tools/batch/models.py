"""Describes the models that answer a batch job, so that a resumed job never mixes in others."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from engines.errors import SetupError
from engines.models.identity import weights_digest
from engines.vllm import flags
from engines.vllm.command import model_files
from engines.vllm.config_file import with_config_file
from gateway.config import Settings
from gateway.config.environment import current_variables
from gateway.config.files import LineError
from gateway.config.model_settings import ModelSettings
from gateway.fleet.names import ModelNames
from gateway.tools.batch.spool import Spool
from gateway.tools.client import GatewayClient, Refusal


@dataclass(frozen=True)
class Models:
    """The models that answer a job's requests."""

    # Text that identifies the models by name, and any vLLM flags that change the answers.
    identity: str
    # A request that names no model goes to this one.
    default: str | None
    # Maps each served model name to the model that it stands for. This is None if the full list of
    # names is not known, because LoRA adapters could add others.
    targets: Mapping[str, str] | None
    # Does the same for a name that is not listed, which an alias with a wildcard may match.
    look_up: Callable[[str], str | None]
    # Identifies the content of the weights that a name stands for, if that is known. This blocks.
    weights_of: Callable[[str], str | None] = lambda _name: None

    @classmethod
    def to_be_launched(cls, settings: Settings) -> "Models":
        """Describe the models that the settings would launch, without starting any."""
        entries = settings.deployments
        engine_flags = [flags.group(entry.engine_args) for entry in entries]
        identities = (
            " ".join([os.path.normpath(str(entry.model)), *flags.flags_that_change_answers(own)])
            for entry, own in zip(entries, engine_flags, strict=True)
        )
        first_names = {entry.names[0] for entry in entries}
        targets = {name: str(entry.model) for entry in entries for name in entry.names}
        names = ModelNames(ModelNames.of(settings).targets, frozenset(targets))
        targets |= {
            name: targets.get(model, model)
            for name, (model, _) in names.targets.items()
            if "*" not in name
        }
        has_adapters = any(flags.is_set(own, "--lora-modules") for own in engine_flags)
        default = first_names.pop() if len(first_names) == 1 else None

        def weights_of(name: str) -> str | None:
            entry = next((each for each in entries if names.target(name).model in each.names), None)
            return _weights_to_launch(entry) if entry else None

        return cls(
            ",".join(identities),
            default,
            None if has_adapters else targets,
            look_up=lambda name: targets.get(names.target(name).model),
            weights_of=weights_of,
        )

    @classmethod
    def served_by(cls, client: GatewayClient, chosen: str | None) -> "Models":
        """Describe the models of a running gateway. `chosen` is the command line's MODEL."""
        cards = client.call("GET", "/v1/models")["data"]
        # In /v1/models, all of a model's names have the same root, and an adapter has a parent.
        roots = {card["id"]: card.get("root") or card["id"] for card in cards}

        @cache
        def card_of(name: str) -> dict[str, Any]:
            with suppress(Refusal):
                return next((c for c in cards if c["id"] == name), None) or client.model(name)
            return {}

        def look_up(name: str) -> str | None:
            return str(card.get("root") or name) if (card := card_of(name)) else None

        if chosen and chosen not in roots and (root := look_up(chosen)):
            roots[chosen] = root
        if not roots or (chosen and chosen not in roots):
            cause = f"{client.url} does not serve {chosen or 'any model'}."
            raise SetupError(cause, f"It has: {list(roots)!a}." if roots else "See its log.")
        bases = {roots[card["id"]] for card in cards if not card.get("parent")}
        default = chosen
        if not default and len(bases) == 1:
            default = cards[0]["id"]
        identity = roots[default] if default else ",".join(sorted(bases))
        return cls(
            os.path.normpath(identity),
            default,
            roots,
            look_up,
            weights_of=lambda name: card_of(name).get("weights"),
        )

    def require_served(self, spool: Spool, default: str | None) -> None:
        """Raise LineError for a request whose model is known not to be served."""
        if self.targets is None:
            return
        for line, name in spool.models():
            if not (self._target(name) if name else default):
                cause = f"its model, {json.dumps(name)[:200]}, is not served"
                raise LineError(
                    spool.path,
                    line,
                    cause if name else "it names no model",
                    f"Name one of {', '.join(map(json.dumps, self.targets))}, or add an alias.",
                )

    def identity_for(self, spool: Spool) -> str:
        """Return text that identifies the models which answer the job's requests."""
        if len(set((self.targets or {}).values())) < 2:
            return self.identity
        # With several models, the results also depend on which of them each name stands for.
        targets = ((name, self._target(name)) for _, name in spool.models())
        used = (f"{name}={os.path.normpath(target)}" for name, target in targets if target)
        return " ".join([self.identity, *used])

    def _target(self, name: object) -> str | None:
        if not isinstance(name, str):
            return None
        return (self.targets or {}).get(name) or self.look_up(name)


def _weights_to_launch(entry: ModelSettings) -> str | None:
    given = with_config_file(flags.group(entry.engine_args))
    files = model_files(str(entry.model), given, current_variables() | entry.engine_env)
    return weights_digest(files) if files else None
