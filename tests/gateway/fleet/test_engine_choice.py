import json
import os
import sys
from pathlib import Path

import pytest

from engines.errors import SetupError
from engines.versions import CPU_SET, GPU_SET, OLD_GPU_SET
from gateway.cli.arguments import read_settings
from gateway.fleet import engine_choice

NEW, OLD = GPU_SET.name, OLD_GPU_SET.name


@pytest.fixture(autouse=True)
def one_gpu_and_no_real_install(monkeypatch):
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    monkeypatch.setattr(engine_choice, "install", lambda engine_set, *_: engine_set.name)


def engines(*words):
    settings = engine_choice.install_engine(read_settings(["--install-engine", *words]))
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
        ("--cache-ram 1 --idle-sleep 60", NEW, None),
        ("--cache-dir kv --enable-sleep-mode", NEW, None),
        ("--kvcached", OLD, "kvcached"),
        ("--cache-ram 1 --cache-mode in-process", NEW, None),
        ("--cache-ram 1 --cache-option cache_policy=LFU", NEW, None),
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


@pytest.mark.parametrize("version", [(), ("--engine-version", GPU_SET.vllm)])
def test_the_vllm_extra_serves_tiers_and_sleep_with_no_further_install(vllm_extra, version):
    settings = read_settings(["m", "--cache-dir", "kv", "--idle-sleep", "60", *version])
    assert engine_choice.install_engine(settings).engine_command is None


def test_a_cpu_has_a_set_of_its_own():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert engines("m", "--idle-sleep", "60", "--cache-ram", "1") == [CPU_SET.name]


def test_each_model_gets_its_own_set():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
    swapping = {"gpus": [0], "gpu_memory_utilization": 0.8}
    models = [
        {"model": "a", **swapping},
        {"model": "b", **swapping, "kvcached": True},
        {"static_backends": ["http://127.0.0.1:1"]},
        {"model": "c", "gpus": [1]},
        {"model": "d", "gpus": [2], "engine_command": "mine"},
    ]
    Path("kvgate.yaml").write_text(json.dumps({"models": models, "cache_ram": 1}))
    assert engines("--config", "kvgate.yaml") == [NEW, OLD, None, NEW, "mine"]


@pytest.mark.parametrize(
    "words", ["--engine-version 0.33.0", "--install-engine --engine-version ../x"]
)
def test_a_version_needs_an_install_and_must_be_a_version(words):
    with pytest.raises(SetupError, match=r"engine.version"):
        engine_choice.install_engine(read_settings(["m", *words.split()]))
