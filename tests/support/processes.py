import copy
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
import redis

from engines.process.tree import is_alive
from loadtests.routers import free_port
from tests.support import forked_sim
from tests.support.cluster import CHAT, KEY, Answer
from tests.support.forked import Forked, run_kvgate

BIN = Path(sys.executable).parent
SIM = str(forked_sim.PROXY)
LAUNCH = ("sim", "--engine-command", SIM)
# As `program`, this starts the installed command itself, and not a fork.
UNFORKED = (BIN / "kvgate", "serve")
ROOT = Path(__file__).parents[2]
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, seconds=30, explain=lambda: "the condition never held"):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, explain()
        # A long wait looks less often, and leaves the CPU to what it is waiting for.
        time.sleep(min(0.01 + waited / 30, 0.5))
    return result


def require(program):
    return shutil.which(program) or pytest.fail(f"{program} is not on PATH; use the make targets")


class Kvgate:
    @classmethod
    def start(
        cls,
        stack,
        folder,
        *arguments,
        env=None,
        program=("kvgate", "serve"),
        key=KEY,
        constants=None,
        port=None,
    ):
        self = cls()
        self.port, self.key = port or free_port(), key
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = folder / f"gateway-{self.port}.log"
        self.environment = os.environ | ({"KVGATE_API_KEY": key} if key else {}) | (env or {})
        words = [*program[1:], *arguments, "--port", str(self.port)]
        with self.log.open("w") as log:
            options = {"cwd": folder, "env": self.environment, "stdout": log, "stderr": log}
            if program[0] == "kvgate" and "PYTHONPATH" not in self.environment:
                self.process = Forked(words, constants=constants, **options)
            else:
                assert not constants, "only a fork can be given other constants"
                options |= {"stdin": subprocess.DEVNULL, "start_new_session": True}
                self.process = subprocess.Popen([BIN / program[0], *words], **options)
        stack.callback(self.kill)
        return self

    @property
    def output(self):
        return self.log.read_text()

    def expect(self, pattern, seconds=30):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not exited, self.output
            return match

        return wait_for(found, seconds, lambda: self.output)

    def ready(self, seconds=30):
        self.expect("kvgate is serving", seconds)
        return self

    def failure(self, seconds=30):
        assert self.process.wait(seconds) != 0, self.output
        assert "Traceback" not in self.output
        return self.output

    def call(self, path, body=None, seconds=60):
        headers = {"authorization": f"Bearer {self.key}", "content-type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            reply = _OPENER.open(request, timeout=seconds)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return Answer(reply.status, reply.headers, reply.read())

    def using(self, key):
        """The same gateway, called with another key."""
        other = copy.copy(self)
        other.key = key
        return other

    def post(self, body, path=CHAT, seconds=60):
        return self.call(path, body, seconds)

    @contextmanager
    def asking(self, body):
        """Send a chat whose client reads nothing, and leaves at the end of the block."""
        headers = {"authorization": f"Bearer {self.key}", "content-type": "application/json"}
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", CHAT, json.dumps(body), headers)
            yield

    def command(self, *arguments, seconds=600):
        """Another kvgate command, which finds this gateway by itself."""
        return run_kvgate(*arguments, env=self.environment, seconds=seconds)

    @property
    def tier_states(self):
        return {engine["cache"]["state"] for engine in self.engines}

    @property
    def engines(self):
        return self.call("/engines").json

    @property
    def workers(self):
        return [psutil.Process(engine["pid"]) for engine in self.engines]

    @property
    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self):
        if self.process.poll() is None:
            descendants = []
            # A gateway that is stopping by itself may be gone at any moment.
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                descendants = self.descendants
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            wait_for(lambda: not any(map(is_alive, descendants)))


class RedisServer:
    def __init__(self, folder):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self._folder = folder

    def start(self, *more):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *more]
        self.process = subprocess.Popen(
            [require("redis-server"), *options], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        wait_for(self._answers)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(redis.RedisError):
            return self.client.ping()
        return False


class Minio:
    """With this domain and a bucket named 127, the loopback address is a virtual-hosted one."""

    CREDENTIALS = (
        ("AWS_ACCESS_KEY_ID", "test-user"),
        ("AWS_SECRET_ACCESS_KEY", "test-secret-0123"),
    )

    def __init__(self, folder, domain="0.0.1", bucket="127"):
        self.port = free_port()
        self.url = f"s3://127.0.0.1:{self.port}"
        self.flags = ("--s3-url", self.url, "--s3-disable-tls")
        self.objects = folder / "data" / bucket
        self.objects.mkdir(parents=True)
        self._folder = folder
        self._domain = domain

    def start(self):
        user, password = dict(self.CREDENTIALS).values()
        environment = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
        environment |= {"MINIO_DOMAIN": self._domain, "MINIO_BROWSER": "off"}
        options = ["--quiet", "--address", f"127.0.0.1:{self.port}", "--certs-dir", "certs"]
        self.process = subprocess.Popen(
            [require("minio"), "server", *options, "data"],
            cwd=self._folder,
            env=os.environ | environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for(self._answers)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(OSError), closing(HTTPConnection("localhost", self.port)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False
