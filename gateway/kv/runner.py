"""Starts a worker for the purpose, and takes each prompt's capture from it."""

import asyncio
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from engines.errors import SetupError
from engines.host.resources import Host
from engines.vllm import flags, kv_dump
from engines.vllm.client import EngineFault
from engines.vllm.command import model_files
from engines.vllm.kv_dump import Dumper
from engines.workers.worker import Worker
from gateway.config import ModelSettings, Settings
from gateway.fleet.builder import arguments_of, install_engine
from gateway.kv.file import FORMAT, Capture
from gateway.runtime.service import run_service

# Text as it stands, or chat messages, which go through the model's template.
Prompt = str | Sequence[Mapping[str, Any]]


def capture(model: str, prompts: Sequence[Prompt], **settings: Any) -> list[Capture]:
    """One capture for each prompt. `settings` are kvgate's, such as `install_engine=True`."""
    if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
        raise TypeError("`prompts` is a list of prompts, each a text or a list of messages")
    captures: list[Capture] = []
    work = take(install_engine(Settings(model=model, **settings)), prompts, captures.append)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        asyncio.run(work)
    else:  # as in a notebook
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, work).result()
    return captures


async def take(
    settings: Settings, prompts: Sequence[Prompt], keep: Callable[[Capture], None]
) -> None:
    if not settings.model:
        raise SetupError("A capture needs a worker of its own.", "Name a MODEL to launch.")
    with tempfile.TemporaryDirectory(prefix="kvgate-kv-") as folder:
        async with run_service(_for_capture(settings, Path(folder))) as service:
            await service.until_started()
            try:
                dumper = await _dumper(settings.model, service.fleet.workers[0], Path(folder))
                for prompt in prompts:
                    keep(await _one(settings.model, dumper, prompt))
            except EngineFault as fault:
                log = service.fleet.workers[0].launch
                raise SetupError(
                    f"The worker failed: {fault}.", f"See {log and log.log}."
                ) from None


def _for_capture(settings: Settings, folder: Path) -> Settings:
    """One plain worker, whatever else is configured for serving."""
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
        stall_timeout=kv_dump.CALL_SECONDS,  # a whole prompt is one step
    )
    return Settings.model_construct(models=[entry], log_dir=settings.log_dir)


async def _dumper(model: str, worker: Worker, folder: Path) -> Dumper:
    assert worker.launch
    launch = worker.launch
    files = model_files(model, flags.group(launch.command), launch.environment)
    if not (files and files.config and worker.stats.block_tokens):
        raise SetupError(
            "The model's config.json or the engine's block size is not to be found.",
            "Name a Hugging Face model or folder, and leave vLLM's metrics on.",
        )
    _, reply = await worker.client.call("GET", "/version")
    vllm, block = json.loads(reply)["version"], worker.stats.block_tokens
    return Dumper(
        worker.client, launch.command, folder, files.config, vllm, block, bool(launch.gpus)
    )


async def _one(model: str, dumper: Dumper, prompt: Prompt) -> Capture:
    body = {"prompt": prompt} if isinstance(prompt, str) else {"messages": list(prompt)}
    if not (tokens := (await dumper.call("/tokenize", body))["tokens"]):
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
