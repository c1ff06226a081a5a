"""Works out which model a name stands for, through aliases, wildcards and presets."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple

# The processes that parse large request bodies import this module, and need not load the settings.
if TYPE_CHECKING:
    from gateway.config import Settings
    from gateway.config.presets import Preset


class Target(NamedTuple):
    """The name under which the engines serve a model, and the preset that was asked for, if any."""

    model: str
    preset: "Preset | None" = None


@dataclass(frozen=True)
class ModelNames:
    """The names that clients can use. This can be sent to another process."""

    # The aliases and presets, by name. An alias that has a `*` is a pattern.
    targets: Mapping[str, Target] = field(default_factory=dict)
    served: Collection[str] = ()

    @classmethod
    def of(cls, settings: "Settings") -> "ModelNames":
        aliases = settings.aliases
        presets = {
            preset.name: Target(aliases.get(preset.model, preset.model), preset)
            for preset in settings.presets
        }
        aliased = {alias: presets.get(name) or Target(name) for alias, name in aliases.items()}
        return cls(presets | aliased)

    def target(self, name: str) -> Target:
        """Look a name up. An exact name wins, and after that the longest pattern."""
        if name in self.targets:
            return self.targets[name]
        if name not in self.served:
            patterns = [alias for alias in self.targets if "*" in alias and _matches(name, alias)]
            if patterns:
                return self.targets[max(patterns, key=len)]
        return Target(name)

    def target_of_request(self, asked: str | None, sole_model: str) -> Target:
        """Look up a request's `model`. Without one, the request is for the only model served."""
        target = self.target(asked or sole_model)
        if not asked and target.model != sole_model:
            return Target(sole_model)
        return target


def _matches(name: str, pattern: str) -> bool:
    # Only `*` is special. Some names have brackets, such as `claude-sonnet-4-5[1m]`.
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))
