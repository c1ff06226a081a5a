"""Finds a model's config and the size of its weights, on this host or else on Hugging Face."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engines.errors import SetupError
from engines.models.files import ModelFiles

QUERY_SECONDS = 90


@dataclass(frozen=True)
class Description:
    """What sizing needs to know about a model."""

    config: dict[str, Any]
    # The size of the weight files, or 0 if it is unknown.
    weight_bytes: int
    # Whether all of the weights are on this host.
    is_downloaded: bool = False
    # Whether the model is a local folder, into which vLLM downloads nothing.
    is_folder: bool = False


class _HubUnavailable(SetupError):
    """Hugging Face could not be asked. A config.json on this host is used instead, if any."""


def describe(
    model: str, environment: Mapping[str, str], revision: str | None = None
) -> Description:
    """Describe the model that a vLLM with these variables would load. No weights are fetched."""
    files = ModelFiles.find(model, environment, revision)
    config = files.config if files else {}
    is_folder = files is not None and files.commit is None
    if files and config:
        weight_bytes = files.weight_bytes
        if weight_bytes or is_folder:
            return Description(
                config, weight_bytes, is_downloaded=weight_bytes > 0, is_folder=is_folder
            )
    if files and is_folder and (files.folder / "config.json").is_file():
        raise SetupError(
            f"The config.json of {model} is not a valid JSON object.",
            "Correct the file, or download it again.",
        )
    if is_folder or model.startswith(("/", ".", "~")):
        raise SetupError(f"{model} is not a folder with a model's config.json.", "Check the path.")
    try:
        return _describe_remote(model, revision or "main", environment)
    except _HubUnavailable:
        if config:
            return Description(config, weight_bytes=0)
        raise


def _describe_remote(model: str, revision: str, environment: Mapping[str, str]) -> Description:
    match _query(model, revision, environment):
        case {"config": config, "weight_bytes": weight_bytes}:
            return Description(config, weight_bytes)
        case {"failure": "bad_name"}:
            raise SetupError(
                f"{model} is neither a folder nor a Hugging Face model name.", "Check the name."
            )
        case {"failure": "no_config"}:
            raise SetupError(f"Hugging Face has no config.json for {model}.", "Check the name.")
        case {"failure": "refused", "detail": status}:
            raise SetupError(
                f"Hugging Face answered {status} for {model}, which may be gated or unknown.",
                "Check the name. For a gated model, accept its licence and set HF_TOKEN.",
            )
        case {"failure": "offline"}:
            raise _HubUnavailable(
                f"{model} is not on this host, and offline mode is on.",
                "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE.",
            )
        case answer:
            raise _HubUnavailable(
                f"{model} is not on this host, and Hugging Face can't be reached "
                f"({answer['detail']}).",
                "Name a folder that holds its config.json.",
            )


def _query(model: str, revision: str, environment: Mapping[str, str]) -> Any:
    """Run `hub_query` with the model's environment, and return what it prints.

    huggingface_hub reads its variables once, at import, and each model's `engine_env` may set
    them differently. A child process sees exactly what the model's vLLM will see.
    """
    # The PYTHON* variables in the model's environment are meant for vLLM's interpreter, but the
    # query runs under kvgate's.
    child_environment = {
        **{name: value for name, value in environment.items() if not name.startswith("PYTHON")},
        "PYTHONPATH": os.pathsep.join(sys.path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "engines.models.hub_query", model, revision],
            env=child_environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=QUERY_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"failure": "unreachable", "detail": f"no answer in {QUERY_SECONDS} s"}
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise SetupError(
            f"huggingface_hub failed with status {child.returncode}: {last_line}",
            "Check the HF_* variables, or reinstall huggingface_hub.",
        )
    return json.loads(child.stdout)
