"""The keys that kvgate makes have a store of their own, and the config file is never edited."""

import json
import os
import pwd
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from pathlib import Path

import pytest

from engines.errors import SetupError
from engines.paths import data_home
from engines.trust import UntrustedPath
from gateway.access.key_store import KeyStore
from gateway.cli.key import revoke
from gateway.config import load_settings
from gateway.config.key_entries import KeyEntry
from gateway.config.key_file import KeyFile
from gateway.config.keys import NamedKey, fingerprint_of
from tests.support.cluster import chat, named_key
from tests.support.forked import run_kvgate
from tests.support.processes import LAUNCH

CONFIG, STORE = Path("kvgate.yaml"), Path("kvgate.keys.json")
FORMAT_1 = Path(__file__).with_name("keys-format-1.json")
OLD_HASH = "sha256:" + "0" * 64


def keys_in_force():
    return load_settings({"config": CONFIG, "model": "m"}).keys


def add(name, **fields):
    KeyFile(CONFIG).add(key := NamedKey(**named_key(name, **fields)))
    return key


def test_format_1_opens_whole():
    CONFIG.write_text(json.dumps({"keys": [named_key("bob"), named_key("cy")]}))
    shutil.copyfile(FORMAT_1, STORE)
    cy, ann = keys_in_force()
    assert cy.name == "cy"
    assert [ann.model_dump(mode="json", exclude_unset=True)] == json.loads(FORMAT_1.read_text())[
        "keys"
    ]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"format": 2}', "format is not valid"),
        ('{"format": 1, "keys": [{"name": "ann"}]}', r"keys\[0\].hash is not valid"),
        ('{"format": 1, "keys": [', "Invalid JSON"),
        ("", "Invalid JSON"),
    ],
)
def test_a_store_that_cannot_be_read_stops_the_start_and_is_not_overwritten(content, said):
    CONFIG.touch()
    STORE.write_text(content)
    for use in (keys_in_force, lambda: add("bob")):
        with pytest.raises(SetupError, match=f"kvgate.keys.json: .*{said}"):
            use()
    assert STORE.read_text() == content


def test_a_store_that_others_can_write_is_refused():
    add("ann")
    STORE.chmod(0o666)
    with pytest.raises(UntrustedPath):
        keys_in_force()


@pytest.mark.parametrize(
    "content",
    [
        "model: m  # mine",
        "{model: m}",
        "model: m\nmax-model-len: 99\n",
        "\ufeffkeys: []  # mine\r\nmodel: m\r\n",
        "keys:  # mine\nmodel: m\n",
        f"keys:\n# mine\n- {{name: old, hash: '{OLD_HASH}'}}\nmodel: m\n",
    ],
)
def test_a_key_joins_those_of_the_file_and_leaves_it_as_it_was(content):
    CONFIG.write_bytes(content.encode())
    CONFIG.chmod(0o640)
    key = add("007", models=["no"], max_concurrent=2)
    *listed, stored = keys_in_force()
    assert (stored, len(listed)) == (key, content.count("old"))
    assert (CONFIG.read_bytes(), STORE.stat().st_mode & 0o777) == (content.encode(), 0o640)
    for name in ["007", *(key.name for key in listed)]:
        with pytest.raises(SetupError, match=f"has a key named {name}"):
            add(name)


def test_commands_that_run_at_once_lose_no_key():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, "abcdefgh"))
    assert sorted(key.name for key in keys_in_force()) == list("abcdefgh")


@pytest.mark.parametrize("order", list(permutations(["ann", "bob", "cy"])))
def test_a_key_is_revoked_whether_it_is_listed_or_stored(order):
    CONFIG.write_text(content := f"# mine\nkeys: {[named_key('ann'), named_key('bob')]}")
    add("cy")
    file, left = KeyFile(CONFIG), sorted(order)
    for name in order:
        assert [key.name for key in file.in_force()] == left
        file.revoke(name).close()
        left.remove(name)
        assert [key.name for key in keys_in_force()] == left
    assert CONFIG.read_text() == content
    with pytest.raises(SetupError, match="has no key named 'ann'"):
        file.revoke("ann")
    file.add(successor := NamedKey(name="ann", hash=OLD_HASH))
    assert keys_in_force() == [successor]


def test_key_new_prints_the_secret_and_stores_only_its_hash():
    secret = run_kvgate("key", "new", "ann", "--admin", "--priority", "background").stdout.strip()
    [key] = keys_in_force()
    assert (key.hash, key.role) == (fingerprint_of(secret.encode()), "admin")
    assert key.priority == "background"
    assert secret not in CONFIG.read_text() + STORE.read_text()


def test_key_new_says_whether_a_gateway_reads_the_file(kvgate):
    plain = kvgate(*LAUNCH, "--on-demand").ready()
    made = plain.command("key", "new", "ann", "--config", CONFIG)
    assert "started with --config kvgate.yaml" in made.stderr
    plain.kill()
    Path("own.yaml").write_text("workers: 1\n")
    gateway = kvgate(*LAUNCH, "--config", "own.yaml").ready()
    made = gateway.command("key", "new", "bob", "--queue", "--config", "own.yaml")
    assert "--queue has no effect without --max-concurrent" in made.stderr
    assert "run `kvgate reload` to apply it" in made.stderr
    gateway.command("reload")
    gateway.key = made.stdout.strip()
    assert gateway.post(chat()).status == 200


def test_keys_are_listed_with_their_last_use_and_revoked_at_once(kvgate):
    limits = ("--tokens-per-day", "900", "--queue", "--cache-group", "a", "--expires", "30d")
    ann = run_kvgate("key", "new", "ann", *limits).stdout.strip()
    add("bob")
    gateway = kvgate(*LAUNCH, "--workers", "1", "--config", CONFIG).ready()
    gateway.key = ann
    assert gateway.post(chat()).status == 200
    listed, bob = json.loads(gateway.command("key", "list", "--json").stdout)
    assert (bob["last_used"], "hash" in bob) == (None, False)
    assert (listed["tokens_per_day"], listed["queue"], listed["cache_group"]) == (900, True, "a")
    assert listed["last_used"] == pytest.approx(time.time(), abs=60)
    assert "refuses it now" in gateway.command("key", "revoke", "ann").stdout
    assert gateway.post(chat()).status == 401
    gateway.kill()
    assert run_kvgate("key", "list").stdout.split()[-4:] == ["bob", "inference", "never", "never"]
    assert "in the past" in run_kvgate("key", "new", "cy", "--expires", "2020-01-01").stderr


def test_a_user_without_a_name_can_revoke_a_stored_key(monkeypatch):
    """A container that is run with `--user 1234` has no such user in /etc/passwd."""
    fields = {"name": "ann", "hash": OLD_HASH}
    store = KeyStore(data_home())
    store.save([KeyEntry(OLD_HASH, "ann", amends_config=False, fields=fields)])
    for variable in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    revoke("ann", url=None, config=None)
    [entry] = store.changes()[0]
    assert (entry.is_revoked, entry.changes[-1].by) == (True, f"{os.getuid()} (shell)")
