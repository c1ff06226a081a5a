"""Connects to Redis, and keeps track of whether it works.

No request depends on Redis. While it is unusable, calls to it are skipped.
"""

import asyncio
import logging
import random
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from engines.errors import SetupError
from engines.tasks import until_set
from gateway.syncer import patient_timeout

log = logging.getLogger(__name__)

PREFIX = "kvgate:v1"
CALL_SECONDS = 1.0
RETRY_SECONDS = 1.0
# What gateways share in Redis, such as usage, expires this long after the last one has stopped.
EXPIRY_SECONDS = 6 * 3600
# The Redis connection pool grows with the number of concurrent calls, up to this limit, and never
# shrinks. A further call waits for a free connection.
MAX_CONNECTIONS = 100
# These are all the commands that kvgate sends with a key. They are tried in this order on a scratch
# key, to catch an old server or a strict ACL. A test checks that the list is complete.
COMMANDS = (
    *("SET 1 EX 5", "GET", "GETEX EX 5", "EXISTS", "EXPIRE 5", "PEXPIRE 5000", "TTL", "UNLINK"),
    *("HSET a 1", "HINCRBY a 1", "HGET a", "HMGET a", "HGETALL", "HDEL a"),
    *("ZADD 1 a", "ZCARD", "ZMSCORE a", "ZRANGE 0 0", "ZRANGEBYSCORE 0 1", "ZPOPMIN", "ZREM a"),
    *("ZREMRANGEBYSCORE 0 1", "ZREMRANGEBYRANK 0 1"),
)
HINT = (
    f"kvgate needs Redis 6.2 or newer, with scripts and the keys {PREFIX}:*. Check that, and "
    "redis_url, in whose password a % must be encoded as %25."
)
_NOT_CONNECTED_YET = "not connected yet"

RedisCommand = tuple[object, ...]


