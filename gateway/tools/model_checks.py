"""Checks that one model's weights fit on the disk, and that its workers fit on their GPUs."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from engines.errors import SetupError
from engines.host import gpu_specs, nvml
from engines.host.placement import Placement
from engines.host.resources import GIB, Host
from engines.lifecycle.footprint import CPU_PROCESS_BYTES
from engines.models import hub
from engines.models.files import hub_cache
from engines.models.hf_config import CONFIG_ERRORS, require_well_formed
from engines.models.kv_layout import BLOCK_TOKENS, kv_bytes_per_token
from engines.models.parameters import needs_expert_parallelism, splits_over
from engines.models.sizing import Choices, Model, Unsizable
from engines.paths import expand
from engines.vllm import flags
from engines.vllm.cache_flags import unsized_flag, unsized_variable
from engines.vllm.config_file import with_config_file
from gateway.config import ModelSettings
from gateway.fleet.model_entry import arguments_of

# vLLM needs this much disk beyond the weights, for compiled kernels.
SPARE_DISK_BYTES = 2 * GIB
_ALLOW_LONG_VARIABLE = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"


class Note(SetupError):
    """A finding that the user should know about, but that does not prevent a start."""


def require_room(folder: Path, needed_bytes: int, hint: str) -> int:
    """Return a folder's free bytes, or raise a SetupError if it is read-only or too full."""
    folder = expand(folder).absolute()
    existing = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise SetupError(f"You can't write in {existing}.", hint)
    free_bytes = shutil.disk_usage(existing).free
    if free_bytes < needed_bytes:
        cause = f"{folder} has {free_bytes / GIB:.1f} GiB free, and needs {needed_bytes / GIB:.1f}."
        raise SetupError(cause, hint)
    return free_bytes


