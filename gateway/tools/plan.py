"""Chooses the flags with which a model starts on some GPUs."""

import shlex
from dataclasses import dataclass, field

from engines.errors import SetupError
from engines.host.gpu_specs import Card
from engines.host.resources import GIB
from engines.models.parameters import needs_expert_parallelism
from engines.models.parsers import parser_flags
from engines.models.sizing import Model, Unsizable

# If a model's own context does not fit, a shorter one is planned, but none shorter than this.
MIN_CONTEXT_TOKENS = 4096
# The --max-num-seqs for a model whose cache kvgate can't size. A Mamba-style model needs a state in
# the cache for each running request, and vLLM's default may need more than fit.
UNSIZED_BATCH_REQUESTS = 64
NODE_COUNTS = (2, 4, 8)


@dataclass
class ServePlan:
    """The output of `kvgate plan --json`. The KV figures are None if kvgate can't compute them."""

    gpus: str
    weight_bytes: int
    kv_bytes_per_token: int | None = None
    kv_tokens_per_worker: int | None = None
    max_model_len: int | None = None
    concurrency: float | None = None
    tensor_parallel_size: int = 1
    workers: int = 1
    unused_gpus: int = 0
    estimated_break_even_bytes_per_second: float | None = None
    command: str = ""
    parser_flags: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def make_plan(model: Model, card: Card, gpus: int) -> ServePlan:
    """Plan for one host. If the model does not fit, the error suggests a plan for several."""
    try:
        return _plan(model, card, gpus)
    except SetupError as error:
        for nodes in NODE_COUNTS:
            try:
                wider = _plan(model.with_choices(nodes=nodes), card, gpus)
            except SetupError:
                continue
            hint = (
                f"{error.hint}\nOr span {nodes} such hosts, which need a fast network. Run "
                f"`kvgate join URL` on all but the first, and there:\n\n{wider.command}"
            )
            raise SetupError(error.cause, hint) from None
        raise


def _plan(model: Model, card: Card, gpus: int) -> ServePlan:
    choices = model.choices
    if choices.quantization and model.config.get("quantization_config"):
        plan = _plan(model.with_choices(quantization=None), card, gpus)
        plan.notes.append("The checkpoint is already quantized, so --quantization is left out.")
        return plan
    plan = ServePlan(f"{card.name}:{gpus}", model.weight_bytes)
    try:
        options = _size_cache(plan, model, card, gpus)
    except Unsizable as why:
        options = _size_by_weights(plan, model, card, gpus)
        plan.notes.append(f"{why.cause} So this plan goes by its weights alone. {why.hint}")
    width, nodes = plan.tensor_parallel_size, choices.nodes
    plan.workers, plan.unused_gpus = divmod(gpus * nodes, width)
    options = {
        **({"--nnodes": nodes, "--host": "0.0.0.0"} if nodes > 1 else {"--workers": plan.workers}),
        "--tensor-parallel-size": width if width > 1 else None,
        **options,
        "--gpu-memory-utilization": choices.share,
        "--kv-cache-dtype": None if choices.kv_cache_dtype == "auto" else choices.kv_cache_dtype,
        "--quantization": choices.quantization,
    }
    words = [word for flag, value in options.items() if value for word in (flag, str(value))]
    if needs_expert_parallelism(model.config, width):
        words.append("--enable-expert-parallel")
    plan.command = shlex.join(["kvgate", "serve", model.name, *words])
    plan.parser_flags = parser_flags(model.name, model.config)
    if plan.parser_flags:
        plan.notes.append(f"For tool calls and reasoning, add: {shlex.join(plan.parser_flags)}")
    return plan


def _size_cache(plan: ServePlan, own: Model, card: Card, gpus: int) -> dict[str, object]:
    """Fill in the plan's sizes, and return the flags that follow from them."""
    model, given_tokens = own, own.choices.max_model_len
    while not (width := model.best_tensor_parallel_size(card, gpus)):
        if given_tokens or model.context <= MIN_CONTEXT_TOKENS:
            raise SetupError(
                f"{own.name} does not fit on {plan.gpus}. Its weights take "
                f"{own.weight_bytes / GIB:.1f} GiB, and one request of {own.context} tokens "
                f"{own.request_bytes(card, 1) / GIB:.1f} GiB.",
                f"Do one of these: {'; '.join(own.hints(card, gpus))}.",
            )
        # Try the next lower power of two.
        model = model.with_choices(max_model_len=1 << ((model.context - 1).bit_length() - 1))
        plan.notes = [f"The model's own context of {own.context:,} tokens does not fit."]
    plan.tensor_parallel_size, plan.max_model_len = width, model.context
    plan.kv_bytes_per_token = model.layout(card, 1).token_bytes
    plan.kv_tokens_per_worker = model.kv_tokens(card, width)
    plan.concurrency = plan.kv_tokens_per_worker / model.context
    plan.estimated_break_even_bytes_per_second = model.break_even(card, width)
    length: int | str = model.context
    # The estimate may be slightly off, and vLLM refuses to start if --max-model-len does not fit.
    # So in a tight case use `auto`, with which vLLM picks the longest context that fits.
    if model.fits_narrowly(card, width):
        length, note = given_tokens or "auto", f"A context of {length:,} tokens only just fits"
        if given_tokens:
            plan.notes.append(f"{note}. If vLLM finds too little memory, use --max-model-len auto.")
        else:
            plan.notes.append(f"{note}, so the line lets vLLM choose the longest that does.")
    return {"--max-model-len": length, "--max-num-seqs": model.max_running(card, width)}


def _size_by_weights(plan: ServePlan, model: Model, card: Card, gpus: int) -> dict[str, object]:
    """Like `_size_cache`, but from the weights alone, for a model whose KV size is unknown."""
    if not model.weight_bytes:
        raise SetupError(f"The size of {model.name}'s weights is unknown.", "Download it first.")
    if not (width := model.width_for_weights(card, gpus)):
        enough = model.width_for_weights(card, gpus=8)
        hint = f"Use {card.name}:{enough}." if enough else "Use larger GPUs, or quantized weights."
        size = f"Its weights take {model.weight_bytes / GIB:.1f} GiB."
        raise SetupError(f"{model.name} does not fit on {plan.gpus}. {size}", hint)
    plan.tensor_parallel_size, plan.max_model_len = width, model.choices.max_model_len
    length = plan.max_model_len or "auto"
    return {"--max-model-len": length, "--max-num-seqs": UNSIZED_BATCH_REQUESTS}
