"""The `kvgate` command. `_MODULES` says which file defines each subcommand."""

import gc
import importlib
import io
import os
import signal
import sys

import typer

from engines.errors import SetupError
from gateway import __version__
from gateway.cli.process_title import hide_secrets
from gateway.database import StorageError
from gateway.errors import BadRequest
from gateway.telemetry import logs, streams

# Only the module of the requested command is imported, so that the command starts quickly.
_MODULES = {
    **{name: name for name in ("serve", "join", "run", "batch", "plan", "doctor", "status")},
    "explain": "status",
    **dict.fromkeys(
        ("logs", "reload", "restart", "drain", "resume", "sleep", "park", "wake", "stop"), "operate"
    ),
    **dict.fromkeys(("usage", "requests"), "usage"),
    **{name: name for name in ("connect", "bench", "cache", "config", "key", "kv")},
}
# These commands also accept kvgate's settings and vLLM's flags.
_OPEN_ENDED = ("serve", "join", "run", "batch", "doctor")
# These commands must go on even if their output is closed, or nobody reads it.
_LONG_RUNNING = ("serve", "join", "run", "batch")


def _options(version: bool = typer.Option(False, "--version", help="Show the version.")) -> None:
    """One OpenAI-compatible endpoint in front of vLLM workers."""


def _build(wanted: str) -> typer.Typer:
    """Return a Typer app with only the wanted command, or with all if the name is unknown."""
    cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    cli.callback(context_settings={"help_option_names": ["-h", "--help"]})(_options)
    for name in [wanted] if wanted in _MODULES else _MODULES:
        command = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        if isinstance(command, typer.Typer):
            cli.add_typer(command, name=name)
        elif name in _OPEN_ENDED:
            from gateway.cli.arguments import OpenEnded

            cli.command(cls=OpenEnded)(command)
        else:
            cli.command()(command)
    return cli


def main() -> None:
    hide_secrets()
    streams.reopen_closed()
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On an ASCII-only terminal, print "?" for other characters and do not crash.
        sys.stdout.reconfigure(errors="replace")
    if name in _LONG_RUNNING:
        streams.never_wait_or_fail()
    logs.configure()
    try:
        if name == "--version":
            print(f"kvgate {__version__}")
            return
        # Imported modules are never freed, so collecting garbage among them only slows the start.
        gc.disable()
        cli = _build(name)
        gc.freeze()
        gc.enable()
        cli(prog_name="kvgate")
    except (SetupError, StorageError, BadRequest) as error:
        logs.flush()
        sys.exit(f"kvgate: {error}")
    except PermissionError as error:
        logs.flush()
        sys.exit(f"kvgate: {error.filename or name}: {error.strerror}.")
    except KeyboardInterrupt:
        # Ctrl-C came while the command was being imported. Typer handles any later one.
        sys.exit(128 + signal.SIGINT)
    finally:
        _require_output_written()


def _require_output_written() -> None:
    """Exit with a message, and not a traceback, if the command's result could not be written."""
    try:
        sys.stdout.flush()
    except OSError as error:
        # Python flushes the stream once more as it exits, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(f"kvgate: Can't write to standard output: {error.strerror}.")