class ModelCheckup:
    """The disk check and the memory check for one launched model."""

    def __init__(
        self, entry: ModelSettings, placements: Callable[[], list[Placement]], host: Host
    ) -> None:
        self._name = str(entry.model)
        self._placements = placements
        self._host, self._nodes = host, entry.nnodes
        self._flags = with_config_file(flags.group(arguments_of(entry)))
        self._flag_value = partial(flags.value_of, self._flags)
        self._environment = {**os.environ, **entry.engine_env}
        self._has_auto_length = self._flag_value("--max-model-len") in flags.AUTO_LENGTHS

    @cached_property
    def _description(self) -> hub.Description:
        return hub.describe(self._name, self._environment, self._flag_value("--revision"))

    def disk(self) -> str:
        if self._description.is_downloaded:
            return "its weights are here"
        load_format = self._flag_value("--load-format")
        if load_format == "dummy":
            return "it needs no weights"
        if load_format not in (None, "auto", "hf", "safetensors"):
            raise Note(f"kvgate does not know where --load-format {load_format} finds weights.", "")
        if self._description.is_folder:
            cause = f"{self._name} lacks its weights, or some of them."
            raise SetupError(cause, "Download it again; in a clone, run `git lfs pull`.")
        folder = Path(self._flag_value("--download-dir") or hub_cache(self._environment))
        needed_bytes = self._description.weight_bytes
        hint = "Set HF_HOME to a folder with room."
        free_bytes = require_room(folder, needed_bytes + SPARE_DISK_BYTES, hint)
        room = f"{folder}, which has {free_bytes / GIB:.0f} GiB"
        if not needed_bytes:
            raise Note(f"The size of its download is unknown. It goes into {room}.", "")
        return f"{needed_bytes / GIB:.1f} GiB to download into {room}"

    def fit(self) -> str:
        require_well_formed(self._name, self._description.config)
        placements = self._placements()
        model = Model(self._name, self._description, self._choices(placements[0]))
        changes_config = any(flag.name.startswith(("--hf-o", "--hf-c")) for flag in self._flags)
        if not (changes_config or self._environment.get(_ALLOW_LONG_VARIABLE)):
            model.require_context()
        if not placements[0].gpus:
            return self._fit_in_ram(model, len(placements))
        config, width = model.config, int(self._flag_value("--tensor-parallel-size") or 1)
        # Skip this check if config.json does not give the number of heads in the usual fields.
        with suppress(*CONFIG_ERRORS):
            if not splits_over(config, width):
                sizes = ", ".join(str(size) for size in range(1, 9) if splits_over(config, size))
                cause = f"Its heads or quantized weights can't be split over {width} GPUs."
                raise SetupError(cause, f"Make --tensor-parallel-size one of {sizes}.")
        if not needs_expert_parallelism(config, width) or flags.has_expert_parallelism(self._flags):
            return self._fit_on_gpus(model, placements)
        # A SetupError still fails the check. A Note is dropped, since the next one matters more.
        with suppress(Note):
            self._fit_on_gpus(model, placements)
        cause = f"vLLM may refuse to split each of its quantized experts over {width} GPUs."
        raise Note(cause, "Add --enable-expert-parallel.")

    def _choices(self, placement: Placement) -> Choices:
        def tokens(flag: str) -> int | None:
            return flags.token_count(flag, self._flag_value(flag))

        config, quantization = self._description.config, self._flag_value("--quantization")
        is_full_attention = kv_bytes_per_token(config, "auto", "auto") is not None
        unsized = unsized_flag(self._flags, is_full_attention=is_full_attention)
        if quantization not in (None, "fp8") and not config.get("quantization_config"):
            unsized = f"--quantization {quantization}"
        return Choices(
            None if self._has_auto_length else tokens("--max-model-len"),
            placement.share or Choices.share,
            self._flag_value("--dtype") or "auto",
            self._flag_value("--kv-cache-dtype") or "auto",
            quantization,
            tokens("--max-num-batched-tokens"),
            tokens("--block-size") or BLOCK_TOKENS,
            self._flag_value("--mamba-ssm-cache-dtype") or "auto",
            unsized or unsized_variable(self._environment),
        )

    def _fit_in_ram(self, model: Model, workers: int) -> str:
        model = replace(model, choices=Choices(dtype=self._flag_value("--dtype") or "float32"))
        needed_gib = workers * (model.weight_bytes + CPU_PROCESS_BYTES) / GIB
        if needed_gib > (ram_gib := self._host.memory_bytes / GIB):
            cause = f"Its workers need about {needed_gib:.0f} GiB of RAM, more than there is."
            raise SetupError(cause, "Use a GPU, fewer --workers or a smaller model.")
        return f"about {needed_gib:.0f} of {ram_gib:.0f} GiB of RAM"

    def _fit_on_gpus(self, model: Model, placements: Sequence[Placement]) -> str:
        first, width = placements[0], len(placements[0].gpus) * self._nodes
        if not (card := gpu_specs.smallest_of(first.gpus)):
            raise Note("NVML can't describe the GPUs.", "Try `kvgate plan` with --gpus.")
        for gpu in {gpu for placement in placements for gpu in placement.gpus}:
            free_bytes = nvml.free_bytes(gpu)
            if free_bytes is not None and free_bytes < first.share * card.memory_bytes:
                cause = f"Something else is using GPU {gpu}: {free_bytes / GIB:.1f} GiB are free."
                hint = "End it (`nvidia-smi` lists it), or lower --gpu-memory-utilization."
                raise SetupError(cause, hint)
        hints = ["put fewer workers on a GPU"] if first.sharers > 1 and not first.swaps else []
        try:
            if self._has_auto_length:
                longest = model.longest_fitting_context(card, width)
                model = model.with_choices(max_model_len=longest or 1)
            if (tokens := model.kv_tokens(card, width)) >= model.context:
                self._note_too_few_states(model.max_running(card, width))
                return f"room for about {tokens:,} tokens a worker"
            cause = f"A worker holds {tokens:,} tokens, and a request may take {model.context:,}."
            hints += model.hints(card, width)
        except Unsizable as error:
            room_gib = width * card.memory_bytes * model.choices.share / GIB
            weights_gib = model.weight_bytes / GIB
            # A flag that kvgate can't account for, such as --cpu-offload-gb, may make it fit.
            if model.choices.unsized or weights_gib < room_gib:
                raise Note(error.cause, error.hint) from None
            cause = f"Its weights take {weights_gib:.1f} GiB, and a worker has {room_gib:.1f} GiB."
            hints += ["raise --tensor-parallel-size", "choose a more quantized checkpoint"]
        raise SetupError(cause, f"Do one of these: {'; '.join(hints)}.")

    def _note_too_few_states(self, max_running: int | None) -> None:
        if max_running and not self._flag_value("--max-num-seqs"):
            raise Note(
                "vLLM may refuse to start: each running request keeps a state in the KV cache, "
                "which may be too small for the default number of requests.",
                f"Add --max-num-seqs {max_running}.",
            )
