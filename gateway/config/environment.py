"""Owns the process's environment variables and the `.env` file.

`load_env_file` writes to `os.environ` once, at start-up. The other functions only read, so a
reload can run in a thread while workers are being started.
"""

import io
import os
from pathlib import Path

import dotenv.parser
import dotenv.variables

from gateway.config.files import LineError, read_text

ENV_PREFIX = "KVGATE_"

# These are the `.env` file that was read at start-up, and the variables that it added.
_env_file: Path | None = None
_exported: dict[str, str] = {}


def load_env_file(path: Path = Path(".env")) -> None:
    """Export the file's variables, so that workers and libraries see ones such as HF_TOKEN.

    Only the first call in a process has an effect.
    """
    global _env_file, _exported
    if not _env_file:
        _env_file, _exported = path, _read(path)
        os.environ.update(_exported)


def shell_variables() -> dict[str, str]:
    """Return the environment without the variables that `.env` added to it."""
    return {name: value for name, value in os.environ.items() if _exported.get(name) != value}


def env_file_variables() -> dict[str, str]:
    """Read `.env` again. The result is empty in a program that never called `load_env_file`."""
    return _read(_env_file) if _env_file else {}


def current_variables() -> dict[str, str]:
    """Return the environment as it would be if the gateway started now, with today's `.env`."""
    return shell_variables() | env_file_variables()


def changed_worker_variables() -> list[str]:
    """Name the workers' variables, such as HF_TOKEN, that have changed in `.env` since start-up."""
    changed = env_file_variables().items() ^ _exported.items()
    return sorted({name for name, _ in changed if not _is_setting(name)})


def _is_setting(variable: str) -> bool:
    """Return whether the variable is meant for kvgate, and not for workers or libraries."""
    return variable.upper().startswith(ENV_PREFIX) or variable == "VLLM_API_KEY"


def _read(path: Path) -> dict[str, str]:
    """Return the file's variables, except for those that the shell has already set."""
    # Path.is_file would raise in a folder that the user may not enter, as after `sudo -u`.
    if not os.path.isfile(path):  # noqa: PTH113
        return {}
    shell = shell_variables()
    values: dict[str, str] = {}
    # dotenv_values() would skip a malformed line, and would expand ${NAME} from os.environ, which
    # still holds the file's values from start-up.
    for binding in dotenv.parser.parse_stream(io.StringIO(read_text(path, needs_trust=True))):
        if binding.key and binding.value is not None and not binding.error:
            parts = dotenv.variables.parse_variables(binding.value)
            values[binding.key] = "".join(part.resolve(shell | values) for part in parts)
        elif binding.key or binding.error:
            blanks = binding.original.string.removesuffix(binding.original.string.lstrip())
            line = binding.original.line + blanks.count("\n")
            raise LineError(path, line, "can't read it", "Write it as NAME=value.")
    # For kvgate's own settings, an empty variable counts as not set.
    taken = {name for name, value in shell.items() if value or not _is_setting(name)}
    return {name: value for name, value in values.items() if name not in taken}
