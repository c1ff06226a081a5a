"""Tells vLLM's own config file from kvgate's, and reads it as kvgate's settings.

vLLM puts the file's settings before the command line's flags, and the last value of a flag wins.
kvgate orders `engine_args` in the same way, so the file's settings become the first of those.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from engines.errors import SetupError
from engines.vllm import flags
from engines.vllm.config_file import is_vllm_key, words_of
from engines.vllm.flag_names import NAMES
from gateway.config.typos import VLLM_FLAG_SIMILARITY, nearest
from gateway.config.yaml_file import read_yaml


def vllm_only_keys(values: Mapping[str, Any], own_settings: Collection[str]) -> list[str]:
    return [name for name in values if name not in own_settings and is_vllm_key(name)]


def as_settings(
    values: dict[str, Any], path: Path, own_settings: Collection[str]
) -> dict[str, Any]:
    """Return a config file's `values` as kvgate's settings, whichever kind of file it is."""
    vllm_only = vllm_only_keys(values, own_settings)
    if not vllm_only:
        return values
    typed = read_yaml(path, typed=True)
    names = {str(key): str(key).replace("-", "_") for key in typed}
    for key, name in names.items():
        if (name in own_settings or name == "version") and not is_vllm_key(name):
            raise SetupError(
                f"{path} mixes two kinds of file: {key} is kvgate's setting, and "
                f"{vllm_only[0].replace('_', '-')} is vLLM's.",
                "Put vLLM's options under engine_args, or give kvgate's as flags.",
            )
    words: list[str] = []
    for key, value in typed.items():
        if names[str(key)] not in own_settings:
            _refuse_typo(str(key), path, own_settings)
            words += words_of(str(key), value)
    for flag in flags.group(words):
        if reason := flags.collision(flag):
            raise SetupError(f"{path}: {flag.name[2:]} can't be used: {reason}.", "Leave it out.")
    shared = {name: value for name, value in values.items() if name in own_settings}
    return shared | {"engine_args": words}


def _refuse_typo(key: str, path: Path, own_settings: Collection[str]) -> None:
    name = key.replace("_", "-").partition(".")[0]
    # vLLM takes any beginning of a flag. kvgate would miss its own flags in such a spelling.
    meanings = [known for known in NAMES if known.startswith(name)]
    is_abbreviation = len(meanings) == 1 and meanings[0] not in map(_dashed, own_settings)
    if is_vllm_key(key) or is_abbreviation:
        return
    known = [*NAMES, *map(_dashed, own_settings)]
    if meant := nearest(name.lower(), known, VLLM_FLAG_SIMILARITY):
        raise SetupError(
            f"{path}: {key} is not a setting of vLLM's or kvgate's.",
            f"Did you mean {meant}? If it is a newer vLLM's flag, give it on the command line.",
        )


def _dashed(name: str) -> str:
    return name.replace("_", "-")
