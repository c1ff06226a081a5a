"""Shares the prefix index, through Redis, with other gateways in front of the same engines.

    kvgate:v1:generation:WORKER          a token, replaced whenever the worker's cache is lost
    kvgate:v1:blocks:WORKER:GENERATION   a sorted set of 8-byte block hashes, scored by last use

Redis only adds hints to each gateway's own index, so no request depends on it.
"""

import asyncio
import secrets
import struct
import time
from collections import deque
from collections.abc import Collection, Sequence

from engines import tasks
from engines.supervisor import Supervisor
from gateway.redis_client import EXPIRY_SECONDS, PREFIX, RedisClient, RedisCommand
from gateway.request.fingerprint import Fingerprint
from gateway.scheduler.leases import WorkerLoad
from gateway.scheduler.prefix_index import MAX_BLOCKS, PrefixIndex

# The event loop's timers can be 3 ms late, so a request waits at most 10 ms for Redis.
RECALL_SECONDS = 0.007
RECALL_MIN_TOKENS = 32
MAX_RECALLS = 32
FLUSH_SECONDS = 0.02
SYNC_SECONDS = 0.5
MAX_UNFLUSHED_PROMPTS = 1024

_EXPIRY = ("EX", EXPIRY_SECONDS)
_pack = struct.Struct(">Q").pack


class RedisIndex:
    def __init__(
        self, client: RedisClient, loads: Collection[WorkerLoad], supervisor: Supervisor
    ) -> None:
        """`loads` is a live view of the scheduler's records, one for each current worker."""
        self._client = client
        self._loads = loads
        self._supervisor = supervisor
        self._generation_tokens: dict[WorkerLoad, str] = {}
        self._unreported_losses: set[WorkerLoad] = set()
        self._unflushed: deque[tuple[WorkerLoad, Fingerprint]] = deque(maxlen=MAX_UNFLUSHED_PROMPTS)
        self._recalls: set[asyncio.Task[None]] = set()
        self._dirty = asyncio.Event()

    def publish(self, load: WorkerLoad, prompt: Fingerprint) -> None:
        """Note that the worker has this prompt cached. The next flush writes that to Redis."""
        if prompt.hashes:
            self._unflushed.append((load, prompt))
            self._dirty.set()

    def forget(self, load: WorkerLoad) -> None:
        """Note that the worker has lost its cache. The next flush tells the other gateways."""
        self._unreported_losses.add(load)
        kept = (entry for entry in self._unflushed if entry[0] is not load)
        self._unflushed = deque(kept, maxlen=MAX_UNFLUSHED_PROMPTS)
        self._dirty.set()

    async def recall(self, prompt: Fingerprint, loads: Sequence[WorkerLoad]) -> None:
        """Add to these workers' indexes the blocks of the prompt that only Redis knows of."""
        if self._client.problem or len(self._recalls) >= MAX_RECALLS:
            return
        known_blocks = max(_cache_of(load).match(prompt) for load in loads)
        unknown_tokens = prompt.tokens_in(len(prompt.hashes)) - prompt.tokens_in(known_blocks)
        if unknown_tokens < RECALL_MIN_TOKENS:
            return
        # A slow Redis look-up is not cancelled, because that would close its connection.
        look_up = self._recall(prompt, loads, known_blocks)
        call = self._supervisor.start_once("Redis index look-up", look_up)
        self._recalls.add(call)
        call.add_done_callback(self._recalls.discard)
        await asyncio.wait([call], timeout=RECALL_SECONDS)

    async def run(self) -> None:
        try:
            while True:
                await tasks.until_set(self._dirty, SYNC_SECONDS)
                await asyncio.sleep(FLUSH_SECONDS)
                await self.sync()
        finally:
            await tasks.cancel(self._recalls)
            await self.sync()

    async def sync(self) -> None:
        """Sync with Redis which workers lost their cache, then write the newly cached prompts."""
        self._dirty.clear()
        if await self._exchange_generations():
            await self._flush()

    async def _recall(
        self, prompt: Fingerprint, loads: Sequence[WorkerLoad], known_blocks: int
    ) -> None:
        indexes = {
            load: _cache_of(load)
            for load in loads
            if load in self._generation_tokens and load not in self._unreported_losses
        }
        members = list(map(_pack, prompt.hashes[known_blocks:]))
        commands = (("ZMSCORE", self._blocks_key(load), *members) for load in indexes)
        answers = await self._client.send(*commands) or ()
        for index, scores in zip(indexes.values(), answers, strict=False):
            if found_blocks := scores.index(None) if None in scores else len(scores):
                index.add(prompt, known_blocks + found_blocks, tasks.now())

    async def _exchange_generations(self) -> bool:
        loads, forgotten = list(self._loads), set(self._unreported_losses)
        commands: list[RedisCommand] = []
        for load in loads:
            key, token = f"{PREFIX}:generation:{load.worker.identity}", secrets.token_hex(8)
            # If Redis has lost its data, the worker's known token is written back. A new one would
            # make every gateway forget what the worker has cached.
            value = (
                (token,) if load in forgotten else (self._generation_tokens.get(load, token), "NX")
            )
            commands += ("SET", key, *value, *_EXPIRY), ("GETEX", key, *_EXPIRY)
        if (answers := await self._client.send(*commands)) is None:
            return False
        tokens = (answer.decode(errors="replace") for answer in answers[1::2])
        before = self._generation_tokens
        self._generation_tokens = dict(zip(loads, tokens, strict=True))
        for load, token in self._generation_tokens.items():
            # A worker's token in Redis changes when another gateway sees it lose its cache.
            if load not in forgotten and before.get(load, token) != token:
                load.forget_cache()
        self._unreported_losses -= forgotten
        return True

    async def _flush(self) -> None:
        batch, self._unflushed = self._unflushed, deque(maxlen=MAX_UNFLUSHED_PROMPTS)
        now = time.time()
        scores: dict[WorkerLoad, dict[bytes, float]] = {}
        for load, prompt in batch:
            # A prompt's later blocks get slightly older timestamps, so that they are the first to
            # go when the set in Redis is trimmed.
            scores.setdefault(load, {}).update(
                (_pack(block), now - depth * 1e-6) for depth, block in enumerate(prompt.hashes)
            )
        commands: list[RedisCommand] = []
        for load in scores.keys() & self._generation_tokens.keys():
            key, index = self._blocks_key(load), _cache_of(load)
            kept_blocks = len(index) if index.has_evicted else MAX_BLOCKS
            commands += (
                ("ZADD", key, *(part for item in scores[load].items() for part in reversed(item))),
                ("ZREMRANGEBYSCORE", key, "-inf", now - EXPIRY_SECONDS),
                ("ZREMRANGEBYRANK", key, 0, -1 - kept_blocks),
                ("EXPIRE", key, EXPIRY_SECONDS),
            )
        await self._client.send(*commands)

    def _blocks_key(self, load: WorkerLoad) -> str:
        return f"{PREFIX}:blocks:{load.worker.identity}:{self._generation_tokens[load]}"


def _cache_of(load: WorkerLoad) -> PrefixIndex:
    """Return the cache of the only rank. Workers with several are not shared between gateways."""
    return load.ranks[0].cache
