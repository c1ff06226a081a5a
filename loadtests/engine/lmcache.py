"""Simulates in-process LMCache, including three of its faults.

Its cache keys omit the dtype. Its hashes differ between processes unless it is configured
otherwise. Its S3 client stops making requests after three failures.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from aiohttp import web

from engines.cache.options import S3Options
from engines.cache.s3 import S3Store
from engines.errors import SetupError
from loadtests.engine.batching import TOKEN_BYTES

_MAX_FAILURES = 3


class LMCache:
    def __init__(self, model: str, dtype: str, log: Callable[[str], None]) -> None:
        self._config = config = json.loads(Path(os.environ["LMCACHE_CONFIG_FILE"]).read_text())
        self._model = model.replace("/", "_")
        self._dtype = dtype
        self._log = log
        self.chunk_tokens: int = config["chunk_size"]
        self._ram: dict[str, bytes] = {}
        self._failures = 0
        self._bypassed = False
        self._uploads: set[asyncio.Task[bytes | None]] = set()

        url, extra = config.get("remote_url", ""), config["extra_config"]
        folder = extra.get("remote_storage_plugin.fs.base_path") or url.partition("localhost:0")[2]
        self._folder = Path(folder) if folder else None
        self._bucket = None
        if url.startswith("s3://"):
            options = S3Options(url[5:], extra["s3_region"], tls=not extra["disable_tls"])
            self._bucket = S3Store(options)
        stable = config.get("pre_caching_hash_algorithm") and "PYTHONHASHSEED" in os.environ
        self._seed = 0 if stable else os.getpid()

    async def load(self, prompt: bytes, body: dict[str, Any], gpu_tokens: int) -> tuple[int, bool]:
        """Return how many of the prompt's tokens are cached, and whether their KV is correct."""
        tokens, is_correct = 0, True
        for key, expected in self._chunks(prompt, body):
            content = self._ram.get(key) or self._from_disk(key) or await self._s3("GET", key)
            if not content:
                break
            tokens += self.chunk_tokens
            if content != expected:
                is_correct = False
        return tokens, is_correct

    async def store(self, prompt: bytes, body: dict[str, Any]) -> None:
        if (body.get("kv_transfer_params") or {}).get("lmcache.skip_save"):
            return
        for key, content in self._chunks(prompt, body):
            if key in self._ram:
                continue
            self._ram[key] = content
            if self._folder and not (path := self._folder / f"{key}.data").exists():
                path.write_bytes(content)
            self._uploads.add(upload := asyncio.create_task(self._s3("PUT", key, content)))
            upload.add_done_callback(self._uploads.discard)

    def _chunks(self, prompt: bytes, body: dict[str, Any]) -> list[tuple[str, bytes]]:
        options = (body.get("kv_transfer_params") or {}).items()
        tags = "".join(f"@{k[12:]}%{v}" for k, v in options if k.startswith("lmcache.tag."))
        size = self.chunk_tokens * TOKEN_BYTES
        ends = range(size, len(prompt) + 1, size)
        hashes = (xxhash.xxh64_hexdigest(prompt[:end], self._seed) for end in ends)
        return [(f"{self._model}@{h}{tags}", f"{h} {self._dtype}".encode() * 64) for h in hashes]

    def _from_disk(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self._folder / f"{key}.data").read_bytes() if self._folder else None
        return None

    async def _s3(self, method: str, key: str, content: bytes = b"") -> bytes | None:
        if not self._bucket or self._bypassed or self._failures >= _MAX_FAILURES:
            return None
        try:
            status, body = await self._bucket.call(method, key, body=content, tolerate=None)
        except SetupError:
            self._failures += 1
            if self._failures == _MAX_FAILURES:
                self._log("S3 connection disabled after 3 consecutive failures.")
            return None
        return body if status == 200 else None

    @asynccontextmanager
    async def api(self) -> AsyncIterator[None]:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._control)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        prefix = self._config["internal_api_server_socket_path_prefix"]
        await web.UnixSite(runner, f"{prefix}_7000").start()
        try:
            yield
        finally:
            await runner.cleanup()

    async def _control(self, request: web.Request) -> web.Response:
        match request.method, request.path:
            case "DELETE", "/cache/clear":
                self._ram.clear()
            case "PUT", "/bypass/add" | "/bypass/remove":
                self._bypassed = request.path.endswith("add")
            case "POST", "/backends/RemoteBackend/recreate":
                self._failures = 0
            case _:
                raise web.HTTPNotFound
        return web.json_response({"status": "success"})
