import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from engines.cache import choice
from engines.cache import configure as planning
from engines.cache.multiprocess import Multiprocess
from engines.cache.offload import ElasticOffload, Native, Offload, merged
from engines.cache.options import CacheOptions, S3Options
from engines.cache.spare_ram import SpareRam
from engines.errors import SetupError, StartError
from engines.host.resources import GIB, Host
from engines.lifecycle.phases import Phase
from engines.versions import Mode
from engines.vllm.client import EngineFault
from engines.vllm.command import Launch
from engines.vllm.metrics import EngineMetrics
from engines.vllm.packages import Installed
from tests.engines.models.test_sizing import QWEN3_8B

SECRET = {"AWS_ACCESS_KEY_ID": "the-id-0123", "AWS_SECRET_ACCESS_KEY": "the-secret-0123"}


DISK = {"folder": Path("kv")}
SLEEP = {"words": ["--enable-sleep-mode"]}
NO_LMCACHE = {"vllm": "0.36.0", "lmcache": None}
OLD_SET = {"vllm": "0.25.1", "lmcache": "0.5.2"}
HYBRID = {"config": {"layer_types": ["linear_attention"]}}


@pytest.fixture
def plan(monkeypatch):
    def plan(*given, words=(), config=QWEN3_8B, gpus=("0", "1"), variables=(), **options):
        packages = {"vllm": "0.33.0", "lmcache": "0.5.7.post1", "awscrt": "1"}
        packages = {name: one for name in packages if (one := options.pop(name, packages[name]))}
        installed = Installed("python", packages)
        usage = SimpleNamespace(free=options.pop("shm_gib", 200) * GIB)
        monkeypatch.setattr(choice.shutil, "disk_usage", lambda _: usage)
        shares = options.pop("shares_handles", True)
        monkeypatch.setattr(choice, "can_share_sleeping_memory", lambda _: shares)
        if config:
            Path("m").mkdir(exist_ok=True)
            Path("m/config.json").write_text(json.dumps(QWEN3_8B | config))
        command = ("vllm", "serve", "m", *given, *words)
        environment = {"PYTHONHASHSEED": "7", **dict(variables)}
        launches = [
            Launch(command, environment, Path(f"{n}.sock"), Path(f"{n}.log"), gpus) for n in "01"
        ]
        return planning.plan(
            launches, installed, CacheOptions(**options), 100 * GIB, SpareRam(256 * GIB)
        )

    return plan


def extra_of(launch):
    return json.loads(launch.command[-1])["kv_connector_extra_config"]


@pytest.mark.parametrize(
    ("case", "connector", "reason"),
    [
        ({}, ElasticOffload, "only a RAM tier"),
        (NO_LMCACHE, Native, "only a RAM tier"),
        (OLD_SET, Native, "does not support vLLM 0.25.1"),
        (HYBRID, ElasticOffload, "only a RAM tier"),
        (SLEEP, ElasticOffload, "only a RAM tier"),
        (SLEEP | NO_LMCACHE | {"awscrt": None}, Offload, "only a RAM tier"),
        ({"shm_gib": 1}, ElasticOffload, "only a RAM tier"),
        ({"vllm": "0.32.0", "shm_gib": 1}, Multiprocess, "/dev/shm"),
        ({"vllm": "0.32.0", "ram_bytes": 300 * GIB}, Multiprocess, "/dev/shm"),
        ({"other": {"save_decode_cache": True}}, Multiprocess, "shared"),
        ({"vllm": "0.32.0+cpu", "gpus": ()}, Multiprocess, "needs a GPU"),
        (DISK, Multiprocess, "shared"),
        ({"words": ["--pipeline-parallel-size", "2"]}, Multiprocess, "pipeline stages"),
        (DISK | SLEEP, Multiprocess, "shared"),
        (DISK | {"mode": Mode.IN_PROCESS}, Multiprocess, "shared"),
        (DISK | {"mode": Mode.NATIVE}, ElasticOffload, "--cache-mode"),
        (DISK | SLEEP | {"shares_handles": False}, ElasticOffload, "can't share"),
        (DISK | NO_LMCACHE, Offload, "has no LMCache"),
        (DISK | {"vllm": "0.34.0"}, Offload, "does not support vLLM 0.34.0"),
        (DISK | {"config": None}, ElasticOffload, "can't be read"),
        (DISK | HYBRID | {"force": True}, ElasticOffload, "recurrent"),
        (DISK | {"config": {"mamba_d_state": 8}}, ElasticOffload, "recurrent"),
        (DISK | {"config": {"state_size": 16}}, ElasticOffload, "recurrent"),
        (DISK | {"config": {"layer_group_size": 5}}, ElasticOffload, "recurrent"),
        (DISK | {"words": ["--enable-lo"]}, ElasticOffload, "LoRA"),
        (DISK | {"words": ["--lora_modules", "a=b"]}, ElasticOffload, "LoRA"),
        (DISK | {"words": ["--config", "lora.yaml"]}, ElasticOffload, "LoRA"),
    ],
)
def test_the_connector_is_one_that_gives_the_model_right_answers(plan, case, connector, reason):
    Path("lora.yaml").write_text("enable_lora: true")
    tier, _ = plan(**case)
    assert type(tier.connector) is connector
    assert reason in tier.config.reason


