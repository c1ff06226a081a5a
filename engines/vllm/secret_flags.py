"""Keeps flags that hold a secret off an engine's command line, which `ps` shows to every user."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from engines.atomic import replacing
from engines.text import SECRET_TEXT
from engines.vllm import flags as vllm_flags
from engines.vllm.flags import Flag


def without_secrets(command: Sequence[str], file: Path) -> tuple[str, ...]:
    """Move the flags that hold secrets into a private `--config` file, and return the new command.

    This blocks. The file's name must end in .yaml.
    """
    flags = vllm_flags.group(command[3:])
    # If `--x.key` holds a secret, every `--x` and `--x.*` moves, so that they keep their order.
    names = {_base_name(flag) for flag in flags if SECRET_TEXT.search("=".join(flag.words))}
    moved = [flag for flag in flags if _base_name(flag) in names and flag.name.startswith("--")]
    if not moved:
        return tuple(command)
    # vLLM takes only one config file, so the user's own is merged into the new one.
    users_file = vllm_flags.value_of(flags, "--config")
    settings = (yaml.safe_load(Path(users_file).read_bytes()) if users_file else None) or {}
    for flag in moved:
        name = flag.words[0].partition("=")[0].removeprefix("--")
        settings.pop(name, None)
        settings[name] = list(flag.values)
    with replacing(file) as draft:
        draft.write_text(yaml.safe_dump(settings, sort_keys=False))
    kept = (flag for flag in flags if flag not in moved and flag.name != "--config")
    return (*command[:3], "--config", str(file), *(word for flag in kept for word in flag.words))


def _base_name(flag: Flag) -> str:
    return flag.name.partition(".")[0]
