"""Asks Hugging Face for a model's config and the size of its weights, and prints them as JSON.

`engines.models.hub` runs this module as a child process: `python -m ... MODEL REVISION`.
Nothing is written to the Hugging Face cache.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from engines.errors import causes_of
from engines.models.files import read_config

REQUEST_SECONDS = 8
CONCURRENT_REQUESTS = 16
MAX_SHARDS = 1024
MAX_FILE_BYTES = 64 << 20
# The formats of weight files, in the order that vLLM prefers them.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class _Repository:
    model: str
    revision: str

    def read(self, name: str) -> bytes:
        """Return a file's content, or no bytes if the file is missing or too large."""
        request = get_session().stream(
            "GET", self._url(name), headers=build_hf_headers(), timeout=REQUEST_SECONDS
        )
        content = bytearray()
        with request as response:
            if _means_missing(response.status_code, name):
                return b""
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_FILE_BYTES:
                    return b""
        return bytes(content)

    def weight_bytes(self) -> int:
        """Return the size of the first complete set of weight files, or 0 if there is none.

        Each file is measured, because an index's total may date from before quantization.
        """
        for name in _WEIGHT_FILES:
            shards = self._shards(name)
            if len(shards) > MAX_SHARDS:
                continue
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                sizes = list(pool.map(self._file_bytes, shards))
            if sizes and all(sizes):
                return sum(sizes)
        return 0

    def _shards(self, name: str) -> set[str]:
        index = self.read(f"{name}.index.json")
        try:
            return set(map(str, json.loads(index)["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError):
            return {name}

    def _file_bytes(self, name: str) -> int:
        try:
            return get_hf_file_metadata(self._url(name), timeout=REQUEST_SECONDS).size or 0
        except HfHubHTTPError as error:
            if _means_missing(error.response.status_code, name):
                return 0
            raise

    def _url(self, name: str) -> str:
        return hf_hub_url(self.model, name, revision=self.revision)


def _means_missing(status: int, name: str) -> bool:
    """Some mirrors answer 403 for a missing file. For config.json, 403 means a gated model."""
    return status == 404 or (status == 403 and name != "config.json")


def query(model: str, revision: str) -> dict[str, Any]:
    """Return the model's `config` and `weight_bytes`, or a `failure` and its `detail`."""
    repository = _Repository(model, revision)
    try:
        config = read_config(repository.read)
        if not config:
            return {"failure": "no_config"}
        return {"config": config, "weight_bytes": repository.weight_bytes()}
    except HFValidationError:
        return {"failure": "bad_name"}
    except OfflineModeIsEnabled:
        return {"failure": "offline"}
    except HfHubHTTPError as error:
        return {"failure": "refused", "detail": error.response.status_code}
    except Exception as error:  # noqa: BLE001 - the library's versions use different HTTP clients
        return {"failure": "unreachable", "detail": _reason(error)}


def _reason(error: BaseException) -> str:
    """Name a network error. Only the system's own text is used: other text may quote the token."""
    for cause in causes_of(error):
        if isinstance(cause, OSError) and cause.strerror:
            return str(cause)
    return type(error).__name__


if __name__ == "__main__":
    print(json.dumps(query(*sys.argv[1:])))
