"""Turns one model's entry in the settings into vLLM's flags, its names and its need for GPUs."""

from collections.abc import Sequence

from engines.errors import SetupError
from engines.host.placement import Demand, Placement
from engines.vllm import flags, lora
from engines.vllm.command import refuses_sleep_mode
from engines.vllm.config_file import with_config_file
from gateway.config import ModelSettings


def arguments_of(entry: ModelSettings) -> list[str]:
    """Return the vLLM flags that a model's settings stand for, followed by its `engine_args`."""
    arguments = ["--served-model-name", *entry.names] if entry.served_model_name else []
    if entry.tensor_parallel_size > 1:
        arguments += ["--tensor-parallel-size", str(entry.tensor_parallel_size)]
    if entry.pipeline_parallel_size > 1:
        arguments += ["--pipeline-parallel-size", str(entry.pipeline_parallel_size)]
    if entry.nnodes > 1:
        # Except on CUDA, vLLM might choose Ray, which refuses --nnodes.
        arguments += ["--nnodes", str(entry.nnodes), "--distributed-executor-backend", "mp"]
    if entry.gpu_memory_utilization:
        arguments += ["--gpu-memory-utilization", str(entry.gpu_memory_utilization)]
    if entry.runtime_lora:
        arguments.append("--enable-lora")
    return arguments + entry.engine_args


def names_of(entry: ModelSettings) -> dict[str, str]:
    """Say what each name of a launched model stands for: the model, or one of its adapters."""
    given = flags.group(entry.engine_args)
    revision = flags.value_of(given, "--revision")
    model = f"{entry.model} at revision {revision}" if revision else str(entry.model)
    adapters = {one.name: f"the adapter {one.path} of {model}" for one in lora.adapters_in(given)}
    return adapters | dict.fromkeys(entry.names, model)


def demand_of(entry: ModelSettings) -> Demand:
    """Say how many GPUs a model asks for, and which share of their memory."""
    given = with_config_file(flags.group(arguments_of(entry)))
    share = 0.0 if entry.kvcached else flags.memory_share(given)
    model, workers, nodes = str(entry.model), entry.workers, entry.nnodes
    if (width := flags.gpus_per_worker(given)) % nodes:
        raise SetupError(
            f"{model} has {width} GPU(s) in all, which {nodes} hosts can't share equally.",
            "Make --tensor-parallel-size times --pipeline-parallel-size a multiple of --nnodes.",
        )
    width, gpus = width // nodes, tuple(entry.gpus)
    return Demand(model, width, workers, gpus, share, entry.on_demand, entry.may_rest, nodes)


def gets_sleep_mode(entry: ModelSettings, placements: Sequence[Placement]) -> bool:
    """Return whether kvgate turns on vLLM's sleep mode for a model on GPUs."""
    if entry.idle_sleep or entry.idle_park:
        return True
    must_sleep = any(each.swaps for each in placements) or (entry.prewarm and entry.on_demand)
    return must_sleep and not (entry.may_stop and refuses_sleep_mode(entry.engine_args))
