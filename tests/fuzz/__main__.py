"""Runs one of targets.py's checks under the fuzzer Atheris: python -m tests.fuzz TARGET SECONDS.

An input that fails is saved in the current folder, as crash-*.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gateway"]):
    from tests.fuzz import targets

name, seconds = sys.argv[1:]
target = getattr(targets, name)
with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(targets.SEEDS[target]):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([name, corpus, f"-max_total_time={seconds}", "-timeout=30"], target)
    atheris.Fuzz()
