"""Chooses the flags with which a model starts on some GPUs."""

import shlex
from dataclasses import dataclass, field, replace

from engines.errors import SetupError
from engines.host.gpu_specs import Card
from engines.host.resources import GIB
from engines.models.hub import Description
from engines.models.parameters import needs_expert_parallelism
from engines.models.parsers import parser_flags
from engines.models.sizing import Choices, Model, Unsizable, weight_bytes, width_for_weights

# If a model's own context does not fit, a shorter one is planned, but none shorter than this.
MIN_CONTEXT_TOKENS = 4096
# vLLM's default --max-num-seqs can be more than the cache of a recurrent model has states for.
UNSIZED_BATCH_REQUESTS = 64


@dataclass(kw_only=True)
class Plan:
    """The fields of `kvgate plan --json`. Those of a cache that can't be sized are None."""

    gpus: str
    weight_bytes: int
    kv_bytes_per_token: int | None = None
    kv_tokens_per_worker: int | None = None
    max_model_len: int | None = None
    concurrency: float | None = None
    tensor_parallel_size: int
    workers: int
    unused_gpus: int
    estimated_break_even_bytes_per_second: float | None = None
    command: str
    parser_flags: list[str]
    notes: list[str] = field(default_factory=list)


def make_plan(name: str, description: Description, choices: Choices, card: Card, gpus: int) -> Plan:
    """Raise SetupError, with what to change, if the model does not fit."""
    if choices.quantization and description.config.get("quantization_config"):
        plan = make_plan(name, description, replace(choices, quantization=None), card, gpus)
        plan.notes.append("The checkpoint is already quantized, so --quantization is left out.")
        return plan
    try:
        own = Model(name, description, choices)
    except Unsizable as error:
        return _by_weights(name, description, choices, card, gpus, error)
    model = own if choices.max_model_len else _with_fitting_context(own, card, gpus)
    if not (width := model.best_tensor_parallel_size(card, gpus)):
        raise SetupError(
            f"{name} does not fit on {card.name}:{gpus}. Its weights take "
            f"{own.weight_bytes / GIB:.1f} GiB, and one request of {own.context} tokens "
            f"{own.request_bytes(card, 1) / GIB:.1f} GiB.",
            f"Do one of these: {'; '.join(own.hints(card, gpus))}.",
        )
    # vLLM refuses to start if a given context does not fit, but it can find the longest that does.
    fits_narrowly = model.fits_narrowly(card, width)
    if not fits_narrowly:
        choices = replace(choices, max_model_len=model.context)
    plan = _plan(name, description, choices, card, gpus, width, model.max_running(card, width))
    plan.max_model_len = model.context
    plan.kv_bytes_per_token = model.layout(card, 1).token_bytes
    plan.kv_tokens_per_worker = model.kv_tokens(card, width)
    plan.concurrency = plan.kv_tokens_per_worker / model.context
    plan.estimated_break_even_bytes_per_second = model.break_even(card, width)
    if fits_narrowly:
        plan.notes.insert(0, _narrow_fit_note(model.context, is_given=bool(choices.max_model_len)))
    if model is not own:
        plan.notes.insert(0, f"The model's own context of {own.context:,} tokens does not fit.")
    return plan


def _narrow_fit_note(context: int, *, is_given: bool) -> str:
    fact = f"A context of {context:,} tokens only just fits"
    if is_given:
        return f"{fact}. If vLLM finds too little memory, use --max-model-len auto."
    return f"{fact}, so the line lets vLLM choose the longest that does."


def _with_fitting_context(model: Model, card: Card, gpus: int) -> Model:
    """Shorten the context to the next power of two until the model fits."""
    while model.context > MIN_CONTEXT_TOKENS and not model.best_tensor_parallel_size(card, gpus):
        model = model.with_context(1 << ((model.context - 1).bit_length() - 1))
    return model


def _by_weights(
    name: str, description: Description, choices: Choices, card: Card, gpus: int, why: Unsizable
) -> Plan:
    weights = weight_bytes(description, choices)
    if not weights:
        raise SetupError(f"The size of {name}'s weights is unknown.", "Download it first.")
    if not (width := width_for_weights(description, choices, card, gpus)):
        hint = "Use larger GPUs, or a quantized checkpoint."
        if enough := width_for_weights(description, choices, card, gpus=8):
            hint = f"Use {card.name}:{enough}."
        raise SetupError(
            f"{name} does not fit on {card.name}:{gpus}. Its weights take {weights / GIB:.1f} GiB.",
            hint,
        )
    plan = _plan(name, description, choices, card, gpus, width, UNSIZED_BATCH_REQUESTS)
    plan.notes.insert(0, f"{why.cause} So this plan goes by its weights alone. {why.hint}")
    return plan


def _plan(
    name: str,
    description: Description,
    choices: Choices,
    card: Card,
    gpus: int,
    width: int,
    max_running: int | None,
) -> Plan:
    options = {
        "--workers": gpus // width,
        "--tensor-parallel-size": width if width > 1 else None,
        "--max-model-len": choices.max_model_len or "auto",
        "--max-num-seqs": max_running,
        "--gpu-memory-utilization": choices.share,
        "--kv-cache-dtype": None if choices.kv_cache_dtype == "auto" else choices.kv_cache_dtype,
        "--quantization": choices.quantization,
    }
    words = [word for flag, value in options.items() if value for word in (flag, str(value))]
    if needs_expert_parallelism(description.config, width):
        words.append("--enable-expert-parallel")
    parsers = parser_flags(name, description.config)
    return Plan(
        gpus=f"{card.name}:{gpus}",
        weight_bytes=weight_bytes(description, choices),
        max_model_len=choices.max_model_len,
        tensor_parallel_size=width,
        workers=gpus // width,
        unused_gpus=gpus % width,
        command=shlex.join(["kvgate", "serve", name, *words]),
        parser_flags=parsers,
        notes=[f"For tool calls and reasoning, add: {shlex.join(parsers)}"] if parsers else [],
    )
