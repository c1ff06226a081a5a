"""Collects settings from their four sources, and decides which source wins.

From lowest to highest, the layers are the config file, `.env`, the shell's variables and the
flags. The keyword arguments of `Settings(...)` count as flags. `Settings` validates the values.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.config import vllm_file
from gateway.config.environment import ENV_PREFIX, env_file_variables, shell_variables
from gateway.config.yaml_file import read_config

# Setting one of these discards the listed settings from every source of lower priority. For
# example, --api-key discards the config file's no_auth.
_EXCLUDES = {
    "api_key": ("no_auth",),
    "model": ("static_backends", "static_models"),
    "static_backends": ("static_models", "model", "served_model_name"),
}

# Kubernetes describes every Service whose name starts with "kvgate" in variables of these forms.
_SERVICE_LINK = re.compile(r"KVGATE_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP)\w*)")


@dataclass
class Layer:
    """The settings that one source gives."""

    values: dict[str, Any] = field(default_factory=dict)
    # Maps a setting to the flag or variable that set it, for error messages. Settings from the
    # config file are not listed.
    origins: dict[str, str] = field(default_factory=dict)
    # These KVGATE_ variables match no setting.
    unknown_variables: list[str] = field(default_factory=list)


def read_layers(flags: Mapping[str, Any], known_settings: Collection[str]) -> list[Layer]:
    """Read each source once, and return the layers from lowest to highest."""
    env_file, shell = env_file_variables(), shell_variables()
    upper_layers = [
        _from_variables(env_file, known_settings),
        _from_variables(shell, known_settings),
        Layer(dict(flags), {name: flag_name(name) for name in flags}),
    ]
    path = merge(upper_layers).get("config")
    lowest = Layer()
    if path:
        lowest.values = vllm_file.as_settings(read_config(Path(path)), Path(path), known_settings)
    # The user might have set VLLM_API_KEY only for vLLM. So it replaces the config file's api_key,
    # but does not cancel the file's no_auth.
    if vllm_key := shell.get("VLLM_API_KEY") or env_file.get("VLLM_API_KEY"):
        lowest.values["api_key"] = vllm_key
        lowest.origins["api_key"] = "VLLM_API_KEY"
    return [lowest, *upper_layers]


def merge(layers: Sequence[Layer]) -> dict[str, Any]:
    """Return each setting's value from the highest layer that has one."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, excluded in _EXCLUDES.items():
            if layer.values.get(name):
                merged = {key: value for key, value in merged.items() if key not in excluded}
        for name, value in layer.values.items():
            if isinstance(value, dict) and isinstance(merged.get(name), dict):
                merged[name] = merged[name] | value
            else:
                merged[name] = value
    return merged


def flag_name(setting: str) -> str:
    """Return a setting's flag. A flag that is repeated once for each value is in the singular."""
    if setting in ("engine_args", "cache_options"):
        setting = setting.removesuffix("s")
    return f"--{setting.replace('_', '-')}"


def _from_variables(variables: Mapping[str, str], known_settings: Collection[str]) -> Layer:
    layer = Layer()
    for variable, value in variables.items():
        if not variable.upper().startswith(ENV_PREFIX) or _is_service_link(variable, value):
            continue
        name = variable[len(ENV_PREFIX) :].lower()
        if name not in known_settings:
            layer.unknown_variables.append(variable)
        elif value:
            layer.values[name] = value
            layer.origins[name] = variable
    return layer


def _is_service_link(variable: str, value: str) -> bool:
    """Return whether Kubernetes set the variable, as in KVGATE_PORT=tcp://HOST:80."""
    if _SERVICE_LINK.fullmatch(variable):
        return True
    return variable.upper().endswith("PORT") and "://" in value
