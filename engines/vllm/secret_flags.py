"""Keeps flags that hold a secret off an engine's command line, which `ps` shows to every user."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from engines.vllm import flags as vllm_flags
from engines.vllm.flags import Flag

# Matches a password in a URL, or a secret's name before its value, in JSON or in an option.
SECRET_TEXT = re.compile(
    r"""(?ix) ://[^\s"']*@
    | (
        (secret|passw(or)?d|credential|(api|access)[_-]key|(hf|auth|access|session)[_-]token) [\w-]*
        | \btoken
    ) ["']? \s* [=:]
    """
)


def without_secrets(command: Sequence[str], file: Path) -> tuple[str, ...]:
    """Return a `vllm serve` command that takes any such flags from a private config file.

    This blocks. The file's name must end in .yaml.
    """
    flags = vllm_flags.group(command[3:])
    # A flag moves with its repeats and its dotted parts, so that they keep their order.
    names = {_base_name(flag) for flag in flags if SECRET_TEXT.search("=".join(flag.words))}
    moved = [flag for flag in flags if _base_name(flag) in names and flag.name.startswith("--")]
    if not moved:
        return tuple(command)
    # vLLM takes only one config file, and puts its flags before the command line's.
    users_file = vllm_flags.value_of(flags, "--config")
    settings = (yaml.safe_load(Path(users_file).read_bytes()) if users_file else None) or {}
    for flag in moved:
        name = flag.words[0].partition("=")[0].removeprefix("--")
        settings.pop(name, None)
        settings[name] = list(flag.values)
    with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as output:
        yaml.safe_dump(settings, output, sort_keys=False)
    kept = (flag for flag in flags if flag not in moved and flag.name != "--config")
    return (*command[:3], "--config", str(file), *(word for flag in kept for word in flag.words))


def _base_name(flag: Flag) -> str:
    return flag.name.partition(".")[0]
