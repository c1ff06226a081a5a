"""Tells the other gateways what this one has spent and reserved of a budget, and learns theirs.

    kvgate:v1:reserved:KEY       with Redis, a hash with a field for each gateway
    usage/reserved/KEY/GATEWAY   or else a file in the data folder

KEY is a key's name, or the account of a person behind it. A gateway posts its reservation first,
and only then reads the others'. Of two that want the same tokens, at least one therefore sees the
other, and no lock is needed.
"""

import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from engines.atomic import replacing
from gateway.database import DiskThread
from gateway.redis_client import PREFIX, RedisClient
from gateway.syncer import Syncer

# A gateway's reservations lapse after this long unless it renews them, in case it was killed.
POST_SECONDS = 10
RENEW_SECONDS = 2
# If an exchange takes longer than this, requests go on with what this gateway knows.
EXCHANGE_SECONDS = 1.0
_LEFTOVER_SECONDS = 24 * 3600

# The script stores this gateway's post with a timestamp, and returns the others' unexpired ones.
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
    """What one gateway has spent and reserved of one key's budget."""

    # The other gateways also learn of `spent` later, through the usage ledger. `day` and `origin`
    # say which of the ledger's counts it is, so that they do not count it twice.
    day: int
    origin: str
    spent: int
    reserved: int
    margin: int
    format: int = 1


class SharedBudgets:
    def __init__(
        self, own_post: Callable[[str], Post], data_folder: Path, redis: RedisClient | None
    ) -> None:
        # These are the other gateways' posts as they were last read, by account.
        self.posts: dict[str, list[Post]] = {}
        self.syncer = Syncer(self._sync, RENEW_SECONDS, EXCHANGE_SECONDS, self._renew_all)
        self._own_post = own_post
        self._folder = data_folder / "usage" / "reserved"
        self._redis = redis
        self._id = secrets.token_hex(8)
        self._changed_accounts: set[str] = set()
        self._disk = DiskThread("reservations")
        self._sweep_thread = DiskThread("old reservations")

    def post_soon(self, account: str) -> None:
        self._changed_accounts.add(account)
        self.syncer.soon()

    async def exchange(self, account: str) -> None:
        """Publish this gateway's spending and reservations, and wait to read the others'."""
        self._changed_accounts.add(account)
        await self.syncer.sync_briefly()

    async def sweep(self) -> None:
        """Delete the folders of accounts that have long been idle, since people come and go."""
        await self._sweep_thread.run(self._sweep)

    def _sweep(self) -> None:
        with suppress(OSError):
            for folder in self._folder.iterdir():
                # Writing a post updates its folder's mtime, so an old folder means an idle account.
                if time.time() - folder.stat().st_mtime > _LEFTOVER_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)

    def _renew_all(self) -> None:
        self._changed_accounts.update(name for name in self.posts if self._own_post(name).reserved)

    async def _sync(self) -> None:
        own = {name: msgspec.json.encode(self._own_post(name)) for name in self._changed_accounts}
        self._changed_accounts.clear()
        if not own:
            return
        commands = (
            ("EVAL", _EXCHANGE, 1, f"{PREFIX}:reserved:{name}", self._id, post, POST_SECONDS)
            for name, post in own.items()
        )
        others = await self._redis.send(*commands) if self._redis else None
        if others is None:
            others = [await self._disk.run(self._exchange_on_disk, *each) for each in own.items()]
        for name, posts in zip(own, others, strict=True):
            self.posts[name] = list(_decoded(posts))

    def _exchange_on_disk(self, account: str, post: bytes) -> list[bytes]:
        own, posts = self._folder / account / self._id, []
        # A broken data folder is ignored here, since the usage ledger already reports it.
        with suppress(OSError):
            if not own.parent.is_dir():
                self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                own.parent.mkdir(parents=True, exist_ok=True)
            with replacing(own) as draft:
                draft.write_bytes(post)
            # Ages are judged by the file system's clock, which is the same for every gateway.
            posted_at = own.stat().st_mtime
            for path in own.parent.iterdir():
                with suppress(FileNotFoundError):
                    age_seconds = abs(posted_at - path.stat().st_mtime)
                    if age_seconds > _LEFTOVER_SECONDS:
                        path.unlink()
                    elif age_seconds <= POST_SECONDS and path != own and path.name.isalnum():
                        posts.append(path.read_bytes())
        return posts


def _decoded(posts: list[bytes]) -> Iterator[Post]:
    for post in posts:
        # A power cut can leave an empty file.
        with suppress(msgspec.DecodeError):
            yield msgspec.json.decode(post, type=Post)
