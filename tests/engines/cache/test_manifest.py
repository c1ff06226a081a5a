import asyncio
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from engines.cache import disk, manifest
from engines.cache.disk import DiskStore
from engines.cache.manifest import CacheIdentity
from engines.errors import SetupError
from engines.models.files import ModelFiles
from engines.models.kv_layout import kv_bytes_per_token
from engines.versions import Mode, Versions
from engines.vllm import flags

FORMAT_1 = Path(__file__).with_name("manifest-format-1.json")


def identity(*words, mode="in-process"):
    given = flags.group(["--dtype", "bfloat16", "--revision", "c0ffee", *words])
    versions = Versions("0.25.1", "0.5.2")
    return CacheIdentity(
        "org/model", given, {"HF_HOME": "hf"}, versions, "gpu", Mode(mode), 256, "naive"
    )


@pytest.fixture
async def store():
    folder = DiskStore(Path("kv"), "model", 1000)
    await folder.create(identity().key, FORMAT_1.read_bytes())
    return folder


async def test_format_1_is_found_and_opens_whole(store):
    assert identity().key == "_kvgate/manifests/in-process-org-model-db3f7a9de7808b4f.json"
    assert identity().folder_name == "org-model-07c5aa4ec4cb391e"
    assert identity().actual(16, []).items() >= json.loads(FORMAT_1.read_text())["layout"].items()
    assert await manifest.compare(store, identity(), identity().actual(16, []))


@pytest.mark.parametrize(
    ("words", "block", "said"),
    [
        (("--dtype", "half"), 16, "dtype is bfloat16 there and float16 here"),
        (("--revision", "decade"), 16, "weights is c0ffee there and decade here"),
        (("--load-format", "dummy"), 16, "weights is c0ffee there and dummy here"),
        (("-tp", "2"), 16, "tensor_parallel_size is 1 there and 2 here"),
        (("--kv-cache-dtype=fp8",), 16, "kv_cache_dtype is auto there and fp8 here"),
        (("--hf-overrides.rope_theta", "5"), 16, "hf_overrides is unset there and rope-theta 5"),
        (("--block-size", "32"), 32, "block_size is 16 there and 32 here"),
    ],
)
async def test_another_layout_is_refused_by_a_store_and_gets_its_own_folder(
    store, words, block, said
):
    other = identity(*words)
    with pytest.raises(SetupError, match=said):
        await manifest.claim(store, other, other.actual(block, []))
    assert await store.read(other.key) == FORMAT_1.read_bytes()
    assert other.folder_name != identity().folder_name


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 2}', b'{"format": 1, "layout": 3}'])
async def test_a_damaged_or_newer_manifest_is_refused(content):
    folder = DiskStore(Path("kv"), "model", 1000)
    await folder.create(identity().key, content)
    with pytest.raises(SetupError, match="damaged, or from a newer"):
        await manifest.compare(folder, identity(), {})


def download_model():
    repository = Path("hub/models--org--model")
    (repository / "snapshots/c0ffee").mkdir(parents=True)
    (repository / "snapshots/c0ffee/config.json").write_text('{"torch_dtype": "bfloat16"}')
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c0ffee")


def with_variables(**variables):
    return replace(identity(), flags=[], environment={"HF_HUB_CACHE": "hub", **variables})


