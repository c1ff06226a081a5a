"""The `kvgate plan` command."""

import json
import os
import shlex
from typing import Annotated, Any

import typer
from rich.console import Console

from engines.errors import SetupError
from engines.host import gpu_specs
from engines.host.gpu_specs import Card
from engines.host.placement import USUAL_SHARE
from engines.host.resources import GIB, Host
from engines.models import hub
from engines.models.sizing import Choices, Model, require_context
from engines.vllm import flags
from gateway.cli.common_options import JsonOption
from gateway.config import load_env_file
from gateway.tools.terminal import table

_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")


def plan(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")],
    gpus: Annotated[
        str | None, typer.Option(help="The GPUs, such as l40s:2. Default: this host's.")
    ] = None,
    max_model_len: Annotated[
        str | None, typer.Option(help="The context length in tokens. Default: the model's.")
    ] = None,
    gpu_memory_utilization: Annotated[
        float, typer.Option(min=0.01, max=1, help="A worker's share of GPU memory.")
    ] = USUAL_SHARE,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto or fp8.")] = "auto",
    quantization: Annotated[str | None, typer.Option(help="fp8, to quantize at load.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Say how a model fits on some GPUs and how to serve it there. Downloads no weights."""
    if kv_cache_dtype not in _CACHE_DTYPES or quantization not in (None, "fp8"):
        raise SetupError("Only fp8 can be planned for.", "For others, name a quantized checkpoint.")
    load_env_file()
    card, count = gpu_specs.parse(gpus) if gpus else _local_cards()
    if max_model_len in ("auto", "-1", "0"):
        raise SetupError("A plan needs --max-model-len as a length.", "Give one, or leave it out.")
    length = flags.token_count("--max-model-len", max_model_len)
    choices = Choices(length, gpu_memory_utilization, "auto", kv_cache_dtype, quantization)
    description = hub.describe(model, os.environ)
    require_context(model, description, choices)
    sized = Model(model, description, choices)
    parallel_size = sized.best_tensor_parallel_size(card, count)
    if not parallel_size:
        raise SetupError(
            f"{model} does not fit on {card.name}:{count}. Its weights take "
            f"{sized.weight_bytes / GIB:.1f} GiB, and one request of {sized.context} tokens "
            f"{sized.context * sized.token_bytes / GIB:.1f} GiB.",
            f"Do one of these: {'; '.join(sized.hints(card, count))}.",
        )
    figures = _figures(sized, card, count, parallel_size)
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    Console().print(table(("", ""), _rows(sized, figures)))
    print(f"\n{figures['command']}")


def _local_cards() -> tuple[Card, int]:
    gpus = Host.detect(os.environ).gpus
    if not (card := gpu_specs.smallest_of(gpus)):
        raise SetupError("No GPU is visible on this host.", "Name some, such as --gpus l40s:2.")
    return card, len(gpus)


def _figures(model: Model, card: Card, count: int, parallel_size: int) -> dict[str, Any]:
    choices = model.choices
    tokens = model.kv_tokens(card, parallel_size)
    options = {
        "--workers": count // parallel_size,
        "--tensor-parallel-size": parallel_size if parallel_size > 1 else None,
        "--max-model-len": model.context,
        "--gpu-memory-utilization": choices.share,
        "--kv-cache-dtype": None if choices.kv_cache_dtype == "auto" else choices.kv_cache_dtype,
        "--quantization": choices.quantization,
    }
    words: list[str] = []
    for flag, value in options.items():
        if value:
            words += [flag, str(value)]
    return {
        "gpus": f"{card.name}:{count}",
        "weight_bytes": model.weight_bytes,
        "kv_bytes_per_token": model.token_bytes,
        "kv_tokens_per_worker": tokens,
        "concurrency": tokens / model.context,
        "tensor_parallel_size": parallel_size,
        "workers": count // parallel_size,
        "unused_gpus": count % parallel_size,
        "estimated_break_even_bytes_per_second": model.break_even(card, parallel_size),
        "command": shlex.join(["kvgate", "serve", model.name, *words]),
    }


def _rows(model: Model, figures: dict[str, Any]) -> list[tuple[str, str]]:
    guessed = "" if model.description.weight_bytes else ", estimated from its config"
    unused = f", leaving {figures['unused_gpus']} GPU(s) unused" if figures["unused_gpus"] else ""
    bytes_per_second = figures["estimated_break_even_bytes_per_second"]
    break_even = "unknown"
    if bytes_per_second:
        break_even = f"above {bytes_per_second / 1e9:.2g} GB/s a worker (an estimate)"
    return [
        ("GPUs", figures["gpus"]),
        ("Weights", f"{model.weight_bytes / GIB:.1f} GiB{guessed}"),
        ("KV cache per token", f"{model.token_bytes / 1024:g} KiB"),
        ("KV tokens per worker", f"{figures['kv_tokens_per_worker']:,}"),
        (
            "Concurrency",
            f"{figures['concurrency']:.1f} requests of {model.context:,} tokens a worker",
        ),
        ("Tensor-parallel size", str(figures["tensor_parallel_size"])),
        ("Workers", f"{figures['workers']}{unused}"),
        ("S3 beats recomputing", break_even),
    ]