@pytest.mark.parametrize(
    ("case", "said"),
    [
        (DISK | OLD_SET, "does not support vLLM 0.25.1 .* offers only RAM"),
        (DISK | NO_LMCACHE | {"awscrt": None}, "needs awscrt"),
        (DISK | NO_LMCACHE | {"shm_gib": 1}, "--shm-size"),
        (DISK | {"words": ["--enable-lora"], "gpus": ()}, "can't tell LoRA adapters apart"),
        (HYBRID | {"mode": Mode.MULTIPROCESS, "force": True}, "recurrent layers wrongly"),
        ({"mode": Mode.NATIVE, "gpus": ()}, "needs a GPU"),
        ({"words": ["-pp", "2", "--enable-lora"]}, "overwrite each other's KV"),
    ],
)
def test_tiers_that_no_connector_can_serve_are_refused_with_the_causes(plan, case, said):
    with pytest.raises(SetupError, match=said):
        plan(**case)


@pytest.mark.parametrize(
    "case",
    [
        {"config": {"type_vocab_size": 2}},
        HYBRID | {"gpus": ()},
        {"variables": {"ENABLE_KVCACHED": "true"}},
    ],
)
def test_a_model_that_cannot_use_a_tier_is_served_without_one_even_by_force(plan, case, caplog):
    tier, [launch, _] = plan(**DISK, **case, force=True)
    assert (tier, launch.command) == (None, ("vllm", "serve", "m"))
    assert "is served without KV tiers" in caplog.text


def test_workers_agree_on_hashes_and_split_the_hosts_ram(plan):
    assert "--kv-offloading-size 50 " in " ".join(plan(**NO_LMCACHE)[1][0].command)
    for launch in plan(**DISK, mode=Mode.NATIVE, ram_bytes=100 * GIB)[1]:
        assert launch.environment["PYTHONHASHSEED"] == "0"
        assert extra_of(launch)["cpu_bytes_to_use"] == 50 * GIB
        assert not planning.may_ignore_salt(launch.command)


def test_only_a_worker_that_sleeps_shares_its_memory_by_descriptor(plan):
    launches = [plan(**DISK, **case)[1][0] for case in ({}, SLEEP)]
    assert [extra_of(one)["lmcache.mp.use_vmm_api"] for one in launches] == [False, True]


@pytest.mark.parametrize("mode", [Mode.NATIVE, Mode.MULTIPROCESS])
def test_credentials_travel_in_the_environment_alone(plan, mode):
    tier, [launch, _] = plan(mode=mode, s3=S3Options("kv.host", credentials=SECRET))
    commands = launch.command, tier.connector.command() if mode is Mode.MULTIPROCESS else ()
    assert "kv.host" in str(commands)
    assert SECRET.items() <= launch.environment.items()
    assert "0123" not in str((commands, tier.config))


def test_no_option_takes_the_plugins_place_or_opens_a_port(plan, caplog):
    other = {
        "l2_adapter": "{}",
        "separate-object-groups": True,
        "host": "0.0.0.0",
        "max_workers": 2,
    }
    command = " ".join(plan(**DISK, other=other)[0].connector.command())
    assert "--max-workers=2" in command
    assert not any(word in command for word in ("l2-adapter", "separate", "0.0.0.0"))
    assert caplog.text.count("is ignored") == 2


def test_the_reports_of_a_models_workers_add_up_but_their_speeds_do_not():
    reports = [{"s3": {"hits": n, "bytes_per_second": n, "stalled": n == 1}} for n in (1, 3)]
    assert merged(reports) == {"s3": {"hits": 4, "bytes_per_second": 2, "stalled": False}}


def test_the_guides_connector_flag_is_replaced_and_another_is_refused(plan):
    guides = '{"kv_connector":"LMCacheConnectorV1", "kv_role":"kv_both"}'
    assert (
        plan("--kv-transfer-config", guides, **DISK)[1][0].command.count("--kv-transfer-config")
        == 1
    )
    with pytest.raises(SetupError, match="collides"):
        plan("--kv-transfer-config", '{"kv_connector": "NixlConnector"}')


def test_more_ram_than_the_host_has_is_refused():
    host = Host(("0", "1"), 8, 128 * GIB)
    assert planning.ram_per_gpu(CacheOptions(ram_bytes=100 * GIB), 2, host) == 50 * GIB
    with pytest.raises(SetupError, match=r"for each of 2 GPUs, asks for 200 GiB, but .* 128"):
        planning.ram_per_gpu(CacheOptions(ram_bytes_per_gpu=100 * GIB), 2, host)


