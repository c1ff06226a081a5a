"""The command `kvgate plan`."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace

from engines.errors import SetupError
from engines.host import gpu_specs
from engines.host.placement import USUAL_SHARE
from engines.host.resources import GIB, Host
from engines.models import hub
from engines.models.hf_config import require_well_formed
from engines.models.sizing import Choices, Model
from engines.vllm import flags
from engines.vllm.cache_flags import unsized_variable
from gateway.cli.options import JSON, argument, option
from gateway.config import load_env_file
from gateway.tools.plan import ServePlan, make_plan
from gateway.tools.terminal import say, show, show_json, table

_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")


def plan(
    model: str = argument(..., "A Hugging Face name, or a folder."),
    gpus: str | None = option(None, "The GPUs, such as l40s:2. Default: this host's."),
    max_model_len: str | None = option(None, "The context length in tokens. Default: the model's."),
    gpu_memory_utilization: float = option(USUAL_SHARE, "A worker's share.", min=0.01, max=1),
    kv_cache_dtype: str = option("auto", "auto or fp8."),
    quantization: str | None = option(None, "fp8, to quantize at load."),
    as_json: bool = JSON,
) -> None:
    """Say how a model fits on some GPUs and how to serve it there. Downloads no weights."""
    if kv_cache_dtype not in _CACHE_DTYPES or quantization not in (None, "fp8"):
        raise SetupError("Only fp8 can be planned for.", "For others, name a quantized checkpoint.")
    if max_model_len in (*flags.AUTO_LENGTHS, "0"):
        raise SetupError("A plan needs --max-model-len as a length.", "Give one, or leave it out.")
    load_env_file()
    card, count = gpu_specs.parse(gpus) if gpus else _local_cards()
    length = flags.token_count("--max-model-len", max_model_len)
    choices = Choices(length, gpu_memory_utilization, "auto", kv_cache_dtype, quantization)
    choices = replace(choices, unsized=unsized_variable(os.environ))
    description = hub.describe(model, os.environ)
    require_well_formed(model, description.config)
    sized = Model(model, description, choices)
    sized.require_context()
    planned = make_plan(sized, card, count)
    if as_json:
        show_json(asdict(planned))
        return
    show(table(("", ""), _rows(planned, is_measured=description.weight_bytes > 0)))
    for note in planned.notes:
        say(note)
    print(f"\n{planned.command}")


def _local_cards() -> tuple[gpu_specs.Card, int]:
    gpus = Host.detect(os.environ).gpus
    if not (card := gpu_specs.smallest_of(gpus)):
        raise SetupError("No GPU is visible on this host.", "Name some, such as --gpus l40s:2.")
    return card, len(gpus)


def _rows(plan: ServePlan, *, is_measured: bool) -> Iterator[tuple[str, str]]:
    yield "GPUs", plan.gpus
    guessed = "" if is_measured else ", estimated from its config"
    yield "Weights", f"{plan.weight_bytes / GIB:.1f} GiB{guessed}"
    if plan.kv_bytes_per_token:
        yield "KV cache per token", f"{plan.kv_bytes_per_token / 1024:g} KiB"
        yield "KV tokens per worker", f"{plan.kv_tokens_per_worker:,}"
        requests = f"{plan.concurrency:.1f} requests of {plan.max_model_len:,} tokens"
        yield "Concurrency", f"{requests} a worker"
    yield "Tensor-parallel size", str(plan.tensor_parallel_size)
    unused = f", leaving {plan.unused_gpus} GPU(s) unused" if plan.unused_gpus else ""
    yield "Workers", f"{plan.workers}{unused}"
    if bytes_per_second := plan.estimated_break_even_bytes_per_second:
        rate = f"above {bytes_per_second / 1e9:.2g} GB/s a worker (an estimate)"
        yield "S3 beats recomputing", rate
