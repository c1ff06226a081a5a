import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from engines.cache import configure as planning
from engines.cache.connector import TierConfig
from engines.cache.in_process import InProcess
from engines.cache.multiprocess import Multiprocess
from engines.cache.native import Native
from engines.cache.options import CacheOptions, S3Options, s3_endpoint
from engines.cache.steered import Steered
from engines.errors import SetupError
from engines.host.resources import GIB, Host
from engines.versions import Mode
from engines.vllm import kvcached
from engines.vllm.command import Launch
from engines.vllm.packages import Installed
from tests.engines.models.test_sizing import QWEN3_8B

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


@pytest.mark.parametrize("mode", [Mode.IN_PROCESS, Mode.MULTIPROCESS])
def test_credentials_travel_in_the_environment_alone(plan, mode):
    tier, [launch, _] = plan(mode=mode, s3=S3Options("kv.host", credentials=SECRET))
    elsewhere = config_of(launch) if mode is Mode.IN_PROCESS else tier.connector.command()
    assert "s3://kv.host" in str(elsewhere)
    assert SECRET.items() <= launch.environment.items()
    assert "0123" not in str((launch.command, elsewhere, tier.config))


@pytest.mark.parametrize(
    "words", [("--enable-lora",), ("--lora_modules", "a=b"), ("--enable-lo",), ("--config", "c")]
)
def test_lora_is_refused(plan, words):
    Path("c").write_text("enable_lora: true")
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
        plan(vllm="0.28.1", mode=Mode.IN_PROCESS)
    with pytest.raises(SetupError, match="need LMCache"):
        plan(lmcache=None, s3=S3Options("kv.host"))
    plan(vllm="0.26.0", mode=Mode.IN_PROCESS, force=True)
    plan(vllm="0.13.0", lmcache="0.3.12")
    assert ["known to fail" in line for line in caplog.messages] == [True, False]
    assert "has not been tested" in caplog.messages[1]


def test_more_ram_than_the_host_has_is_refused():
    host = Host(("0", "1"), 8, 128 * GIB)
    assert planning.ram_per_gpu(CacheOptions(ram_bytes=100 * GIB), 2, host) == 50 * GIB
    with pytest.raises(SetupError, match=r"for each of 2 GPUs, asks for 200 GiB, but .* 128"):
        planning.ram_per_gpu(CacheOptions(ram_bytes_per_gpu=100 * GIB), 2, host)


def test_kvcached_keeps_the_runner_that_it_needs(monkeypatch):
    launch = Launch(("vllm", "serve", "m"), {}, Path("0.sock"), Path("0.log"), ("0",))
    installed = Installed("python", {"vllm": "0.30.0", "kvcached": "0.1.6", "lmcache": "0.5.7"})
    monkeypatch.setattr(planning, "inspect", lambda *_: installed)
    with pytest.raises(SetupError, match="V2 model runner"):
        planning.plan("m", [kvcached.attach("m", launch, installed)], CacheOptions(), GIB)


NEW_SET = {"vllm": "0.33.0", "lmcache": "0.5.7.post1"}


def model_with(**config):
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps(QWEN3_8B | config))


@pytest.mark.parametrize(
    ("options", "shared_memory_gib", "connector"),
    [
        ({}, 200, Native),
        ({"vllm": "0.35.0", "lmcache": None}, 200, Native),
        ({}, 1, Steered),
        ({"ram_bytes": 300 * GIB}, 200, Steered),
        ({"other": {"save_decode_cache": True}}, 200, Steered),
        ({"ram_bytes_per_gpu": GIB}, 200, Steered),
        ({"s3": S3Options("kv.host")}, 200, Steered),
        ({"s3": S3Options("kv.host"), "other": {"local_cpu": False}}, 200, Multiprocess),
        ({"vllm": "0.26.0", "lmcache": "0.5.2"}, 200, Multiprocess),
        ({"vllm": "0.25.1", "lmcache": "0.5.2"}, 200, InProcess),
    ],
)
def test_the_best_connector_is_chosen(plan, monkeypatch, options, shared_memory_gib, connector):
    usage = SimpleNamespace(free=shared_memory_gib * GIB)
    monkeypatch.setattr(planning.shutil, "disk_usage", lambda _: usage)
    tier, [launch, _] = plan(**NEW_SET | options)
    assert type(tier.connector) is connector
    if connector is Native:
        assert "--kv-offloading-size 50 " in " ".join(launch.command)
    else:
        assert launch.environment["LMCACHE_TRACK_USAGE"] == "false"
        assert ("VLLM_USE_V2_MODEL_RUNNER" in launch.environment) == (connector is not Steered)
    assert ("ram" in tier.names) == options.get("other", {}).get("local_cpu", True)


