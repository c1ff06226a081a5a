"""Identifies the models of a `kvgate batch` job, so that it is not resumed with different ones."""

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
from gateway.batches.spool import Spool
from gateway.config import Settings
from gateway.config.environment import current_variables
from gateway.config.files import LineError
from gateway.fleet.names import ModelNames
from gateway.http.gateway_client import GatewayClient, Refusal


@dataclass(frozen=True)
class JobModels:
    # The models' names, and any vLLM flags that change the answers. It is hashed into the job's id.
    identity: str
    # A request that names no model goes to this one.
    default: str | None
    # The underlying model of each served name. It is empty if LoRA adapters could add other names.
    roots: Mapping[str, str]
    # Finds the model of a name that `roots` lacks, such as one that a wildcard alias matches.
    look_up: Callable[[str], str | None]
    # Returns the hash of a model's weights, or None if it is unknown. It blocks.
    weights_of: Callable[[str], str | None] = lambda _name: None

    @classmethod
    def to_be_launched(cls, settings: Settings) -> "JobModels":
        """Describe the models that the settings would launch, without starting any."""
        entries = [(entry, flags.group(entry.engine_args)) for entry in settings.deployments]
        roots = {name: str(entry.model) for entry, _ in entries for name in entry.names}
        names = ModelNames(ModelNames.of(settings).targets, frozenset(roots))
        roots |= {
            n: roots.get(to.model, to.model) for n, to in names.targets.items() if "*" not in n
        }

        def weights_of(name: str) -> str | None:
            for entry, given in entries:
                if names.target(name).model in entry.names:
                    variables = current_variables() | entry.engine_env
                    files = model_files(str(entry.model), with_config_file(given), variables)
                    return weights_digest(files) if files else None
            return None

        identity = ",".join(
            " ".join([os.path.normpath(str(entry.model)), *flags.flags_that_change_answers(given)])
            for entry, given in entries
        )
        first, *others = {entry.names[0] for entry, _ in entries}
        has_adapters = any(flags.is_set(given, "--lora-modules") for _, given in entries)
        return cls(
            identity,
            default=None if others else first,
            roots={} if has_adapters else roots,
            look_up=lambda name: roots.get(names.target(name).model),
            weights_of=weights_of,
        )

    @classmethod
    def served(cls, gateway: GatewayClient, chosen: str | None) -> "JobModels":
        """Describe the models of a running gateway. `chosen` is the command line's MODEL."""
        cards = gateway.call("GET", "/v1/models")["data"]
        # In /v1/models, all of a model's names have the same root, and an adapter has a parent.
        listed = {card["id"]: card for card in cards}
        roots = {name: card.get("root") or name for name, card in listed.items()}
        bases = {roots[card["id"]] for card in cards if not card.get("parent")}

        @cache
        def find(name: str) -> Mapping[str, Any]:
            """Return a model's card, which is empty if the model is not served."""
            with suppress(Refusal):
                return listed.get(name) or gateway.model(name)
            return {}

        def look_up(name: str) -> str | None:
            return str(card.get("root") or name) if (card := find(name)) else None

        if not cards or (chosen and not find(chosen)):
            cause = f"The gateway does not serve {chosen or 'any model'}."
            raise SetupError(cause, f"It has: {list(roots)!a}." if roots else "See its log.")
        default = chosen or (cards[0]["id"] if len(bases) == 1 else None)
        identity = os.path.normpath((default and look_up(default)) or ",".join(sorted(bases)))
        return cls(identity, default, roots, look_up, lambda name: find(name).get("weights"))

    def require_served(self, spool: Spool, default: str | None) -> None:
        """Raise LineError for a request whose model is known not to be served."""
        for line, name in spool.models() if self.roots else ():
            if not (self._root_of(name) if name else default):
                problem = f"its model, {json.dumps(name)[:200]}, is not served"
                hint = f"Name one of {', '.join(map(json.dumps, self.roots))}, or add an alias."
                raise LineError(spool.source, line, problem if name else "it names no model", hint)

    def job_id(self, spool: Spool) -> str:
        # With several models, an alias could be pointed at another one between two runs. So the id
        # also covers the model behind each name that the requests use.
        has_several = len(set(self.roots.values())) > 1
        roots = ((name, self._root_of(name)) for _, name in spool.models() if name and has_several)
        used = (f"{name}={os.path.normpath(root)}" for name, root in roots if root)
        return spool.job_id(" ".join([self.identity, *used]))

    def _root_of(self, name: str) -> str | None:
        return self.roots.get(name) or self.look_up(name)
