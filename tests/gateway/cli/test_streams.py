"""Commands whose standard streams are closed, full, or never read."""

import fcntl
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from engines.errors import SetupError
from gateway.http.gateway_client import GatewayClient
from loadtests.routers import free_port
from tests.support.cluster import chat
from tests.support.forked import Forked
from tests.support.processes import BIN, LAUNCH, wait_for

every_way = pytest.mark.parametrize("target", [None, "/dev/full", "full.pipe"], ids=str)


@pytest.fixture(autouse=True)
def full_pipe():
    os.mkfifo("full.pipe")
    pipe = os.open("full.pipe", os.O_RDWR)
    os.write(pipe, bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
    yield
    os.close(pipe)


def redirected(redirection):
    return "/bin/sh", "-c", f'exec {shlex.quote(str(BIN / "kvgate"))} "$@" {redirection}', "sh"


@pytest.fixture
def start(request, target):
    """Starts a command whose output goes to `target`, or whose streams are closed."""

    def start(*words):
        if target == "/dev/full":
            with Path(target).open("wb") as output:
                process = Forked(words, stdout=output, stderr=output)
        else:
            redirection = f">{target} 2>&1" if target else "<&- >&- 2>&-"
            process = subprocess.Popen([*redirected(redirection), *words])
        request.addfinalizer(process.kill)
        return process

    return start


@every_way
def test_a_gateway_serves_and_stops_when_idle(start):
    port, flags = str(free_port()), ("--workers", "1", "--exit-after-idle", "2", "--no-auth")
    process = start("serve", *LAUNCH, *flags, "--port", port)
    gateway = GatewayClient(f"http://127.0.0.1:{port}", None)

    def serves():
        with suppress(SetupError):
            return gateway.call("POST", "/v1/chat/completions", json.dumps(chat()).encode())
        return False

    assert wait_for(serves)["choices"]
    assert process.wait(30) == 0


@every_way
def test_a_batch_writes_only_its_results(start):
    Path("in.txt").write_text("hello\n" * 120)
    job = "batch", *LAUNCH, "--workers", "1", "-i", "in.txt", "-o", "out.jsonl", "--max-tokens", "1"
    assert start(*job).wait(60) == 0
    assert len([json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]) == 120


@every_way
def test_a_mistake_still_exits_with_its_status(start):
    assert start("serve").wait(60) == 1


@pytest.mark.parametrize("words", ["--version", "key new ann --print", "status --help"])
def test_a_result_that_cannot_be_written_is_an_error(words):
    os.environ.pop("PYTHONUNBUFFERED", None)
    command = [*redirected(">/dev/full"), *words.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert result.stderr.endswith("Can't write to standard output: No space left on device.\n")


def test_a_reader_that_comes_back_is_told_how_many_lines_it_missed():
    script = """if True:
        import logging
        from gateway.telemetry import logs, streams
        streams.never_wait_or_fail()
        logs.configure()
        streams.MAX_UNWRITTEN_LINES = 100
        for _ in range(10):
            for _ in range(100):
                logging.getLogger("gateway").info("x" * 3000)
        print("written")
        input()
        logs.flush()
        logging.getLogger("gateway").info("last")
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        assert process.stdout.readline() == "written\n"
        output = process.communicate("\n")[1]
    dropped = [int(count) for count in re.findall(r"(\d+) log lines were dropped", output)]
    assert 0 < sum(dropped) == 1000 - output.count("x" * 3000)
