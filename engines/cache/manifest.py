"""Keeps an engine from loading chunks that were written with other weights or another KV layout.

An engine names a chunk by its tokens, and little more. With another dtype, block size or weights it
would take that chunk for a hit, and answer garbage. So on disk and in S3, each layout gets a folder
of its own, named by the layout's digest.

That folder has a manifest: a JSON file that describes the layout and holds a generation id, with
which the name of every valid chunk begins. Writing a new id "retires" all the existing chunks at
once, for every gateway.
"""

import functools
import json
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import xxhash

from engines.cache import layout_flags
from engines.cache.store import MANIFEST, SharedStore
from engines.errors import SetupError
from engines.models.cache_keys import UnknownLayout, cache_dtype_of_checkpoint
from engines.models.files import ModelFiles
from engines.models.hf_config import CONFIG_ERRORS, resolve_dtype
from engines.versions import Mode, Versions
from engines.vllm import flags as vllm_flags
from engines.vllm.command import model_files
from engines.vllm.config_file import with_config_file

log = logging.getLogger(__name__)

FORMAT = 2
UNSEEN_WEIGHTS = (
    "kvgate can't read the weights of %s, so only this gateway uses the chunks that it stores. If "
    "that name never gets new weights, add --cache-force."
)
FIRST_GENERATION = "0"

Layout = dict[str, str]

# These environment variables change the bytes of a KV chunk.
_VARIABLES = ("VLLM_ATTENTION_BACKEND", "VLLM_KV_CACHE_LAYOUT", "VLLM_SSM_CONV_STATE_LAYOUT")
_LOGGED_LAYOUT = re.compile(r"Using (\w+) KV cache layout")
# Matches the model names whose weights are not a folder or a Hugging Face snapshot: a URL, or one
# GGUF file written as REPO:QUANT or REPO/FILE.
_FETCHED_OTHERWISE = re.compile(r":|\.gguf$")
_COMMIT = re.compile("[0-9a-f]{40}")


@functools.cache
def _this_run() -> str:
    """Return a random id that stands in for the digest of weights that kvgate can't read.

    No other gateway process has this id, so none can load these chunks with different weights.
    """
    return f"unknown-{secrets.token_hex(8)}"


@dataclass(frozen=True)
class CacheIdentity:
    """Everything about a model's launch that decides the bytes of its chunks.

    Its methods read the model's folder, so call them in a thread.
    """

    model: str
    flags: Sequence[vllm_flags.Flag]
    environment: Mapping[str, str]
    versions: Versions
    device: str
    mode: Mode
    chunk_tokens: int

    def files(self) -> ModelFiles | None:
        return model_files(self.model, with_config_file(self.flags), self.environment)

    @property
    def has_unseen_weights(self) -> bool:
        """Whether vLLM gets its weights from a place where kvgate can't read them."""
        uses_modelscope = self.environment.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
        is_elsewhere = uses_modelscope or bool(_FETCHED_OTHERWISE.search(self.model))
        names_tensors = any("tensorizer_" in " ".join(flag.words) for flag in self.flags)
        return names_tensors or (is_elsewhere and self.files() is None)

    def has_quantized_kv(self) -> bool:
        """Return whether the flags or the checkpoint ask for KV of fewer than 16 bits."""
        asked = vllm_flags.value_of(with_config_file(self.flags), "--kv-cache-dtype") or "auto"
        if asked == "auto" and (files := self.files()):
            try:
                asked = cache_dtype_of_checkpoint(files.config)
            except (UnknownLayout, *CONFIG_ERRORS):
                return True  # The checkpoint quantizes its KV in a way that kvgate does not know.
        return asked not in ("auto", "float16", "bfloat16")

    def layout(
        self,
        weights: str | None,
        block_tokens: int | None,
        output: Sequence[str],
        *,
        force: bool,
    ) -> Layout:
        """Return a running engine's KV layout. `weights` is their digest, and `output` its log.

        With `force`, weights that kvgate can't read are trusted never to change under their name.
        """
        files = self.files()
        config = files.config if files else {}
        if self._flag("--load-format") == "dummy":
            weights = "dummy"
        elif self.has_unseen_weights and not force:
            weights = _this_run()
        elif files is None:
            # The engine has loaded weights that kvgate can't find, perhaps in a wrapper's
            # container. Only a --revision that is a commit hash still identifies them.
            weights = self._flag("--revision")
            if not (force or _COMMIT.fullmatch(weights or "")):
                log.warning(UNSEEN_WEIGHTS, self.model)
                weights = _this_run()
        layout = self._declared()
        # --hf-config-path replaces the model's config.json with one that may be edited between
        # starts, so the layout records its content and not only its path.
        path = vllm_flags.value_of(with_config_file(self.flags), "--hf-config-path")
        if path and (other := ModelFiles.find(path, self.environment)):
            layout["hf_config"] = xxhash.xxh3_128_hexdigest(other.read("config.json"))
        return layout | {
            "mode": self.mode.value,
            "dtype": resolve_dtype(self._flag("--dtype"), config) or "auto",
            "other_flags": layout_flags.unlisted(self.flags, config),
            "weights": weights or "unknown",
            "block_size": str(block_tokens or ""),
            "kv_layout": next(
                (match[1] for match in map(_LOGGED_LAYOUT.search, output) if match), ""
            ),
        }

    def _declared(self) -> Layout:
        layout = {
            "vllm": self.versions.vllm or "unknown",
            "lmcache": self.versions.lmcache or "unknown",
            "device": self.device,
            "chunk_size": str(self.chunk_tokens),
        }
        for name, default in layout_flags.LISTED.items():
            # A flag's dotted forms match too, such as --hf-overrides.rope_theta.
            given = [f for f in self.flags if f.name.partition(".")[0] == name]
            words = [" ".join([f.name.partition(".")[2], *f.values]).strip() or "on" for f in given]
            layout[name[2:].replace("-", "_")] = " ".join(dict.fromkeys(words)) or default
        return layout | {name: self.environment.get(name, "") for name in _VARIABLES}

    def _flag(self, name: str) -> str | None:
        return vllm_flags.value_of(self.flags, name)


