"""Loads the settings for a command or a reload, and explains a wrong one in a single line."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from engines.errors import SetupError
from engines.vllm.config_file import is_vllm_key
from engines.vllm.flag_names import NAMES
from gateway.config.config_file import VLLM_FLAG_SIMILARITY, nearest
from gateway.config.environment import ENV_PREFIX
from gateway.config.field_types import key_of, problem_of
from gateway.config.keys import NamedKey, PerUser
from gateway.config.model_settings import ModelSettings, SlurmSettings
from gateway.config.presets import Preset
from gateway.config.settings import FILE_ONLY, Settings
from gateway.config.source import LayeredSource

log = logging.getLogger(__name__)

_SECTIONS: dict[object, type[BaseModel]] = {
    "keys": NamedKey,
    "per_user": PerUser,
    "presets": Preset,
    "slurm": SlurmSettings,
}


def load_settings(
    flags: Mapping[str, Any] | None = None, of_front: Mapping[str, Any] | None = None
) -> Settings:
    """Read the config file and the variables afresh, or raise a SetupError that names the cause.

    Under `kvgate join`, `of_front` holds the settings that the front gateway sent, which replace
    the config file. This changes no global state, so it is safe to call from a thread.
    """
    source = LayeredSource(Settings, flags or {}, of_front)
    for variable in source.unknown_variables:
        name = variable[len(ENV_PREFIX) :].lower()
        if meant := nearest(name, Settings.model_fields.keys() - FILE_ONLY):
            hint = f"Did you mean {ENV_PREFIX}{meant.upper()}?"
            raise SetupError(f"{variable} is not a setting.", hint)
        # The variable may be the user's own, such as a KVGATE_URL for their scripts.
        log.warning("%s is not a setting and is ignored; see `kvgate serve --help`.", variable)
    try:
        return Settings(_build_sources=((source,), {}))
    except ValidationError as error:
        raise _explain(error.errors()[0], source) from None


def _explain(error: ErrorDetails, source: LayeredSource) -> SetupError:
    if not (location := error["loc"]):
        return SetupError(problem_of(error), "See `kvgate serve --help`.")
    origin, name = _origin(error, source), str(location[-1])
    if error["type"] != "extra_forbidden":
        problem = problem_of(error)
        return SetupError(f"{origin} is not valid.", problem[0].upper() + problem[1:])
    cause = f"{origin} is not a setting."
    if sections := [_SECTIONS[part] for part in location[:-1] if part in _SECTIONS]:
        return SetupError(cause, f"Use {', '.join(sections[-1].model_fields)}.")
    if name in Settings.model_fields:
        return SetupError(f"{origin} is not a model's setting.", "Move it to the top level.")
    section = Settings if len(location) == 1 else ModelSettings
    meant = nearest(name.lower(), section.model_fields, 0.75)
    # A file counts as vLLM's config if it has one of vLLM's keys. That key may be the misspelt one,
    # so look for a similar name among vLLM's flags too.
    flag = nearest(name.lower().replace("_", "-"), NAMES, VLLM_FLAG_SIMILARITY)
    if flag and section is Settings and flag.replace("-", "_") not in section.model_fields:
        meant = flag
    if is_vllm_key(name) or not meant:
        return SetupError(cause, "vLLM's own options go under engine_args.")
    return SetupError(cause, f"Did you mean {meant}?")


def _origin(error: ErrorDetails, source: LayeredSource) -> str:
    """Return the flag, the variable or the config file's key that holds the wrong value."""
    for origin, name, value in reversed(source.origins):
        # These two settings are joined from all sources, so find the one with the rejected value.
        is_innocent = name in ("engine_args", "engine_env") and value != error["input"]
        if name == error["loc"][0] and value is not None and not is_innocent:
            return str(origin)
    return f"{source.path or 'The front'}: {key_of(error)}"
