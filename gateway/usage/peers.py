"""Tells the other gateways what this one has spent and reserved of a budget, and learns theirs.

    kvgate:v1:reserved:KEY       with Redis, a hash with a field for each gateway
    usage/reserved/KEY/GATEWAY   or else a file in the data folder

A gateway posts its reservation first, and only then reads the others'. Of two that want the same
tokens, at least one therefore sees the other, and no lock is needed. One exchange is under way at a
time, and serves all the requests that have come since the last.
"""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from engines.supervisor import Supervisor
from engines.tasks import cancel
from gateway.redis_client import PREFIX, RedisClient, redis_timeout

# A post counts for this long, so that a killed gateway's reservations end.
POST_SECONDS = 10
# If an exchange takes longer than this, requests go on with what this gateway knows.
EXCHANGE_SECONDS = 1.0
_LEFTOVER_SECONDS = 24 * 3600

# The script stores a gateway's post behind the time, and returns the others' posts that are fresh.
_EXCHANGE = """
local now, lifetime = tonumber(redis.call('TIME')[1]), tonumber(ARGV[3])
redis.call('HSET', KEYS[1], ARGV[1], now .. ' ' .. ARGV[2])
redis.call('EXPIRE', KEYS[1], lifetime)
local fields, posts = redis.call('HGETALL', KEYS[1]), {}
for index = 1, #fields, 2 do
  local time, post = string.match(fields[index + 1], '(%d+) (.*)')
  if now - time > lifetime then
    redis.call('HDEL', KEYS[1], fields[index])
  elseif fields[index] ~= ARGV[1] then
    table.insert(posts, post)
  end
end
return posts
"""


class Post(msgspec.Struct, frozen=True):
    """One gateway's part in one key's budget."""

    # The ledger learns of `spent` too, under this day and origin, but a second or two later.
    day: int
    origin: str
    spent: int
    reserved: int
    margin: int
    format: int = 1


_decode = msgspec.json.Decoder(Post).decode


class Peers:
    def __init__(
        self,
        own_post: Callable[[str], Post],
        data_folder: Path,
        redis: RedisClient | None,
        supervisor: Supervisor,
    ) -> None:
        # The other gateways' posts as last read, by the name of the key.
        self.posts: dict[str, list[Post]] = {}
        self._own_post = own_post
        self._folder = data_folder / "usage" / "reserved"
        self._redis = redis
        self._supervisor = supervisor
        self._id = secrets.token_hex(8)
        self._changed_keys: set[str] = set()
        self._next_exchange = asyncio.Event()
        self._is_stalled = False
        self._exchanger: asyncio.Task[None] | None = None
        # A stalled disk must not use up the threads that the rest of the gateway shares.
        self._disk_thread = ThreadPoolExecutor(1, "reservations")

    def post_soon(self, key_name: str) -> None:
        self._changed_keys.add(key_name)
        if not self._exchanger or self._exchanger.done():
            self._exchanger = self._supervisor.start_once("budget exchange", self._exchange_all())

    async def exchange(self, key_name: str) -> None:
        """Post where this gateway stands now, and wait until the others' posts have been read."""
        self.post_soon(key_name)
        exchanged = self._next_exchange
        if self._is_stalled:
            return
        try:
            async with redis_timeout(EXCHANGE_SECONDS):
                await exchanged.wait()
        except TimeoutError:
            self._is_stalled = not exchanged.is_set()

    async def aclose(self) -> None:
        if self._exchanger:
            await asyncio.wait([self._exchanger], timeout=EXCHANGE_SECONDS)
            await cancel([self._exchanger])
        self._disk_thread.shutdown(wait=False, cancel_futures=True)

    async def _exchange_all(self) -> None:
        while self._changed_keys:
            own = {name: msgspec.json.encode(self._own_post(name)) for name in self._changed_keys}
            self._changed_keys.clear()
            exchanged, self._next_exchange = self._next_exchange, asyncio.Event()
            try:
                for name, posts in zip(own, await self._exchange(own), strict=True):
                    self.posts[name] = _decoded(posts)
            finally:
                self._is_stalled = False
                exchanged.set()

    async def _exchange(self, own: dict[str, bytes]) -> list[list[bytes]]:
        if self._redis and not self._redis.problem:
            async with self._redis.attempt():
                pipeline = self._redis.redis.pipeline(transaction=False)
                for name, post in own.items():
                    key = f"{PREFIX}:reserved:{name}"
                    pipeline.eval(_EXCHANGE, 1, key, self._id, post, POST_SECONDS)
                return list(await pipeline.execute())
        return await asyncio.get_running_loop().run_in_executor(
            self._disk_thread, lambda: [self._exchange_on_disk(*each) for each in own.items()]
        )

    def _exchange_on_disk(self, key_name: str, post: bytes) -> list[bytes]:
        own = self._folder / key_name / self._id
        posts = []
        # The ledger reports a data folder that fails.
        with suppress(OSError):
            if not own.parent.is_dir():
                self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                own.parent.mkdir(parents=True, exist_ok=True)
            (draft := own.with_suffix(".new")).write_bytes(post)
            # Ages are judged by the file system's clock, which is the same for every gateway.
            posted_at = draft.replace(own).stat().st_mtime
            for path in own.parent.iterdir():
                with suppress(FileNotFoundError):
                    age_seconds = abs(posted_at - path.stat().st_mtime)
                    if age_seconds > _LEFTOVER_SECONDS:
                        path.unlink()
                    elif age_seconds <= POST_SECONDS and path != own and not path.suffix:
                        posts.append(path.read_bytes())
        return posts


def _decoded(posts: list[bytes]) -> list[Post]:
    decoded = []
    for post in posts:
        # A power cut can leave an empty file.
        with suppress(msgspec.DecodeError):
            decoded.append(_decode(post))
    return decoded
