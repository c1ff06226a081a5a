"""The `--server-module` that adds kvgate's disk and S3 tiers to LMCache's server.

LMCache itself manages only RAM. For each lookup, policy.py first brings into RAM what is worth
loading from disk or S3, and LMCache's own lookup then finds it there.
"""

import asyncio
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from lmcache.v1.distributed.api import ipc_key_to_object_keys
from lmcache.v1.distributed.key_codec import encode_storage_key
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey
from lmcache.v1.multiprocess.http_server import app
from lmcache.v1.multiprocess.modules import lookup as lmcache_lookup
from lmcache.v1.multiprocess.request_handler import HandlerType, request_handler
from lmcache.v1.platform.devices.cuda.ipc_wrapper import set_vmm_fd_resolver

from . import handles
from .adapters import ElasticLMCacheRam, LMCacheRam
from .lookup import COPY_BACK_PARAM, Check, Lookup, Price
from .policy import Policy
from .resizer import Resizer
from .stores import open_stores

log = logging.getLogger(__name__)

# The reply to a lookup waits up to this long for the result. Most lookups finish by then, so the
# engine need not poll a second time.
REPLY_SECONDS = 0.003


class PolicyLookup(lmcache_lookup.LookupModule):  # type: ignore[misc]
    """Hands each lookup from LMCache's threads to the event loop that loads from disk and S3."""

    @classmethod
    def create(cls, build_ctx: Any) -> "PolicyLookup":
        return cls(build_ctx.engine_context, build_ctx.config_for(cls))

    def __init__(self, context: Any, config: Mapping[str, Any]) -> None:
        super().__init__(context)
        set_vmm_fd_resolver(handles.take)
        self._loop = asyncio.new_event_loop()
        storage = context.storage_manager
        kind = ElasticLMCacheRam if ElasticLMCacheRam.fits(storage) else LMCacheRam
        self._ram = kind(storage, config["eviction"], self._on_written)
        resizer = Resizer(self._ram) if isinstance(self._ram, ElasticLMCacheRam) else None
        self._stores = open_stores(config["stores"], encode_storage_key)
        self._policy = Policy(self._ram, self._stores, resizer)
        self._last_price = Price()
        # The lookups whose chunks may still be loading from disk or S3, by request id.
        self._preparing: dict[str, Future[None]] = {}
        threading.Thread(target=self._loop.run_forever, name="kvgate-policy", daemon=True).start()
        # LMCache's own /status walks all of RAM under a lock, which is too slow to poll.
        app.add_api_route("/kvgate", self._serve_report)
        logging.getLogger("uvicorn.access").disabled = True

    @request_handler(HandlerType.BLOCKING)  # type: ignore[untyped-decorator]
    def lookup(self, key: IPCCacheServerKey, tp_size: int) -> None:
        preparing = asyncio.run_coroutine_threadsafe(self._prepare(key, tp_size), self._loop)
        self._preparing[key.request_id] = preparing
        preparing.add_done_callback(lambda _: self._preparing.pop(key.request_id, None))
        wait([preparing], REPLY_SECONDS)

    @request_handler(HandlerType.BLOCKING)  # type: ignore[untyped-decorator]
    def query_prefetch_status(self, request_id: str) -> int | None:
        if request_id in self._preparing:
            return None
        found_chunks: int | None = super().query_prefetch_status(request_id)
        return found_chunks

    @request_handler(HandlerType.BLOCKING)  # type: ignore[untyped-decorator]
    def end_session(self, request_id: str) -> None:
        if preparing := self._preparing.get(request_id):
            preparing.cancel()  # The client has gone away.
        self._ram.duplicates.end(request_id)
        super().end_session(request_id)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._policy.close()
        for store in self._stores.values():
            store.close()

    async def _serve_report(self, ram_limit_bytes: int | None = None) -> Any:
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self._report(ram_limit_bytes), self._loop)
        )

    async def _report(self, ram_limit_bytes: int | None) -> dict[str, Any]:
        return self._policy.poll(ram_limit_bytes)

    async def _prepare(self, key: Any, tp_size: int) -> None:
        try:
            if lookup := self._describe(key):
                await self._policy.prepare(lookup)
        except Exception:
            log.exception("The load policy failed, so this request gets only what RAM holds")
        super().lookup(key, tp_size)

    def _describe(self, key: Any) -> Lookup | None:
        """Convert LMCache's key to a Lookup. Return None until a worker has registered."""
        context = self.context
        layout = context.layout_desc_registry.find(key.model_name, key.world_size)
        if layout is None:
            return None
        self._ram.layout = layout
        hashes = context.token_hasher.compute_packed_chunk_hashes(key.token_bytes, end=key.end)
        [keys] = ipc_key_to_object_keys(key, hashes, [0])
        on_gpu = key.start // context.chunk_size * key.world_size
        if COPY_BACK_PARAM in (key.request_configs or {}):
            self._ram.duplicates.begin(key.request_id, keys)
            self._ram.duplicates.note_on_gpu(filter(self._ram.holds, keys[:on_gpu]))
        object_tokens = context.chunk_size / key.world_size
        return Lookup(
            keys,
            on_gpu=on_gpu,
            object_bytes=self._ram.object_bytes,
            object_tokens=object_tokens,
            price=self._price(key),
            check=Check.of(key.request_configs),
        )

    def _price(self, key: Any) -> Price:
        """Return the prefill cost that the gateway sent with this request, or else the last one."""
        price = Price.of(key.request_configs)
        if price:
            self._last_price = replace(price, wait_seconds=0.0)
        return price or self._last_price

    def _on_written(self, keys: list[Any]) -> None:
        # LMCache holds its RAM lock during this call, so the work is left to the event loop.
        self._loop.call_soon_threadsafe(self._note_written, keys)

    def _note_written(self, keys: list[Any]) -> None:
        if keys:
            is_check = Check.of(keys[0].extra_attributes) is not None
            self._policy.note_written(keys, self._ram.object_bytes, is_check=is_check)
