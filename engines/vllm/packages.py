"""Lists the packages in a `vllm` program's Python environment, without importing them."""

import json
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from engines.versions import Versions, release

_LIST_SCRIPT = """
import importlib.metadata as m, json
names = "vllm lmcache awscrt kvcached torch flashinfer-python".split()
names += ["nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12"]
print(json.dumps({n: d.version for n in names for d in list(m.distributions(name=n))[:1]}))
"""
_LIST_SECONDS = 30


@dataclass(frozen=True)
class Installed:
    """The Python that runs a `vllm` program, and the versions of the packages that kvgate uses."""

    # The interpreter's path, or None if `vllm` is a wrapper whose Python could not be found.
    python: str | None
    packages: Mapping[str, str]

    @property
    def versions(self) -> Versions:
        return Versions(self.packages.get("vllm"), self.packages.get("lmcache"))

    @property
    def cuda_major(self) -> int | None:
        """The major version of the CUDA that this vLLM's PyTorch was built for."""
        for name in ("nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12"):
            if version := release(self.packages.get(name)):
                return version[0]
        return None

    def lacks(self, package: str) -> bool:
        """Return whether a package is surely missing. If `python` is unknown, nothing is sure."""
        return self.python is not None and package not in self.packages


def inspect(program: Path, environment: Mapping[str, str]) -> Installed:
    for python in _interpreters(program, environment):
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            answer = subprocess.run(
                [python, "-c", _LIST_SCRIPT],
                env=environment,
                capture_output=True,
                check=True,
                timeout=_LIST_SECONDS,
            )
            packages = json.loads(answer.stdout.splitlines()[-1])
            if "vllm" in packages:
                return Installed(python, packages)
    return Installed(None, {})


def _interpreters(program: Path, environment: Mapping[str, str]) -> Iterator[str]:
    """Yield the Python interpreters that a program may run under, the likeliest first."""
    with program.open("rb") as file:
        first, *rest = file.read(4096).decode(errors="replace").split("\n")
    interpreter = first.removeprefix("#!").strip()
    if interpreter.startswith("/") and Path(interpreter).name.startswith("python"):
        yield interpreter
    elif "python" in first or any("python" in line for line in rest):
        # `vllm` is a shell wrapper. pip writes one when the interpreter's path is long.
        for path in (str(program.parent), environment.get("PATH")):
            if found := shutil.which("python3", path=path):
                yield found
