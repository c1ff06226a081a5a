"""The one client of Redis, on which no request depends."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from engines.errors import SetupError

log = logging.getLogger(__name__)

PREFIX = "kvgate:v1"
CALL_SECONDS = 1.0
MAX_CONNECTIONS = 100  # the client keeps one for each call that was ever under way at once
_NOT_YET = "not connected yet"


class RedisClient:
    def __init__(self, url: str) -> None:
        # Imported only when it is used, since it brings NumPy along wherever that is installed.
        from redis.asyncio import Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff
        from redis.exceptions import RedisError

        self.problem: str | None = _NOT_YET
        self._failures = (RedisError, OSError, TimeoutError)
        try:
            self.redis = Redis.from_url(
                url, retry=Retry(NoBackoff(), 0), protocol=2, max_connections=MAX_CONNECTIONS
            )
            self.redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError) as error:
            raise SetupError("redis_url has a wrong option.", f"{error}.") from None

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """A failure or a long silence ends the block quietly, and is left in `problem`."""
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            async with asyncio.timeout(CALL_SECONDS):
                yield
        except self._failures as error:
            problem = str(error) or f"no answer in {CALL_SECONDS:g} s"
            if self.problem in (None, _NOT_YET):
                log.warning("Redis is unusable (%s); this gateway goes on by itself", problem)
            self.problem = problem
        # The client uses asyncio.wait_for, which before Python 3.12 can swallow a cancellation.
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError

    def note_working(self) -> None:
        if self.problem:
            log.info("Redis is connected; the prefix index is shared")
        self.problem = None
