"""Reads facts from a model's config.json, so that they are known before its engine starts."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from engines.lifecycle.launched import LaunchedWorker, WorkerHook
from engines.models import hub
from engines.models.hf_config import CONFIG_ERRORS, longest_context
from engines.models.kv_layout import kv_bytes_per_token
from engines.vllm import flags as vllm_flags
from engines.vllm import parking
from engines.vllm.client import ModelCard, ProbeResult
from engines.vllm.command import Launch, model_files
from engines.vllm.flags import Flag


class ModelFacts(WorkerHook):
    """Works out a model's context length, and whether vLLM can reload all of its weights.

    All replicas of a model share one instance. The constructor reads files, so it blocks.
    """

    def __init__(self, launch: Launch, asking_hub: asyncio.Lock | None) -> None:
        """With `asking_hub`, the config of a model that is not downloaded is fetched online."""
        self._flags = launch.flags
        config = self._read_config(launch)
        self._context_tokens = _context_tokens(self._flags, config)
        self._asking_hub = None if config or self._context_tokens else asking_hub

    def describe(self, worker: LaunchedWorker, card: ModelCard) -> ModelCard:
        is_missing = not (card.get("max_model_len") or card.get("parent"))
        tokens = self._context_tokens
        return card | {"max_model_len": tokens} if tokens and is_missing else card

    async def accompany(self, worker: LaunchedWorker) -> None:
        launch, lock = worker.launch, self._asking_hub
        if not (lock and worker.starts_on_demand):
            return
        self._asking_hub, revision = None, vllm_flags.value_of(self._flags, "--revision")
        async with lock:
            config = await hub.read_config(launch.model, launch.environment, revision)
        self._context_tokens = _context_tokens(self._flags, config)
        worker.list_models()

    async def validate(
        self, worker: LaunchedWorker, report: ProbeResult, output: Sequence[str]
    ) -> None:
        launch, sleeper = worker.launch, worker.sleeper
        config = await asyncio.to_thread(self._read_config, launch)
        sleeper.can_pin = parking.has_extension(launch.command)
        sleeper.reloads_whole = sleeper.can_pin and parking.reloads_whole(self._flags, config)

    def _read_config(self, launch: Launch) -> dict[str, Any]:
        with suppress(OSError):
            if files := model_files(launch.model, self._flags, launch.environment):
                return files.config
        return {}


def _context_tokens(flags: Sequence[Flag], config: dict[str, Any]) -> int | None:
    """Return the context that vLLM is going to report, or None if only a start can show it."""

    def value(name: str) -> str:
        return vllm_flags.value_of(flags, name) or ""

    given = value("--max-model-len")
    if tokens := vllm_flags.human_number(given):
        return tokens
    if any(flag.name.startswith(("--hf-o", "--hf-c")) for flag in flags):
        return None
    with suppress(*CONFIG_ERRORS):
        if not (longest := longest_context(config)) or not given:
            return longest
        # With `auto`, vLLM shortens the context until it fits in the cache.
        cache_bytes = vllm_flags.human_number(value("--kv-cache-memory-bytes")) or 0
        dtypes = value("--dtype") or "auto", value("--kv-cache-dtype") or "auto"
        token_bytes = kv_bytes_per_token(config, *dtypes)
        return longest if token_bytes and longest * token_bytes <= cache_bytes else None
    return None
