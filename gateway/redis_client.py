"""The gateway's connection to Redis, and its verdict on whether Redis works.

No request depends on Redis. While it is unusable, every user of this client skips its calls.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from engines.errors import SetupError

log = logging.getLogger(__name__)

PREFIX = "kvgate:v1"
CALL_SECONDS = 1.0
RETRY_SECONDS = 1.0
# The Redis connection pool grows with the number of concurrent calls, up to this limit, and never
# shrinks. A further call waits for a free connection.
MAX_CONNECTIONS = 100
_NOT_CONNECTED_YET = "not connected yet"
_TIMEOUT_STEPS = 25


@asynccontextmanager
async def redis_timeout(seconds: float) -> AsyncIterator[None]:
    """Raise TimeoutError after `seconds`, without blaming Redis for this gateway's own delays.

    In a burst, one turn of the event loop can outlast a timeout while Redis's answer lies unread.
    So the time is counted in steps, and a slow turn counts as only one of them.
    """
    async with asyncio.timeout(None) as timeout:
        countdown = _Countdown(timeout, seconds / _TIMEOUT_STEPS)
        try:
            yield
        finally:
            countdown.timer.cancel()


class _Countdown:
    def __init__(self, timeout: asyncio.Timeout, step_seconds: float) -> None:
        self._timeout = timeout
        self._step_seconds = step_seconds
        self._step(_TIMEOUT_STEPS)

    def _step(self, steps_left: int) -> None:
        loop = asyncio.get_running_loop()
        if steps_left:
            self.timer = loop.call_later(self._step_seconds, self._step, steps_left - 1)
        else:
            self._timeout.reschedule(loop.time())


class RedisClient:
    def __init__(self, url: str) -> None:
        # The library is imported only when needed, because it imports NumPy if that is installed.
        from redis.asyncio import BlockingConnectionPool, Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff
        from redis.exceptions import RedisError

        # Says why Redis is unusable, and is None while it works. Only this class changes it.
        self.problem: str | None = _NOT_CONNECTED_YET
        self._failures = (RedisError, OSError, TimeoutError)
        try:
            pool = BlockingConnectionPool.from_url(
                url, retry=Retry(NoBackoff(), 0), protocol=2, max_connections=MAX_CONNECTIONS
            )
            # Making a connection object checks the URL's options, and does not connect yet.
            pool.make_connection()
        except (ValueError, TypeError, RedisError) as error:
            raise SetupError("redis_url has a wrong option.", f"{error}.") from None
        self.redis = Redis.from_pool(pool)

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Run a block of Redis calls. A failure or timeout only marks Redis as unusable."""
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            async with redis_timeout(CALL_SECONDS):
                yield
        except self._failures as error:
            problem = str(error) or f"no answer in {CALL_SECONDS:g} s"
            if self.problem in (None, _NOT_CONNECTED_YET):
                log.warning("Redis is unusable (%s); this gateway goes on by itself", problem)
            self.problem = problem
        # The library uses asyncio.wait_for, which can swallow a cancellation before Python 3.12.
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError

    async def check(self) -> None:
        """Mark Redis as usable if a write works. A PING would pass on a read-only or old Redis."""
        key = f"{PREFIX}:check"
        async with self.attempt():
            pipeline = self.redis.pipeline(transaction=False)
            pipeline.set(key, 1, ex=1)
            pipeline.getex(key, ex=1)
            pipeline.delete(key)
            await pipeline.execute()
            if self.problem:
                log.info("Redis is connected; the prefix index is shared")
            self.problem = None

    async def run(self) -> None:
        """Check an unusable Redis again every second, until it works."""
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            if self.problem:
                await self.check()

    async def aclose(self) -> None:
        await self.redis.aclose()
