"""Describes the models that answer a batch job, so that a resumed job never mixes in others."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from engines.errors import SetupError
from engines.vllm import flags
from gateway.config import Settings
from gateway.config.files import LineError
from gateway.fleet.names import ModelNames
from gateway.tools.batch.spool import Spool
from gateway.tools.client import GatewayClient, Refusal


@dataclass(frozen=True)
class Models:
    """The models that answer a job's requests."""

    # Text that identifies the models' weights, and any vLLM flags that change the answers.
    identity: str
    # A request that names no model goes to this one.
    default: str | None
    # Maps each served model name to the model that it stands for. This is None if the full list of
    # names is not known, because LoRA adapters could add others.
    targets: Mapping[str, str] | None
    # Does the same for a name that is not listed, which an alias with a wildcard may match.
    look_up: Callable[[str], str | None]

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
        return cls(
            ",".join(identities),
            default,
            None if has_adapters else targets,
            look_up=lambda name: targets.get(names.target(name).model),
        )

    @classmethod
    def served_by(cls, client: GatewayClient, chosen: str | None) -> "Models":
        """Describe the models of a running gateway. `chosen` is the command line's MODEL."""
        cards = client.call("GET", "/v1/models")["data"]
        # In /v1/models, all of a model's names have the same root, and an adapter has a parent.
        roots = {card["id"]: card.get("root") or card["id"] for card in cards}

        def look_up(name: str) -> str | None:
            with suppress(Refusal):
                return str(client.model(name).get("root") or name)
            return None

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
        return cls(os.path.normpath(identity), default, roots, look_up)

    def identity_for(self, spool: Spool) -> str:
        """Return text that identifies the weights which answer the job's requests.

        A request for a model that is not served is refused here, before engines take minutes to
        start.
        """
        if self.targets is None:
            return self.identity
        used = []
        for line, name in spool.models():
            if isinstance(name, str) and (target := self.targets.get(name) or self.look_up(name)):
                used.append(f"{name}={os.path.normpath(target)}")
            elif name or not self.default:
                cause = f"its model, {json.dumps(name)[:200]}, is not served"
                raise LineError(
                    spool.path,
                    line,
                    cause if name else "it names no model",
                    f"Name one of {', '.join(map(json.dumps, self.targets))}, or add an alias.",
                )
        if len(set(self.targets.values())) > 1:
            # With several models, the results also depend on which weights each name stands for.
            return " ".join([self.identity, *used])
        return self.identity
