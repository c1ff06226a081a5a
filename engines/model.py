"""A model's files, wherever vLLM finds them on this host. Nothing here downloads."""

import json
import os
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
_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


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
        for cache in (_hub_cache(environment), *([Path(download_dir)] if download_dir else [])):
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
        """config.json, with a multimodal model's language part brought to the top."""
        try:
            config = json.loads((self.folder / "config.json").read_bytes())
            return {**config, **(config.get("text_config") or {})}
        except (OSError, ValueError, TypeError):
            return {}

    @property
    def weights(self) -> list[Path]:
        files = [self.folder] if self.folder.is_file() else sorted(self.folder.iterdir())
        return [file for file in files if file.suffix in _WEIGHT_SUFFIXES]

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


def _hub_cache(environment: Mapping[str, str]) -> Path:
    cache = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(environment.get("HF_HOME") or cache / "huggingface")
    return expand(environment.get("HF_HUB_CACHE") or home / "hub")


def resolve_dtype(asked: str | None, config: Mapping[str, Any]) -> str | None:
    """The dtype that vLLM computes in, or None while that can't be known."""
    if asked and asked != "auto":
        return _DTYPE_NAMES.get(asked, asked)
    stored = config.get("dtype") or config.get("torch_dtype")
    if stored in ("float16", "bfloat16"):
        return str(stored)
    return f"auto from {stored}" if config else None


def kv_bytes_per_token(config: Mapping[str, Any], dtype: str, cache_dtype: str) -> int | None:
    """None for an architecture whose cache is not one full-attention block per layer."""
    width = 1 if cache_dtype.startswith("fp8") else _DTYPE_BYTES.get(dtype, 2)
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        return None
    try:
        if config.get("kv_lora_rank"):
            per_layer = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        else:
            heads = config["num_attention_heads"]
            head_size = config.get("head_dim") or config["hidden_size"] // heads
            per_layer = 2 * (config.get("num_key_value_heads") or heads) * head_size
        return int(config["num_hidden_layers"] * per_layer * width)
    except (KeyError, TypeError):
        return None
