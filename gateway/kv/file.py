"""A capture, in memory and as a safetensors file."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from engines.errors import SetupError
from engines.paths import expand
from engines.vllm.kv_dump import Array

FORMAT = {"format": "kvgate-kv", "version": "1"}


@dataclass(frozen=True, eq=False)
class Capture:
    token_ids: NDArray[np.int64]
    keys: list[Array]  # for each layer, [tokens, kv_heads, head_dim], after the rotary embedding
    values: list[Array]
    metadata: dict[str, str]

    def save(self, path: str | Path) -> None:
        tensors = {
            f"layers.{number}.{kind}": layer
            for kind, layers in (("keys", self.keys), ("values", self.values))
            for number, layer in enumerate(layers)
        }
        path = expand(path)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            save_file({"token_ids": self.token_ids, **tensors}, draft, self.metadata | FORMAT)
            draft.replace(path)
        except (OSError, SafetensorError) as error:
            draft.unlink(missing_ok=True)
            raise SetupError(f"Can't write {path}: {error}.", "Choose another place.") from None


def load(path: str | Path) -> Capture:
    try:
        with safe_open(expand(path), "numpy") as file:
            metadata = file.metadata() or {}
            if not FORMAT.items() <= metadata.items():
                raise SetupError(
                    f"{path} is not a capture, or is from a newer kvgate.", "Check it, or upgrade."
                )
            layers = range(len(file.keys()) // 2)
            keys, values = (
                [file.get_tensor(f"layers.{number}.{kind}") for number in layers]
                for kind in ("keys", "values")
            )
            return Capture(file.get_tensor("token_ids"), keys, values, metadata)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"Can't read {path}: {error}.", "Is it a whole capture?") from None
