"""Shortens vLLM's start from inside its processes. `sitecustomize` installs these import hooks."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# These bring in nearly all of vLLM and PyTorch, before anything is on the GPU.
LARGE_IMPORTS = r"vllm(\.entrypoints\.cli\.\w+|\.v1\.engine\.core|\.v1\.worker\.gpu_worker)?"
LOADER = "vllm.model_executor.model_loader.default_loader"


@contextmanager
def uncollected(_module: Any) -> Iterator[None]:
    """Hide what an import makes from the garbage collector, as vLLM itself does once it is up.

    The collector would take a fifth of the imports' time, and half a second at each of the
    collections that vLLM asks for while it loads a model.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def hasten_loading(default_loader: Any) -> None:
    """This is only for speed, so a vLLM that has no such loader starts as it would have."""
    with suppress(AttributeError, ImportError):
        from kvgate_upload import fast_uploads

        loader = default_loader.DefaultModelLoader
        loader.load_weights = fast_uploads()(loader.load_weights)
