"""Reads the file that `--config` names, which is either a kvgate.yaml or vLLM's own config file."""

import difflib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from engines.errors import SetupError
from engines.vllm import flags
from engines.vllm.config_file import is_vllm_key, words_of
from engines.vllm.flag_names import NAMES
from gateway.config.yaml_file import read_yaml

CONFIG_VERSION = 1
# An unknown key that is at least this similar to one of vLLM's flags (1 is identical) is refused as
# a typo. Other unknown keys are passed on, since they may be flags of a newer vLLM.
VLLM_FLAG_SIMILARITY = 0.85


def read_config(path: Path) -> dict[str, Any]:
    """Return the file's values under the names of settings. They are not yet validated."""
    values = _by_setting_name(read_yaml(path), path)
    if (version := values.pop("version", CONFIG_VERSION)) not in (CONFIG_VERSION, "1"):
        cause = f"{path}: version: {version} is not a format that this kvgate reads."
        raise SetupError(cause, f"Upgrade kvgate, or write version: {CONFIG_VERSION}.")
    if isinstance(models := values.get("models"), list):
        values["models"] = [_by_setting_name(e, path) if isinstance(e, dict) else e for e in models]
    return values


def read_either_kind(path: Path, settings: Collection[str]) -> dict[str, Any]:
    """Return the values of a kvgate.yaml, or of a vLLM config file, under kvgate's setting names.

    A file is vLLM's if it has a key that vLLM knows and `settings` lacks. Such keys become the
    first `engine_args`, so that flags on the command line override them, as they do in vLLM.
    """
    values = read_config(path)
    vllms_key = next((name for name in values if name not in settings and is_vllm_key(name)), None)
    if not vllms_key:
        return values
    words: list[str] = []
    for key, value in read_yaml(path, typed=True).items():
        name = str(key).replace("-", "_")
        if name not in (*settings, "version"):
            _refuse_typo(str(key), path, [setting.replace("_", "-") for setting in settings])
            words += words_of(str(key), value)
        elif not is_vllm_key(name):
            raise SetupError(
                f"{path} mixes two kinds of file: {key} is kvgate's setting, and "
                f"{vllms_key.replace('_', '-')} is vLLM's.",
                "Put vLLM's options under engine_args, or give kvgate's as flags.",
            )
    for flag in flags.group(words):
        if reason := flags.collision(flag):
            raise SetupError(f"{path}: {flag.name[2:]} can't be used: {reason}.", "Leave it out.")
    return {name: values[name] for name in values if name in settings} | {"engine_args": words}


def nearest(name: str, known: Iterable[str], similarity: float = 0.8) -> str | None:
    """Return the known name of which `name` is probably a misspelling, or None."""
    return next(iter(difflib.get_close_matches(name, list(known), 1, similarity)), None)


def _by_setting_name(section: dict[Any, Any], path: Path) -> dict[str, Any]:
    """Turn dashes in keys into underscores, and drop each key that has no value."""
    values: dict[str, Any] = {}
    for key, value in section.items():
        if (name := str(key).replace("-", "_")) in values:
            raise SetupError(f"{path}: {name} is set twice.", "Keep one of them.")
        if value is not None:
            values[name] = value
    return values


def _refuse_typo(key: str, path: Path, own_flags: list[str]) -> None:
    name = key.replace("_", "-").partition(".")[0]
    # vLLM accepts abbreviations, such as `max-model` for `max-model-len`, so they are no typos. But
    # a flag that kvgate also reads must be spelt in full, or kvgate would miss it.
    meanings = [known for known in NAMES if known.startswith(name)]
    if is_vllm_key(key) or (len(meanings) == 1 and meanings[0] not in own_flags):
        return
    if meant := nearest(name.lower(), [*NAMES, *own_flags], VLLM_FLAG_SIMILARITY):
        raise SetupError(
            f"{path}: {key} is not a setting of vLLM's or kvgate's.",
            f"Did you mean {meant}? If it is a newer vLLM's flag, give it on the command line.",
        )
