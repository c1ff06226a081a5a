"""Runs many command lines in one process, because their imports take about a second each time."""

import io
import json
import runpy
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path


def run_all(command_lines, environment=None):
    """Return the exit status and the standard output of each command line."""
    script = [sys.executable, "-P", __file__, *command_lines]
    return json.loads(subprocess.check_output(script, env=environment, timeout=80))


def run_here(command_line):
    sys.argv = shlex.split(command_line.removeprefix("python -m "))
    status = 0
    with redirect_stdout(io.StringIO()) as output:
        try:
            if command_line.startswith("python -m "):
                runpy.run_module(sys.argv[0], run_name="__main__")
            else:
                program = Path(sys.executable).with_name(sys.argv[0])
                runpy.run_path(str(program), run_name="__main__")
        except SystemExit as stop:
            # Python prints a message that is given in place of a status, and exits with 1.
            status = 1 if isinstance(stop.code, str) else stop.code or 0
    return status, output.getvalue()


if __name__ == "__main__":
    print(json.dumps([run_here(command_line) for command_line in sys.argv[1:]]))
