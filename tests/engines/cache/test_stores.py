"""The gateway's side of the disk and S3 tiers, with the engines' real side under it."""

import asyncio
import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from engines.atomic import replacing
from engines.cache import disk, manifest_v1, s3_client, stores
from engines.cache.disk import DiskStore
from engines.cache.manifest import CacheIdentity, readable_digest
from engines.cache.options import CacheOptions, S3Options
from engines.cache.plugin.kvgate_lmcache import stores as engine_side
from engines.cache.plugin.kvgate_lmcache.lookup import Check, Lookup, Price
from engines.cache.plugin.kvgate_lmcache.policy import Policy
from engines.cache.spare_ram import SpareRam
from engines.cache.store import trim
from engines.cache.stores import Stores
from engines.cache.tier import Tier
from engines.errors import SetupError, StartError
from engines.lifecycle.phases import Phase
from engines.models.identity import weights_digest
from engines.tasks import background
from engines.trust import UntrustedPath
from engines.versions import Mode, Versions
from engines.vllm import flags
from engines.vllm.metrics import EngineMetrics
from loadtests import virtual_time
from loadtests.engine.tiers import CONTENT_BYTES, SimulatedRam
from tests.support.cluster import until

KV = bytes(range(250)) * 400
V1_MANIFEST = json.loads(Path(__file__).with_name("manifest-format-1.json").read_text())
V1_KEYS = {
    "s3": (
        "_kvgate/manifests/multiprocess-org-model-7b7789db15416674.json",
        "org/model@01000100@0@ab",
    ),
    "disk": (
        "old/multiprocess-org-model-7b7789db15416674.json",
        "old/org-SEP-model@0x01000100@0@ab.data",
    ),
}
KEY = V1_KEYS["s3"][1]
only_s3 = pytest.mark.parametrize("name", ["s3"])
only_disk = pytest.mark.parametrize("name", ["disk"])


class Worker:
    phase, is_outdated, starts_on_demand = Phase.READY, False, False


class Host:
    """A gateway's tier, and an engine that uses its stores."""

    def __init__(self, name, options, model, words):
        given = flags.group(["--dtype", "bfloat16", "--revision", "c0ffee", *words])
        repository = Path("hf/hub", "models--" + model.replace("/", "--"))
        if ":" not in model:
            for folder in ("snapshots/c0ffee", "refs"):
                (repository / folder).mkdir(parents=True, exist_ok=True)
            (repository / "refs/main").write_text("c0ffee")
        versions, mode = Versions("0.25.1", "0.5.2"), Mode.MULTIPROCESS
        identity = CacheIdentity(model, given, {"HF_HOME": "hf"}, versions, "gpu", mode, 256)
        self.stores = Stores(identity, options, Path.cwd())
        self.store = self.stores.by_name[name]
        self.engine = engine_side.open_stores(self.stores.settings(), str)[name]
        self.ram, self.pinned_bytes = {"used_bytes": 1}, 0
        connector = SimpleNamespace(
            workers=[],
            config=SimpleNamespace(stores=self.stores, options=options, is_elastic=False),
            report={"ram": self.ram},
            clear_ram=self._clear_ram,
            ram_is_shared=True,
            ram_report=self.ram,
            ram_limit_bytes=1,
            is_starting=False,
            problem=None,
            writes_failed_since=lambda _: False,
        )
        self.tier = Tier(identity, connector, SpareRam(1 << 40))

    async def _clear_ram(self, worker):
        self.ram["used_bytes"] = self.pinned_bytes

    async def start_worker(self, block_tokens=16):
        worker = Worker()
        worker.weights = weights_digest(self.tier.identity.model, {"HF_HOME": "hf"})
        self.tier.workers.append(worker)
        report = SimpleNamespace(stats=EngineMetrics(block_tokens=block_tokens))
        await self.tier.validate(worker, report, [])
        return worker

    async def watch(self):
        for _ in range(2):
            await self.tier._follower._follow_stores(is_urgent=True)

    async def put(self, key=KEY):
        await self.engine.put(key, memoryview(KV))

    async def loads(self, key=KEY):
        buffer = bytearray(len(KV))
        return await self.engine.get(key, memoryview(buffer)) and buffer == KV

    async def manifest_key(self):
        [key] = [entry.key for entry in await self.store.entries("") if entry.is_manifest]
        return key


