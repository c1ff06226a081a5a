import gc
import os
import signal
import sys
from contextlib import AsyncExitStack, ExitStack, nullcontext
from functools import partial

import pytest
import trustme
import uvloop
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from tests.support import forked_sim
from tests.support.cluster import Cluster
from tests.support.processes import Kvgate, RedisServer
from tests.support.s3 import s3_in_memory

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.register_profile("thorough", max_examples=1500, deadline=None, database=None)
settings.load_profile("quick")
# Hypothesis also draws constants from the modules imported so far, so that a test's examples would
# depend on which tests ran before it.
providers.is_local_module_file = lambda _: False

MARKS_THAT_DOWNLOAD = ("real", "browser", "deploy", "agents", "slurm", "open_webui")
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


def pytest_xdist_auto_num_workers():
    """Most tests wait for longer than they compute, so each core can run several at once."""
    return 3 * len(os.sched_getaffinity(0))


def pytest_configure():
    for name in list(os.environ):
        if name.startswith(
            ("KVGATE_", "VLLM_API_KEY", "LMCACHE_", "AWS_", "OTEL_", "SLURM_", "OPENAI_")
        ):
            del os.environ[name]
    # Without bytecode, each of hundreds of processes would compile the source again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # A shell's background job ignores SIGINT, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(NO_REPORTING_HOME, CUDA_VISIBLE_DEVICES="")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the imported modules, where each pass would stall a test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def one_authority(tmp_path_factory):
    """A file of one certificate, since each process takes 50 ms to load the system's."""
    path = tmp_path_factory.mktemp("tls") / "authority.pem"
    trustme.CA().cert_pem.write_to_path(path)
    return str(path)


@pytest.fixture(autouse=True)
def own_folder_and_environment(request, tmp_path, monkeypatch, one_authority):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    os.environ["XDG_STATE_HOME"] = str(tmp_path / "state")
    os.environ["XDG_DATA_HOME"] = str(tmp_path / "data")
    if not any(map(request.node.get_closest_marker, MARKS_THAT_DOWNLOAD)):
        os.environ["SSL_CERT_FILE"] = one_authority
        os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session", autouse=True)
def sim_program():
    with forked_sim.installed():
        yield


@pytest.fixture(autouse=True)
def sim_in_forks(request):
    is_unforked = any(map(request.node.get_closest_marker, ("unforked_sim", *MARKS_THAT_DOWNLOAD)))
    with nullcontext() if is_unforked else forked_sim.forking():
        yield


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
