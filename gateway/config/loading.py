"""Gathers the settings, and says in one line what is wrong with them."""

import difflib
import logging
import os
import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from engines.errors import SetupError
from gateway.config.files import read_config, read_env_file
from gateway.config.keys import NamedKey
from gateway.config.settings import ENV_PREFIX, IDENTIFYING, ModelSettings, Settings

log = logging.getLogger(__name__)

_RIVALS: tuple[tuple[str, str, Any], ...] = (
    ("api_key", "no_auth", False),
    ("model", "static_backends", []),
    ("model", "static_models", []),
    ("static_backends", "static_models", []),
    ("static_backends", "model", None),
    ("static_backends", "served_model_name", []),
)
_CUMULATIVE = {"engine_args", "engine_env"}
_OVERRIDABLE = ModelSettings.model_fields.keys() - IDENTIFYING - _CUMULATIVE
WITHOUT_FLAGS = {"models", "keys"}

# Kubernetes describes every Service whose name starts with "kvgate" in variables like these.
_SERVICE_LINK = re.compile(r"KVGATE_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP)\w*)")


class _Layer(IntEnum):
    FILE = 0  # or not set at all
    ENV_FILE = 1
    ENVIRONMENT = 2
    FLAG = 3


_from_env_file: dict[str, str] = {}


def load_env_file(path: Path = Path(".env")) -> None:
    """Add the file's variables to ours, so that HF_TOKEN and its like reach the workers too."""
    values = read_env_file(path) if path.is_file() else {}
    while _from_env_file:  # what an earlier version of the file said
        name, value = _from_env_file.popitem()
        if os.environ.get(name) == value:
            del os.environ[name]
    for name, value in values.items():
        if name not in os.environ or (_is_ours(name) and not os.environ[name]):
            os.environ[name] = _from_env_file[name] = value


def for_workers_from_env_file() -> dict[str, str]:
    return {name: value for name, value in _from_env_file.items() if not _is_ours(name)}


def _is_ours(variable: str) -> bool:
    return variable.startswith(ENV_PREFIX) or variable == "VLLM_API_KEY"


def inherited(variable: str) -> str | None:
    """Its value, if the shell that started us has it too."""
    value = os.environ.get(variable)
    return None if value == _from_env_file.get(variable) else value


def load_settings(flags: Mapping[str, Any] | None = None) -> Settings:
    flags = flags or {}
    _check_variables()
    try:
        settings = _accumulated(Settings(**_overruled(flags), **flags), flags)
    except ValidationError as error:
        raise _explain(error.errors()[0], flags) from None
    # A file's entry for one model beats the file's top level, but not a flag or a variable.
    above = {name for name in _OVERRIDABLE if _layer(name, flags) > _Layer.FILE}
    forced = {name: getattr(settings, name) for name in above}
    return settings.model_copy(
        update={"models": [m.model_copy(update=forced) for m in settings.models]}
    )


def _accumulated(settings: Settings, flags: Mapping[str, Any]) -> Settings:
    """What goes to the engines is added up over the layers, where all else is replaced."""
    if all(_layer(name, flags) is _Layer.FILE for name in _CUMULATIVE):
        return settings
    file = read_config(settings.config) if settings.config else {}
    variables = {name: os.environ.get(ENV_PREFIX + name.upper()) for name in _CUMULATIVE}
    lowest, middle, highest = (
        ModelSettings(**{name: layer[name] for name in _CUMULATIVE if layer.get(name)})
        for layer in (file, variables, flags)
    )
    settings = settings.model_copy(update=lowest.model_dump(include=_CUMULATIVE))
    return settings.overridden_by(middle).overridden_by(highest)


def _layer(field: str, flags: Mapping[str, Any]) -> _Layer:
    variable = ENV_PREFIX + field.upper()
    if field in flags:
        return _Layer.FLAG
    if inherited(variable):
        return _Layer.ENVIRONMENT
    return _Layer.ENV_FILE if os.environ.get(variable) else _Layer.FILE


def _overruled(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Of two settings that exclude each other, the one from the lower layer gives way."""
    return {
        loser: unset
        for winner, loser, unset in _RIVALS
        if _layer(winner, flags) > _layer(loser, flags)
    }


def nearest(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), 1, cutoff)), None)


def flag_name(field: str) -> str:
    """A flag that is repeated, once for each value, is in the singular."""
    name = field.removesuffix("s") if field in ("engine_args", "cache_options") else field
    return f"--{name.replace('_', '-')}"


def _check_variables() -> None:
    for variable, value in list(os.environ.items()):
        if not variable.upper().startswith(ENV_PREFIX):
            continue
        name = variable[len(ENV_PREFIX) :].lower()
        if _SERVICE_LINK.fullmatch(variable) or (name.endswith("port") and "://" in value):
            del os.environ[variable]
        elif name not in Settings.model_fields:
            if meant := nearest(name, Settings.model_fields.keys() - WITHOUT_FLAGS):
                hint = f"Did you mean {ENV_PREFIX}{meant.upper()}?"
                raise SetupError(f"{variable} is not a setting.", hint)
            # It may be the user's own, such as a KVGATE_URL for their scripts.
            log.warning("%s is not a setting and is ignored; see `kvgate serve --help`.", variable)


def _explain(error: ErrorDetails, flags: Mapping[str, Any]) -> SetupError:
    location, message = error["loc"], error["msg"].removeprefix("Value error, ").rstrip(".")
    if not location:
        return SetupError(f"{message}.", "See `kvgate serve --help`.")
    key = _origin(location, flags)
    if error["type"] == "extra_forbidden":
        name, top_level = str(location[-1]), len(location) == 1
        if location[0] == "keys":
            return SetupError(
                f"{key} is not a setting.", f"Use {', '.join(NamedKey.model_fields)}."
            )
        if not top_level and name in Settings.model_fields:
            return SetupError(f"{key} is not a model's setting.", "Move it to the top level.")
        meant = nearest(name.lower(), (Settings if top_level else ModelSettings).model_fields, 0.75)
        hint = f"Did you mean {meant}?" if meant else "vLLM's own options go under engine_args."
        return SetupError(f"{key} is not a setting.", hint)
    # The value is left out: it may be a secret in the wrong place.
    return SetupError(f"{key} is not valid.", f"{message[0].upper()}{message[1:]}.")


def _origin(location: tuple[int | str, ...], flags: Mapping[str, Any]) -> str:
    field = str(location[0])
    variable = ENV_PREFIX + field.upper()
    if field in flags:
        return flag_name(field)
    if os.environ.get(variable):
        return variable
    if field == "api_key" and os.environ.get("VLLM_API_KEY"):
        return "VLLM_API_KEY"
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return f"{flags.get('config') or os.environ.get('KVGATE_CONFIG')}: {path[1:]}"
