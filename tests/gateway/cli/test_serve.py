"""The command as a user runs it, with simulated engines as real processes."""

import json
import os
import re
import signal
import socket
import ssl
import stat
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import trustme

from engines.errors import SetupError
from engines.process.tree import is_alive
from gateway.http.gateway_client import GatewayClient
from tests.support.cluster import KEY, chat, text
from tests.support.forked import run_kvgate
from tests.support.processes import LAUNCH, SIM, wait_for

UVICORN = ("uvicorn", "gateway.app:app")


def socket_of(worker):
    command = worker.cmdline()
    return Path(command[command.index("--uds") + 1])


def test_it_shows_progress_then_a_curl_line_that_works(kvgate):
    gateway = kvgate(*LAUNCH, "--served-model-name", "it's", "--sim-start-seconds", "0.5", key=None)
    gateway.expect("it-s-1 starting: fetching and loading weights")
    assert gateway.call("/health").status == 503
    curl = gateway.expect(r"(?m)^curl .*\n")[0]
    reply = subprocess.run(curl, shell=True, capture_output=True, check=True)
    assert json.loads(reply.stdout)["model"] == "it's"
    assert (gateway.call("/health").status, gateway.post(chat()).status) == (200, 401)
    assert f"URL:     {gateway.url}/v1" in gateway.output


@pytest.mark.unforked_sim
def test_workers_get_their_gpus_a_private_socket_and_no_secret(kvgate):
    environment = {
        "CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb,GPU-cc,GPU-dd",
        "VLLM_PORT": "20000",
        "VLLM_API_KEY": KEY,
        "https_proxy": "http://127.0.0.1:9",
        "TMPDIR": str(Path("long" * 30).absolute()),
    }
    Path(environment["TMPDIR"]).mkdir()
    gateway = kvgate(
        *LAUNCH, "-tp", "2", "--hf-token", "hf_secret_1", "--seed", "7", env=environment
    )
    workers = gateway.ready().workers
    assert [w.environ()["CUDA_VISIBLE_DEVICES"] for w in workers] == [
        "GPU-aa,GPU-bb",
        "GPU-cc,GPU-dd",
    ]
    for worker in workers:
        assert worker.cmdline()[-4:] == ["--tensor-parallel-size", "2", "--seed", "7"]
        assert (worker.environ()["HF_TOKEN"], "https_proxy" in worker.environ()) == (
            "hf_secret_1",
            True,
        )
        assert "VLLM_PORT" not in worker.environ()
        assert KEY not in worker.environ().values()
        assert stat.S_IMODE(socket_of(worker).parent.stat().st_mode) == 0o700
        assert not worker.net_connections("inet")
    visible = gateway.output + str([process.cmdline() for process in gateway.descendants])
    assert KEY not in visible
    assert "hf_secret_1" not in visible
    first = gateway.post({"input": "a"}, "/v1/responses")
    assert gateway.call(f"/v1/responses/{first.json['id']}").worker == first.worker


def test_workers_that_share_a_gpu_split_it_and_start_in_turn(kvgate):
    gateway = kvgate(*LAUNCH, "--workers", "2", env={"CUDA_VISIBLE_DEVICES": "5"}).ready()
    assert gateway.output.index("sim-0 ready") < gateway.output.index("sim-1 starting: read")
    for worker in gateway.workers:
        assert "--gpu-memory-utilization 0.45" in " ".join(worker.cmdline())


