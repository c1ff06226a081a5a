"""Defines the settings that each model can have for itself. `settings.py` has the others."""

from itertools import zip_longest
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    model_validator,
)

from engines.vllm import flags
from gateway.config.field_types import (
    Count,
    EngineUrl,
    Key,
    Listed,
    Pairs,
    Seconds,
    Words,
)


class ModelSettings(BaseModel):
    """The settings for one model. At the top level, they are also the defaults for `models`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    model: str | None = Field(None, description="The Hugging Face name or folder to launch.")
    served_model_name: Listed[str] = Field([], description="What clients call the model.")
    static_backends: Listed[EngineUrl] = Field(
        [], description="URLs of running engines to attach to."
    )
    static_models: Listed[str] = Field(
        [], description="The model that each static backend serves. Default: ask the backend."
    )
    service_discovery: Literal["static", "dns"] = Field(
        "static", description="With dns, each address of a backend's host name is an engine."
    )
    backend_api_key: Key | None = Field(
        None, description="The attached engines' key. Default: VLLM_API_KEY, if one asks."
    )
    workers: Count | None = Field(
        None, description="How many workers to launch. Default: one per GPU, or two on a CPU."
    )
    gpus: Listed[NonNegativeInt] = Field(
        [], description="Which of the visible GPUs to use, counted from 0. Default: all."
    )
    tensor_parallel_size: Count = Field(1, description="GPUs over which a worker splits a layer.")
    pipeline_parallel_size: Count = Field(1, description="Pipeline stages in a worker.")
    data_parallel_size: Count | None = Field(
        None, description="The same as workers. With expert parallelism, the ranks in a worker."
    )
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = Field(
        None,
        description="A worker's share of GPU memory. Models that don't fit together are swapped.",
    )
    kvcached: bool = Field(False, description="Run under kvcached, for elastic KV memory.")
    idle_sleep: Seconds | None = Field(
        None, description="Put a worker to sleep this many seconds after its last request."
    )
    sleep_level: int = Field(
        1, ge=1, le=2, description="1 keeps the weights in RAM; 2 reloads them on waking."
    )
    on_demand: bool = Field(False, description="Start a model only when a request names it.")
    idle_stop: Seconds | None = Field(
        None, description="End a worker's processes this many seconds after its last request."
    )
    min_awake: int = Field(
        0, ge=0, le=256, description="Replicas that idle_sleep and idle_stop leave awake."
    )
    min_sleep: float = Field(
        0, ge=0, le=86400, description="Seconds that a replica sleeps before high load may wake it."
    )
    engine_version: str | None = Field(
        None,
        pattern=r"^\d+(\.\d+){1,3}(\.?(rc|post)\d+)?$",
        description="The vLLM version for install_engine. Default: the newest that is tested.",
    )
    engine_command: str | None = Field(
        None, description="The `vllm` program. Default: the one on PATH."
    )
    engine_args: Words = Field([], description="Arguments passed to vLLM unchecked.")
    engine_env: Pairs = Field({}, repr=False, description="Variables for the workers: NAME=VALUE.")
    runtime_lora: bool = Field(False, description="Let admins load LoRA adapters while serving.")
    no_cache: bool = Field(False, description="Keep this model off the KV tiers.")
    start_timeout: Seconds = Field(3600, description="Seconds that a worker may take to start.")
    stall_timeout: Seconds = Field(
        120, description="Seconds without progress after which a busy engine counts as hung."
    )

    @model_validator(mode="after")
    def _check_launch_or_attach(self) -> Self:
        if self.model and self.static_backends:
            raise ValueError(
                "model and static_backends are both set; launch or attach, or give each its own "
                "entry under models"
            )
        if self.served_model_name and not self.model:
            raise ValueError("served_model_name needs a model to launch; for others, use aliases")
        if self.static_models and len(self.static_models) != len(self.static_backends):
            raise ValueError("static_models and static_backends differ in length; give one each")
        if self.service_discovery == "dns" and any("https:" in u for u in self.static_backends):
            raise ValueError("service_discovery dns connects to IP addresses, so it needs http://")
        return self

    @property
    def may_stop(self) -> bool:
        """Return whether the model's processes may be ended until a request needs them again."""
        return bool(self.model) and (self.on_demand or self.idle_stop is not None)

    @property
    def backends(self) -> dict[str, str | None]:
        """Return each attached engine's URL, with its model's name if that is configured."""
        return dict(zip_longest(self.static_backends, self.static_models))

    @property
    def names(self) -> list[str]:
        """Return the names of a launched model. Attached engines report their own names."""
        if self.served_model_name:
            return self.served_model_name
        return [self.model] if self.model else []


def with_data_parallelism(entry: ModelSettings, workers_came_last: bool) -> ModelSettings:
    """Turn `data_parallel_size` into a number of workers, or into a flag for each worker.

    Expert parallelism spreads one copy of the model over the ranks, so they must be one engine.
    """
    size = entry.data_parallel_size
    if size and flags.has_expert_parallelism(flags.group(entry.engine_args)):
        arguments = ["--data-parallel-size", str(size), *entry.engine_args]
        return entry.model_copy(update={"engine_args": arguments})
    if size and not (workers_came_last and entry.workers):
        return entry.model_copy(update={"workers": size})
    return entry
