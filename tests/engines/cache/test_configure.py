import json
from pathlib import Path

import pytest

from engines.cache import configure as planning
from engines.cache.options import CacheOptions, S3Options, s3_endpoint
from engines.errors import SetupError
from engines.host.resources import GIB, Host
from engines.versions import Mode
from engines.vllm import kvcached
from engines.vllm.command import Launch
from engines.vllm.packages import Installed

SECRET = {"AWS_ACCESS_KEY_ID": "the-id-0123", "AWS_SECRET_ACCESS_KEY": "the-secret-0123"}


@pytest.fixture
def plan(monkeypatch):
    def plan(*words, vllm="0.25.1", lmcache="0.5.2", gpus=("0", "1"), **options):
        packages = {"vllm": vllm, "boto3": "1"} | ({"lmcache": lmcache} if lmcache else {})
        monkeypatch.setattr(planning, "inspect", lambda *_: Installed("python", packages))
        command = ("vllm", "serve", "m", *words)
        launches = [
            Launch(command, {"PYTHONHASHSEED": str(n)}, Path(f"{n}.sock"), Path(f"{n}.log"), gpus)
            for n in range(2)
        ]
        return planning.plan("m", launches, CacheOptions(**options), 100 * GIB)

    return plan


def config_of(launch):
    return json.loads(Path(launch.environment["LMCACHE_CONFIG_FILE"]).read_text())


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("s3://minio.lan:9000/kv", r"path-style .* write s3://kv\.minio\.lan:9000"),
        ("https://minio:9000/kv/prefix", "path-style"),
        ("s3://kv", "both a bucket and a host"),
        ("s3://id:secret@kv.host", "^The S3 URL holds credentials"),
        ("redis://kv.host", "not valid"),
        ("s3://[kv.host", "not valid"),
    ],
)
def test_a_url_that_lmcache_cannot_address_is_explained(url, said):
    with pytest.raises(SetupError, match=said):
        s3_endpoint(url)


def test_workers_agree_on_hashes_and_split_the_hosts_ram(plan):
    for launch in plan()[1]:
        assert launch.environment["PYTHONHASHSEED"] == "0"
        assert launch.environment["VLLM_USE_V2_MODEL_RUNNER"] == "0"
        assert config_of(launch)["pre_caching_hash_algorithm"] == "sha256_cbor"
        assert config_of(launch)["max_local_cpu_size"] == 25


@pytest.mark.parametrize("mode", Mode)
def test_credentials_travel_in_the_environment_alone(plan, mode):
    tier, [launch, _] = plan(mode=mode, s3=S3Options("kv.host", credentials=SECRET))
    elsewhere = config_of(launch) if mode is Mode.IN_PROCESS else tier.connector.command()
    assert "s3://kv.host" in str(elsewhere)
    assert SECRET.items() <= launch.environment.items()
    assert "0123" not in str((launch.command, elsewhere, tier.config))


@pytest.mark.parametrize("words", [("--enable-lora",), ("--lora_modules", "a=b")])
def test_lora_is_refused(plan, words):
    with pytest.raises(SetupError, match="can't tell adapters apart"):
        plan(*words)


def test_the_guides_connector_flag_is_replaced_and_another_is_refused(plan):
    guides = '{"kv_connector":"LMCacheConnectorV1", "kv_role":"kv_both"}'
    assert plan("--kv-transfer-config", guides)[1][0].command.count("--kv-transfer-config") == 1
    with pytest.raises(SetupError, match="collides"):
        plan("--kv-transfer-config", '{"kv_connector": "NixlConnector"}')


def test_version_sets_are_tested_bad_or_unknown(plan, caplog):
    assert plan()[0].identity.mode is Mode.IN_PROCESS
    assert plan(vllm="0.32.0+cpu", lmcache="0.5.7.post1", gpus=())[0].connector.ram_is_shared
    assert not caplog.text
    with pytest.raises(SetupError, match="answers wrongly on every restore"):
        plan(vllm="0.26.0")
    with pytest.raises(SetupError, match="need LMCache"):
        plan(lmcache=None)
    plan(vllm="0.26.0", force=True)
    plan(vllm="0.13.0", lmcache="0.3.12")
    assert ["known to fail" in line for line in caplog.messages] == [True, False]
    assert "has not been tested" in caplog.messages[1]


def test_more_ram_than_the_host_has_is_refused():
    host = Host(("0", "1"), 8, 128 * GIB)
    assert planning.ram_per_gpu(CacheOptions(ram_bytes=100 * GIB), 2, host) == 50 * GIB
    with pytest.raises(SetupError, match=r"for each of 2 GPUs, asks for 200 GiB, but .* 128"):
        planning.ram_per_gpu(CacheOptions(ram_bytes_per_gpu=100 * GIB), 2, host)


def test_kvcached_keeps_the_runner_that_it_needs():
    launch = Launch(("vllm", "serve", "m"), {}, Path("0.sock"), Path("0.log"), ("0",))
    installed = Installed("python", {"vllm": "0.30.0", "kvcached": "0.1.6"})
    with pytest.raises(SetupError, match="V2 model runner"):
        planning.plan("m", [kvcached.attach("m", launch, installed)], CacheOptions(), GIB)