@pytest.mark.parametrize("victim", ["api-server", "core", "keeper", "frozen-core"])
@pytest.mark.unforked_sim
def test_a_worker_that_dies_or_hangs_is_replaced_and_no_request_is_lost(kvgate, victim):
    stall_seconds = "2" if victim == "frozen-core" else "600"
    gateway = kvgate(*LAUNCH, "--stall-timeout", stall_seconds).ready()
    assert gateway.post(chat(text(0))).worker == "sim-0"
    server = gateway.workers[0]
    tree = {"keeper": server.parent(), "api-server": server, "core": server.children()[0]}
    # A frozen core finishes no request, so the worker is sure to have one when it is killed.
    tree["core"].suspend()
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda n: gateway.post(chat(text(n), max_tokens=30)), range(1, 25))
        if victim != "frozen-core":
            wait_for(lambda: gateway.engines[0]["load"])
            tree[victim].kill()
        answers = list(answers)
    assert {answer.status for answer in answers} == {200}
    assert "failover" in {answer.route for answer in answers}

    wait_for(lambda: gateway.engines[0]["restarts"])
    assert not any(map(is_alive, tree.values()))
    wait_for(lambda: gateway.engines[0]["state"] == "ready")
    assert gateway.post(chat(text(0))).route != "prefix"


