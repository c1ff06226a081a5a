"""The hooks that shorten a start, in a Python whose vLLM is a few empty files."""

import subprocess
import sys

import pytest

from engines.cache.plugin.kvgate_start import LOADER
from engines.paths import PLUGIN_FOLDER


@pytest.fixture
def run(tmp_path):
    def run(files, script):
        for name, source in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        environment = {"PYTHONPATH": f"{PLUGIN_FOLDER}:{tmp_path}"}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    return run


def test_the_collector_rests_only_during_the_large_imports_even_if_one_fails(run):
    say = "import gc; print(gc.isenabled())\n"
    files = {
        "vllm/__init__.py": f"import vllm.entrypoints.cli.serve\n{say}",
        "vllm/entrypoints/cli/serve.py": "",
        "vllm/v1/engine/core.py": "raise ImportError",
        "vllm/late.py": say,
    }
    script = (
        "import gc, vllm\ntry: import vllm.v1.engine.core\nexcept ImportError: import vllm.late"
    )
    script += "\nprint(gc.get_freeze_count() > 1000)"
    assert run(files, script).split() == ["False", "True", "True"]


def test_a_vllm_with_another_loader_still_starts(run):
    files = {"vllm/__init__.py": "", f"{LOADER.replace('.', '/')}.py": "print('imported')"}
    assert run(files, f"import {LOADER}") == "imported\n"
