"""The prefix index in Redis, through which gateways in front of the same engines agree.

    kvgate:v1:generation:WORKER          a token, replaced whenever the worker's cache is lost
    kvgate:v1:blocks:WORKER:GENERATION   a sorted set of 8-byte block hashes, scored by last use

Redis only ever adds hints to the local mirrors. No request depends on it.
"""

import asyncio
import secrets
import struct
import time
from collections import deque
from collections.abc import Collection, Sequence

from engines import tasks
from gateway.redis_client import PREFIX, RedisClient
from gateway.routing.fingerprint import Fingerprint
from gateway.routing.prefix_index import MAX_BLOCKS
from gateway.routing.worker_load import WorkerLoad

EXPIRY_SECONDS = 6 * 3600
RECALL_SECONDS = 0.007  # with the timer's slack, a request loses at most 10 ms
RECALL_MIN_TOKENS = 32
MAX_RECALLS = 32
FLUSH_SECONDS = 0.02
SYNC_SECONDS = 0.5
MAX_UNFLUSHED = 1024  # prompts; beyond that the oldest hints are dropped

_pack = struct.Struct(">Q").pack


class RedisIndex:
    def __init__(self, connection: RedisClient, replicas: Collection[WorkerLoad]) -> None:
        self._connection = connection
        self._redis = connection.redis
        self._replicas = replicas
        self._generations: dict[WorkerLoad, str] = {}
        self._forgotten: set[WorkerLoad] = set()
        self._unflushed: deque[tuple[WorkerLoad, Fingerprint]] = deque(maxlen=MAX_UNFLUSHED)
        self._recalls: set[asyncio.Task[None]] = set()
        self._dirty = asyncio.Event()

    @property
    def problem(self) -> str | None:
        return self._connection.problem

    def publish(self, replica: WorkerLoad, prompt: Fingerprint) -> None:
        if prompt.hashes:
            self._unflushed.append((replica, prompt))
            self._dirty.set()

    def forget(self, replica: WorkerLoad) -> None:
        self._forgotten.add(replica)
        kept = (entry for entry in self._unflushed if entry[0] is not replica)
        self._unflushed = deque(kept, maxlen=MAX_UNFLUSHED)
        self._dirty.set()

    async def recall(self, prompt: Fingerprint, replicas: Sequence[WorkerLoad]) -> None:
        if self.problem or len(self._recalls) >= MAX_RECALLS:
            return
        known = max(replica.prefix_index.match(prompt) for replica in replicas)
        if prompt.tokens_in(len(prompt.hashes)) - prompt.tokens_in(known) < RECALL_MIN_TOKENS:
            return
        # The call outlives our patience, because cancelling it would cost its connection.
        call = asyncio.create_task(self._recall(prompt, replicas, known))
        self._recalls.add(call)
        call.add_done_callback(self._recalls.discard)
        await asyncio.wait([call], timeout=RECALL_SECONDS)

    async def _recall(
        self, prompt: Fingerprint, replicas: Sequence[WorkerLoad], known: int
    ) -> None:
        asked = [
            (r, r.prefix_index)
            for r in replicas
            if r in self._generations and r not in self._forgotten
        ]
        members = list(map(_pack, prompt.hashes[known:]))
        pipeline = self._redis.pipeline(transaction=False)
        for replica, _ in asked:
            pipeline.execute_command("ZMSCORE", self._blocks_key(replica), *members)
        async with self._connection.attempt():
            for (_, prefix_index), scores in zip(asked, await pipeline.execute(), strict=True):
                if found := [*scores, None].index(None):
                    prefix_index.add(prompt, known + found, tasks.now())

    async def run(self) -> None:
        try:
            while True:
                await tasks.until_set(self._dirty, SYNC_SECONDS)
                await asyncio.sleep(SYNC_SECONDS if self.problem else FLUSH_SECONDS)
                await self.sync()
        finally:
            await tasks.cancel(self._recalls)
            if not self.problem:
                await self.sync()

    async def sync(self) -> None:
        """Agree on generations, then write what has been served since the last time."""
        self._dirty.clear()
        async with self._connection.attempt():
            await self._exchange_generations()
            await self._flush()
            self._connection.note_working()

    async def _exchange_generations(self) -> None:
        replicas, forgotten = list(self._replicas), set(self._forgotten)
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.ping()
        for replica in replicas:
            key = f"{PREFIX}:generation:{replica.worker.identity}"
            lost = replica in forgotten
            # Offering the known token lets a Redis that lost its data pick up where it was.
            token = (None if lost else self._generations.get(replica)) or secrets.token_hex(8)
            pipeline.set(key, token, nx=not lost, ex=EXPIRY_SECONDS)
            pipeline.getex(key, ex=EXPIRY_SECONDS)
        answers = await pipeline.execute()
        tokens = (answer.decode(errors="replace") for answer in answers[2::2])
        before, self._generations = self._generations, dict(zip(replicas, tokens, strict=True))
        for replica, token in self._generations.items():
            if replica not in forgotten and before.get(replica, token) != token:
                replica.forget()  # another gateway saw this worker lose its cache
        self._forgotten -= forgotten

    async def _flush(self) -> None:
        batch, self._unflushed = self._unflushed, deque(maxlen=MAX_UNFLUSHED)
        now = time.time()
        scores: dict[WorkerLoad, dict[bytes, float]] = {}
        for replica, prompt in batch:
            # Later blocks score a little lower, so that trimming takes a prompt's tail first.
            scores.setdefault(replica, {}).update(
                (_pack(block), now - depth * 1e-6) for depth, block in enumerate(prompt.hashes)
            )
        pipeline = self._redis.pipeline(transaction=False)
        for replica in scores.keys() & self._generations.keys():
            key, prefix_index = self._blocks_key(replica), replica.prefix_index
            pipeline.zadd(key, scores[replica])
            pipeline.zremrangebyscore(key, "-inf", now - EXPIRY_SECONDS)
            pipeline.zremrangebyrank(
                key, 0, -1 - (len(prefix_index) if prefix_index.has_evicted else MAX_BLOCKS)
            )
            pipeline.expire(key, EXPIRY_SECONDS)
        await pipeline.execute()

    def _blocks_key(self, replica: WorkerLoad) -> str:
        return f"{PREFIX}:blocks:{replica.worker.identity}:{self._generations[replica]}"
