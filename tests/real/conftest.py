"""Real vLLM on the CPU. The first run installs it and downloads a 270 MB model."""

import os
from contextlib import ExitStack

import pytest

from engines.versions import CPU_SET
from engines.vllm.install import default_root, install
from tests.support.processes import Kvgate, Minio

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 600


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real"):
            item.add_marker(pytest.mark.timeout(3600))


@pytest.fixture(scope="session")
def vllm():
    return install(CPU_SET, default_root(), print)


@pytest.fixture(scope="module")
def real_gateway(vllm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    flags = ("--install-engine", "--served-model-name", "smol", "--log-dir", folder)
    flags += ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    state = {"XDG_STATE_HOME": str(folder), "XDG_DATA_HOME": str(folder)}
    with ExitStack() as stack:
        yield Kvgate.start(stack, folder, MODEL, *flags, env=state).ready(START_SECONDS)


@pytest.fixture
def start_minio(tmp_path):
    os.environ.update(Minio.CREDENTIALS)
    with ExitStack() as stack:

        def start(**options):
            server = Minio(tmp_path / "minio", **options)
            server.start()
            stack.callback(server.stop)
            return server

        yield start
