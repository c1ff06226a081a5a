"""Collects the settings' values, and decides which one wins. `Settings` then validates them.

The values come in layers. From lowest to highest, these are the config file, `.env`, the shell's
variables and the flags. The keyword arguments of `Settings(...)` count as flags.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import BaseSettings, InitSettingsSource

from engines.vllm import flags as vllm_flags
from gateway.config.config_file import read_either_kind
from gateway.config.environment import ENV_PREFIX, env_file_variables, shell_variables
from gateway.config.key_file import KeyFile
from gateway.config.model_settings import ModelSettings

Layer = dict[str, Any]

# Setting one of these discards the listed settings from every lower layer. For example, --api-key
# discards the config file's no_auth.
_EXCLUDES = {
    "api_key": ("no_auth",),
    "model": ("static_backends", "static_models", "engines"),
    "static_backends": ("static_models", "engines", "model", "served_model_name"),
}
# Entries of `models` inherit the top level's settings, except those that say which model is meant.
_INHERITED = ModelSettings.model_fields.keys() - {"static_backends", *_EXCLUDES["static_backends"]}
# A front gateway sends these settings to each host that joins it, along with its models.
SHARED_WITH_HOSTS = frozenset(
    """
    install_engine cache_ram cache_dir cache_dir_size cache_mode cache_options cache_force
    no_cache_verify s3_url s3_size s3_region s3_disable_tls s3_threads max_body_size max_queue_size
    max_requests max_queue queue_timeout drain_timeout
    """.split()  # noqa: SIM905 - a list would take a line for each name
)
# A joined host may set only these itself. It ignores other KVGATE_ variables, so it can use the
# same `.env` file as its front.
OF_A_HOST = (_INHERITED - {"slurm", "nnodes"}) | SHARED_WITH_HOSTS | {"host", "port", "join_key"}
OF_A_HOST |= {"log_dir", "log_level", "log_format"}
# Kubernetes gives pods variables such as KVGATE_PORT=tcp://... for any Service whose name starts
# with "kvgate". They are not settings, and are ignored.
_SERVICE_LINK = re.compile(
    r"KVGATE_(\w+_)?((SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP)\w*)=|PORT=\w+://)"
)


class LayeredSource(InitSettingsSource):
    """The one source that pydantic-settings reads.

    The library's built-in sources are independent of each other, and these layers are not: a flag
    or a variable names the config file, some settings cancel others, and vLLM's flags accumulate.
    """

    def __init__(
        self,
        settings_cls: type[BaseSettings],
        flags: Mapping[str, Any],
        of_front: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(settings_cls, {})
        known = settings_cls.model_fields
        self.unknown_variables: list[str] = []
        # For error messages, this lists each flag and variable with its setting and its value.
        self.origins: list[tuple[str, str, Any]] = []
        env_file, shell = env_file_variables(), shell_variables()
        # VLLM_API_KEY may have been exported only for vLLM, so it ranks with the config file. It
        # replaces the file's api_key, but does not cancel the file's no_auth.
        vllm_key = shell.get("VLLM_API_KEY") or env_file.get("VLLM_API_KEY")
        self.origins.append(("VLLM_API_KEY", "api_key", vllm_key))
        upper = [self._from_variables(env_file), self._from_variables(shell)]
        if of_front:
            upper = [{name: layer[name] for name in layer if name in OF_A_HOST} for layer in upper]
        upper.append(dict(flags))
        self.origins += [(flag_name(name), name, value) for name, value in flags.items()]
        self.path = _merge(upper).get("config")
        file = read_either_kind(Path(self.path), known) if self.path else dict(of_front or {})
        if self.path and "keys" not in flags:
            file["keys"] = KeyFile(Path(self.path)).joined_with(file.get("keys", []))
        self._layers = [file | ({"api_key": vllm_key} if vllm_key else {}), *upper]

    def __call__(self) -> dict[str, Any]:
        values = _merge(self._layers)
        if isinstance(entries := values.get("models"), list | tuple):
            # A file's `models` entry overrides that file's top level, but not variables or flags.
            rank = 1 + max(n for n, layer in enumerate(self._layers) if "models" in layer)
            shared = [{k: v for k, v in layer.items() if k in _INHERITED} for layer in self._layers]
            values["models"] = [_entry(shared[:rank], entry, shared[rank:]) for entry in entries]
        return values | {"_keys_are_given": "keys" in self._layers[-1]}

    def _from_variables(self, variables: Mapping[str, str]) -> Layer:
        layer = {}
        for variable, value in variables.items():
            is_link = _SERVICE_LINK.match(f"{variable}={value}")
            if value and variable.upper().startswith(ENV_PREFIX) and not is_link:
                name = variable[len(ENV_PREFIX) :].lower()
                if name in self.settings_cls.model_fields:
                    layer[name] = value
                    self.origins.append((variable, name, value))
                else:
                    self.unknown_variables.append(variable)
        return layer


def flag_name(setting: str) -> str:
    """Return a setting's flag. A flag that is repeated once for each value is in the singular."""
    if setting in ("engine_args", "cache_options"):
        setting = setting.removesuffix("s")
    return f"--{setting.replace('_', '-')}"


def _entry(below: list[Layer], entry: object, above: list[Layer]) -> object:
    if isinstance(entry, ModelSettings):
        entry = entry.model_dump(exclude_unset=True)
    return _merge([*below, entry, *above]) if isinstance(entry, dict) else entry


def _merge(layers: Sequence[Layer]) -> Layer:
    """Return each setting's value from the highest layer that has one.

    `engine_args` and `engine_env` are joined across all the layers instead.
    """
    merged: Layer = {}
    for layer in layers:
        excluded = {other for name in _EXCLUDES if layer.get(name) for other in _EXCLUDES[name]}
        merged = {name: value for name, value in merged.items() if name not in excluded}
        for name, value in layer.items():
            lower = merged.pop(name, None)
            are_mappings = isinstance(value, dict) and isinstance(lower, dict)
            merged[name] = lower | value if are_mappings else value
    words: tuple[str, ...] = ()
    variables: dict[str, str] = {}
    for layer in layers:
        given = {name: layer[name] for name in ("engine_args", "engine_env") if name in layer}
        try:
            options = ModelSettings(**given)
        except ValidationError:
            # Pass the invalid value on, so that `Settings` reports it under its own name.
            return merged | given
        words, variables = (*words, *options.engine_args), variables | options.engine_env
    sums = {"engine_args": words, "engine_env": variables}
    merged |= {name: total for name, total in sums.items() if total}
    # Without expert parallelism, data_parallel_size just sets workers, so the one set last wins.
    counts = [name for name in merged if name in ("workers", "data_parallel_size")]
    if counts[1:] == ["workers"] and not vllm_flags.has_expert_parallelism(vllm_flags.group(words)):
        del merged["data_parallel_size"]
    return merged