@pytest.mark.parametrize(
    "config", [{"layer_types": ["linear_attention"]}, {"mamba_d_state": 8}, {"type_vocab_size": 2}]
)
def test_a_model_that_cannot_use_a_tier_is_served_without_one(plan, config, caplog):
    model_with(**config)
    tier, [launch, _] = plan(s3=S3Options("kv.host"))
    assert (tier, launch.command) == (None, ("vllm", "serve", "m"))
    assert "is served without KV tiers" in caplog.text


def test_without_the_plugin_a_loaded_chunk_still_stays_in_ram(plan):
    tier, _ = plan(vllm="0.26.0", s3=S3Options("kv.host"))
    assert "--l2-prefetch-policy=retain" in tier.connector.command()


def test_in_process_loads_fit_in_ram_and_may_fail_safely(plan):
    model_with()
    command = plan(s3=S3Options("kv.host"))[1][0].command
    limit = json.loads(command[-1])["kv_connector_extra_config"]["lmcache.max_tokens_per_load"]
    assert 25 * GIB < limit * (144 << 10) < 50 * GIB
    assert "--no-async-scheduling" in command


@pytest.mark.parametrize("chosen", ["0", "1"])
@pytest.mark.parametrize("kind", [Steered, Multiprocess])
def test_a_multiprocess_tier_keeps_the_runner_that_was_chosen(kind, chosen):
    connector = kind(TierConfig(CacheOptions(), GIB, None, Path("lmcache.log")), [], Path("s"))
    variables = {"VLLM_USE_V2_MODEL_RUNNER": chosen}
    launch = Launch(("vllm",), variables, Path("0.sock"), Path("0.log"), gpus=("0",))
    assert connector.attach(launch, 1).environment["VLLM_USE_V2_MODEL_RUNNER"] == chosen


def test_a_connector_of_the_users_own_gets_the_safe_runner_too():
    own = ("vllm", "serve", "m", "--kv-transfer-config", '{"kv_connector": "LMCacheConnectorV1"}')
    for command, runner in ((own, "0"), (own[:3], None)):
        launch = planning.guard_own_connector(Launch(command, {}, Path("0.sock"), Path("0.log")))
        assert launch.environment.get("VLLM_USE_V2_MODEL_RUNNER") == runner


@pytest.mark.parametrize(
    ("connector", "runner"),
    [
        ("LMCacheConnectorV1", "0"),
        ("LMCacheMPConnector", "1"),
        (["LMCacheMPConnector", "LMCacheConnectorV1"], "0"),
    ],
)
def test_only_the_in_process_connector_overrules_the_users_runner(connector, runner):
    command = (
        "vllm",
        "serve",
        "m",
        "--kv-transfer-config",
        json.dumps({"kv_connector": connector}),
    )
    launch = Launch(command, {"VLLM_USE_V2_MODEL_RUNNER": "1"}, Path("0.sock"), Path("0.log"))
    assert planning.guard_own_connector(launch).environment["VLLM_USE_V2_MODEL_RUNNER"] == runner


@pytest.mark.parametrize(
    ("config", "is_cache"),
    [
        ({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}, True),
        ({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_producer"}, False),
        ({"kv_connector": "MultiConnector", "extra": ["NixlConnector", "LMCacheMP"]}, False),
        ({"kv_connector": "NixlConnector"}, False),
    ],
)
def test_disaggregated_prefill_is_told_from_caching(config, is_cache):
    arguments = ["--kv-transfer-config", json.dumps(config)]
    assert planning.uses_lmcache_only_as_cache(arguments) == is_cache


@pytest.mark.parametrize(("layout", "is_kept"), [({}, True), ({"other_flags": ""}, False)])
def test_another_flag_gets_its_own_folder_unless_the_first_release_made_one(plan, layout, is_kept):
    def folder(*words):
        return plan(*words, folder=Path("kv"))[0].config.disk.path

    first = folder()
    first.mkdir(parents=True)
    (first / "manifest.json").write_text(json.dumps({"layout": layout}))
    assert folder() == first
    assert (folder("--speculative-config", "{}") == first) == is_kept