@dataclass(frozen=True)
class Manifest:
    model: str
    layout: Layout
    generation: str = FIRST_GENERATION

    @classmethod
    def parse(cls, content: bytes) -> "Manifest | None":
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            fields = json.loads(content)
            # The generation id becomes part of file names, so anything but hex digits is refused.
            if fields["format"] == FORMAT and re.fullmatch("[0-9a-f]{1,16}", fields["generation"]):
                return cls(str(fields["model"]), dict(fields["layout"]), fields["generation"])
        return None

    def encode(self) -> bytes:
        fields = {"model": self.model, "generation": self.generation, "layout": self.layout}
        return json.dumps({"format": FORMAT, **fields}, indent=2).encode()

    def key_in(self, store: SharedStore) -> str:
        return f"{self._folder_in(store)}/{MANIFEST}"

    def chunks_in(self, store: SharedStore) -> str:
        """Return the text with which the keys of this generation's chunks begin."""
        return f"{self._folder_in(store)}/{self.generation}-"

    def _folder_in(self, store: SharedStore) -> str:
        digest = xxhash.xxh3_128_hexdigest(json.dumps(self.layout, sort_keys=True).encode())
        return f"{prefix_of(self.model, store)}{digest}"


def prefix_of(model: str, store: SharedStore) -> str:
    """Return the text with which a model's keys begin, whatever their layout."""
    return f"{store.root}{readable_digest(model)}-"


def readable_digest(name: str, detail: str = "") -> str:
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip("-.")[-60:]
    return f"{readable}-{xxhash.xxh3_64_hexdigest(ascii((name, detail)).encode())}"


async def claim(store: SharedStore, own: Manifest) -> Manifest:
    """Return the store's manifest for this layout, after writing `own` if it has none.

    If the stored manifest is damaged or describes another layout, the chunks in its folder can't be
    trusted. It is then replaced by one with a new generation id, so that they are never read.
    """
    key = own.key_in(store)
    if (stored := await store.read(key)) is None:
        await store.write(key, own.encode(), replace=False)
        # Another gateway may have written one first.
        stored = await store.read(key)
    if stored is None:
        raise SetupError(f"{store.location} has lost {key}, which was just written.", "Check it.")
    found = Manifest.parse(stored.content)
    if found and (found.model, found.layout) == (own.model, own.layout):
        return found
    return await retire(store, own)


async def retire(store: SharedStore, manifest: Manifest) -> Manifest:
    """Give the manifest a new generation id, so that no gateway reads its present chunks again."""
    fresh = replace(manifest, generation=secrets.token_hex(4))
    await store.write(fresh.key_in(store), fresh.encode(), replace=True)
    return fresh


def differences(there: Layout, here: Layout) -> list[str]:
    return [
        f"{name} is {there.get(name) or 'unset'} there and {value or 'unset'} here"
        for name, value in here.items()
        if there.get(name, "") != value
    ]
