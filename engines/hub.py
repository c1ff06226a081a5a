"""A model's config and the size of its weights, from this host or else from Hugging Face."""

import json
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.parse import quote, urlsplit

from engines.errors import SetupError
from engines.model import ModelFiles, hub_home, read_config

CALL_SECONDS = 8
MAX_FILE_BYTES = 64 << 20
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Description:
    config: dict[str, Any]
    weight_bytes: int  # 0 if there is no telling
    is_here: bool  # whether the weights are on this host


def describe(
    model: str, environment: Mapping[str, str], revision: str | None = None
) -> Description:
    files = ModelFiles.find(model, environment, revision)
    indexed = _indexed_size(files) if files else 0
    if files and files.config and (files.weight_bytes or indexed or not files.commit):
        here = files.weight_bytes
        return Description(files.config, max(here, indexed), here >= max(1, indexed))
    if (files and not files.commit) or model.startswith(("/", ".", "~")):
        raise SetupError(f"{model} is not a folder with a model's config.json.", "Check the path.")
    return _Hub(model, revision or "main", environment).describe()


def _indexed_size(files: ModelFiles) -> int:
    with suppress(OSError):
        return _total_size((files.folder / f"{_WEIGHTS[0]}.index.json").read_bytes())
    return 0


def _total_size(index: bytes) -> int:
    with suppress(ValueError, LookupError, TypeError):
        return int(json.loads(index)["metadata"]["total_size"])
    return 0


class _Hub:
    def __init__(self, model: str, revision: str, environment: Mapping[str, str]) -> None:
        if environment.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
            raise SetupError(f"{model} is not on this host.", "Unset HF_HUB_OFFLINE.")
        endpoint = (environment.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._model = model
        self._base = f"{endpoint}/{quote(model)}/resolve/{quote(revision, safe='')}"
        self._token = environment.get("HF_TOKEN")
        with suppress(OSError):
            self._token = self._token or (hub_home(environment) / "token").read_text().strip()

    def describe(self) -> Description:
        if not (config := read_config(self._fetch("GET", "config.json")[0])):
            raise SetupError(
                f"Hugging Face has no config.json for {self._model}.", "Check the name."
            )
        for name in _WEIGHTS:
            index = self._fetch("GET", f"{name}.index.json")[0]
            if size := _total_size(index) or self._fetch("HEAD", name)[1]:
                return Description(config, size, is_here=False)
        return Description(config, 0, is_here=False)

    def _fetch(self, method: str, name: str) -> tuple[bytes, int]:
        """Its content and its size; both empty if there is no such file."""
        headers = {"authorization": f"Bearer {self._token}"} if self._token else {}
        try:
            request = urllib.request.Request(f"{self._base}/{name}", None, headers, method=method)
            with urllib.request.build_opener(_Redirects).open(
                request, timeout=CALL_SECONDS
            ) as reply:
                return reply.read(MAX_FILE_BYTES), int(reply.headers.get("content-length") or 0)
        except urllib.error.HTTPError as error:
            if error.code == 404 or (error.code == 403 and name != "config.json"):
                return b"", 0
            raise SetupError(
                f"Hugging Face answers {error.code} for {self._model}: it is gated, or unknown.",
                "Check the name; for a gated model, accept its licence and set HF_TOKEN.",
            ) from None
        except (OSError, ValueError, HTTPException) as error:
            cause = f"{self._model} is not on this host, and Hugging Face can't be reached"
            raise SetupError(
                f"{cause} ({getattr(error, 'reason', type(error).__name__)}).",
                "Name a folder that holds its config.json.",
            ) from None


class _Redirects(urllib.request.HTTPRedirectHandler):
    """A HEAD stays a HEAD, and the token stays with its host."""

    def redirect_request(
        self, req: urllib.request.Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> urllib.request.Request:
        same = urlsplit(newurl)[:2] == urlsplit(req.full_url)[:2]
        return urllib.request.Request(newurl, None, req.headers if same else {}, method=req.method)
