"""A model's files, wherever vLLM finds them on this host. Nothing here downloads."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from engines.paths import expand

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
_SAMPLES, _SAMPLE_BYTES = 16, 64 << 10
_NOT_WEIGHTS = re.compile("training_args|optimizer|scheduler|rng_state")  # a trainer leaves them
_SHARDS = re.compile(r"-of-(\d+)\.")
_POINTER_BYTES = 1024  # a clone without Git LFS has one such file in place of each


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

    @property
    def config(self) -> dict[str, Any]:
        try:
            return read_config((self.folder / "config.json").read_bytes())
        except OSError:
            return {}

    @property
    def weights(self) -> list[Path]:
        files = [self.folder] if self.folder.is_file() else sorted(self.folder.iterdir())
        weights = [file for file in files if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]
        # Mistral's repositories hold the same weights twice.
        return [file for file in weights if not file.name.startswith("consolidated")] or weights

    @property
    def weight_bytes(self) -> int:
        """Of the first format that is all here, since vLLM reads one; 0 if none is."""
        files = [file for file in self.weights if not _NOT_WEIGHTS.match(file.name)]
        for suffix in _WEIGHT_SUFFIXES:
            sizes = {f.name: f.stat().st_size for f in files if f.suffix == suffix}
            shards = max(map(int, _SHARDS.findall(" ".join(sizes))), default=1)
            if len(sizes) >= shards and max(sizes.values(), default=0) > _POINTER_BYTES:
                return sum(sizes.values())
        return 0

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
