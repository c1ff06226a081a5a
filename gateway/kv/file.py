"""Defines a capture of K and V tensors, and saves and loads it as a safetensors file."""

import tempfile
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
    """One prompt's K and V tensors.

    `keys` and `values` hold one array for each layer, shaped [tokens, kv_heads, head_dim]. The keys
    are taken after the rotary embedding.
    """

    token_ids: NDArray[np.int64]
    keys: list[Array]
    values: list[Array]
    metadata: dict[str, str]

    def save(self, path: str | Path) -> None:
        """Write the capture as a private safetensors file, whole or not at all."""
        tensors = {
            f"layers.{number}.{kind}": layer
            for kind, layers in (("keys", self.keys), ("values", self.values))
            for number, layer in enumerate(layers)
        }
        path = expand(path)
        try:
            # A prompt can be recovered from its capture, so no other user may ever open the file.
            with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
                draft = Path(folder, path.name)
                save_file({"token_ids": self.token_ids, **tensors}, draft, self.metadata | FORMAT)
                draft.chmod(0o600)
                draft.replace(path)
        except (OSError, SafetensorError) as error:
            raise SetupError(f"Can't write {path}: {error}.", "Choose another place.") from None


def load(path: str | Path) -> Capture:
    """Read a file that `Capture.save` or `kvgate kv capture` wrote."""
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
        raise SetupError(f"Can't read {path}: {error}.", "Is the file complete?") from None
