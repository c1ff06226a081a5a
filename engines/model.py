"""A model's files, wherever vLLM finds them on this host. Nothing here downloads."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from engines.flags import Flag, value_of
from engines.paths import expand

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
_SAMPLES, _SAMPLE_BYTES = 16, 64 << 10
_DTYPE_NAMES = {"half": "float16", "float": "float32"}
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_UNUSUAL = re.compile(
    r"mamba|ssm_|state_size|linear_(attn|conv|key)|hybrid|attn_layer_|layers_block_type|block_types"
    r"|attention_chunk_size|is_encoder_decoder|cross_attention_layers|num_kv_shared|multi_query"
    r"|index_topk|block_configs|attn_type_list|num_kv_heads"
)


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    commit: str | None  # for a Hugging Face snapshot

    @classmethod
    def find(
        cls,
        model: str,
        environment: Mapping[str, str],
        revision: str | None = None,
        download_dir: str | None = None,
    ) -> "ModelFiles | None":
        if Path(model).exists():
            return cls(Path(model), None)
        for cache in (hub_cache(environment), *([Path(download_dir)] if download_dir else [])):
            repository = Path(cache, "models--" + model.replace("/", "--"))
            reference = repository / "refs" / (revision or "main")
            commit = reference.read_text().strip() if reference.is_file() else revision
            if commit and (repository / "snapshots" / commit).is_dir():
                return cls(repository / "snapshots" / commit, commit)
        return None

    @classmethod
    def as_launched(
        cls, model: str, flags: Sequence[Flag], environment: Mapping[str, str]
    ) -> "ModelFiles | None":
        revision, folder = value_of(flags, "--revision"), value_of(flags, "--download-dir")
        return cls.find(model, environment, revision, folder)

    @property
    def config(self) -> dict[str, Any]:
        try:
            return read_config((self.folder / "config.json").read_bytes())
        except OSError:
            return {}

    @property
    def weights(self) -> list[Path]:
        files = [self.folder] if self.folder.is_file() else sorted(self.folder.iterdir())
        weights = [file for file in files if file.suffix in _WEIGHT_SUFFIXES]
        # Mistral's repositories hold the same weights twice.
        return [file for file in weights if not file.name.startswith("consolidated")] or weights

    @property
    def weight_bytes(self) -> int:
        """A folder may hold the same weights in two formats, of which vLLM reads one."""
        sizes = (
            sum(file.stat().st_size for file in self.weights if file.suffix == suffix)
            for suffix in _WEIGHT_SUFFIXES
        )
        return next(filter(None, sizes), 0)

    def revision(self) -> str:
        """The commit, or for a plain folder a digest that is the same for a copy of it. It reads
        1 MiB spread over each file, which any fine-tuning changes."""
        if self.commit:
            return self.commit
        digest = xxhash.xxh3_128(json.dumps(self.config, sort_keys=True).encode())
        for path in self.weights:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                digest.update(f"{path.name}:{size}".encode())
                for sample in range(_SAMPLES):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * sample // _SAMPLES))
        return digest.hexdigest()


def read_config(content: bytes) -> dict[str, Any]:
    """config.json, with a multimodal model's language part brought to the top."""
    try:
        config = json.loads(content)
        return {**config, **(config.get("text_config") or {})}
    except (ValueError, TypeError, RecursionError):
        return {}


def hub_home(environment: Mapping[str, str]) -> Path:
    cache = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return expand(environment.get("HF_HOME") or cache / "huggingface")


def hub_cache(environment: Mapping[str, str]) -> Path:
    return expand(environment.get("HF_HUB_CACHE") or hub_home(environment) / "hub")


def resolve_dtype(asked: str | None, config: Mapping[str, Any]) -> str | None:
    """The dtype that vLLM computes in, or None while that can't be known."""
    if asked and asked != "auto":
        return _DTYPE_NAMES.get(asked, asked)
    stored = config.get("dtype") or config.get("torch_dtype")
    if stored in ("float16", "bfloat16"):
        return str(stored)
    return f"auto from {stored}" if config else None


def unusual_cache(config: Mapping[str, Any]) -> str | None:
    """What keeps its cache from being one full-attention block for each layer and token."""
    if kinds := set(map(str, config.get("layer_types") or ())) - {"full_attention"}:
        return f"layers of the kind {', '.join(sorted(kinds))}"
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    longest = config.get("max_position_embeddings") or math.inf
    if isinstance(window, int) and 0 < window < longest and not config.get("layer_types"):
        return "a sliding window"
    return next((name for name, value in config.items() if value and _UNUSUAL.match(name)), None)


def kv_heads(config: Mapping[str, Any]) -> tuple[int, int]:
    """How many there are, and the size of each."""
    heads = int(config["num_attention_heads"])
    size = config.get("head_dim") or config["hidden_size"] // heads
    return int(config.get("num_key_value_heads") or heads), int(size)


def kv_bytes_per_token(config: Mapping[str, Any], dtype: str, cache_dtype: str) -> int | None:
    """None for an architecture that can't be sized."""
    width = 1 if cache_dtype.startswith("fp8") else DTYPE_BYTES.get(dtype, 2)
    try:
        if unusual_cache(config):
            return None
        if config.get("kv_lora_rank"):
            per_layer = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        else:
            per_layer = 2 * math.prod(kv_heads(config))
        return max(0, int(config["num_hidden_layers"]) * int(per_layer) * width) or None
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None