@pytest.mark.parametrize(
    ("variables", "is_offline"),
    [
        ({}, False),
        ({"HF_HUB_OFFLINE": "1"}, True),
        ({"TRANSFORMERS_OFFLINE": "Yes"}, True),
        ({"HF_HUB_OFFLINE": "", "TRANSFORMERS_OFFLINE": "1"}, True),
        ({"HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "1"}, False),
    ],
)
def test_offline_chunks_are_named_by_the_models_folder(variables, is_offline):
    download_model()
    assert with_variables(**variables).chunk_prefix.endswith("c0ffee@") == is_offline


async def test_a_manifest_that_was_written_without_noticing_offline_mode_still_opens():
    """0.1.0 overlooked TRANSFORMERS_OFFLINE, and so wrote the manifest of an online engine."""
    download_model()
    store, old = DiskStore(Path("kv"), "model", 1000), with_variables()
    await manifest.claim(store, old, old.actual(16, []))
    new = with_variables(TRANSFORMERS_OFFLINE="1")
    assert await manifest.compare(store, new, new.actual(16, []))
    assert not await manifest.compare(store, new, new.actual(32, []))
    assert not await manifest.compare(store, with_variables(HF_HUB_OFFLINE="1"), new.planned())


@pytest.mark.parametrize("offline", ["0", "1"])
async def test_a_manifest_that_was_written_without_finding_the_model_still_opens(offline):
    """0.1.0 overlooked HUGGINGFACE_HUB_CACHE, and so wrote what is written here without it."""

    def found_through(environment, *words):
        environment = {"HF_HOME": "empty", "HF_HUB_OFFLINE": offline, **environment}
        return replace(identity(), flags=flags.group(words), environment=environment)

    download_model()
    store = DiskStore(Path("kv"), "model", 1000)
    old, cache = found_through({}), {"HUGGINGFACE_HUB_CACHE": "hub"}
    await manifest.claim(store, old, old.actual(16, []))

    new = found_through(cache)
    assert (old.actual(16, [])["weights"], new.actual(16, [])["weights"]) == ("unknown", "c0ffee")
    assert await manifest.compare(store, new, new.planned())
    await manifest.claim(store, new, new.actual(16, []))
    split = found_through(cache, "-tp", "2")
    with pytest.raises(SetupError, match="tensor_parallel_size"):
        await manifest.compare(store, split, split.planned())


def test_a_plain_folders_revision_follows_its_weights():
    revisions = []
    for name, weights in {"a": b"12", "copy": b"12", "tuned": b"13"}.items():
        Path(name).mkdir()
        Path(name, "model.safetensors").write_bytes(weights * 1000)
        revisions.append(ModelFiles.find(name, {}).revision())
    assert revisions[0] == revisions[1] != revisions[2]


def test_a_folders_revision_is_that_of_format_1():
    Path("model.safetensors").write_bytes(b"12" * 1000)
    Path("training_args.bin").write_bytes(b"3")
    assert ModelFiles.find(".", {}).revision() == "48f61de3d755cc7c398c0846967b28aa"


def test_an_8b_model_has_144_kib_a_token():
    config = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
    assert kv_bytes_per_token(config | {"head_dim": 128}, "bfloat16", "auto") == 144 << 10
    assert kv_bytes_per_token(config | {"layer_types": ["mamba"]}, "bfloat16", "auto") is None


async def test_the_cap_takes_the_oldest_chunks_and_nothing_else(store):
    strangers = Path("kv/theirs.data")
    strangers.write_bytes(bytes(5000))
    for age in range(6):
        (store.path / f"{age}.data").write_bytes(bytes(300))
        os.utime(store.path / f"{age}.data", (1000 - age, 1000 - age))
    await store.trim()
    kept = {path.name for path in store.path.iterdir()}
    assert kept == {"0.data", "1.data", "2.data", Path(identity().key).name}
    assert strangers.exists()


async def test_a_stalled_disk_is_reported_and_holds_few_threads_of_its_own(store, monkeypatch):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    mount_returns, stalled = threading.Event(), []
    monkeypatch.setattr(disk, "CALL_SECONDS", 0.05)
    monkeypatch.setattr(Path, "read_bytes", lambda _: stalled.append(1) or mount_returns.wait())
    try:
        reads = [store.read("key") for _ in range(20)]
        errors = await asyncio.gather(*reads, return_exceptions=True)
        assert await asyncio.wait_for(asyncio.to_thread(str, "other work"), 5) == "other work"
    finally:
        mount_returns.set()
    assert all("did not answer" in str(error) for error in errors)
    assert len(stalled) <= disk.MAX_THREADS


@pytest.mark.parametrize(
    "words",
    [
        "--calculate-kv-scales",
        "--attention-config.backend FLASHINFER",
        "-sc {}",
        "--kv-cache-dt fp8",
        "--config shaping.yaml",
        "--max-model-len 4096",
    ],
)
async def test_a_layout_that_is_changed_in_a_roundabout_way_is_refused(words):
    Path("shaping.yaml").write_text("kv_cache_dtype: fp8")
    Path("harmless.yaml").write_text("max-num-seqs: 8\nenable-lora: false")
    Path("org/model").mkdir(parents=True)
    Path("org/model/config.json").write_text('{"rope_scaling": {"type": "longrope"}}')
    folder = DiskStore(Path("kv"), "model", 1000)
    for harmless in ("", "--config harmless.yaml --max-num-seqs 4"):
        await manifest.claim(folder, identity(), identity(*harmless.split()).actual(16, []))
    with pytest.raises(SetupError, match="other_flags is unset there"):
        await manifest.claim(folder, identity(), identity(*words.split()).actual(16, []))
