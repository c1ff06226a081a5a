"""Plots the norms of a capture's K and V tensors by layer and token."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from engines.errors import SetupError
from engines.vllm.kv_dump import Array


def norms(layers: Sequence[Array]) -> Array:
    """Return each token's L2 norm, averaged over the heads, as an array of [layers, tokens]."""
    return np.stack([np.linalg.norm(layer.astype(np.float32), axis=2).mean(1) for layer in layers])


def draw(keys: Array, values: Array, path: Path) -> None:
    figure = Figure((9, 6), dpi=110, layout="constrained")
    panels = figure.subplots(2, sharex=True)
    for panel, (name, lengths) in zip(panels, {"|K|": keys, "|V|": values}.items(), strict=True):
        image = panel.imshow(lengths, aspect="auto", origin="lower", interpolation="nearest")
        figure.colorbar(image, label=name)
        panel.set_ylabel("layer")
    panels[-1].set_xlabel("token")
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise SetupError(f"Can't draw {path}: {error}", "Name a PNG file with -o.") from None
