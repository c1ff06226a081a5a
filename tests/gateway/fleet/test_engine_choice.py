import json
import os
import sys
from pathlib import Path

import pytest

from engines.errors import SetupError
from engines.versions import CPU_SET, GPU_SET, OLD_GPU_SET
from gateway.cli.arguments import read_settings
from gateway.fleet import engine_choice
from tests.engines.cache.test_manifest import FORMAT_1, identity

NEW, OLD = GPU_SET.name, OLD_GPU_SET.name


@pytest.fixture(autouse=True)
def one_gpu_and_no_real_install(monkeypatch):
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    monkeypatch.setattr(engine_choice, "install", lambda engine_set, *_: engine_set.name)
    monkeypatch.setattr(engine_choice, "_old_stores", {})


def engines(*words, **options):
    settings = engine_choice.install_engine(read_settings(["--install-engine", *words]), **options)
    return [entry.engine_command for entry in settings.deployments]


@pytest.mark.parametrize(
    ("words", "engine", "reason"),
    [
        ("", NEW, None),
        ("--cache-dir kv", NEW, None),
        ("--idle-sleep 60", NEW, None),
        ("--engine-version 0.35.0", "gpu-vllm0.35.0", None),
        ("--engine-version 0.25.1", OLD, None),
        ("--cache-ram 1 --cache-mode multiprocess --cache-option max_workers=2", NEW, None),
        ("--cache-ram 1 --idle-sleep 60", OLD, "it sleeps"),
        ("--cache-dir kv --enable-sleep-mode", OLD, "it sleeps"),
        ("--kvcached", OLD, "kvcached"),
        ("--cache-ram 1 --cache-mode in-process", OLD, "in-process"),
        ("--cache-ram 1 --cache-option cache_policy=LFU", OLD, "cache_policy"),
        ('--kv-transfer-config {"kv_connector":"LMCacheConnectorV1"}', OLD, "in-process"),
    ],
)
def test_the_old_set_is_chosen_only_for_a_reason_which_is_logged(words, engine, reason, caplog):
    assert engines("m", *words.split()) == [engine]
    assert reason in caplog.text if reason else "because" not in caplog.text


@pytest.mark.parametrize(
    ("connector", "engine"), [("LMCacheConnectorV1", OLD), ("LMCacheMPConnector", NEW)]
)
def test_a_connector_in_vllms_config_file_counts_and_other_flags_do_not(connector, engine):
    Path("vllm.yaml").write_text(f"kv-transfer-config: {{kv_connector: {connector}}}")
    words = ("--engine-arg=--config=vllm.yaml", "--engine-arg=--chat-template=ConnectorV1.jinja")
    assert engines("m", *words) == [engine]


@pytest.fixture
def vllm_extra(monkeypatch, tmp_path):
    """Make kvgate's own Python environment look as `pip install kvgate[vllm]` leaves it."""
    for name, version in (("vllm", GPU_SET.vllm), ("lmcache", GPU_SET.lmcache)):
        record = tmp_path / f"site/{name}-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    (tmp_path / "vllm").touch(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    engine_choice._install_or_keep_the_extra.cache_clear()


def engine_without_install_flag(words):
    return engine_choice.install_engine(read_settings(["m", *words.split()])).engine_command


@pytest.mark.parametrize(
    ("words", "engine"),
    [
        ("--cache-dir kv --idle-sleep 60", OLD),
        ("--cache-ram 1 --cache-mode in-process", OLD),
        ("--cache-dir kv", None),
        ("--cache-ram 1 --idle-sleep 60", None),
        ("--cache-dir kv --idle-sleep 60 --cache-force", None),
        ("--cache-dir kv --idle-sleep 60 --engine-version 0.33.0", None),
        ("--cache-dir kv --idle-sleep 60 --engine-command vllm", "vllm"),
    ],
)
def test_the_vllm_extra_gets_the_old_set_for_tiers_that_it_cannot_serve(vllm_extra, words, engine):
    assert engine_without_install_flag(words) == engine


def test_nothing_is_installed_beside_a_users_own_vllm(vllm_extra, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/opt/kvgate/bin/python")
    assert engine_without_install_flag("--cache-dir kv --idle-sleep 60") is None


def test_the_vllm_extra_is_kept_if_the_old_set_cannot_be_installed(vllm_extra, monkeypatch, caplog):
    def fail(*_):
        raise SetupError("The index is unreachable.", "Try again.")

    monkeypatch.setattr(engine_choice, "install", fail)
    assert engine_without_install_flag("--cache-dir kv --idle-sleep 60") is None
    assert "The index is unreachable" in caplog.text


def test_captures_and_cpus_keep_their_sets():
    assert engines("m", for_capture=True) == [OLD]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert engines("m", "--idle-sleep", "60", "--cache-ram", "1") == [CPU_SET.name]


def test_each_model_gets_its_own_set():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
    swapping = {"gpus": [0], "gpu_memory_utilization": 0.8}
    models = [
        {"model": "a", **swapping},
        {"model": "b", **swapping},
        {"static_backends": ["http://127.0.0.1:1"]},
        {"model": "c", "gpus": [1]},
        {"model": "d", "gpus": [2], "engine_command": "mine"},
    ]
    Path("kvgate.yaml").write_text(json.dumps({"models": models, "cache_ram": 1}))
    assert engines("--config", "kvgate.yaml") == [OLD, OLD, None, NEW, "mine"]


@pytest.mark.parametrize("store", ["folder", "bucket"])
def test_the_old_sets_chunks_are_served_by_it_until_the_new_set_has_been_used(store, s3, caplog):
    def put(key, content):
        s3.objects[key] = content
        Path("kv/kvgate-v1/layout").mkdir(parents=True, exist_ok=True)
        Path("kv/kvgate-v1/layout", Path(key).name).write_bytes(content)
        engine_choice._old_stores.clear()

    flags = s3.flags if store == "bucket" else ("--cache-dir", "kv")
    put(identity().key, FORMAT_1.read_bytes())
    assert engines("org/other", *flags) == [NEW]
    assert engines("org/model", *flags) == [OLD]
    assert "--engine-version 0.33.0" in caplog.text
    moved = identity(mode="multiprocess").key
    put(moved, FORMAT_1.read_bytes().replace(b"0.25.1", b"0.33.0"))
    assert engines("org/model", *flags) == [NEW]


@pytest.mark.parametrize(
    "words", ["--engine-version 0.33.0", "--install-engine --engine-version ../x"]
)
def test_a_version_needs_an_install_and_must_be_a_version(words):
    with pytest.raises(SetupError, match=r"engine.version"):
        engine_choice.install_engine(read_settings(["m", *words.split()]))
