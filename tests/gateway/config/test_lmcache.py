import os
from pathlib import Path

import pytest

from engines.cache.options import S3Options
from engines.errors import SetupError
from engines.host.resources import GIB
from gateway.config import load_settings
from gateway.config.lmcache import MANAGED_VARIABLES, cache_options

FILE = Path(__file__).with_name("lmcache.yaml").read_text()


def options(content=FILE, **flags):
    Path("lmcache.yaml").write_text(content)
    os.environ["LMCACHE_CONFIG_FILE"] = "lmcache.yaml"
    return cache_options(load_settings({"model": "m", **flags}))


@pytest.mark.parametrize(
    "content",
    [FILE, FILE.replace("\n  ", "\n"), "\ufeff" + FILE.replace("\n", "\r\n")],
    ids=["indented", "indentation-lost", "windows"],
)
def test_an_lmcache_file_is_honoured(content):
    read = options(content)
    credentials = {"AWS_ACCESS_KEY_ID": "0123", "AWS_SECRET_ACCESS_KEY": "secret"}
    assert read.s3 == S3Options(
        "kv.store.example", "eu-west-3", False, 320, credentials=credentials
    )
    assert read.ram_bytes_per_gpu == 2 * GIB
    assert read.other == {"remote_serde": "naive", "local_cpu": True, "save_decode_cache": True}


def test_lmcaches_variables_beat_the_file_and_stay_in_the_environment():
    variables = {"LMCACHE_CHUNK_SIZE": "128", "LMCACHE_EXTRA_CONFIG": '{"s3_region": "here"}'}
    os.environ.update(variables)
    read = options()
    assert (read.chunk_tokens, read.s3.region) == (128, "here")
    assert {name: os.environ[name] for name in MANAGED_VARIABLES & os.environ.keys()} == variables


def test_the_buckets_size_is_a_tebibyte_unless_it_is_set():
    assert [options(**flag).s3.max_bytes / GIB for flag in ({}, {"s3_size": "2"})] == [1024, 2]


def test_flags_beat_the_file():
    read = options(s3_url="s3://b.s3.example", s3_threads="8", cache_options=["chunk_size=512"])
    assert (read.s3.endpoint, read.s3.connections, read.chunk_tokens) == ("b.s3.example", 8, 512)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("kv.store", "<bucket_name>", "remote_url still holds a <placeholder>"),
        ("tls: True", "tls: <True/False>", "disable_tls still holds a <placeholder>"),
        ("320", "many", "s3_num_io_threads is not valid"),
        ("s3://", "redis://", "can check only S3"),
        ('"secret"', "", "only one of"),
    ],
)
def test_a_wrong_value_is_named(old, new, said):
    with pytest.raises(SetupError, match=said):
        options(FILE.replace(old, new))


def test_an_option_of_a_tier_that_is_off_is_warned_of(caplog):
    assert cache_options(load_settings({"model": "m", "cache_dir_size": 9})) is None
    assert "cache_dir_size has no effect" in caplog.text


def test_the_old_key_for_a_disk_tier_is_honoured():
    assert options("local_device: file:///var/kv/").folder == Path("/var/kv")
    assert options("local_device: cpu").folder is None


@pytest.mark.parametrize(
    "host",
    ["s3.eu-west-3", "s3-eu-west-3", "s3.dualstack.eu-west-3", "bucket.vpce-1a.s3.eu-west-3.vpce"],
)
def test_the_region_is_read_from_an_aws_host_name(host):
    assert options("{}", s3_url=f"s3://kv.{host}.amazonaws.com").s3.region == "eu-west-3"
