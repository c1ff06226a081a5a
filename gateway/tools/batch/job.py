"""A file's requests, what answers them, and the file of their results."""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from engines.errors import SetupError
from engines.vllm import flags
from gateway.config import Settings
from gateway.tools.batch.output_file import Results
from gateway.tools.batch.runner import Runner
from gateway.tools.batch.spool import Spool
from gateway.tools.client import GatewayClient

LANES_PER_WORKER = 256
MAX_LANES = 4096

# Takes the total and how many are done; yields the function that advances it.
Progress = Callable[[int, int], AbstractContextManager[Callable[[], None]]]


@dataclass(frozen=True)
class Models:
    """What answers a job."""

    identity: str  # results of another are never mixed with these
    default: str | None  # for a request that names none
    targets: Mapping[str, str] | None  # where each name leads; None if they can't be known yet

    @classmethod
    def to_be_launched(cls, settings: Settings) -> "Models":
        entries = settings.deployments
        given = [flags.group(entry.engine_args) for entry in entries]
        recipes = (
            " ".join([os.path.normpath(str(entry.model)), *flags.shaping_answers(own)])
            for entry, own in zip(entries, given, strict=True)
        )
        mains = {entry.names[0] for entry in entries}
        targets = {name: str(entry.model) for entry in entries for name in entry.names}
        targets |= {alias: targets.get(name, name) for alias, name in settings.aliases.items()}
        has_adapters = any(flags.is_set(own, "--lora-modules") for own in given)
        default = mains.pop() if len(mains) == 1 else None
        return cls(",".join(recipes), default, None if has_adapters else targets)

    @classmethod
    def served_by(cls, remote: GatewayClient, chosen: str | None) -> "Models":
        cards = remote.call("GET", "/v1/models")["data"]
        # Aliases and a model's other names share its root; an adapter has a parent.
        roots = {card["id"]: card.get("root") or card["id"] for card in cards}
        if not roots or (chosen and chosen not in roots):
            cause = f"{remote.url} does not serve {chosen or 'any model'}."
            raise SetupError(cause, f"It has: {list(roots)!a}." if roots else "See its log.")
        bases = {roots[card["id"]] for card in cards if not card.get("parent")}
        default = chosen or (cards[0]["id"] if len(bases) == 1 else None)
        identity = roots[default] if default else ",".join(sorted(bases))
        return cls(os.path.normpath(identity), default, roots)

    def identity_for(self, work: Spool) -> str:
        """Refuses a line that none of them would take, before the engines take minutes to start."""
        if (targets := self.targets) is None:
            return self.identity
        used = []
        for line, name in work.models():
            if isinstance(name, str) and name in targets:
                used.append(f"{name}={os.path.normpath(targets[name])}")
            elif name or not self.default:
                cause = f"its model, {json.dumps(name)[:200]}, is not served"
                raise SetupError(
                    f"{work.path}, line {line}: {cause if name else 'it names no model'}.",
                    f"Name one of {', '.join(map(json.dumps, targets))}, or add an alias.",
                )
        # Among several models, it matters too where each name leads.
        return " ".join([self.identity, *used]) if len(set(targets.values())) > 1 else self.identity


class Job:
    def __init__(self, work: Spool, models: Models, output: Path) -> None:
        self.results = Results(output, work.identity(models.identity_for(work)), work.count)
        self._work, self._models, self._output = work, models, output
        self._earlier = work.count - self.results.left
        self._seconds = 0.0

    def close(self) -> None:
        self.results.close()

    def retry_failed(self) -> None:
        self._earlier -= self.results.failed
        self.results.forget_failures()

    async def run(self, remote: GatewayClient, lanes: int, progress: Progress) -> None:
        began = time.monotonic()
        with progress(self._work.count, self._earlier) as advance:
            await Runner(remote, self._models.default, self._work, self.results).run(lanes, advance)
        self._seconds = time.monotonic() - began

    def summary(self) -> list[str]:
        count, results = self._work.count, self.results
        done, failed = count - results.left, results.failed
        lines = [f"{done} of {count} results are in {self._output}, {failed} of them failed."]
        if self._earlier:
            lines.append(f"{self._earlier} were there already.")
        if results.first_failure:
            lines.append(f"The first to fail was {results.first_failure}. The output says why.")
        if results.left:
            lines.append("The same command goes on from here.")
        elif self._earlier < count:
            lines.append(f"This run took {self._seconds:.1f} s.")
        return [*lines, "With --retry-failed, it sends the failed ones again."] if failed else lines
