"""Model look-ups against a mock of Hugging Face, and against caches that its library writes."""

import asyncio
import errno
import hashlib
import json
import os
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from huggingface_hub import constants, hf_hub_download

from engines.errors import SetupError
from engines.models import hub, hub_query
from engines.models.files import ModelFiles, hub_cache
from engines.process.tree import is_alive
from engines.tasks import cancel
from tests.support.cluster import until

COMMIT = "c0ffee" * 6 + "c0ff"
CONFIG = {"num_hidden_layers": 2}
INDEX = {"metadata": {"total_size": 99_999}, "weight_map": {"a": "1.st", "b": "2.st", "c": "2.st"}}


class MockHub(ThreadingHTTPServer):
    """Serves org/m, with the headers that Hugging Face sends."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_HOME": "hf", "HF_HUB_DISABLE_XET": "1"}
        self.files = {"config.json": json.dumps(CONFIG).encode(), "model.safetensors": bytes(5000)}
        self.missing_status = 404
        self.redirect_to = None
        self.requests = []
        self.may_answer = threading.Event()
        self.may_answer.set()


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path, self.headers))
        self.server.may_answer.wait(30)
        content = self.server.files.get(self.path.rpartition("/")[2])
        if content is None:
            self.send_response(self.server.missing_status)
        elif self.server.redirect_to:
            self.send_response(302)
            self.send_header("location", self.server.redirect_to + self.path)
            self.send_header("x-linked-size", str(len(content)))
            content = None
        else:
            self.send_response(200)
            self.send_header("x-repo-commit", COMMIT)
            self.send_header("etag", hashlib.sha256(content).hexdigest())
        self.send_header("content-length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def serve_mock():
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.may_answer.set()
        server.shutdown()


mock = pytest.fixture(serve_mock, name="mock")
storage = pytest.fixture(serve_mock, name="storage")


@pytest.fixture
def in_process(mock, monkeypatch):
    """Runs the query without a child process, for tests that do not depend on its variables."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, mock.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", mock.url)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "_query", lambda model, revision, _: hub_query.query(model, revision))


def download(name, environment):
    """Put a file into the cache as vLLM would, and return its snapshot folder."""
    return Path(hf_hub_download("org/m", name, cache_dir=hub_cache(environment))).parent


@pytest.mark.parametrize("missing_status", [404, 403])
def test_each_shard_is_measured_and_nothing_is_stored(mock, missing_status):
    mock.missing_status = missing_status
    del mock.files["model.safetensors"]
    mock.files["pytorch_model.bin.index.json"] = json.dumps(INDEX).encode()
    mock.files |= {"1.st": bytes(100), "2.st": bytes(50)}
    assert hub.describe("org/m", mock.environment, "refs/pr/1") == hub.Description(CONFIG, 150)
    assert all(path.startswith("/org/m/resolve/refs%2Fpr%2F1/") for _, path, _ in mock.requests)
    assert {method for method, path, _ in mock.requests if path.endswith(".st")} == {"HEAD"}
    assert not Path("hf").exists()


def test_a_missing_shard_makes_the_size_unknown(mock, in_process):
    mock.files |= {"model.safetensors.index.json": json.dumps(INDEX).encode(), "1.st": bytes(100)}
    assert hub.describe("org/m", mock.environment).weight_bytes == 0


@pytest.mark.parametrize(
    ("variables", "token"),
    [({}, "home"), ({"HF_TOKEN_PATH": "secret"}, "path"), ({"HF_TOKEN": "variable"}, "variable")],
)
def test_the_models_token_goes_to_the_hub_alone(mock, storage, monkeypatch, variables, token):
    monkeypatch.setenv("HF_TOKEN", "the gateway's")
    Path("hf").mkdir()
    Path("hf/token").write_text("home\n")
    Path("secret").write_text("path\n")
    mock.redirect_to = storage.url
    assert hub.describe("org/m", mock.environment | variables) == hub.Description(CONFIG, 5000)
    assert {headers["authorization"] for *_, headers in mock.requests} == {f"Bearer {token}"}
    assert {headers["authorization"] for *_, headers in storage.requests} == {None}


def test_telemetry_is_off_and_vllms_python_settings_are_ignored(mock, monkeypatch):
    environments = []
    run = subprocess.run

    def spy(command, env, **options):
        environments.append(env)
        return run(command, env=env, **options)

    monkeypatch.setattr(subprocess, "run", spy)
    variables = {"HF_HUB_DISABLE_TELEMETRY": "0", "PYTHONHOME": "/another/python"}
    assert hub.describe("org/m", mock.environment | variables).weight_bytes == 5000
    assert [environment["HF_HUB_DISABLE_TELEMETRY"] for environment in environments] == ["1"]


@pytest.mark.parametrize(
    ("status", "message"), [(401, "answered 401"), (403, "HF_TOKEN"), (404, "has no config.json")]
)
def test_a_refusal_is_explained(mock, in_process, status, message):
    mock.files.clear()
    mock.missing_status = status
    with pytest.raises(SetupError, match=message):
        hub.describe("org/m", mock.environment)


def test_a_malformed_name_is_explained(mock, in_process):
    with pytest.raises(SetupError, match="neither a folder nor"):
        hub.describe("models/org/m", mock.environment)


