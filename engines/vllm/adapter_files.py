"""Gives each load of a LoRA adapter a new path, so that it never hits an older version's KV.

vLLM's prefix cache tells adapters apart only by name and path. vLLM also reads that path again
after it has evicted the adapter. So a launched engine gets a copy, which no later training run can
change. An attached engine gets the same folder under a new spelling.
"""

import asyncio
import re
import secrets
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from engines.errors import SetupError
from engines.models.files import ModelFiles
from engines.models.identity import WeightsChanged, stamps, weights_digest
from engines.vllm.lora import Adapter

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MARK_BITS = 32


def may_be_hub_name(adapter: Adapter) -> bool:
    return bool(_HUB_NAME.fullmatch(adapter.path))


def respelled(adapter: Adapter) -> Adapter | None:
    """Append a random run of `/.` and `//.` to the path. Return None for a Hub name or a URL."""
    if may_be_hub_name(adapter) or "://" in adapter.path:
        return None
    mark = "".join(secrets.choice(("/.", "//.")) for _ in range(_MARK_BITS))
    return replace(adapter, engine_path=adapter.path + mark)


async def own_copy(
    adapter: Adapter, run_folder: Path, environment: Mapping[str, str]
) -> Adapter | None:
    """Copy the adapter from its folder, or from Hugging Face's cache. None if it is in neither."""
    files = await asyncio.to_thread(ModelFiles.find, adapter.expanded_path, environment)
    return await asyncio.to_thread(_copy, adapter, files, run_folder) if files else None


async def shared_copy(adapter: Adapter, run_folder: Path) -> Adapter:
    """Copy an adapter's folder to a path that is named by its content, for all the replicas."""

    def copy_once() -> Adapter:
        if not (folder := Path(adapter.expanded_path)).is_dir():
            return adapter
        copy = _copy(adapter, ModelFiles(folder, None), run_folder)
        shared = run_folder / f"adapter-{copy.digest}"
        try:
            Path(copy.engine_path).rename(shared)
        except OSError:
            # Another replica has made the same copy.
            remove(copy)
        return replace(copy, engine_path=str(shared))

    return await asyncio.to_thread(copy_once)


def remove(copy: Adapter) -> None:
    shutil.rmtree(copy.engine_path, ignore_errors=True)


def _copy(adapter: Adapter, files: ModelFiles, run_folder: Path) -> Adapter:
    target = None
    try:
        before = stamps(files)
        digest = weights_digest(files)
        # kvgate's plugin in the engine reads the digest from this name, to key the adapter's KV.
        target = Path(tempfile.mkdtemp(prefix=f"adapter-{digest}.", dir=run_folder))
        for name, stamp in before.items():
            if name.startswith("adapter_"):
                shutil.copyfile(stamp.path, target / name)
        if stamps(files) == before:
            return replace(adapter, engine_path=str(target), digest=digest)
        error: SetupError = WeightsChanged(
            f"{adapter.path} changed while it was being read.", "Wait until it is written."
        )
    except OSError as failure:
        cause = f"Can't copy {adapter.path} to {run_folder}: {failure.strerror}."
        error = SetupError(cause, "Check the adapter's files, and that TMPDIR has room.")
    if target:
        shutil.rmtree(target, ignore_errors=True)
    raise error