class RedisClient:
    """A client of one Redis server or of a Redis Cluster, whichever the URL leads to.

    For a cluster's sake, a command may have only one key, and a script's come from `in_one_slot`.
    """

    def __init__(self, url: str) -> None:
        # The library is imported only when needed, because it imports NumPy if that is installed.
        from redis import exceptions
        from redis.asyncio import ConnectionPool, Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        # This says why Redis is unusable, and is None while it works. Only this class changes it.
        self.problem: str | None = _NOT_CONNECTED_YET
        self._url = url
        self._errors = exceptions
        self._has_slots = False
        # The library's pools fail a call when they are full, so calls wait here instead.
        self._free_connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self._options: dict[str, Any] = {
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
            "max_connections": 2 * MAX_CONNECTIONS,
        }
        try:
            pool = ConnectionPool.from_url(url, **self._options)
            # Making a connection object checks the URL's options, and does not connect yet.
            pool.make_connection()
        except (ValueError, TypeError, exceptions.RedisError) as error:
            raise SetupError("redis_url has a wrong option.", f"{error}.") from None
        self._server = Redis.from_pool(pool)
        self._cluster: Any = None
        self._unsent: list[RedisCommand] = []
        self._has_unsent = asyncio.Event()

    def in_one_slot(self, first: str, *others: str) -> tuple[str, ...]:
        """Name a script's keys so that they share a hash slot, as Redis Cluster requires.

        A cluster hashes only the part of a name that is in braces, so the given names must have
        none.
        """
        tag = f":{{{first}}}" if self._has_slots else ""
        return (first, *(other + tag for other in others))

    async def send(self, *commands: RedisCommand) -> list[Any] | None:
        """Send commands in one round trip. Return their answers, or None if Redis is unusable."""
        if commands and not self.problem:
            async with self.attempt():
                return await self._execute(commands)
        return None if self.problem else []

    def send_soon(self, command: RedisCommand) -> None:
        """Send a command whose answer nobody waits for."""
        if not self.problem:
            self._unsent.append(command)
            self._has_unsent.set()

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Run a block of Redis calls. A failure or timeout only marks Redis as unusable."""
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            async with patient_timeout(CALL_SECONDS), self._free_connections:
                yield
        except (self._errors.RedisError, self._errors.RedisClusterException, OSError) as error:
            problem = str(error) or f"no answer in {CALL_SECONDS:g} s"
            if self.problem in (None, _NOT_CONNECTED_YET):
                log.warning("Redis is unusable (%s); this gateway goes on by itself", problem)
            self.problem = problem
        # The library uses asyncio.wait_for, which can swallow a cancellation before Python 3.12.
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError

    async def check(self) -> None:
        """Try Redis at start-up. Tolerate an outage, but raise for a wrong password or ACL."""
        async with self.attempt():
            try:
                await self._approve()
            except (self._errors.AuthenticationError, self._errors.NoPermissionError) as error:
                raise SetupError(f"Redis refuses kvgate: {error}".rstrip(".") + ".", HINT) from None

    async def run(self) -> None:
        """Send what `send_soon` was given, and try an unusable Redis again until it works."""
        while True:
            await until_set(self._has_unsent, RETRY_SECONDS)
            unsent, self._unsent = self._unsent, []
            if await self.send(*unsent) is None:
                async with self.attempt():
                    await self._approve()

    async def aclose(self) -> None:
        await self._server.aclose()
        if self._cluster:
            await self._cluster.aclose()

    async def _execute(self, commands: Iterable[RedisCommand]) -> list[Any]:
        pipeline = (self._cluster or self._server).pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return list(await pipeline.execute())

    async def _approve(self) -> None:
        """Mark Redis as usable once all that the gateway needs has worked, on every primary."""
        await self._find_cluster()
        await (self._cluster or self._server).time()
        trials: list[RedisCommand] = []
        for key in self._trial_keys():
            keys = self.in_one_slot(key, _trial_key())
            trials.append(("EVAL", "return cjson.encode(KEYS)", 2, *keys))
            trials += ((name, key, *arguments) for name, *arguments in map(str.split, COMMANDS))
        await self._execute(trials)
        if self.problem:
            log.info("Redis is connected; the prefix index is shared")
        self.problem = None

    async def _find_cluster(self) -> None:
        """Learn whether Redis has hash slots, and which servers hold them now."""
        from redis.asyncio.cluster import ClusterNode, RedisCluster

        if not self._cluster and not await self._is_cluster():
            return
        # The server in the URL may be down, so ask the nodes known so far, in random order.
        old = self._cluster
        nodes = [ClusterNode(node.host, node.port) for node in old.get_nodes()] if old else []
        random.shuffle(nodes)
        try:
            new = RedisCluster.from_url(self._url, startup_nodes=nodes, **self._options)
        except TypeError as error:
            raise self._errors.DataError(f"a cluster takes no such option: {error}") from None
        self._cluster = await new.initialize()
        if old:
            await old.aclose()

    async def _is_cluster(self) -> bool:
        try:
            await self._server.eval("return 0", 2, f"{PREFIX}:check:a", f"{PREFIX}:check:b")
        except self._errors.ClusterCrossSlotError:
            self._has_slots = True
        else:
            return False
        try:
            return bool(await self._server.execute_command("CLUSTER SLOTS"))
        except self._errors.NoPermissionError:
            raise
        except self._errors.ResponseError:
            # Some managed clusters hide their nodes behind one address, so treat it as one server.
            return False

    def _trial_keys(self) -> list[str]:
        """Return a scratch key on each primary, since each primary has its own ACL to test."""
        if not self._cluster:
            return [_trial_key()]
        candidates = (_trial_key() for _ in range(20 * len(self._cluster.get_primaries())))
        return list({self._cluster.get_node_from_key(key).name: key for key in candidates}.values())


def _trial_key() -> str:
    # The name is random, so the trial passes only if the ACL allows every key under PREFIX.
    return f"{PREFIX}:{secrets.token_hex(8)}:check"