@pytest.mark.parametrize("model", ["/" + "x" * 300, "org/" + "x" * 300])
def test_a_name_that_the_file_system_refuses_is_not_on_this_host(model):
    Path("org").mkdir()
    Path("hf/hub").mkdir(parents=True)
    assert ModelFiles.find(model, {"HF_HOME": "hf"}) is None


def test_a_failing_disk_is_not_taken_for_a_missing_model():
    with (
        patch.object(Path, "stat", side_effect=OSError(errno.EIO, "Input/output error")),
        pytest.raises(OSError, match="Input/output"),
    ):
        ModelFiles.find("m", {})


def test_a_cache_with_a_damaged_reference_does_not_have_the_model():
    (references := Path("hf/hub/models--org--m/refs")).mkdir(parents=True)
    for damage in (b"\xff", bytes(40)):
        (references / "main").write_bytes(damage)
        assert ModelFiles.find("org/m", {"HF_HOME": "hf"}) is None


def test_a_folder_that_cannot_be_listed_is_named_with_the_cause():
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps(CONFIG))
    with (
        patch.object(Path, "iterdir", side_effect=OSError(errno.EACCES, "Permission denied")),
        pytest.raises(SetupError, match="Can't read m: Permission denied"),
    ):
        hub.describe("m", {})


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline_mode_sends_no_request(mock, variable):
    with pytest.raises(SetupError, match="offline mode is on"):
        hub.describe("org/m", mock.environment | {variable: "1"})
    assert mock.requests == []


def test_a_silent_hub_is_given_up_on(mock, monkeypatch):
    monkeypatch.setattr(hub, "QUERY_SECONDS", 1)
    mock.may_answer.clear()
    with pytest.raises(SetupError, match="no answer in 1 s"):
        hub.describe("org/m", mock.environment)


def test_a_partial_download_is_used_when_the_hub_is_down(mock, in_process):
    download("config.json", mock.environment)
    assert hub.describe("org/m", mock.environment) == hub.Description(CONFIG, 5000)
    mock.shutdown()
    mock.server_close()
    assert hub.describe("org/m", mock.environment) == hub.Description(CONFIG, 0)
    with pytest.raises(SetupError, match=r"can't be reached .*refused"):
        hub.describe("org/other", mock.environment)


def test_the_librarys_download_is_found_without_asking_the_hub(mock, in_process):
    environment = mock.environment | {"HUGGINGFACE_HUB_CACHE": str(Path("cache").absolute())}
    # With --download-dir, vLLM keeps the weights in a cache that has no config.json.
    snapshot = download("model.safetensors", environment)
    expected = ModelFiles(snapshot, COMMIT)
    assert ModelFiles.find("org/m", mock.environment, None, str(snapshot.parents[2])) == expected
    download("config.json", environment)
    mock.requests.clear()
    for revision in (None, "main", COMMIT):
        assert ModelFiles.find("org/m", environment, revision) == expected
    assert ModelFiles.find("org/m", environment, "other") is None
    assert hub.describe("org/m", environment) == hub.Description(CONFIG, 5000, is_downloaded=True)
    assert mock.requests == []


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"HOME": "/home/other"},
        {"XDG_CACHE_HOME": "/xdg"},
        {"XDG_CACHE_HOME": "/xdg", "HF_HOME": "~/hf"},
        {"HF_HOME": "$SCRATCH/${USER}/$UNSET", "SCRATCH": "/scratch", "USER": "me"},
        {"HF_HOME": "/hf", "HUGGINGFACE_HUB_CACHE": "/old"},
        {"HUGGINGFACE_HUB_CACHE": "/old", "HF_HUB_CACHE": "relative"},
        {"HF_HOME": ""},
    ],
    ids=str,
)
def test_the_cache_folder_is_the_librarys(variables):
    environment = {"HOME": "/home/me"} | variables
    with patch.dict(os.environ, environment, clear=True):
        librarys = runpy.run_path(constants.__file__)["HF_HUB_CACHE"]
    assert hub_cache(environment) == Path(librarys)


def test_the_gateways_own_process_never_imports_the_library():
    script = "import sys, engines.models.sizing, engines.vllm.command; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "huggingface_hub" not in loaded


@pytest.mark.parametrize("is_mistrals", [False, True])
async def test_only_the_weights_that_vllm_would_load_are_downloaded_ahead(mock, is_mistrals):
    mock.files |= {"model.safetensors.index.json": json.dumps(INDEX).encode()}
    mock.files |= {"1.st": b"1", "2.st": b"2"} | ({"params.json": b"{}"} if is_mistrals else {})
    await hub.download_weights("org/m", mock.environment, None)
    found = sorted(path.name for path in Path("hf").glob(f"**/{COMMIT}/*"))
    assert found == ([] if is_mistrals else ["1.st", "2.st"])


async def test_a_lookup_that_is_cancelled_leaves_no_process(mock):
    assert await hub.read_config("org/m", mock.environment, None) == CONFIG
    mock.may_answer.clear()
    mock.requests.clear()
    before = set(psutil.Process().children(recursive=True))
    asking = asyncio.create_task(hub.read_config("org/m", mock.environment, None))
    await until(lambda: mock.requests)
    started = set(psutil.Process().children(recursive=True)) - before
    await cancel([asking])
    assert started
    assert not any(map(is_alive, started))
