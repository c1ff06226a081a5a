"""Sends many requests through `kvgate serve` while clients, workers and Redis fail or sleep.

The exit status is 1 unless every request is accounted for and nothing has leaked.
"""

import argparse
import asyncio
import shlex
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

import aiohttp
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from engines.tasks import background
from engines.vllm.endpoint import IDLE_SECONDS
from gateway.redis_client import MAX_CONNECTIONS
from loadtests import routers
from loadtests.workloads import text

LANES = 48
CHAOS_SECONDS = 4
MAX_GROWTH_BYTES = 10_000_000
MAX_MORE_DESCRIPTORS = 5
_SIM = Path(sys.executable).with_name("kvgate-sim")


class Soak:
    def __init__(
        self, gateway: routers.RunningRouter, session: aiohttp.ClientSession, redis: "Redis"
    ) -> None:
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._gateway, self._session, self._redis = gateway, session, redis
        self._random = Random(0)

    async def phase(self, requests: int) -> tuple[int, int, int]:
        """Send requests, then return the idle gateway's RSS, Redis sockets and other open files."""
        numbers = iter(range(requests))

        async def lane() -> None:
            for _ in numbers:
                self.outcomes[await self._request()] += 1

        async with background(self._chaos()):
            await asyncio.gather(*(lane() for _ in range(LANES)))
        self._redis.start()
        await asyncio.sleep(8)
        process = self._gateway.process
        pooled = sum(each.raddr[1:] == (self._redis.port,) for each in process.net_connections())
        return process.memory_info().rss, pooled, process.num_fds() - pooled

    async def get(self, path: str) -> Any:
        async with self._session.get(path) as reply:
            return await (reply.text() if path == "/metrics" else reply.json())

    async def _request(self) -> str:
        random = self._random
        streamed, leaves = random.random() < 0.5, random.random() < 0.03
        content = text(random.randrange(300), 600) + text(random.random(), 40)
        body: dict[str, object] = {"messages": [{"role": "user", "content": content}]}
        body |= {"max_tokens": 5000 if leaves else 4, "stream": streamed or leaves}
        async with self._session.post("/v1/chat/completions", json=body) as reply:
            if reply.status != 200:
                return f"refused with {reply.status}"
            if leaves:
                reply.close()
                return "left by its client"
            content = await reply.text()
        if content.count("tok ") == 4 and '"error"' not in content:
            return "served"
        return "ended by an error event" if '"error"' in content else "CUT SHORT IN SILENCE"

    async def _chaos(self) -> None:
        while True:
            await asyncio.sleep(CHAOS_SECONDS)
            self._redis.start()
            ready = [worker for worker in await self.get("/engines") if worker["state"] == "ready"]
            fault = ("kill", "sleep", "Redis outage")[self.faults.total() % 3]
            if fault == "Redis outage":
                self._redis.stop()
            elif len(ready) < 2:
                await self._session.post("/wake_up?model=sim")
                continue
            elif fault == "kill":
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(self._random.choice(ready)["pid"]).kill()
            else:
                await self._session.post(f"/sleep?id={self._random.choice(ready)['engine_id']}")
            self.faults[fault] += 1


class Redis:
    def __init__(self) -> None:
        self.port = routers.free_port()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = self._process or subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = None


async def _run(requests: int, redis: Redis) -> bool:
    command = shlex.join([*routers.KVGATE, "serve", "sim", "--engine-command", str(_SIM)])
    command += f" --port {{port}} --workers 3 --redis-url redis://127.0.0.1:{redis.port}"
    headers = {"authorization": f"Bearer {routers.KEY}"}
    # The client's idle connections must close before the gateway's descriptors are counted.
    connector = aiohttp.TCPConnector(keepalive_timeout=IDLE_SECONDS)
    async with (
        routers.started(f"{command} --sim-speed 20 --sim-kv-tokens 100000") as gateway,
        aiohttp.ClientSession(gateway.url, headers=headers, connector=connector) as session,
    ):
        soak = Soak(gateway, session, redis)
        before = _requests_total(await soak.get("/metrics"))
        marks = [await soak.phase(requests // 4) for _ in range(4)]
        counted, status = (
            _requests_total(await soak.get("/metrics")) - before,
            await soak.get("/status"),
        )
    print(f"Faults: {dict(soak.faults)}\nRequests: {dict(soak.outcomes)}")
    for rss, pooled, others in marks:
        print(f"After a quarter: {rss / 1e6:.0f} MB, {pooled} fds for Redis and {others} others")
    loads = [status["requests"], status["queued"], *(w["load"] for w in status["workers"])]
    (first_memory, _, first_descriptors), (memory, _, descriptors) = marks[0], marks[-1]
    checks = {
        "the gateway has counted every request": counted == soak.outcomes.total(),
        "none was cut short in silence": "CUT SHORT IN SILENCE" not in soak.outcomes,
        "every load count is zero": not any(loads),
        "memory is flat": memory - first_memory < MAX_GROWTH_BYTES,
        "the Redis pool is within its limit": max(mark[1] for mark in marks) <= MAX_CONNECTIONS,
        "other descriptors are flat": descriptors - first_descriptors <= MAX_MORE_DESCRIPTORS,
    }
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    return all(checks.values())


def _requests_total(page: str) -> float:
    families = text_string_to_metric_families(page)
    return sum(s.value for f in families if f.name == "kvgate_requests" for s in f.samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    requests, redis = parser.parse_args().requests, Redis()
    redis.start()
    try:
        sys.exit(not uvloop.run(_run(requests, redis)))
    finally:
        redis.stop()


if __name__ == "__main__":
    main()
