"""Launches a temporary vLLM worker, and captures each prompt's K and V tensors from it."""

import asyncio
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from engines.errors import SetupError
from engines.host.resources import Host
from engines.lifecycle.worker import Worker
from engines.vllm import flags, kv_dump
from engines.vllm.client import EngineFault
from engines.vllm.command import model_files
from engines.vllm.kv_dump import Dumper
from gateway.config import ModelSettings, Settings
from gateway.fleet.engine_choice import install_engine
from gateway.fleet.model_entry import arguments_of
from gateway.kv.file import FORMAT, Capture
from gateway.runtime.service import run_service

# A prompt is raw text, or a list of chat messages that go through the model's chat template.
Prompt = str | Sequence[Mapping[str, Any]]


def capture(model: str, prompts: Sequence[Prompt], **settings: Any) -> list[Capture]:
    """Return one capture for each prompt. Keywords are settings, such as `install_engine=True`."""
    if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
        raise TypeError("`prompts` is a list of prompts, each a text or a list of messages")
    captures: list[Capture] = []
    installed = install_engine(Settings(model=model, **settings))
    work = capture_each(installed, prompts, captures.append)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        asyncio.run(work)
    else:
        # An event loop is already running, as in a notebook, so use another thread.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, work).result()
    return captures


async def capture_each(
    settings: Settings, prompts: Sequence[Prompt], on_capture: Callable[[Capture], None]
) -> None:
    if not settings.model:
        raise SetupError("A capture needs a worker of its own.", "Name a MODEL to launch.")
    with tempfile.TemporaryDirectory(prefix="kvgate-kv-") as folder:
        async with run_service(_capture_settings(settings, Path(folder))) as service:
            await service.until_started()
            [worker] = service.workers
            try:
                dumper = await _make_dumper(settings.model, worker, Path(folder))
                for prompt in prompts:
                    on_capture(await _capture_one(settings.model, dumper, prompt))
            except EngineFault as fault:
                launch = worker.launch
                assert launch
                raise SetupError(f"The worker failed: {fault}.", f"See {launch.log}.") from None


def _capture_settings(settings: Settings, folder: Path) -> Settings:
    """Return settings for one worker with no KV tiers, whatever is configured for serving."""
    environment = kv_dump.engine_environment(on_gpu=bool(Host.detect(os.environ).gpus))
    entry = ModelSettings(
        model=settings.model,
        workers=1,
        gpus=settings.gpus[:1],
        no_cache=True,
        engine_command=settings.engine_command,
        engine_args=kv_dump.engine_arguments(arguments_of(settings), folder),
        engine_env=settings.engine_env | environment,
        start_timeout=settings.start_timeout,
        # The engine prefills a whole prompt in one step, and reports no progress until it ends.
        stall_timeout=kv_dump.CALL_SECONDS,
    )
    return Settings.model_construct(models=[entry], log_dir=settings.log_dir)


async def _make_dumper(model: str, worker: Worker, folder: Path) -> Dumper:
    launch, block_tokens = worker.launch, worker.stats.block_tokens
    assert launch
    files = model_files(model, flags.group(launch.command), launch.environment)
    if not (files and (config := files.config) and block_tokens):
        cause = "The model's config.json or the engine's block size can't be found."
        raise SetupError(cause, "Name a Hugging Face model or folder, and leave vLLM's metrics on.")
    _, reply = await worker.client.call("GET", "/version")
    version, on_gpu = msgspec.json.decode(reply)["version"], bool(launch.gpus)
    return Dumper(worker.client, launch.command, folder, config, version, block_tokens, on_gpu)


async def _capture_one(model: str, dumper: Dumper, prompt: Prompt) -> Capture:
    body = {"prompt": prompt} if isinstance(prompt, str) else {"messages": list(prompt)}
    tokens = (await dumper.call("/tokenize", body))["tokens"]
    if not tokens:
        raise SetupError("A prompt has no tokens.", "Leave it out.")
    dump = await dumper.dump(tokens)
    metadata = {
        "model": model,
        "vllm": dumper.vllm,
        "device": "gpu" if dumper.on_gpu else "cpu",
        "dtype": dump.dtype,
        "layout": "tokens, kv_heads, head_dim",
        "keys": "after the rotary embedding",
    }
    return Capture(np.array(tokens, np.int64), dump.keys, dump.values, metadata | FORMAT)
