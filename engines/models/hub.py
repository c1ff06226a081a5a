"""Finds a model's config and the size of its weights, on this host or else on Hugging Face."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from engines.errors import SetupError
from engines.models.files import ModelFiles
from engines.process.spawn import output_of

QUERY_SECONDS = 90


@dataclass(frozen=True)
class Description:
    """A model's config.json and the size of its weights, from which its memory is estimated."""

    config: dict[str, Any]
    # This is the size of the weight files, or 0 if it is unknown.
    weight_bytes: int
    is_downloaded: bool = False
    # Whether the model is a local folder, and not a name on Hugging Face.
    is_folder: bool = False


def describe(
    model: str, environment: Mapping[str, str], revision: str | None = None
) -> Description:
    """Describe the model that a vLLM with these variables would load. No weights are fetched."""
    files = ModelFiles.find(model, environment, revision)
    config, is_folder = files.config if files else {}, bool(files and not files.commit)
    try:
        if files and config and ((weight_bytes := files.weight_bytes) or is_folder):
            return Description(config, weight_bytes, weight_bytes > 0, is_folder)
        if files and is_folder and (files.folder / "config.json").is_file():
            hint = "Correct the file, or download it again."
            raise SetupError(f"The config.json of {model} is not a valid JSON object.", hint)
    except OSError as error:
        raise SetupError(f"Can't read {model}: {error.strerror}.", "Check its files.") from None
    if is_folder or model.startswith(("/", ".", "~")):
        raise SetupError(f"{model} is not a folder with a model's config.json.", "Check the path.")
    match _query(model, revision, environment):
        case {"config": found, "weight_bytes": size_bytes}:
            return Description(found, size_bytes)
        case {"refused": cause, "hint": hint}:
            raise SetupError(cause, hint)
        case _ if config:
            # Hugging Face can't be asked, but an unfinished download has left the config here.
            return Description(config, weight_bytes=0)
        case {"unreachable": why}:
            cause = f"{model} is not on this host, and Hugging Face can't be reached ({why})."
            raise SetupError(cause, "Name a folder that holds its config.json.")
    cause = f"{model} is not on this host, and offline mode is on."
    raise SetupError(cause, "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE.")


async def read_config(model: str, environment: Mapping[str, str], revision: str | None) -> Any:
    """Return the config that Hugging Face has for a model, or an empty one if it gives none."""
    with suppress(TimeoutError, OSError, ValueError):
        async with asyncio.timeout(QUERY_SECONDS):
            said = await output_of(*_child("query", model, revision, environment))
            return json.loads(said).get("config", {})
    return {}


async def download_weights(
    model: str, environment: Mapping[str, str], revision: str | None
) -> None:
    """Download a model's safetensors files into the Hugging Face cache, where vLLM looks."""
    await output_of(*_child("download", model, revision, environment))


def _child(
    task: str, model: str, revision: str | None, environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the variables that run `hub_query` with the model's environment.

    huggingface_hub reads its variables once, at import, and each model's `engine_env` may set
    them differently. A child process sees exactly what the model's vLLM will see.
    """
    # The PYTHON* variables are meant for vLLM's interpreter, but the query runs under kvgate's.
    variables = {
        name: value for name, value in environment.items() if not name.startswith("PYTHON")
    }
    variables |= {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    module = "engines.models.hub_query"
    return [sys.executable, "-P", "-m", module, task, model, revision or "main"], variables


def _query(model: str, revision: str | None, environment: Mapping[str, str]) -> Any:
    command, variables = _child("query", model, revision, environment)
    try:
        child = subprocess.run(
            command, env=variables, input="", capture_output=True, text=True, timeout=QUERY_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {"unreachable": f"no answer in {QUERY_SECONDS} s"}
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        cause = f"huggingface_hub failed with status {child.returncode}: {last_line}"
        raise SetupError(cause, "Check the HF_* variables, or reinstall huggingface_hub.")
    # The config may hold Infinity, which msgspec would refuse.
    return json.loads(child.stdout)
