"""`kvgate plan`."""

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
from gateway.cli.options import JsonOption
from gateway.config import load_env_file
from gateway.tools.terminal import table

_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")


def plan(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")],
    gpus: Annotated[str | None, typer.Option(help="Such as l40s:2. Default: this host's.")] = None,
    max_model_len: Annotated[str | None, typer.Option(help="Default: the model's.")] = None,
    gpu_memory_utilization: Annotated[float, typer.Option(min=0.01, max=1)] = USUAL_SHARE,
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
    require_context(model, description := hub.describe(model, os.environ), choices)
    sized = Model(model, description, choices)
    if not (width := sized.best_width(card, count)):
        raise SetupError(
            f"{model} does not fit on {card.name}:{count}. Its weights take "
            f"{sized.weight_bytes / GIB:.1f} GiB, and one request of {sized.context} tokens "
            f"{sized.context * sized.token_bytes / GIB:.1f} GiB.",
            f"Do one of these: {'; '.join(sized.hints(card, count))}.",
        )
    figures = _figures(sized, card, count, width)
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    Console().print(table(("", ""), _rows(sized, figures)))
    print(f"\n{figures['command']}")


def _local_cards() -> tuple[Card, int]:
    gpus = Host.detect(os.environ).gpus
    if not (card := gpu_specs.smallest_of(gpus)):
        raise SetupError("No GPU can be seen here.", "Name some, such as --gpus l40s:2.")
    return card, len(gpus)


def _figures(model: Model, card: Card, count: int, width: int) -> dict[str, Any]:
    choices, tokens = model.choices, model.kv_tokens(card, width)
    options = {
        "--workers": count // width,
        "--tensor-parallel-size": width if width > 1 else None,
        "--max-model-len": model.context,
        "--gpu-memory-utilization": choices.share,
        "--kv-cache-dtype": None if choices.kv_cache_dtype == "auto" else choices.kv_cache_dtype,
        "--quantization": choices.quantization,
    }
    words = (str(word) for flag in options.items() if flag[1] for word in flag)
    return {
        "gpus": f"{card.name}:{count}",
        "weight_bytes": model.weight_bytes,
        "kv_bytes_per_token": model.token_bytes,
        "kv_tokens_per_worker": tokens,
        "concurrency": tokens / model.context,
        "tensor_parallel_size": width,
        "workers": count // width,
        "unused_gpus": count % width,
        "estimated_break_even_bytes_per_second": model.break_even(card, width),
        "command": shlex.join(["kvgate", "serve", model.name, *words]),
    }


def _rows(model: Model, figures: dict[str, Any]) -> list[tuple[str, str]]:
    guessed = "" if model.description.weight_bytes else ", estimated from its config"
    unused = f", leaving {figures['unused_gpus']} GPU(s) unused" if figures["unused_gpus"] else ""
    bandwidth = figures["estimated_break_even_bytes_per_second"]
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
        (
            "S3 beats recomputing",
            f"above {bandwidth / 1e9:.2g} GB/s a worker (an estimate)" if bandwidth else "unknown",
        ),
    ]