@pytest.mark.parametrize(("gpus", "runner"), [(("0",), None), ((), "0")])
def test_lmcache_gets_the_runner_that_it_was_checked_with_unless_one_is_chosen(plan, gpus, runner):
    name = "VLLM_USE_V2_MODEL_RUNNER"
    assert plan(**DISK, gpus=gpus)[1][0].environment.get(name) == runner
    assert plan(**DISK, gpus=gpus, variables={name: "1"})[1][0].environment[name] == "1"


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


@pytest.mark.parametrize("case", [{}, HYBRID, {"config": None}, {"shm_gib": 0, "awscrt": None}])
def test_a_gpu_worker_gets_the_ram_that_the_host_can_spare_by_default(plan, case):
    tier, [launch, _] = plan(is_default=True, **case)
    assert (type(tier.connector), tier.config.is_elastic) == (ElasticOffload, True)
    assert extra_of(launch)["cpu_bytes_to_use"] == 128 * GIB


@pytest.mark.parametrize(
    "case",
    [
        OLD_SET,
        NO_LMCACHE,
        {"words": ["--kv-transfer-config", '{"kv_connector": "NixlConnector"}']},
        {"words": ["--kv-offloading-size=8"]},
        {"words": ["--no-enable-prefix-caching"]},
        {"words": ["--nnodes", "2"]},
        {"words": ["--distributed_executor_backend", "ray"]},
        {"words": ["--runner", "pooling"]},
        {"words": ["-pp", "2"]},
        {"config": {"architectures": ["LlamaBidirectionalModel"]}},
        {"config": {"architectures": ["HrmTextForCausalLM"]}},
        {"config": {"is_causal": False}},
        {"variables": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}},
        {"config": {"architectures": ["Qwen3ForSequenceClassification"]}},
        {"config": {"type_vocab_size": 2}},
        {"variables": {"ENABLE_KVCACHED": "true"}},
    ],
)
def test_the_default_tier_gives_way_without_a_warning(plan, case, caplog):
    tier, [launch, _] = plan(is_default=True, **case)
    assert (tier, launch.command) == (None, ("vllm", "serve", "m", *case.get("words", ())))
    assert not [record for record in caplog.records if record.levelname != "INFO"]


@pytest.mark.parametrize(
    ("case", "is_elastic"),
    [
        (DISK, True),
        (DISK | {"ram_bytes": GIB}, False),
        (DISK | {"ram_bytes_per_gpu": GIB}, False),
        (DISK | NO_LMCACHE, False),
        (DISK | {"vllm": "0.32.0+cpu", "gpus": ()}, False),
    ],
)
def test_the_ram_under_a_store_is_elastic_unless_it_has_a_size(plan, case, is_elastic):
    assert plan(**case)[0].config.is_elastic == is_elastic


@pytest.mark.parametrize(("case", "is_refused"), [({"is_default": True}, False), (DISK, True)])
async def test_replicas_on_unlike_gpus_are_refused_only_if_they_share_kv(plan, case, is_refused):
    tier, launches = plan(**case)
    await tier.prepare()
    with pytest.raises(StartError, match="misread") if is_refused else nullcontext():
        for launch, block_tokens in zip(launches, (16, 32), strict=True):
            worker = Mock(launch=launch, weights="same", is_outdated=False)
            await tier.validate(worker, Mock(stats=EngineMetrics(block_tokens=block_tokens)), [])


@pytest.mark.parametrize(
    ("case", "is_sliced"),
    [({}, True), (HYBRID, False), ({"words": ["--runner", "pooling"]}, False), (NO_LMCACHE, False)],
)
def test_only_a_model_that_generates_has_its_prefills_sliced(plan, case, is_sliced):
    assert ("--long-prefill-token-threshold" in plan(**case)[1][0].command) == is_sliced


async def test_a_worker_that_failed_in_the_default_tier_gets_its_own_command_back(plan):
    tier, [launch, _] = plan(is_default=True)
    said = "Value error, long_prefill_token_threshold (1024) cannot be greater than 512"
    worker = Mock(launch=launch, starts_on_demand=False, output=Mock(tail=[said]))
    assert tier.mends_start(worker)
    await tier.before_start(worker)
    assert (worker.launch.command, tier.mends_start(worker)) == (("vllm", "serve", "m"), False)


async def test_ram_that_vllm_has_failed_to_empty_does_not_count_as_emptied():
    native, worker = Native(Mock()), Mock(phase=Phase.READY, client=AsyncMock())
    worker.client.call.side_effect = [(500, b""), (200, b'{"success": true}')]
    with pytest.raises(EngineFault, match="500"):
        await native.clear_ram(worker)
    await native.clear_ram(worker)
    assert native.ram_generation == 1
