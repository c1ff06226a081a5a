"""Sends many requests through `kvgate serve` while clients, workers and Redis fail or sleep.

The engines count, so a lost or doubled token shows. The exit status is 1 unless every answer is
whole and right, and nothing has leaked.
"""

import argparse
import asyncio
import json
import shlex
import subprocess
import sys
import tempfile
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
from gateway.config.keys import fingerprint_of
from gateway.redis_client import MAX_CONNECTIONS
from loadtests import routers
from loadtests.soak_requests import Question, draw_question

LANES = 48
CHAOS_SECONDS = 4
MAX_GROWTH_BYTES = 10_000_000
MAX_MORE_DESCRIPTORS = 5
SLOW_READER_SECONDS = 2
KEYS = ("ann", "bo", "cy")

SERVED, CONTINUED, LEFT = "served", "served by two workers", "left by its client"
_SIM = Path(sys.executable).with_name("kvgate-sim")


class Soak:
    def __init__(
        self, gateway: routers.RunningRouter, session: aiohttp.ClientSession, redis: "Redis"
    ) -> None:
        self.outcomes: Counter[str] = Counter()
        self.kinds: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._gateway, self._session, self._redis = gateway, session, redis
        self._random = Random(0)

    async def phase(self, requests: int) -> tuple[int, int, int]:
        """Send requests, then return the idle gateway's RSS, Redis sockets and other open files."""
        numbers = iter(range(requests))

        async def lane() -> None:
            for _ in numbers:
                question = draw_question(self._random)
                self.kinds[question.kind] += 1
                try:
                    outcome = await self._ask(question)
                except (aiohttp.ClientError, TimeoutError) as error:
                    outcome = f"LOST: {type(error).__name__}"
                self.outcomes[outcome] += 1

        async with background(self._chaos()):
            await asyncio.gather(*(lane() for _ in range(LANES)))
        self._redis.start()
        # A wake that the chaos asked for holds a place in the queue until every worker is back.
        await self._session.post("/wake_up?model=sim")
        await asyncio.sleep(8)
        process = self._gateway.process
        pooled = sum(each.raddr[1:] == (self._redis.port,) for each in process.net_connections())
        return process.memory_info().rss, pooled, process.num_fds() - pooled

    async def get(self, path: str) -> Any:
        async with self._session.get(path) as reply:
            return await (reply.text() if path == "/metrics" else reply.json())

    async def _ask(self, question: Question) -> str:
        headers = {"authorization": f"Bearer {self._random.choice(KEYS)}"}
        async with self._session.post(question.path, json=question.body, headers=headers) as reply:
            if reply.status != 200:
                return f"LOST: refused with {reply.status}"
            if question.kind == "leaves":
                reply.close()
                return LEFT
            if question.kind == "slow reader":
                await asyncio.sleep(SLOW_READER_SECONDS)
            answer = await reply.read()
        if fault := question.fault_in(answer):
            return f"LOST: {fault}"
        # The gateway writes a continuation's JSON without spaces, which the simulator never does.
        return CONTINUED if b'":"' in answer else SERVED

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
                    # Every other kill hits the engine's core, whose server then streams errors.
                    server = psutil.Process(max(ready, key=lambda worker: worker["load"])["pid"])
                    for victim in server.children() if self.faults["kill"] % 2 else [server]:
                        victim.kill()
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


def _write_config(path: Path) -> None:
    # The keys' limit is never reached, but it makes the gateway count their requests in Redis.
    limit = {"max_concurrent": 4 * LANES}
    keys = [{"name": name, "hash": fingerprint_of(name.encode()), **limit} for name in KEYS]
    path.write_text(json.dumps({"keys": keys}))


async def _run(requests: int, redis: Redis, config: Path) -> bool:
    command = shlex.join([*routers.KVGATE, "serve", "sim", "--engine-command", str(_SIM)])
    command += f" --config {shlex.quote(str(config))} --sim-counts"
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
    print(f"Faults: {dict(soak.faults)}\nSent: {dict(soak.kinds)}")
    print(f"Outcomes: {dict(soak.outcomes)}")
    for rss, pooled, others in marks:
        print(f"After a quarter: {rss / 1e6:.0f} MB, {pooled} fds for Redis and {others} others")
    loads = [status["requests"], status["queued"], *(w["load"] for w in status["workers"])]
    print(f"In flight, queued, and on each worker at the end: {loads}")
    (first_memory, _, first_descriptors), (memory, _, descriptors) = marks[0], marks[-1]
    checks = {
        "the gateway has counted every request": counted == soak.outcomes.total(),
        "no answer was lost": soak.outcomes.keys() <= {SERVED, CONTINUED, LEFT},
        "workers died in the middle of streams": soak.outcomes[CONTINUED] > 0,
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
        with tempfile.TemporaryDirectory() as folder:
            _write_config(config := Path(folder, "kvgate.yaml"))
            sys.exit(not uvloop.run(_run(requests, redis, config)))
    finally:
        redis.stop()


if __name__ == "__main__":
    main()
