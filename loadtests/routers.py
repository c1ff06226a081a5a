"""Starts a router under test on loopback, in front of simulated or real engines."""

import argparse
import asyncio
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import psutil
from aiohttp import web

from engines.errors import SetupError
from loadtests.engine.server import Engine
from loadtests.ports import ReservedPort
from loadtests.replay import Client, replay
from loadtests.workloads import Call, Message

KEY = "benchmark-key"
MODEL = "sim"
START_SECONDS = 120

_reserved_ports: deque[ReservedPort] = deque(maxlen=64)

KVGATE = (sys.executable, "-m", "gateway")
_SERVE = f"{shlex.join(KVGATE)} serve --port {{port}} --static-backends {{urls}}"
_PEER = (
    "--worker-urls {urls} --host 127.0.0.1 --port {port} --log-level error "
    "--prometheus-host 127.0.0.1 --prometheus-port {other_port} --worker-startup-check-interval 1"
)
COMMANDS = {
    "kvgate": _SERVE,
    "round robin": f"{_SERVE} --routing-logic roundrobin",
    "vllm-router": f"vllm-router --policy cache_aware {_PEER}",
    # This one has an engine tokenize each prompt, and looks that up in the engines' KV events.
    "vllm-router-kv": f"vllm-router --policy kv_aware {_PEER} --kv-event-model {MODEL} {{events}}",
    # smg's timers are shortened, because simulated engines run faster than real time.
    "smg": f"smg launch --policy cache_aware {_PEER} --backend vllm "
    "--disable-tokenizer-autoload --load-monitor-interval 1 --worker-warmup-secs 0",
}


@dataclass(frozen=True)
class KvEvents:
    """The ZeroMQ address at which each engine publishes its KV events, and their block size."""

    endpoints: Sequence[str]
    block_tokens: int


@dataclass(frozen=True)
class RunningRouter:
    url: str
    process: psutil.Process

    @property
    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._tree)

    @property
    def memory_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._tree)

    @property
    def _tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--routers",
        type=_installed,
        default="kvgate,vllm-router-kv,vllm-router,smg",
        help=f"some of {','.join(COMMANDS)}",
    )


def _installed(listed: str) -> list[str]:
    """Check a list of routers at once, since a benchmark takes minutes to reach its last one."""
    names = listed.split(",")
    for name in names:
        if name not in COMMANDS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(COMMANDS)}.")
        if not shutil.which(program := shlex.split(COMMANDS[name])[0]):
            raise argparse.ArgumentTypeError(_not_installed(program))
    return names


def _not_installed(program: str) -> SetupError:
    hint = f"Run `make .tools/bin/{program}`, and add the full path of .tools/bin to PATH."
    return SetupError(f"There is no {program} on PATH.", hint)


def follows_kv_events(name: str) -> bool:
    return "{events}" in COMMANDS[name]


def command(name: str, urls: Sequence[str], events: KvEvents | None = None) -> str:
    """Return the command line for `started` that puts this router in front of these engines."""
    line = COMMANDS[name].replace("{urls}", " ".join(urls))
    if not follows_kv_events(name):
        return line
    if events is None:
        raise SetupError(f"{name} needs KV events, which these engines lack.", "Leave it out.")
    flags = ["--kv-event-block-size", str(events.block_tokens)]
    for url, endpoint in zip(urls, events.endpoints, strict=True):
        flags += ["--kv-event-source", f"{url}={endpoint}"]
    return line.replace("{events}", shlex.join(flags))


def free_port() -> int:
    """Return a port for a server. It stays reserved until 64 more have been asked for."""
    _reserved_ports.append(ReservedPort())
    return _reserved_ports[-1].number


@asynccontextmanager
async def listening(engines: Sequence[Engine]) -> AsyncIterator[list[str]]:
    """Serve the simulated engines on loopback, and yield their URLs."""
    async with AsyncExitStack() as stack:
        site = partial(web.TCPSite, host="127.0.0.1", port=0, backlog=4096)
        addresses = [await stack.enter_async_context(engine.serving(site)) for engine in engines]
        yield [f"http://{host}:{port}" for host, port in addresses]


@asynccontextmanager
async def in_front_of(engines: Sequence[Engine], name: str) -> AsyncIterator[RunningRouter]:
    async with (
        listening(engines) as urls,
        started(command(name, urls)) as router,
    ):
        yield router


@asynccontextmanager
async def started(line: str) -> AsyncIterator[RunningRouter]:
    port = free_port()
    words = shlex.split(line.format(port=port, other_port=free_port()))
    environment = {name: value for name, value in os.environ.items() if "KVGATE_" not in name}
    environment |= {"VLLM_API_KEY": KEY, "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        # In the user's data folder, kvgate would add to their usage, and could run their batches.
        environment["KVGATE_DATA_DIR"] = folder
        try:
            child = subprocess.Popen(
                words, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        except FileNotFoundError:
            raise _not_installed(words[0]) from None
        try:
            router = RunningRouter(f"http://127.0.0.1:{port}", psutil.Process(child.pid))
            if not await _comes_up(router.url, child):
                log.seek(0)
                raise SetupError(f"{words[0]} did not start:", log.read()[-2000:])
            yield router
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


async def _comes_up(url: str, child: "subprocess.Popen[bytes]") -> bool:
    hello = Call(0.25, (Message.of("user", "hello", 1),), 1, MODEL)
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(START_SECONDS),
            aclosing(Client(url, KEY, stream=False)) as client,
        ):
            while child.poll() is None:
                if not (await replay([[hello]], client.send)).results[0].failure:
                    # Some routers answer before they have found all of their engines.
                    await asyncio.sleep(2)
                    return True
    return False
