import json
import os
import sys
from pathlib import Path

import pytest

from engines.cache.plugin.kvgate_lmcache.stores import open_stores
from engines.cache.s3 import S3Store
from engines.errors import SetupError
from gateway.config import load_settings
from gateway.config.lmcache import cache_options

CONFIG = """\
[default]
region = eu-west-3

[profile  lab]
endpoint_url = http://10.0.0.5:9000/
s3 =
    max_concurrent_requests = 20

[profile ceph]
region = here
services = own
s3 =
  addressing_style = virtual

[services own]
s3 =
  endpoint_url = https://ceph.example

[profile work]
sso_session = company

[profile role]
source_profile = work
"""


@pytest.fixture(autouse=True)
def aws_config():
    Path("config").write_bytes(b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n").encode())
    os.environ["AWS_CONFIG_FILE"] = "config"


def options(url, **flags):
    return cache_options(load_settings({"model": "m", "s3_url": url, **flags})).s3


@pytest.mark.parametrize(
    ("url", "variables", "expected"),
    [
        ("s3://kv", "", "https://kv.s3.eu-west-3.amazonaws.com eu-west-3"),
        (
            "s3://kv//a/b/",
            "AWS_REGION=us-west-2",
            "https://kv.s3.us-west-2.amazonaws.com/a/b us-west-2",
        ),
        ("s3://my.kv/a", "", "https://s3.eu-west-3.amazonaws.com/my.kv/a eu-west-3"),
        ("s3://kv/a", "AWS_PROFILE=lab", "http://10.0.0.5:9000/kv/a us-east-1"),
        ("s3://kv/a", "AWS_PROFILE=ceph", "https://kv.ceph.example/a here"),
        ("s3://kv", "AWS_PROFILE=lab AWS_ENDPOINT_URL=http://minio", "http://minio/kv us-east-1"),
        (
            "s3://kv",
            "AWS_ENDPOINT_URL=http://a AWS_ENDPOINT_URL_S3=http://b",
            "http://b/kv eu-west-3",
        ),
        ("http://10.0.0.5:9000/kv/a", "", "http://10.0.0.5:9000/kv/a eu-west-3"),
        ("http://[fd00::5]:9000/kv", "", "http://[fd00::5]:9000/kv eu-west-3"),
        ("s3://minio:9000/kv", "", "https://minio:9000/kv eu-west-3"),
        ("s3://kv.store.example", "AWS_PROFILE=lab", "https://kv.store.example us-east-1"),
        (
            "s3://kv.s3.us-west-2.amazonaws.com/a",
            "",
            "https://kv.s3.us-west-2.amazonaws.com/a us-west-2",
        ),
    ],
)
def test_a_url_is_read_as_awss_own_tools_read_it(url, variables, expected):
    os.environ.update(variable.split("=") for variable in variables.split())
    assert f"{options(url).url} {options(url).region}" == expected


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("http://minio:9000", "names no bucket"),
        ("s3://id:sec/ret@kv.host", "^The S3 URL holds credentials"),
        ("redis://kv.host", "not valid"),
        ("s3://[kv.host", "not valid"),
        ("http://minio:99999/kv", "not valid"),
        ("s3://kv/a?b", "not valid"),
        ("s3://kv/a/../b", "Choose another prefix"),
        ("s3://kv/" + "é" * 200, "Choose another prefix"),
    ],
)
def test_a_wrong_url_is_explained(url, said):
    with pytest.raises(SetupError, match=said):
        options(url)


def test_a_broken_config_file_is_named_without_its_content():
    Path("config").write_text("aws_secret_access_key = hush")
    with pytest.raises(SetupError, match="not a valid AWS config") as raised:
        options("s3://kv")
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize("profile", ["work", "role"])
async def test_a_single_sign_on_reaches_the_gateway_and_the_engines(s3, profile):
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    os.environ.update(AWS_PROFILE=profile, PATH=str(Path.cwd()))
    bucket = S3Store(options(s3.url, s3_disable_tls=True))
    with pytest.raises(SetupError, match="aws sso login"):
        await bucket.probe()
    session = {"AccessKeyId": "id", "SecretAccessKey": "secret", "SessionToken": "token"}
    answer = json.dumps(session | {"Expiration": "2999-01-01T00:00:00+00:00"})
    Path("aws").write_text(f"#!{sys.executable}\nprint({answer!r})")
    Path("aws").chmod(0o700)
    await bucket.probe()
    place = {"chunks": "0-", "v1_chunks": None}
    places = {"s3": place, "credentials": bucket.client.session.credentials}
    Path("places").write_text(json.dumps(places))
    engine = open_stores({"places": "places", "s3": bucket.settings()}, str)["s3"]
    await engine.put("key", memoryview(b"KV"))
    engine.close()
    assert s3.tokens == {"token"}
    assert len(s3.calls) == 4
