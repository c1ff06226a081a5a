"""A model's config and the size of its weights, from this host or else from Hugging Face."""

import json
import urllib.error
import urllib.request
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.parse import quote, urlsplit

from engines.errors import SetupError
from engines.models.files import ModelFiles, hub_home, read_config

CALL_SECONDS = 8
CALLS_AT_ONCE = 16
MAX_SHARDS = 1024
MAX_FILE_BYTES = 64 << 20
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Description:
    config: dict[str, Any]
    weight_bytes: int  # 0 if there is no telling
    is_here: bool = False  # whether all the weights are on this host
    is_folder: bool = False  # into which nothing will be downloaded


class _Offline(SetupError):
    pass


def describe(
    model: str, environment: Mapping[str, str], revision: str | None = None
) -> Description:
    files = ModelFiles.find(model, environment, revision)
    config = files.config if files else {}
    if files and config and ((size := files.weight_bytes) or not files.commit):
        return Description(config, size, is_here=bool(size), is_folder=not files.commit)
    if (files and not files.commit) or model.startswith(("/", ".", "~")):
        raise SetupError(f"{model} is not a folder with a model's config.json.", "Check the path.")
    try:
        return _Hub(model, revision or "main", environment).describe()
    except _Offline:
        if config:  # of a download that is not complete
            return Description(config, 0)
        raise


class _Hub:
    def __init__(self, model: str, revision: str, environment: Mapping[str, str]) -> None:
        if environment.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
            raise _Offline(f"{model} is not on this host.", "Unset HF_HUB_OFFLINE.")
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
        return Description(config, next(filter(None, map(self._weight_bytes, _WEIGHTS)), 0))

    def _weight_bytes(self, name: str) -> int:
        """The files' own sizes, since an index's total can be of the weights before quantizing."""
        shards = [name]
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            index = json.loads(self._fetch("GET", f"{name}.index.json")[0])
            shards = list(set(map(quote, index["weight_map"].values())))
        if len(shards) > MAX_SHARDS:
            return 0
        with ThreadPoolExecutor(CALLS_AT_ONCE) as pool:
            sizes = [size for _, size in pool.map(partial(self._fetch, "HEAD"), shards)]
        return sum(sizes) if all(sizes) else 0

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
            raise _Offline(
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
