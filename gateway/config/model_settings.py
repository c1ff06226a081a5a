"""Defines the settings that each model can have for itself. `settings.py` has the others."""

import re
from itertools import zip_longest
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from engines.vllm import flags, nodes
from gateway.config.field_types import Count, EngineUrl, Key, Listed, Pairs, Seconds, Words, setting

# An idle Slurm job or pod is given up after this long, unless `idle_stop` sets another time.
HOST_IDLE_SECONDS = 600
_OWN_SBATCH_OPTION = re.compile(r"--(array|clusters|job-name|wait|wrap)(=|$)|-[aJMW]")
# A model that spans hosts (`nnodes`) can't have these settings, which act on one host only.
_FOR_ONE_HOST = (
    *("kvcached", "idle_sleep", "idle_park", "prewarm", "runtime_lora", "slurm"),
    "data_parallel_size",
)


class SlurmSettings(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """How to get hosts for a model from Slurm."""

    sbatch: Words = []
    min_jobs: int = Field(0, ge=0, le=256)
    max_jobs: Count = 1
    # The URL at which the Slurm jobs reach the gateway. The default is its listening address.
    join_url: EngineUrl | None = None

    @model_validator(mode="after")
    def _check_job_counts(self) -> Self:
        if "max_jobs" not in self.model_fields_set:
            self.max_jobs = max(1, self.min_jobs)
        if self.min_jobs > self.max_jobs:
            raise ValueError("min_jobs is above max_jobs")
        if self.sbatch and not self.sbatch[0].startswith("-"):
            raise ValueError("sbatch takes only options, such as --gpus=1; kvgate makes the script")
        if taken := next(filter(_OWN_SBATCH_OPTION.match, self.sbatch), None):
            raise ValueError(f"kvgate could not follow a job with {taken.partition('=')[0]}")
        return self


class ModelSettings(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """The settings for one model. At the top level, they are also the defaults for `models`."""

    model: str | None = setting(None, "The Hugging Face name or folder to launch.")
    served_model_name: Listed[str] = setting([], "What clients call the model.")
    static_backends: Listed[EngineUrl] = setting([], "URLs of running engines to attach to.")
    static_models: Listed[str] = setting([], "Each backend's model. Default: ask the backend.")
    service_discovery: Literal["static", "dns"] = setting(
        "static", "With dns, each address of a backend's host name is an engine."
    )
    engines: Count | None = setting(
        None, "How many engines are behind each backend, if it is a load balancer."
    )
    backend_api_key: Key | None = setting(
        None, "The attached engines' key. Default: VLLM_API_KEY, if one asks."
    )
    workers: Count | None = setting(None, "How many to launch. Default: one per GPU, two on a CPU.")
    gpus: Listed[NonNegativeInt] = setting([], "Which visible GPUs to use, from 0. Default: all.")
    tensor_parallel_size: Count = setting(1, "GPUs over which a worker splits a layer.")
    pipeline_parallel_size: Count = setting(1, "Pipeline stages in a worker.")
    data_parallel_size: Count | None = setting(
        None, "The same as workers. With expert parallelism, the ranks in a worker."
    )
    nnodes: Count = setting(1, "Hosts that one worker spans. The others run `kvgate join`.")
    gpu_memory_utilization: float | None = setting(
        None, "A worker's share of GPU memory. Models that don't fit are swapped.", gt=0, le=1
    )
    kvcached: bool = setting(False, "Run under kvcached, for elastic KV memory.")
    idle_sleep: Seconds | None = setting(
        None, "Put a worker to sleep after this many idle seconds."
    )
    sleep_level: int = setting(
        1, "1 keeps the weights in RAM; 2 reloads them on waking.", ge=1, le=2
    )
    idle_park: Seconds | None = setting(
        None, "Free all of a worker's GPU memory after this many idle seconds."
    )
    on_demand: bool = setting(False, "Start a model only when a request names it.")
    prewarm: bool = setting(False, "Start each on-demand model once, when idle, and park it.")
    idle_stop: Seconds | None = setting(
        None, "End a worker's processes after this many idle seconds."
    )
    min_awake: int = setting(0, "Replicas that are left awake even when idle.", ge=0, le=256)
    min_sleep: float = setting(0, "Seconds asleep before load may wake a replica.", ge=0, le=86400)
    engine_version: str | None = setting(
        None,
        "The vLLM version for install_engine. Default: the newest that is tested.",
        pattern=r"^\d+(\.\d+){1,3}(\.?(rc|post)\d+)?$",
    )
    engine_command: str | None = setting(None, "The `vllm` program. Default: the one on PATH.")
    engine_args: Words = setting([], "Arguments passed to vLLM unchecked.")
    engine_env: Pairs = setting({}, "Variables for the workers: NAME=VALUE.", repr=False)
    runtime_lora: bool = setting(False, "Let admins load LoRA adapters while serving.")
    no_cache: bool = setting(False, "Keep this model off the KV tiers.")
    start_timeout: Seconds = setting(3600, "Seconds that a worker may take to start.")
    stall_timeout: Seconds = setting(
        120, "Seconds without progress until an engine counts as hung."
    )
    slurm: SlurmSettings | None = setting(
        None, "Run the model in Slurm jobs, when it is asked for."
    )

    @model_validator(mode="after")
    def _check_launch_or_attach(self) -> Self:
        if self.slurm and self.model and not self.idle_stop:
            self.idle_stop = HOST_IDLE_SECONDS
        if self.model and self.static_backends:
            raise ValueError(
                "model and static_backends are both set; launch or attach, or give each its own "
                "entry under models"
            )
        if self.served_model_name and not self.model:
            raise ValueError("served_model_name needs a model to launch; for others, use aliases")
        if self.engines and not self.static_backends:
            raise ValueError("engines describes static_backends; to launch several, set workers")
        if self.static_models and len(self.static_models) != len(self.static_backends):
            raise ValueError("static_models and static_backends differ in length; give one each")
        if self.service_discovery == "dns" and any("https:" in u for u in self.static_backends):
            raise ValueError("service_discovery dns connects to IP addresses, so it needs http://")
        return self

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if not self.model or self.nnodes == 1:
            return self
        if name := next((name for name in _FOR_ONE_HOST if getattr(self, name)), None):
            raise ValueError(f"a model with nnodes can't have {name}")
        if refusal := nodes.refusal_of(flags.group(self.engine_args)):
            raise ValueError(f"a model with nnodes can't have {refusal}")
        if self.workers not in (None, 1):
            raise ValueError("a model with nnodes has one worker; leave out workers")
        self.workers, self.no_cache = 1, True
        return self

    @property
    def may_stop(self) -> bool:
        """Return whether the model's processes may be ended until a request needs them again."""
        return bool(self.model) and (self.on_demand or self.idle_stop is not None)

    @property
    def may_rest(self) -> bool:
        """Return whether an idle worker of the model ever gives up its GPU."""
        return self.may_stop or bool(self.idle_sleep or self.idle_park)

    @property
    def backends(self) -> dict[str, str | None]:
        """Return each attached engine's URL, with its model's name if that is configured."""
        return dict(zip_longest(self.static_backends, self.static_models))

    @property
    def names(self) -> list[str]:
        """Return the names of a launched model. Attached engines report their own names."""
        return self.served_model_name or ([self.model] if self.model else [])

    def with_data_parallelism(self) -> Self:
        """Turn `data_parallel_size` into a number of workers, or into a flag for each worker.

        Expert parallelism spreads one copy of the model over the ranks, so they must be one engine.
        """
        size = self.data_parallel_size
        if size and flags.has_expert_parallelism(flags.group(self.engine_args)):
            words = ["--data-parallel-size", str(size), *self.engine_args]
            return self.model_copy(update={"engine_args": words})
        return self.model_copy(update={"workers": size}) if size else self
