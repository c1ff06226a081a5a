"""Whether one model has room on the disk, and its workers on their GPUs."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from engines.errors import SetupError
from engines.host import gpu_specs
from engines.host.gpu_specs import Card
from engines.host.placement import Placement
from engines.host.resources import GIB, Host, free_memory
from engines.models import hub
from engines.models.files import hub_cache
from engines.models.hf_config import splits_over
from engines.models.sizing import Choices, Model, Unsizable, require_context, weight_bytes
from engines.vllm import flags
from gateway.config import ModelSettings
from gateway.fleet.builder import arguments_of
from gateway.tools.doctor.findings import Doubt, require_room

SPARE_DISK_BYTES = 2 * GIB  # for compiled kernels
CPU_WORKER_BYTES = 2 * GIB  # apart from its weights
# These change what a worker needs, in ways that sizing does not follow.
_UNSIZED = ("--cpu-offload-gb", "--hf-overrides", "--kv-cache-memory-bytes")
_ALLOW_LONG = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"


class ModelCheckup:
    def __init__(
        self, entry: ModelSettings, seats: Callable[[], list[Placement]], host: Host
    ) -> None:
        self._name, self._seats, self._host = str(entry.model), seats, host
        self._value = partial(flags.value_of, flags.group(arguments_of(entry)))
        self._environment = {**os.environ, **entry.engine_env}

    @cached_property
    def _description(self) -> hub.Description:
        return hub.describe(self._name, self._environment, self._value("--revision"))

    def disk(self) -> str:
        if self._description.is_here:
            return "its weights are here"
        if (form := self._value("--load-format")) == "dummy":
            return "it needs no weights"
        if form not in (None, "auto", "hf", "safetensors"):
            raise Doubt(f"kvgate does not know where --load-format {form} finds weights.", "")
        if self._description.is_folder:
            cause = f"{self._name} lacks its weights, or some of them."
            raise SetupError(cause, "Download it again; in a clone, run `git lfs pull`.")
        folder = Path(self._value("--download-dir") or hub_cache(self._environment))
        needed = self._description.weight_bytes
        free = require_room(folder, needed + SPARE_DISK_BYTES, "Set HF_HOME to a folder with room.")
        room = f"{folder}, which has {free / GIB:.0f} GiB"
        if not needed:
            raise Doubt(f"The size of its download is unknown. It goes into {room}.", "")
        return f"{needed / GIB:.1f} GiB to download into {room}"

    def fit(self) -> str:
        seats = self._seats()
        choices = Choices(
            flags.token_count("--max-model-len", self._value("--max-model-len")),
            seats[0].share or Choices.share,
            self._value("--dtype") or "auto",
            self._value("--kv-cache-dtype") or "auto",
            self._value("--quantization"),
        )
        if not (self._value("--hf-overrides") or self._environment.get(_ALLOW_LONG)):
            require_context(self._name, self._description, choices)
        if not seats[0].gpus:
            return self._fit_in_ram(len(seats))
        self._require_even_split()
        if not (card := gpu_specs.smallest_of(seats[0].gpus)):
            raise Doubt("NVML can't describe the GPUs.", "Try `kvgate plan` with --gpus.")
        _require_free(seats, card)
        return self._fit_on(card, seats[0], choices)

    def _fit_in_ram(self, workers: int) -> str:
        weights = weight_bytes(
            self._description, Choices(dtype=self._value("--dtype") or "float32")
        )
        if (needed := workers * (weights + CPU_WORKER_BYTES)) > self._host.memory_bytes:
            cause = f"Its workers need about {needed / GIB:.0f} GiB of RAM, more than there is."
            raise SetupError(cause, "Use a GPU, fewer --workers or a smaller model.")
        return f"about {needed / GIB:.0f} of {self._host.memory_bytes / GIB:.0f} GiB of RAM"

    def _require_even_split(self) -> None:
        config, width = self._description.config, int(self._value("--tensor-parallel-size") or 1)
        with suppress(LookupError, TypeError):  # a config of another form
            if not splits_over(config, width):
                sizes = ", ".join(str(size) for size in range(1, 9) if splits_over(config, size))
                cause = f"Its attention heads can't be split over {width} GPUs."
                raise SetupError(cause, f"Make --tensor-parallel-size one of {sizes}.")

    def _fit_on(self, card: Card, seat: Placement, choices: Choices) -> str:
        unsized = [flag for flag in _UNSIZED if self._value(flag)]
        if choices.quantization not in (None, "fp8"):
            is_stored_so = self._description.config.get("quantization_config")
            unsized += [] if is_stored_so else [f"--quantization {choices.quantization}"]
        if unsized:
            raise Doubt(f"kvgate can't size a worker with {unsized[0]}.", "Try it.")
        width = len(seat.gpus)
        hints = ["put fewer workers on a GPU"] if seat.sharers > 1 and not seat.swaps else []
        try:
            model = Model(self._name, self._description, choices)
        except Unsizable as error:
            room = width * card.memory_bytes * choices.share
            if (weights := weight_bytes(self._description, choices)) < room:
                raise Doubt(error.cause, error.hint) from None
            cause = f"Its weights take {weights / GIB:.1f} GiB, and a worker has {room / GIB:.1f}."
            hints += ["raise --tensor-parallel-size", "choose a more quantized checkpoint"]
        else:
            if (tokens := model.kv_tokens(card, width)) >= model.context:
                return f"room for about {tokens:,} tokens a worker"
            cause = f"A worker holds {tokens:,} tokens, and a request may take {model.context:,}."
            hints += model.hints(card, width)
        raise SetupError(cause, f"Do one of these: {'; '.join(hints)}.")


def _require_free(seats: Sequence[Placement], card: Card) -> None:
    for gpu in {gpu for seat in seats for gpu in seat.gpus}:
        if (free := free_memory(gpu)) is not None and free < seats[0].share * card.memory_bytes:
            raise SetupError(
                f"Something else is using GPU {gpu}: only {free / GIB:.1f} GiB are free.",
                "End it (`nvidia-smi` lists it), or lower --gpu-memory-utilization.",
            )
