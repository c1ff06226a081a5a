import os
import signal
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import pytest
import uvloop
from hypothesis import settings

from tests.support.cluster import Cluster
from tests.support.processes import Kvgate, RedisServer
from tests.support.s3 import s3_in_memory

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

NO_REPORTING_HOME = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "LMCACHE_TRACK_USAGE": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "MINIO_UPDATE": "off",
}


def pytest_asyncio_loop_factories():
    """The gateway runs on uvloop, whose clock and timers differ from asyncio's."""
    return {"uvloop": uvloop.new_event_loop}


def pytest_configure():
    for name in list(os.environ):
        if name.startswith(
            ("KVGATE_", "VLLM_API_KEY", "LMCACHE_", "AWS_", "OTEL_", "SLURM_", "OPENAI_")
        ):
            del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the tests start hundreds of processes
    # A shell's background job ignores SIGINT, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(NO_REPORTING_HOME, CUDA_VISIBLE_DEVICES="")


@pytest.fixture(autouse=True)
def own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    os.environ["XDG_STATE_HOME"] = str(tmp_path / "state")
    os.environ["XDG_DATA_HOME"] = str(tmp_path / "data")
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
async def cluster():
    """Engines and gateways in this process, talking over real sockets."""
    async with AsyncExitStack() as stack:
        yield Cluster(stack)


@pytest.fixture
def kvgate(tmp_path):
    """Starts the command as a user would."""
    with ExitStack() as stack:
        yield partial(Kvgate.start, stack, tmp_path)


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3():
    os.environ.update(AWS_ACCESS_KEY_ID="test-user", AWS_SECRET_ACCESS_KEY="test-secret-0123")
    with s3_in_memory() as server:
        yield server
