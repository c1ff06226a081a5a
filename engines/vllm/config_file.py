"""Turns the settings of vLLM's own `--config` file into flags, as vLLM does."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from engines.trust import require_trusted
from engines.vllm import flags as vllm_flags
from engines.vllm.flag_names import NAMES, SWITCHES
from engines.vllm.flags import Flag

_SWITCHES_OFF = frozenset(off for name in SWITCHES for off in vllm_flags.opposites(f"--{name}"))


def is_vllm_key(key: str) -> bool:
    name = key.replace("_", "-").partition(".")[0]
    return name in NAMES or f"--{name}" in _SWITCHES_OFF


def words_of(key: str, value: Any) -> list[str]:
    """Return the words of the command line that one of the file's settings stands for."""
    name, dot, member = key.partition(".")
    name = name.replace("_", "-")
    flag = f"--{name}{dot}{member}"
    if value is None or value == []:
        return []
    if isinstance(value, dict) or (member and not isinstance(value, str)):
        return [flag, json.dumps(value, default=str)]
    if value is False:
        return [f"--no-{name}"] if name in SWITCHES else []
    if value is True:
        return [flag]
    if isinstance(value, list):
        return [flag, *map(_word_of_item, value)]
    # After an equals sign, a value that starts with a dash is not taken for a flag.
    return [f"{flag}={value}"]


def _word_of_item(item: object) -> str:
    return json.dumps(item, default=str) if isinstance(item, dict) else str(item)


def with_config_file(flags: Sequence[Flag]) -> list[Flag]:
    """Return the flags in a `--config` file that is passed on to vLLM, and then the others."""
    path = vllm_flags.value_of(flags, "--config")
    if path:
        require_trusted(Path(path))
    try:
        settings: Mapping[str, Any] = dict(yaml.safe_load(Path(path).read_bytes())) if path else {}
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        # vLLM itself reports an unreadable --config file when it starts.
        settings = {}
    # Stored KV is matched to its engine by these flags. A new spelling would make it unusable.
    words = [f"--{name}={value}" for name, value in settings.items() if value is not False]
    words += [f"--no-{name}" for name, value in settings.items() if value is False]
    return [*vllm_flags.group(words), *flags]
