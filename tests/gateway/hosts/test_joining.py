"""A host joins with one key, and its workers serve as if they were the front's own."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from engines.process.tree import is_alive
from gateway.config.keys import inference_key_of
from gateway.join.certificate import write_certificate
from tests.support.cluster import KEY, chat, named_key, text
from tests.support.forked import run_kvgate
from tests.support.hosts import (
    JOIN_KEY,
    PATIENT,
    ask_until_answered_by,
    configure,
    problems,
    start_front,
    start_host,
    states,
    until_states,
)
from tests.support.processes import LAUNCH, SIM, wait_for

ON_DEMAND = [{"model": name, "on_demand": True} for name in ("alpha", "beta")]


def wanted(front):
    lines = front.call("/metrics").body.decode().splitlines()
    return [line.split()[-1] for line in lines if line.startswith("kvgate_wanted_replicas")]


def test_two_hosts_serve_as_one_endpoint_and_usage_is_counted_once(kvgate):
    front = start_front(kvgate, *configure(keys=[named_key("ann")]))
    hosts = [start_host(kvgate, front, name) for name in "ab"]
    until_states(front, {"sim-0@a": "ready", "sim-0@b": "ready"})
    hosts[0].expect(f"kvgate has joined {front.url} as a, with 1 worker")

    front.key = "ann"
    first = ask_until_answered_by(front, ["sim-0@a", "sim-0@b"])
    again = [front.post(chat(text(number), "tok tok ", "more")) for number in range(len(first))]
    assert [answer.worker for answer in again] == [answer.worker for answer in first]
    assert all(answer.cached_tokens for answer in again)

    front.key, sent = KEY, len(first + again)
    [row] = wait_for(
        lambda: [r for r in front.call("/usage").json["rows"] if r["requests"] >= sent]
    )
    assert (row["requests"], row["output_tokens"]) == (sent, 2 * sent)
    status = front.call("/status").json
    assert sorted((host["name"], host["workers"]) for host in status["hosts"]) == [
        ("a", 1),
        ("b", 1),
    ]
    assert sorted(worker["host"] for worker in status["workers"]) == ["a", "b"]
    assert 'worker="sim-0@b"' in front.call("/metrics").body.decode().partition("vllm:")[2]
    assert status["problems"] == []


def test_a_front_with_workers_of_its_own_takes_hosts_too(kvgate):
    front = start_front(kvgate, *LAUNCH, "--workers", "1")
    start_host(kvgate, front, "a", "--workers", "2")
    until_states(front, dict.fromkeys(["sim-0", "sim-0@a", "sim-1@a"], "ready"))
    ask_until_answered_by(front, states(front))


def test_a_cold_model_starts_on_one_host_and_a_warm_copy_goes_first(kvgate):
    front = start_front(kvgate, *configure(*ON_DEMAND))
    for name in "ab":
        start_host(kvgate, front, name)
    names = [f"{model}-0@{host}" for model in ("alpha", "beta") for host in "ab"]
    until_states(front, dict.fromkeys(names, "stopped"))
    [warm] = {front.post(chat(text(number), model="beta")).worker for number in range(6)}
    assert states(front) == dict.fromkeys(names, "stopped") | {warm: "ready"}


def test_a_request_waits_for_the_first_host_and_the_wish_for_one_is_exported(kvgate):
    front = start_front(kvgate, *configure(*ON_DEMAND))
    assert (wanted(front), front.call("/ready").status) == (["0.0", "0.0"], 200)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(front.post, chat(model="beta"))
        wait_for(lambda: wanted(front) == ["0.0", "1.0"])
        start_host(kvgate, front, "a", "--model", "beta")
        assert answer.result().worker == "beta-0@a"
    until_states(front, {"alpha": "stopped", "beta-0@a": "ready"})


@pytest.mark.parametrize("path", ["/wake_up", "/cache/verify"])
def test_an_operator_who_waits_for_a_host_is_told_if_a_reload_removes_the_model(kvgate, path):
    front = start_front(kvgate, *configure(*ON_DEMAND))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(front.call, f"{path}?model=beta", {})
        wait_for(lambda: wanted(front) == ["0.0", "1.0"])
        configure(ON_DEMAND[0])
        assert front.call("/reload", {}).status == 200
        answer = waiting.result()
    assert answer.status == 503
    assert "No worker of beta is ready" in answer.message


def test_a_hosts_start_is_no_wish_for_a_host(kvgate):
    front = start_front(kvgate, *configure({"model": "alpha", "idle_stop": 600}, ON_DEMAND[1]))
    start_host(kvgate, front, "a")
    until_states(front, {"alpha-0@a": "ready", "beta-0@a": "stopped"})
    assert front.post(chat(model="beta")).status == 200
    wait_for(lambda: wanted(front)[1] == "1.0")
    assert wanted(front) == ["0.0", "1.0"]


def test_a_model_without_a_host_is_refused_with_the_cause(kvgate):
    front = start_front(kvgate, constants={"gateway.hosts.hosted.REJOIN_SECONDS": 0.2})
    refused = front.post(chat())
    assert (refused.status, "run `kvgate join`" in refused.message) == (503, True)
    assert problems(front) == ["No host serves sim. Run `kvgate join` on one."]
    assert front.call("/ready").status == 503
    for path in ("/restart", "/drain"):
        assert "has no worker now" in front.call(f"{path}?model=sim", {}).message


def test_a_reload_gives_new_names_to_a_model_that_has_no_host(kvgate):
    def listed():
        return [(card["id"], card["parent"]) for card in front.call("/v1/models").json["data"]]

    front = start_front(kvgate)
    configure({"model": "sim", "engine_args": "--enable-lora --lora-modules sql=/adapters/sql"})
    assert front.call("/reload", {}).status == 200
    assert listed() == [("sim", None), ("sql", "sim")]
    configure({"model": "sim", "served_model_name": "sim,other"})
    assert front.call("/reload", {}).status == 200
    assert listed() == [("sim", None), ("other", None)]


def test_one_broken_model_takes_no_other_out(kvgate):
    broken = {
        "model": "bad",
        "engine_args": "--sim-start-error 'torch.OutOfMemoryError: CUDA out of memory'",
    }
    front = start_front(kvgate, *configure(broken, {"model": "good"}))
    start_host(kvgate, front, "a")
    until_states(front, {"bad-0@a": "failed", "good-0@a": "ready"})
    assert front.post(chat(model="good")).status == 200
    refused = front.post(chat(model="bad"))
    assert (refused.status, "do not fit in memory" in refused.message) == (503, True)


def test_a_host_that_can_start_nothing_tells_the_front_why(kvgate):
    front = start_front(kvgate)
    host = start_host(kvgate, front, "a", "--engine-command", "/no/such/vllm")
    assert "/no/such/vllm" in host.failure()
    assert any("host a" in each and "/no/such/vllm" in each for each in problems(front))


def test_a_reload_of_the_front_reaches_its_hosts(kvgate):
    front = start_front(kvgate, *configure({"model": "old"}, {"model": "kept"}))
    start_host(kvgate, front, "a")
    until_states(front, {"old-0@a": "ready", "kept-0@a": "ready"})
    pid = front.engines[-1]["pid"]
    configure({"model": "kept"}, {"model": "new"})
    assert front.call("/reload", {}).status == 200
    until_states(front, {"kept-0@a": "ready", "new-0@a": "ready"})
    assert front.engines[0]["pid"] == pid
    assert [front.post(chat(model=name)).status for name in ("old", "new")] == [404, 200]


def test_a_host_goes_on_when_the_front_drops_one_of_the_models_that_it_names(kvgate):
    front = start_front(kvgate, *configure({"model": "old"}, {"model": "kept"}))
    host = start_host(kvgate, front, "a", "--model=old", "--model=kept")
    until_states(front, {"old-0@a": "ready", "kept-0@a": "ready"})
    dropped = front.workers[0]
    configure({"model": "kept"})
    front.call("/reload", {})
    wait_for(lambda: not is_alive(dropped), explain=lambda: host.output)
    assert front.post(chat(model="kept")).worker == "kept-0@a"


def test_hosts_take_turns_to_replace_their_workers(kvgate):
    front = start_front(kvgate, constants=PATIENT | {"gateway.hosts.host.RELOAD_SECONDS": 60})
    hosts = [start_host(kvgate, front, name) for name in "ab"]
    until_states(front, {"sim-0@a": "ready", "sim-0@b": "ready"})
    configure(engine_args="--sim-start-seconds 600")
    front.call("/reload", {})
    wait_for(lambda: "starting" in [engine["state"] for engine in front.engines])
    assert front.post(chat()).status == 200
    assert sorted("settings have changed" in host.output for host in hosts) == [False, True]


def test_a_key_narrows_the_models_and_its_revocation_drops_the_host(kvgate):
    models, key = (
        [{"model": "alpha"}, {"model": "beta"}],
        named_key("lab", role="host", models="beta"),
    )
    front = start_front(kvgate, *configure(*models, keys=[key]))
    assert (
        "no model 'alpha'" in start_host(kvgate, front, "a", "--model=alpha", key="lab").failure()
    )
    host = start_host(kvgate, front, "a", key="lab")
    until_states(front, {"alpha": "stopped", "beta-0@a": "ready"})
    configure(*models)
    front.call("/reload", {})
    until_states(front, {"alpha": "stopped", "beta": "stopped"})
    host.expect("refuses this host")


def test_a_rotated_keys_old_secret_keeps_a_host_only_while_it_works(kvgate, redis_server):
    def rotate():
        return first.call("/keys/lab/rotate", {"overlap_seconds": 3600}).json["key"]

    flags = (*configure(keys=[named_key("lab", role="host")]), "--redis-url", redis_server.url)
    first = start_front(kvgate, *flags)
    old = start_host(kvgate, first, "old", key="lab")
    until_states(first, {"sim-0@old": "ready"})
    start_host(kvgate, first, "new", key=rotate())
    second = start_front(kvgate, *flags)
    for front in first, second:
        until_states(front, {"sim-0@old": "ready", "sim-0@new": "ready"})
    # A further rotation ends the first one's overlap.
    rotate()
    for front in first, second:
        until_states(front, {"sim-0@new": "ready"})
    old.expect("refuses this host")
    wait_for(lambda: redis_server.client.hlen("kvgate:v1:hosts") == 1)


@pytest.mark.parametrize("change", [{"role": "inference"}, {"expires": "2001-01-01"}])
def test_a_host_is_dropped_when_its_key_could_no_longer_join(kvgate, change):
    front = start_front(kvgate, *configure(keys=[named_key("lab", role="host")]))
    start_host(kvgate, front, "a", key="lab")
    until_states(front, {"sim-0@a": "ready"})
    configure(keys=[named_key("lab", role="host") | change])
    assert front.call("/reload", {}).status == 200
    until_states(front, {"sim": "stopped"})


@pytest.mark.parametrize("flags", [(), ("--no-auth",)])
def test_only_a_hosts_key_joins(kvgate, flags):
    front = start_front(kvgate, *configure(), *flags, key=None if flags else KEY)
    for key in (KEY, inference_key_of(KEY), "wrong"):
        assert "Check KVGATE_JOIN_KEY" in start_host(kvgate, front, "a", key=key).failure()


def test_a_hosts_key_does_nothing_else(kvgate):
    front = start_front(kvgate)
    front.key = JOIN_KEY
    paths = ("/v1/models", "/usage", "/version", "/status", "/metrics", "/v1/files")
    assert {front.call(path).status for path in paths} | {front.post(chat()).status} == {403}


def test_a_host_speaks_only_tls_and_only_to_its_own_secret(kvgate):
    front = start_front(kvgate)
    host = start_host(kvgate, front, "a")
    until_states(front, {"sim-0@a": "ready"})
    unchecked = ssl.create_default_context()
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    for path in ("/reports", "/workers/0/v1/models", "/status"):
        for key in (KEY, JOIN_KEY):
            connection = HTTPSConnection("127.0.0.1", host.port, context=unchecked)
            connection.request("GET", path, headers={"authorization": f"Bearer {key}"})
            assert connection.getresponse().status == 401
            connection.close()
    with socket.create_connection(("127.0.0.1", host.port)) as plain:
        plain.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert b"HTTP" not in plain.makefile("rb").read(4)
    assert JOIN_KEY not in front.output + host.output


def test_a_front_trusts_only_the_certificate_that_the_host_has_shown(kvgate):
    front = start_front(kvgate)
    host = start_host(kvgate, front, "a")
    until_states(front, {"sim-0@a": "ready"})
    address = {"url": f"https://127.0.0.1:{host.port}", "secret": "s" * 20}
    address["certificate"] = write_certificate(Path("other.pem"))
    front.key = JOIN_KEY
    hello = {"format": 1, "name": "b", "address": address}
    problem = wait_for(lambda: front.call("/join", hello).json["problem"])
    assert "can't be reached" in problem
    address["certificate"] = "-----BEGIN CERTIFICATE-----"
    assert front.call("/join", hello).status == 400


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "URL is missing"),
        (["http://127.0.0.1:1", "--redis-url", "redis://127.0.0.1:1"], "takes no --redis-url"),
        (["http://127.0.0.1:1", "sim"], "takes no MODEL"),
        (["ftp://127.0.0.1:1", "--join-key", "k"], "URL"),
        (["http://127.0.0.1:1", "--engine-command", SIM], "KVGATE_JOIN_KEY is not set"),
        (
            ["http://127.0.0.1:1", "--join-key", "k", "--orphan-timeout", "1"],
            "Can't reach the front",
        ),
    ],
)
def test_a_wrong_command_is_explained(words, said):
    result = run_kvgate("join", *words)
    assert (result.returncode, said in result.stderr) == (1, True), result.stderr
