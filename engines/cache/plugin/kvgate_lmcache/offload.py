"""Extends vLLM's own offload to RAM with disk and S3 tiers, and with the choice when to load."""

import asyncio
import logging
import threading
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core import kv_cache_utils

from .bounded import MAX_KEYS
from .lookup import Check, Price
from .offload_ram import OffloadRam
from .resizer import Resizer
from .stores import open_stores
from .windows import Group, Prompt, WindowPolicy

log = logging.getLogger(__name__)

# The scheduler waits this long for a new request's lookup on disk and in S3. A quick miss is then
# scheduled in this engine step, and not in the next.
ANSWER_SECONDS = 0.008
_GROUP_BYTES = 4  # A key is a block's hash, followed by the number of its KV cache group.


class KvgateOffload(OffloadingConnector):  # type: ignore[misc]
    """Loads a prompt from disk or S3 into RAM if that pays, before vLLM looks for it in RAM."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        extra = vllm_config.kv_transfer_config.kv_connector_extra_config
        # vLLM 0.36 refuses unknown keys in this config, so kvgate's is removed while vLLM reads it.
        settings = extra.pop("kvgate")
        groups = kv_cache_config.kv_cache_groups
        # vLLM 0.36 has moved the block size from a group's spec to the group.
        block_tokens = max(getattr(group, "kv_cache_spec", group).block_size for group in groups)
        extra["blocks_per_chunk"] = max(1, settings["chunk_tokens"] // block_tokens)
        super().__init__(vllm_config, role, kv_cache_config)
        extra["kvgate"] = settings
        if not self.connector_scheduler:
            return
        # Delete the RAM tier's file, which every process has mapped by now. Otherwise the file and
        # its memory would remain after the engine is killed.
        engine_id = vllm_config.kv_transfer_config.engine_id
        for file in Path("/dev/shm").glob(f"vllm_offload_{engine_id}.mmap*"):
            file.unlink()
        socket = f"{settings['socket']}{vllm_config.parallel_config.data_parallel_index}"
        kv_cache_utils._gen_lora_extra_hash_keys = partial(_adapter_keys, Path(socket).parent)
        self._tiers = self._open_tiers(settings["stores"], socket)
        self._preparing: dict[str, Future[None]] = {}

    def _open_tiers(self, stores: dict[str, Any], socket: str) -> "Tiers":
        return Tiers(OffloadRam(self.connector_scheduler.manager), stores, socket)

    def on_new_request(self, request: Any) -> None:
        with self._hashes_for_tiers(request):
            super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        with self._hashes_for_tiers(request):
            if not (preparing := self._preparing.get(request.request_id)):
                prompt = self._describe(request, num_computed_tokens)
                preparing = self._tiers.prepare(prompt, request.kv_transfer_params)
                self._preparing[request.request_id] = preparing
                wait([preparing], ANSWER_SECONDS)
            if not preparing.done():
                return None, False
            return super().get_num_new_matched_tokens(request, num_computed_tokens)

    @contextmanager
    def _hashes_for_tiers(self, request: Any) -> Iterator[None]:
        """Give a request that tests the tiers the block hashes that it would have without its salt.

        The request has a new `cache_salt` so that it misses the GPU's prefix cache, but must still
        find the chunks that the test stored without a salt. If it must miss RAM too, it keeps its
        salted hashes, and only the names on disk and in S3 are made from the unsalted ones.
        """
        if not (check := Check.of(request.kv_transfer_params)):
            yield
            return
        own, salt = request.block_hashes, request.cache_salt
        request.block_hashes, request.cache_salt = [], None
        request.update_block_hashes()
        names = [check.salt + block_hash.hex() for block_hash in request.block_hashes]
        if check.skip_ram:
            request.block_hashes = own
        self._tiers.rename(dict(zip(request.block_hashes, names, strict=True)))
        try:
            yield
        finally:
            request.block_hashes, request.cache_salt = own, salt

    def _describe(self, request: Any, gpu_tokens: int) -> Prompt:
        groups = []
        for config in self.connector_scheduler.config.kv_group_configs:
            step, suffix = config.hashes_per_chunk, config.group_idx.to_bytes(_GROUP_BYTES, "big")
            keys = [block_hash + suffix for block_hash in request.block_hashes[step - 1 :: step]]
            groups.append(
                Group(keys, config.tokens_per_chunk, config.sliding_window_size_in_chunks)
            )
        # vLLM always computes a prompt's last token. A recurrent layer needs its state from before
        # that token, so the token's chunk can't be loaded.
        is_recurrent = self.connector_scheduler._mamba_align_size is not None
        max_tokens = request.num_tokens - is_recurrent
        limit = (request.kv_transfer_params or {}).get("max_load_tokens", max_tokens)
        return Prompt(groups, gpu_tokens, min(max_tokens, gpu_tokens + limit if limit else 0))

    def request_finished(self, request: Any, block_ids: Any) -> Any:
        self._forget(request.request_id)
        return super().request_finished(request, block_ids)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> Any:
        self._forget(request.request_id)
        return super().request_finished_all_groups(request, block_ids)

    def _forget(self, request_id: str) -> None:
        if preparing := self._preparing.pop(request_id, None):
            preparing.cancel()

    def reset_cache(self) -> bool:
        """Do nothing. vLLM 0.33 calls this at every sleep, which the RAM tier must survive."""
        return True

    def shutdown(self) -> None:
        if self.connector_scheduler:
            self._tiers.close()
        super().shutdown()


def _adapter_keys(run_folder: Path, request: Any) -> list[tuple[str, str, str]]:
    """Make a block's hash depend on its LoRA adapter's content, and not on the adapter's path.

    vLLM loads a copy of the adapter, whose path is new at each start of the gateway. With that path
    in the hash, no later start would find the adapter's chunks. The copy's name has its digest.
    """
    if not (adapter := request.lora_request):
        return []
    path = adapter.lora_path
    if path.startswith(f"{run_folder}/adapter-"):
        path = path.rpartition("/")[2].partition(".")[0]
    return [("lora", adapter.lora_name, path)]


class Tiers:
    """Runs the disk and S3 tiers in a thread, and answers the gateway on a Unix socket."""

    def __init__(
        self, ram: OffloadRam, stores: dict[str, Any], socket: str, resizer: Resizer | None = None
    ) -> None:
        self._loop = asyncio.new_event_loop()
        self.ram = ram
        ram.on_written = self._on_written
        # Maps the block hashes of requests that test the tiers to their names on disk and in S3.
        self._check_names: OrderedDict[bytes, str] = OrderedDict()
        self._stores = open_stores(stores, self._name_of)
        self._policy = WindowPolicy(self.ram, self._stores, resizer)
        self._last_price = Price()
        threading.Thread(target=self._loop.run_forever, name="kvgate-policy", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._listen(socket), self._loop).result()

    def prepare(self, prompt: Prompt, params: dict[str, Any] | None) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(self._prepare(prompt, params), self._loop)

    def rename(self, names: dict[bytes, str]) -> None:
        self._check_names.update(names)
        while len(self._check_names) > MAX_KEYS:
            self._check_names.popitem(last=False)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._policy.close()
        for store in self._stores.values():
            store.close()
        self.ram.close()

    async def _prepare(self, prompt: Prompt, params: dict[str, Any] | None) -> None:
        if price := Price.of(params):
            self._last_price = replace(price, wait_seconds=0.0)
        lookup = prompt.lookup(self.ram.object_bytes, price or self._last_price)
        try:
            await self._policy.prepare_prompt(prompt, replace(lookup, check=Check.of(params)))
        except Exception:
            log.exception("The load policy failed, so this request gets only what RAM holds")

    def _name_of(self, key: bytes) -> str:
        block_hash, group = key[:-_GROUP_BYTES], key[-_GROUP_BYTES:]
        return f"{self._check_names.get(block_hash) or block_hash.hex()}@{group.hex()}"

    def _on_written(self, keys: list[Any]) -> None:
        if keys:
            is_check = keys[0][:-_GROUP_BYTES] in self._check_names
            note = partial(self._policy.note_written, is_check=is_check)
            self._loop.call_soon_threadsafe(note, keys, self.ram.object_bytes)

    async def _listen(self, socket: str) -> None:
        app = web.Application()
        app.router.add_get("/kvgate", self._report)
        app.router.add_post("/cache/clear", self._clear)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.UnixSite(runner, socket).start()

    async def _report(self, request: web.Request) -> web.Response:
        limit = request.query.get("ram_limit_bytes")
        return web.json_response(self._policy.poll(int(limit) if limit else None))

    async def _clear(self, _request: web.Request) -> web.Response:
        self.ram.clear()
        return web.json_response({})
