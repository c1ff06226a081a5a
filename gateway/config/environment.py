"""Owns the process's environment variables and the `.env` file.

`load_env_file` writes to `os.environ` once, at start-up. The other functions only read, so a
reload can run in a thread while workers are being started.
"""

import io
import os
from dataclasses import dataclass
from pathlib import Path

import dotenv.parser
import dotenv.variables

from engines.errors import SetupError
from gateway.config.files import read_settings_text

ENV_PREFIX = "KVGATE_"


@dataclass(frozen=True)
class _Export:
    """The `.env` file that was read at start-up, and the variables that it added."""

    path: Path
    variables: dict[str, str]


_export: _Export | None = None


def load_env_file(path: Path = Path(".env")) -> None:
    """Export the file's variables, so that workers and libraries see ones such as HF_TOKEN.

    Only the first call in a process has an effect.
    """
    global _export
    if _export is None:
        variables = _read_env_file(path)
        os.environ.update(variables)
        _export = _Export(path, variables)


def exported_variables() -> dict[str, str]:
    """Return the variables that `.env` added to the environment at start-up."""
    return dict(_export.variables) if _export else {}


def shell_variables() -> dict[str, str]:
    """Return the environment without the variables that `.env` added to it."""
    exported = exported_variables()
    return {name: value for name, value in os.environ.items() if exported.get(name) != value}


def env_file_variables() -> dict[str, str]:
    """Read `.env` again. The result is empty in a program that never called `load_env_file`."""
    return _read_env_file(_export.path) if _export else {}


def current_variables() -> dict[str, str]:
    """Return the environment as it would be if the gateway started now, with today's `.env`."""
    return shell_variables() | env_file_variables()


def is_setting(variable: str) -> bool:
    """Return whether the variable is meant for kvgate, and not for workers or libraries."""
    return variable.upper().startswith(ENV_PREFIX) or variable == "VLLM_API_KEY"


def _read_env_file(path: Path) -> dict[str, str]:
    """Return the file's variables, except for those that the shell has already set."""
    if not path.is_file():
        return {}
    shell = shell_variables()
    values: dict[str, str] = {}
    # dotenv_values() would skip a malformed line, and would expand ${NAME} from os.environ, which
    # still holds the file's values from start-up.
    for binding in dotenv.parser.parse_stream(io.StringIO(read_settings_text(path))):
        if binding.error or (binding.key and binding.value is None):
            blanks = binding.original.string.removesuffix(binding.original.string.lstrip())
            line = binding.original.line + blanks.count("\n")
            raise SetupError(f"{path}, line {line}: can't read it.", "Write it as NAME=value.")
        if binding.key and binding.value is not None:
            parts = dotenv.variables.parse_variables(binding.value)
            values[binding.key] = "".join(part.resolve(shell | values) for part in parts)
    # For kvgate's own settings, an empty variable counts as not set.
    taken = {name for name, value in shell.items() if value or not is_setting(name)}
    return {name: value for name, value in values.items() if name not in taken}
