"""Shortens vLLM's start from inside its processes. `sitecustomize` installs these import hooks."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# Importing these modules loads nearly all of vLLM and PyTorch, before anything is on the GPU.
LARGE_IMPORTS = r"vllm(\.entrypoints\.cli\.\w+|\.v1\.engine\.core|\.v1\.worker\.gpu_worker)?"
LOADER = "vllm.model_executor.model_loader.default_loader"


@contextmanager
def uncollected(_module: Any) -> Iterator[None]:
    """Pause the garbage collector during an import, and then freeze the objects that it made.

    Collections would otherwise take a fifth of the import's time. Each one that vLLM asks for while
    it loads a model would also spend half a second on these objects.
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
    """Make vLLM's loader copy weights with `fast_uploads`. If vLLM has changed, do nothing."""
    with suppress(AttributeError, ImportError):
        from kvgate_upload import fast_uploads

        loader = default_loader.DefaultModelLoader
        loader.load_weights = fast_uploads()(loader.load_weights)