@pytest.fixture(params=["disk", "s3"])
def name(request):
    return request.param


@pytest.fixture
def start(name, s3, monkeypatch):
    monkeypatch.setattr(s3_client, "RETRY_SECONDS", (0, 0))
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    both = {"disk": {"folder": Path("kv")}, "s3": {"s3": S3Options(s3.url[5:], tls=False)}}

    async def start(*words, model="org/model", block_tokens=16, force=False):
        options = CacheOptions(folder_bytes=1 << 30, force=force, **both[name])
        host = Host(name, options, model, words)
        stack.callback(host.engine.close)
        await host.tier.prepare()
        await host.start_worker(block_tokens)
        return host

    with ExitStack() as stack:
        yield start


def write_weights(merged=False):
    """A merge changes bytes between the samples that format 1 takes."""
    Path("org/model").mkdir(parents=True, exist_ok=True)
    Path("org/model/config.json").write_text('{"rope_scaling": {"type": "longrope"}}')
    weights = bytearray(4 << 20)
    weights[100_000] = merged
    Path("org/model/model.safetensors").write_bytes(weights)


@pytest.mark.parametrize(
    "words",
    [
        "--dtype half",
        "--revision decade",
        "--load-format dummy",
        "-tp 2",
        "--kv-cache-dtype=fp8",
        "--kv-cache-dt fp8",
        "--hf-overrides.rope_theta 5",
        "--attention-config.backend FLASHINFER",
        "-sc {}",
        "--spec-method eagle --spec-tokens 2",
        "--disable-hybrid-kv-cache-manager",
        "--no-swa-bounded-replay",
        "--mamba-ssm-cache-dtype float32",
        "--config shaping.yaml",
    ],
)
@only_disk
async def test_another_layout_shares_a_store_but_no_chunk(start, words):
    Path("shaping.yaml").write_text("kv_cache_dtype: fp8")
    Path("harmless.yaml").write_text("max-num-seqs: 8\nenable-lora: false")
    await (await start()).put()
    assert not await (await start(*words.split())).loads()
    assert await (await start("--config", "harmless.yaml", "--max-num-seqs", "4")).loads()


async def test_new_weights_never_get_the_old_ones_chunks(start):
    write_weights()
    await (await start()).put()
    assert not await (await start(block_tokens=32)).loads()
    assert not await (await start("--max-model-len", "4096")).loads()
    write_weights(merged=True)
    assert not await (await start()).loads()
    write_weights()
    assert await (await start()).loads()


@only_disk
async def test_a_config_in_another_folder_is_known_by_its_content(start):
    Path("config.json").write_text("{}")
    await (await start("--hf-config-path", ".")).put()
    assert await (await start("--hf-config-path", ".")).loads()
    Path("config.json").write_text('{"rope_theta": 1}')
    assert not await (await start("--hf-config-path", ".")).loads()


@only_disk
async def test_weights_that_cannot_be_read_are_trusted_for_one_run_unless_forced(start, caplog):
    await (await start(model="s3://models/m", force=True)).put()
    assert await (await start(model="s3://models/m", force=True)).loads()
    assert not await (await start(model="s3://models/m")).loads()
    assert "can't read the weights" in caplog.text


async def test_after_new_weights_the_tiers_wait_for_old_replicas_and_for_an_empty_ram(start):
    write_weights()
    host = await start()
    await host.put()
    [old] = host.tier.workers
    write_weights(merged=True)
    old.is_outdated, host.pinned_bytes = True, 1
    await host.start_worker()
    for ends in (lambda: setattr(old, "phase", Phase.STARTING), lambda: None):
        await host.watch()
        assert host.tier.is_bypassed
        assert host.engine.place is None
        ends()
    host.pinned_bytes = 0
    await host.watch()
    assert (host.tier.is_bypassed, host.tier.problem) == (False, None)
    assert not await host.loads()
    await host.put()
    assert await host.loads()


