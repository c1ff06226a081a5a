"""Asks Hugging Face about a model and prints the answer as JSON, or downloads the model's weights.

`engines.models.hub` runs this module as a child process: `python -m ... TASK MODEL REVISION`.
"""

import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from engines.errors import causes_of
from engines.models.files import read_config

REQUEST_SECONDS = 8
CONCURRENT_REQUESTS = 16
CONCURRENT_DOWNLOADS = 8
MAX_SHARDS = 1024
MAX_FILE_BYTES = 64 << 20
# These are the formats of weight files, in the order in which vLLM prefers them.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def query(model: str, revision: str) -> dict[str, Any]:
    """Return the model's `config` and `weight_bytes`, or why they can't be had."""
    url_of = partial(hf_hub_url, model, revision=revision)
    hint = "Check the name."
    try:
        if config := read_config(partial(_read, url_of)):
            return {"config": config, "weight_bytes": _weight_bytes(url_of)}
        cause = f"Hugging Face has no config.json for {model}."
    except HFValidationError:
        cause = f"{model} is neither a folder nor a Hugging Face model name."
    except OfflineModeIsEnabled:
        return {"offline": True}
    except HfHubHTTPError as error:
        status = error.response.status_code
        cause = f"Hugging Face answered {status} for {model}, which may be gated or unknown."
        hint += " For a gated model, accept its licence and set HF_TOKEN."
    except Exception as error:  # noqa: BLE001 - The library's versions use different HTTP clients.
        # Report only the operating system's message, since the library's may quote HF_TOKEN.
        texts = (str(one) for one in causes_of(error) if isinstance(one, OSError) and one.strerror)
        return {"unreachable": next(texts, type(error).__name__)}
    return {"refused": cause, "hint": hint}


def download(model: str, revision: str) -> None:
    url_of = partial(hf_hub_url, model, revision=revision)
    # params.json marks Mistral's own format. vLLM then loads the "consolidated" files, so
    # downloading the usual ones would be wasted.
    if not _read(url_of, "params.json"):
        with ThreadPoolExecutor(CONCURRENT_DOWNLOADS) as pool:
            fetch = partial(hf_hub_download, model, revision=revision)
            list(pool.map(fetch, sorted(_shards(url_of, _WEIGHT_FILES[0]))))


def _read(url_of: Callable[[str], str], name: str) -> bytes:
    """Return a file's content, or no bytes if the file is missing or too large."""
    content, headers = bytearray(), build_hf_headers()
    with get_session().stream(
        "GET", url_of(name), headers=headers, timeout=REQUEST_SECONDS
    ) as reply:
        if _means_missing(reply.status_code, name):
            return b""
        hf_raise_for_status(reply)
        for chunk in reply.iter_bytes():
            content += chunk
            if len(content) > MAX_FILE_BYTES:
                return b""
    return bytes(content)


def _weight_bytes(url_of: Callable[[str], str]) -> int:
    """Return the size of the first complete set of weight files, or 0 if there is none.

    Each file is measured, because an index's total may date from before quantization.
    """
    for name in _WEIGHT_FILES:
        if shards := _shards(url_of, name):
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                if all(sizes := list(pool.map(partial(_file_bytes, url_of), shards))):
                    return sum(sizes)
    return 0


def _shards(url_of: Callable[[str], str], name: str) -> set[str]:
    index, shards = _read(url_of, f"{name}.index.json"), {name}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        # Python's own JSON parser accepts NaN in the index's metadata, and vLLM uses it too.
        shards = set(map(str, json.loads(index)["weight_map"].values()))
    return shards if len(shards) <= MAX_SHARDS else set()


def _file_bytes(url_of: Callable[[str], str], name: str) -> int:
    try:
        return get_hf_file_metadata(url_of(name), timeout=REQUEST_SECONDS).size or 0
    except HfHubHTTPError as error:
        if _means_missing(error.response.status_code, name):
            return 0
        raise


def _means_missing(status: int, name: str) -> bool:
    """Return whether an HTTP status means that the file does not exist.

    Some mirrors answer 403 for a missing file, but for config.json 403 means a gated model.
    """
    return status == 404 or (status == 403 and name != "config.json")


if __name__ == "__main__":
    task = {"query": query, "download": download}[sys.argv[1]]
    print(json.dumps(task(*sys.argv[2:])))
