"""Loads the settings for a command or a reload, and explains a wrong one in a single line."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from engines.errors import SetupError
from engines.vllm.config_file import is_vllm_key
from engines.vllm.flag_names import NAMES
from gateway.config.environment import (
    ENV_PREFIX,
    env_file_variables,
    exported_variables,
    is_setting,
)
from gateway.config.keys import NamedKey
from gateway.config.layers import Layer, merge, read_layers
from gateway.config.model_settings import ModelSettings
from gateway.config.presets import Preset
from gateway.config.settings import FILE_ONLY, Settings
from gateway.config.typos import VLLM_FLAG_SIMILARITY, nearest

log = logging.getLogger(__name__)

_ENTRY_FIELDS = {"keys": NamedKey.model_fields, "presets": Preset.model_fields}


def load_settings(flags: Mapping[str, Any] | None = None) -> Settings:
    """Read the config file and the variables afresh, or raise a SetupError that names the cause.

    This changes no global state, so it is safe to call from a thread.
    """
    layers = read_layers(flags or {}, Settings.model_fields)
    for layer in layers:
        for variable in layer.unknown_variables:
            _report_unknown(variable)
    try:
        return Settings(layers)
    except ValidationError as error:
        raise _explain(error.errors()[0], layers) from None


def changed_worker_variables() -> list[str]:
    """Return the names in `.env` that differ from start-up, and so need a restart.

    kvgate's own settings are left out, because a reload applies them. This reads the file, and
    raises a SetupError if a line is malformed.
    """
    before, now = exported_variables(), env_file_variables()
    changed = (name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
    return sorted(name for name in changed if not is_setting(name))


def _report_unknown(variable: str) -> None:
    name = variable[len(ENV_PREFIX) :].lower()
    if meant := nearest(name, Settings.model_fields.keys() - FILE_ONLY):
        hint = f"Did you mean {ENV_PREFIX}{meant.upper()}?"
        raise SetupError(f"{variable} is not a setting.", hint)
    # An unknown KVGATE_ variable only gets a warning, because it may be the user's own, such as a
    # KVGATE_URL for their scripts.
    log.warning("%s is not a setting and is ignored; see `kvgate serve --help`.", variable)


def _explain(error: ErrorDetails, layers: Sequence[Layer]) -> SetupError:
    location = error["loc"]
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    if not location:
        return SetupError(f"{message}.", "See `kvgate serve --help`.")
    origin = _origin(error, layers)
    if error["type"] != "extra_forbidden":
        # The message omits the value, which may be a secret that was put in the wrong place.
        return SetupError(f"{origin} is not valid.", f"{message[0].upper()}{message[1:]}.")
    if fields := _ENTRY_FIELDS.get(str(location[0])):
        return SetupError(f"{origin} is not a setting.", f"Use {', '.join(fields)}.")
    name = str(location[-1])
    is_top_level = len(location) == 1
    if not is_top_level and name in Settings.model_fields:
        return SetupError(f"{origin} is not a model's setting.", "Move it to the top level.")
    hint = "vLLM's own options go under engine_args."
    if not is_vllm_key(name) and (meant := _meant_key(name.lower(), is_top_level=is_top_level)):
        hint = f"Did you mean {meant}?"
    return SetupError(f"{origin} is not a setting.", hint)


def _meant_key(name: str, *, is_top_level: bool) -> str | None:
    """A key at the top level may be a typo for one of vLLM's flags too."""
    section = Settings if is_top_level else ModelSettings
    if is_top_level:
        flag = nearest(name.replace("_", "-"), NAMES, VLLM_FLAG_SIMILARITY)
        if flag and flag.replace("-", "_") not in section.model_fields:
            return flag
    return nearest(name, section.model_fields, 0.75)


def _origin(error: ErrorDetails, layers: Sequence[Layer]) -> str:
    """Return the flag, the variable or the config file's key that holds the wrong value."""
    name = str(error["loc"][0])
    candidates = [layer for layer in layers if name in layer.values]
    # engine_args and engine_env are merged from every source of settings, so the wrong value can
    # come from any of the sources.
    at_fault = [layer for layer in candidates if layer.values[name] == error["input"]] or candidates
    if at_fault and name in at_fault[-1].origins:
        return at_fault[-1].origins[name]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    return f"{merge(layers).get('config')}: {path[1:]}"