@only_disk
async def test_a_replica_with_another_layout_is_refused(start):
    host = await start()
    with pytest.raises(StartError, match="block_size is 16 there and 32 here"):
        await host.start_worker(block_tokens=32)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"bfloat16", b"float16"),
        lambda text: text.replace(b'"generation": "0"', b'"generation": "../x"'),
        lambda text: b"",
        lambda text: b"[]",
    ],
)
async def test_a_changed_manifest_retires_its_chunks_everywhere_and_is_no_outage(start, change):
    first, second = await start(), await start()
    await first.put()
    key = await first.manifest_key()
    await first.store.write(key, change((await first.store.read(key)).content), replace=True)
    for host in (first, second):
        await host.watch()
        assert (host.tier.problem, host.ram["used_bytes"]) == (None, 0)
        assert not await host.loads()
    await second.put()
    assert await first.loads()


@only_disk
async def test_the_stores_are_closed_even_after_an_opening_that_was_cancelled(start, monkeypatch):
    @contextmanager
    def replace_and_cancel(path):
        with replacing(path) as draft:
            yield draft
        opening.get_loop().call_soon_threadsafe(opening.cancel)

    host = await start()
    await host.stores.close()
    monkeypatch.setattr(stores, "replacing", replace_and_cancel)
    opening = asyncio.create_task(host.stores.open())
    await asyncio.wait([opening])
    assert opening.cancelled()
    assert host.engine.place
    await host.stores.close()
    assert not host.engine.place


async def test_a_manifest_that_expires_is_written_again(start):
    host = await start()
    await host.tier.clear()
    await host.watch()
    await host.put()
    await host.store.delete([e for e in await host.store.entries("") if e.is_manifest])
    await host.watch()
    assert await (await start()).loads()


async def test_after_a_wrong_answer_older_chunks_are_not_read(start):
    host = await start()
    await host.put()
    await host.tier.record_check("wrong", is_wrong=True)
    await host.watch()
    await host.tier.record_check(None)
    assert not host.tier.is_bypassed
    assert not await host.loads()
    assert not await (await start()).loads()


@only_s3
async def test_an_outage_retires_nothing_but_delays_no_retirement(start, s3):
    host = await start()
    await host.put()
    for is_wrong in (False, True):
        s3.status = 503
        await host.tier.record_check("wrong" if is_wrong else None, is_wrong=is_wrong)
        await host.watch()
        assert "answers 503" in host.tier.problem
        s3.status = None
        assert await host.loads() != is_wrong
        await host.watch()
        assert await (await start()).loads() != is_wrong


