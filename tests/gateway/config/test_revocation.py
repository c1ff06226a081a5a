"""`kvgate key revoke` exits 0 only once no gateway that reads the file takes the key."""

import asyncio
import fcntl
import json
import os
from pathlib import Path

import pytest

from engines.errors import SetupError
from gateway.config import Settings, revocation
from gateway.config.key_file import KeyFile
from gateway.config.live import LiveSettings
from gateway.config.revocation import confirm_revocation
from tests.support.cluster import chat, named_key, until, using
from tests.support.forked import run_kvgate

FILE = Path("kvgate.yaml")


@pytest.fixture(autouse=True)
def config(own_folder_and_environment):
    FILE.write_text(json.dumps({"keys": [named_key("ann"), named_key("bob")]}))
    os.utime(FILE, (0, 0))  # A revocation in a file that is only a moment old takes longer.


async def statuses(gateway):
    return [(await gateway.post(chat(), headers=using(name))).status for name in ("ann", "bob")]


async def test_gateways_that_share_only_the_file_refuse_the_key_when_the_command_ends(cluster):
    engines = await cluster.engines(1)
    gateways = [await cluster.gateway(engines, config=FILE) for _ in range(2)]
    # Neither a wrong setting nor an edit of a moment ago may delay it.
    FILE.with_suffix(".new").write_text(FILE.read_text().replace("{", '{"port": "x", ', 1))
    FILE.with_suffix(".new").replace(FILE)
    done = await asyncio.to_thread(run_kvgate, "key", "revoke", "ann")
    assert (done.returncode, "refuses it now" in done.stdout) == (0, True)
    assert [await statuses(gateway) for gateway in gateways] == [[401, 200]] * 2


async def test_a_key_that_is_deleted_by_hand_is_refused_too(cluster):
    gateway, _ = await cluster.start(1, config=FILE)
    FILE.write_text(json.dumps({"keys": [named_key("bob")]}))
    await until(lambda: len(gateway.service.settings.keys) == 1)
    assert await statuses(gateway) == [401, 200]


def test_a_gateway_that_does_not_let_go_is_a_failure(monkeypatch):
    monkeypatch.setattr(revocation, "CONFIRM_SECONDS", 0)
    monkeypatch.setattr(revocation, "NOTICE_SECONDS", 0)
    with FILE.open() as frozen_gateways:
        fcntl.flock(frozen_gateways, fcntl.LOCK_SH)
        file = KeyFile(FILE)
        with file.revoke("ann") as old, pytest.raises(SetupError, match="still takes the key"):
            confirm_revocation(file, old)


def test_a_gateway_of_another_host_that_confirms_nothing_is_a_failure():
    said = run_kvgate("key", "revoke", "bob").stdout
    assert ("No running gateway reads" in said, "Delete its entry from" in said) == (True, True)
    os.utime(KeyFile(FILE).path, (0, 0))
    (folder := Path("state/kvgate/running/node7")).mkdir(parents=True)
    (folder / "12.json").write_text(json.dumps({"config": str(FILE.resolve())}))
    done = run_kvgate("key", "revoke", "ann")
    assert (done.returncode, "node7/12.json has not confirmed" in done.stderr) == (1, True)


def test_a_reload_that_read_the_file_earlier_does_not_bring_the_key_back():
    as_read = Settings(config=FILE, model="m")
    live = LiveSettings(as_read)
    assert live.keep_keys({named_key("bob")["hash"]}) == ["ann"]
    live.use_keys_of(as_read)
    live.replace(as_read)
    assert [key.name for key in live.current.keys] == ["bob"]
    live.keep_keys({key.hash for key in as_read.keys})
    assert live.current.keys == as_read.keys


def test_keys_that_a_program_passes_do_not_depend_on_the_file():
    assert Settings(config=FILE, model="m").keys_file == FILE
    assert Settings(config=FILE, model="m", keys=[named_key("cy")]).keys_file is None


@pytest.mark.parametrize("words", [("key", "list"), ("usage",)])
def test_with_no_gateway_an_ordinary_file_and_its_data_folder_are_read(words):
    FILE.write_text("version: 1\nhost: 127.0.0.1\ndata_dir: mine\nmodels: [{model: m}]\n")
    Path(".env").write_text(f"KVGATE_CONFIG={FILE}\n")
    assert run_kvgate(*words).returncode == 0
    Path("mine/usage").mkdir(parents=True)
    Path("mine/usage/usage.sqlite").write_text("not a database" * 9)
    assert "mine/usage" in run_kvgate(*words).stderr