@pytest.mark.parametrize("when", ["starting", "serving"])
@pytest.mark.unforked_sim
def test_nothing_outlives_a_killed_gateway(kvgate, when):
    delay = "60" if when == "starting" else "0"
    gateway = kvgate(*LAUNCH, "--sim-ignore-sigterm", "--sim-start-seconds", delay)
    gateway.expect(r"(?s)(loading weights.*){2}" if when == "starting" else "is serving")
    descendants = gateway.descendants
    assert len(descendants) == 6
    gateway.process.kill()
    wait_for(lambda: not any(map(is_alive, descendants)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
@pytest.mark.unforked_sim
def test_a_stop_drains_first_and_leaves_nothing(kvgate, number):
    gateway = kvgate(*LAUNCH, "--workers", "1").ready()
    descendants, folder = gateway.descendants, socket_of(gateway.workers[0]).parent
    with ThreadPoolExecutor() as pool:
        running = pool.submit(gateway.post, chat(max_tokens=200))
        wait_for(lambda: gateway.engines[0]["load"])
        os.killpg(gateway.process.pid, number)
        gateway.expect("Draining 1 request")
        assert gateway.post(chat()).status == 503
        assert running.result().json["usage"]["completion_tokens"] == 200
    assert gateway.process.wait(20) == 0
    assert not any(map(is_alive, descendants))
    assert not folder.exists()
    assert "Traceback" not in gateway.output


@pytest.mark.parametrize("program", [("kvgate", "serve"), UVICORN], ids=["kvgate", "uvicorn"])
@pytest.mark.unforked_sim
def test_ctrl_c_ends_a_slow_start(kvgate, program):
    settings = {"MODEL": "sim", "ENGINE_COMMAND": SIM, "ENGINE_ARGS": "--sim-start-seconds 600"}
    settings["WORKERS"] = "1"
    gateway = kvgate(program=program, env={f"KVGATE_{k}": v for k, v in settings.items()})
    gateway.expect("loading weights")
    descendants = gateway.descendants
    gateway.process.send_signal(signal.SIGINT)
    gateway.process.wait(20)
    assert not any(map(is_alive, descendants))
    assert "Traceback" not in gateway.output


def test_a_wrong_setting_is_explained_and_tried_once(kvgate):
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"
    output = kvgate(*LAUNCH, "--workers", "1", "--sim-start-error", error).failure()
    report = output[output.index("kvgate: ") :].splitlines()
    assert report[:2] == [
        "kvgate: sim-0 failed to start. The model and its KV cache do not fit in memory.",
        f"  It said: {error}",
    ]
    assert "--max-model-len" in report[2]
    assert Path(report[3].removeprefix("  Log: ")).read_text().count(error) == 1


def test_a_port_collision_inside_vllm_is_tried_again(kvgate):
    Path("busy").touch()
    error = "OSError: [Errno 98] Address already in use"
    gateway = kvgate(
        *LAUNCH, "--workers", "1", "--sim-start-error", error, "--sim-only-while", "busy"
    )
    gateway.expect("Trying again")
    Path("busy").unlink()
    assert gateway.ready().post(chat()).status == 200


def test_a_start_that_hangs_is_ended(kvgate):
    gateway = kvgate(
        *LAUNCH, "--workers", "1", "--sim-start-seconds", "600", "--start-timeout", "1"
    )
    assert "not ready after 1 s; its last step was" in gateway.failure()


def test_mistakes_are_caught_before_any_engine_starts(kvgate):
    Path("not.pem").write_text("no")
    gateways = {
        "Add --install-engine": kvgate("sim", env={"PATH": "/nowhere"}),
        "needs 2 GPUs but has 1": kvgate(*LAUNCH, "-tp", "2", env={"CUDA_VISIBLE_DEVICES": "0"}),
        "Can't serve TLS": kvgate(*LAUNCH, "--ssl-certfile", "not.pem"),
    }
    for said, gateway in gateways.items():
        [line] = gateway.failure().splitlines()
        assert said in line
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_kvgate("serve", *LAUNCH, "--port", taken.getsockname()[1])
    assert (result.returncode, "Address already in use" in result.stderr) == (1, True)


def test_it_serves_tls_and_several_models_from_a_file(kvgate):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path("cert.pem")
    certificate.private_key_pem.write_to_path("key.pem")
    Path("kvgate.yaml").write_text(
        f"engine_command: {SIM}\non_demand: true\nmodels: [{{model: a}}, {{model: b}}]"
    )
    tls = ("--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem")
    url = kvgate("--config", "kvgate.yaml", *tls).expect(r"URL: +(https://\S+)")[1]
    with pytest.raises(SetupError, match="set SSL_CERT_FILE"):
        GatewayClient(url, KEY).call("GET", "/models")
    context = ssl.create_default_context()
    authority.configure_trust(context)
    request = urllib.request.Request(f"{url}/models", headers={"x-api-key": KEY})
    with urllib.request.urlopen(request, context=context) as reply:
        assert [card["id"] for card in json.load(reply)["data"]] == ["a", "b"]


def test_importing_the_app_starts_nothing_and_loads_no_engine():
    check = (
        "import gateway.app, psutil, sys, threading;"
        "print(psutil.Process().children(), threading.active_count(),"
        " {'torch', 'vllm', 'lmcache'} & set(sys.modules))"
    )
    environment = os.environ | {"KVGATE_MODEL": "sim", "KVGATE_PORT": "wrong"}
    output = subprocess.check_output([sys.executable, "-c", check], env=environment, text=True)
    assert output == "[] 1 set()\n"


@pytest.mark.unforked_sim
def test_uvicorn_workers_share_one_set_of_engines_and_one_key(kvgate):
    Path(".env").write_text(f"KVGATE_MODEL=sim\nKVGATE_ENGINE_COMMAND={SIM}\n")
    gateway = kvgate("--workers", "3", program=UVICORN, key=None)
    gateway.expect(r"(?s)(waits as a standby.*){2}", 45)
    gateway.expect("Application startup complete", 45)
    [key_file] = re.findall(r"API key file: (\S+)", gateway.output)
    gateway.key = Path(key_file).read_text()
    assert gateway.key not in gateway.output
    descendants = gateway.descendants
    engines = [p for p in descendants if p.cmdline()[1:3] == [SIM, "serve"]]
    assert len(engines) == 2
    folder = socket_of(engines[0]).parent
    with ThreadPoolExecutor(12) as pool:
        answers = [pool.submit(gateway.post, chat(text(n), max_tokens=150)) for n in range(12)]
        wait_for(
            lambda: sum(len(psutil.Process(e.pid).net_connections("unix")) for e in engines) > 18
        )
        gateway.process.terminate()
        assert [answer.result().status for answer in answers] == [200] * 12
    gateway.process.wait(20)
    wait_for(lambda: not any(map(is_alive, descendants)))
    assert not folder.exists()
    assert not Path(key_file).parent.exists()


def test_under_uvicorn_a_failure_is_a_message_too(kvgate):
    output = kvgate(program=UVICORN, env={"KVGATE_STATIC_BACKENDS": "node:1"}).failure()
    assert "KVGATE_STATIC_BACKENDS is not valid" in output