@only_s3
async def test_a_busy_reply_to_any_call_of_a_start_is_retried(start, s3):
    s3.fails_at = {call: (500, 503)[call % 4 // 2] for call in range(1, 100, 2)}
    host = await start()
    assert host.tier.problem is None
    await host.put()
    assert await trim(host.store) > len(KV)
    s3.status, calls = 503, len(s3.calls)
    with pytest.raises(SetupError, match="answers 503"):
        await host.stores.probe()
    assert len(s3.calls) == calls + 3


@only_disk
@pytest.mark.parametrize("pattern", ["kvgate-v1", "kvgate-v1/*"])
async def test_a_folder_that_others_can_write_is_not_used(start, pattern):
    host = await start()
    await host.put()
    next(Path("kv").glob(pattern)).chmod(0o777)
    await host.watch()
    assert "not trusted" in host.tier.problem
    assert not await host.loads()
    with pytest.raises((UntrustedPath, StartError), match="not trusted"):
        await start()


async def test_one_request_replaces_all_of_a_prompts_damaged_chunks(start):
    host, keys, object_bytes = await start(), [str(n) for n in range(20)], 128 << 20

    async def ask():
        """Return how many chunks a new engine loads, before it computes and stores the rest."""
        ram = SimulatedRam(1 << 40, object_bytes)
        policy = Policy(ram, {"store": host.engine})
        await policy.prepare(Lookup(keys, 0, object_bytes, 256, Price(), Check("mark")))
        computed = [key for key in keys if ram.store(key, KV[:CONTENT_BYTES])]
        policy.note_written(computed, object_bytes, is_check=False)
        await until(lambda: not policy.report()["store"]["upload_waiting_bytes"])
        return len(keys) - len(computed)

    assert [await ask(), await ask()] == [0, 20]
    for entry in await host.store.entries(host.engine.place["chunks"]):
        await host.store.write(entry.key, bytes(entry.size_bytes), replace=True)
    assert [await ask(), await ask()] == [0, 20]


def v1_keys(name, model):
    """Return the keys of a model's manifest and chunk, in the form of V1_KEYS."""
    manifest, chunk = V1_KEYS[name]
    manifest = manifest.replace("org-model-7b7789db15416674", readable_digest(f"{model}@"))
    chunk = chunk.replace("org/model", model).replace("org-SEP-model", model.replace("/", "-SEP-"))
    return manifest, chunk


async def store_in_format_1(start, name, model="org/model", **layout):
    """Leave a manifest and a chunk as LMCache's server did under an earlier kvgate."""
    store = (await start(model="another")).store
    manifest = V1_MANIFEST | {"layout": V1_MANIFEST["layout"] | layout}
    for key, content in zip(v1_keys(name, model), (json.dumps(manifest).encode(), KV), strict=True):
        await store.write(key, content, replace=True)
    return store


async def test_format_1_is_read_by_the_same_engine_for_as_long_as_its_manifest_stays(start, name):
    assert v1_keys(name, "org/model") == V1_KEYS[name]
    store = await store_in_format_1(start, name)
    for words in ("--dtype half", "--revision decade", "--spec-method eagle"):
        assert not await (await start(*words.split(), force=True)).loads()
    host = await start()
    assert await host.loads()
    await store.write(V1_KEYS[name][0], b"{}", replace=True)
    await host.watch()
    assert not await host.loads()


@pytest.mark.parametrize(("merged", "is_absolute"), [(False, True), (True, True), (False, False)])
async def test_format_1_of_a_folder_is_read_only_by_weights_that_predate_it(
    start, name, s3, merged, is_absolute
):
    async def loads(**options):
        return await (await start(model=model, **options)).loads(KEY.replace("org/model", model))

    write_weights(merged)
    # A relative path may have led to another folder when the chunks were stored.
    model = str(Path("org/model").absolute()) if is_absolute else "org/model"
    layout = {"weights": "d34eed871b99f141ff6e11f45d8cbc83", "other_flags": ""}
    await store_in_format_1(start, name, model, **layout)
    manifest, written_at = v1_keys(name, model)[0], time.time() + (-60 if merged else 60)
    s3.written_at[manifest] = written_at
    if name == "disk":
        os.utime(Path("kv/kvgate-v1", manifest), (written_at, written_at))
    assert await loads() == (is_absolute and not merged)
    assert await loads(force=True)
    assert await loads()
    write_weights(not merged)
    assert not await loads(force=True)


@pytest.mark.parametrize("step", ["sampled_digest", "_changed_at"])
@only_disk
async def test_format_1_is_passed_over_if_the_weights_vanish_while_they_are_compared(
    start, name, monkeypatch, step
):
    read = getattr(manifest_v1, step)

    def remove_and_read(files):
        shutil.rmtree(files.folder)
        return read(files)

    write_weights()
    await store_in_format_1(start, name, weights="d34eed871b99f141ff6e11f45d8cbc83", other_flags="")
    monkeypatch.setattr(manifest_v1, step, remove_and_read)
    host = await start(force=True)
    assert not await host.loads()
    await host.put()
    assert await host.loads()


async def test_clear_removes_one_models_chunks_of_every_layout_and_format(start, name):
    await store_in_format_1(start, name)
    hosts = [await start(), await start("--dtype", "half"), await start(model="org/model-2")]
    for host in hosts:
        await host.put()
    assert await hosts[0].tier.clear() == {name: 3 * len(KV) + 2 * 8}
    for host in hosts:
        await host.watch()
    assert [await host.loads() for host in hosts] == [False, False, True]
    assert [host.ram["used_bytes"] for host in hosts] == [0, 0, 1]


async def test_eviction_takes_the_least_recently_used_chunks_and_nothing_else(
    start, name, s3, monkeypatch
):
    monkeypatch.setattr(engine_side, "USE_SECONDS", 0)
    first, second = await start(), await start()
    s3.objects["theirs.data"] = s3.objects["_kvgate/theirs.data"] = KV * 50
    Path("kv").mkdir(exist_ok=True)
    Path("kv/theirs.data").write_bytes(KV * 50)
    for number in range(30):
        await first.put(str(number))
        key = first.engine._name_in(first.engine.place, str(number))
        s3.written_at[key] = 1000 + number
        if name == "disk":
            os.utime(Path("kv/kvgate-v1", key), (1000 + number,) * 2)
    second.engine.touch("0")
    await second.engine._recording
    first.store.max_bytes = second.store.max_bytes = 5 * len(KV)
    used = await asyncio.gather(trim(first.store), trim(second.store))
    assert all(size < 4.5 * len(KV) for size in used)
    assert [n for n in range(30) if await first.loads(str(n))] == [0, 27, 28, 29]
    assert await first.manifest_key()
    assert {"theirs.data", "_kvgate/theirs.data"} <= s3.objects.keys()
    assert Path("kv/theirs.data").exists()


def listing_with(field):
    item = f"<Contents><Key>_kvgate/v2/a.data</Key>{field}</Contents>"
    return f"<ListBucketResult>{item}</ListBucketResult>"


@only_s3
@pytest.mark.parametrize(
    ("listing", "hint"),
    [
        ("<html/>", "s3:ListBucket"),
        ('<?xml version="1.0" encoding="unheard-of"?><html/>', "s3:ListBucket"),
        ('<?xml version="1.0" encoding="gb2312"?><html/>', "s3:ListBucket"),
        (listing_with("<LastModified>Mon, 04 Jan 2027</LastModified>"), "an S3 server"),
        (listing_with("<Size>1e3</Size>"), "an S3 server"),
    ],
)
async def test_a_bucket_that_cannot_be_listed_says_so_and_still_serves(start, s3, listing, hint):
    host = await start()
    s3.listing = lambda _: listing.encode()
    async with background(host.stores.keep_trimming("s3", lambda _: 0)):
        await until(lambda: host.tier.problem)
    assert "can't be evicted" in host.tier.problem
    assert hint in host.tier.problem
    await host.put()
    assert await host.loads()


@only_s3
async def test_a_bucket_serves_although_its_dates_are_not_in_the_form_of_http(start, monkeypatch):
    monkeypatch.setattr("tests.support.s3.formatdate", lambda *_, **__: "2027-01-04T12:00:00Z")
    host = await start()
    await host.put()
    assert await host.loads()


@only_s3
def test_an_idle_gateway_makes_a_few_s3_calls_a_minute_and_a_busy_one_evicts(start, monkeypatch):
    calls, uploaded = [], {"uploaded_bytes": 0}

    async def note(kind, result):
        calls.append(kind)
        return result

    async def idle_and_then_busy():
        async with background(
            host.tier._watch(), host.stores.keep_trimming("s3", host.tier._uploaded)
        ):
            await asyncio.sleep(600)
            assert calls.count("manifest") <= 21
            assert calls.count("trim") == 1
            uploaded["uploaded_bytes"] = 1 << 36
            await asyncio.sleep(stores.TRIM_SECONDS + 1)
            assert calls.count("trim") == 2

    host = asyncio.run(start())
    host.tier.connector.report["s3"], host.stores._s3_checked_at = uploaded, 0
    monkeypatch.setattr(stores.manifest, "claim", lambda _, own: note("manifest", own))
    monkeypatch.setattr(stores, "trim", lambda _: note("trim", 0))
    virtual_time.run(idle_and_then_busy())
    assert calls.count("manifest") >= 15


@only_disk
async def test_a_starting_server_is_no_warning_but_a_broken_store_meanwhile_is(
    start, monkeypatch, caplog
):
    monkeypatch.setattr("engines.cache.tier.WATCH_SECONDS", 0.01)
    host = await start()
    host.tier.connector.problem, host.tier.connector.is_starting = "it is starting", True
    async with background(host.tier._watch()):
        await asyncio.sleep(0.05)
        Path("kv/kvgate-v1").chmod(0o777)
        await until(lambda: caplog.messages)
    assert "not trusted" in caplog.messages[0]


async def test_a_stalled_disk_is_reported_and_holds_few_threads_of_its_own(monkeypatch):
    store = DiskStore(Path("kv"), 1000)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    mount_returns, stalled = threading.Event(), []
    monkeypatch.setattr(disk, "CALL_SECONDS", 0.05)
    monkeypatch.setattr(Path, "read_bytes", lambda _: stalled.append(1) or mount_returns.wait())
    try:
        reads = [store.read("a/key") for _ in range(20)]
        errors = await asyncio.gather(*reads, return_exceptions=True)
        assert await asyncio.wait_for(asyncio.to_thread(str, "other work"), 5) == "other work"
    finally:
        mount_returns.set()
    assert all("did not answer" in str(error) for error in errors)
    assert len(stalled) <= disk.MAX_THREADS
