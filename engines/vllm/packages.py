"""What is installed beside a `vllm` program, found out without importing any of it."""

import json
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from engines.versions import Versions

_ASK = """
import importlib.metadata as m, json
names = ("vllm", "lmcache", "boto3", "kvcached")
print(json.dumps({n: d.version for n in names for d in list(m.distributions(name=n))[:1]}))
"""
_ASK_SECONDS = 30


@dataclass(frozen=True)
class Installed:
    python: str | None  # None if the program is a wrapper that we can't see through
    packages: Mapping[str, str]

    @property
    def versions(self) -> Versions:
        return Versions(self.packages.get("vllm"), self.packages.get("lmcache"))

    def lacks(self, package: str) -> bool:
        """True only when that is certain."""
        return self.python is not None and package not in self.packages


def inspect(program: Path, environment: Mapping[str, str]) -> Installed:
    for python in _interpreters(program, environment):
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            answer = subprocess.run(
                [python, "-c", _ASK],
                env=environment,
                capture_output=True,
                check=True,
                timeout=_ASK_SECONDS,
            )
            if "vllm" in (packages := json.loads(answer.stdout.splitlines()[-1])):
                return Installed(python, packages)
    return Installed(None, {})


def _interpreters(program: Path, environment: Mapping[str, str]) -> Iterator[str]:
    with program.open("rb") as file:
        first, *rest = file.read(4096).decode(errors="replace").split("\n")
    interpreter = first.removeprefix("#!").strip()
    if interpreter.startswith("/") and Path(interpreter).name.startswith("python"):
        yield interpreter
    elif "python" in first or any("python" in line for line in rest):
        # A shell wrapper, such as pip writes for a long path.
        for path in (str(program.parent), environment.get("PATH")):
            if found := shutil.which("python3", path=path):
                yield found
