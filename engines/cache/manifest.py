"""Keeps an engine from loading chunks that were written with another KV layout.

LMCache names a chunk by the model's name and the tokens, and little more. An engine with another
dtype, block size or revision takes it for a hit and answers garbage. So the first engine to use a
store leaves a manifest there, and later engines must match that manifest.
"""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import xxhash

from engines.cache import layout_flags
from engines.cache.s3 import OWN_PREFIX
from engines.errors import SetupError
from engines.models.files import ModelFiles
from engines.models.hf_config import resolve_dtype
from engines.versions import Mode, Versions
from engines.vllm import flags as vllm_flags
from engines.vllm.command import model_files

FORMAT = 1

Layout = dict[str, str]

# These environment variables change the bytes of a KV chunk.
_VARIABLES = ("VLLM_ATTENTION_BACKEND", "VLLM_KV_CACHE_LAYOUT")
_LOGGED_LAYOUT = re.compile(r"Using (\w+) KV cache layout")


class Store(Protocol):
    """A bucket or a folder that holds chunks and their manifest."""

    location: str

    async def probe(self) -> None: ...
    async def read(self, key: str) -> bytes | None: ...
    async def create(self, key: str, content: bytes) -> None: ...
    async def holds(self, prefix: str) -> bool: ...


@dataclass(frozen=True)
class CacheIdentity:
    """Everything about a model's launch that decides the names and the bytes of its chunks.

    `files`, `planned` and `actual` read the model's folder, so call them in a thread.
    """

    model: str
    flags: Sequence[vllm_flags.Flag]
    environment: Mapping[str, str]
    versions: Versions
    device: str
    mode: Mode
    chunk_tokens: int
    serde: str

    def __post_init__(self) -> None:
        self.chunk_prefix  # noqa: B018 - Cache it now, so that no later use reads the disk.

    def files(self) -> ModelFiles | None:
        return model_files(self.model, self.flags, self.environment)

    @cached_property
    def chunk_prefix(self) -> str:
        """The text with which LMCache begins the name of each of this model's chunks."""
        name = self.model
        files = self.files() if _is_offline(self.environment) else None
        if files and files.commit:
            name = str(files.folder)  # Offline, vLLM names a model by its path.
        return self._prefix_for(name)

    @property
    def key(self) -> str:
        return self._key_for(self.chunk_prefix)

    @property
    def key_without_files(self) -> str:
        """The manifest's key if the kvgate that wrote it could not find the model's files."""
        return self._key_for(self._prefix_for(self.model))

    @property
    def weights_without_files(self) -> str:
        """The manifest's placeholder for the weights if the model's files were not found."""
        return self._flag("--revision") or "unknown"

    @property
    def folder_name(self) -> str:
        name = self.folder_name_without_other_flags
        if other_flags := layout_flags.unlisted(self.flags, {}):
            return _readable_digest(self.model, name + other_flags)
        return name

    @property
    def folder_name_without_other_flags(self) -> str:
        declared = self._declared() | {
            flag: self._flag(flag) for flag in layout_flags.RESOLVED_LATER
        }
        return _readable_digest(self.model, json.dumps([self.mode, declared], sort_keys=True))

    def planned(self) -> Layout:
        """Return the KV layout entries that follow from the launch's settings and config.json."""
        files = self.files()
        config = files.config if files else {}
        layout = self._declared()
        if dtype := resolve_dtype(self._flag("--dtype"), config):
            layout["dtype"] = dtype
        if config:
            layout["other_flags"] = layout_flags.unlisted(self.flags, config)
        return layout

    def actual(self, block_tokens: int | None, log: Sequence[str]) -> Layout:
        """Return the whole layout, once an engine has its weights and has allocated its cache."""
        files = self.files()
        revision = files.revision() if files else self.weights_without_files
        logged = next((match[1] for match in map(_LOGGED_LAYOUT.search, log) if match), "")
        return {
            "dtype": "auto",
            "other_flags": layout_flags.unlisted(self.flags, {}),
            **self.planned(),
            "weights": "dummy" if self._flag("--load-format") == "dummy" else revision,
            "block_size": str(block_tokens or ""),
            "kv_layout": logged,
        }

    def _prefix_for(self, name: str) -> str:
        if self.mode is Mode.IN_PROCESS:
            name = name.replace("/", "_")
        return name + "@"

    def _key_for(self, chunk_prefix: str) -> str:
        return f"{OWN_PREFIX}/manifests/{self.mode}-{_readable_digest(chunk_prefix)}.json"

    def _declared(self) -> Layout:
        layout = {
            "vllm": self.versions.vllm or "unknown",
            "lmcache": self.versions.lmcache or "unknown",
            "device": self.device,
            "chunk_size": str(self.chunk_tokens),
            "serde": self.serde,
        }
        for name, default in layout_flags.LISTED.items():
            # A flag's dotted forms match too, such as --hf-overrides.rope_theta.
            given = [f for f in self.flags if f.name.partition(".")[0] == name]
            words = [" ".join([f.name.partition(".")[2], *f.values]).strip() or "on" for f in given]
            layout[name[2:].replace("-", "_")] = " ".join(dict.fromkeys(words)) or default
        return layout | {name: self.environment.get(name, "") for name in _VARIABLES}

    def _flag(self, name: str) -> str | None:
        return vllm_flags.value_of(self.flags, name)


def _is_offline(environment: Mapping[str, str]) -> bool:
    """Return whether Hugging Face's offline mode is on, by huggingface_hub's own rule."""
    value = environment.get("HF_HUB_OFFLINE") or environment.get("TRANSFORMERS_OFFLINE") or ""
    return value.lower() in ("1", "true", "yes", "on")


def _readable_digest(name: str, detail: str = "") -> str:
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip("-.")[-60:]
    return f"{readable}-{xxhash.xxh3_64_hexdigest(ascii((name, detail)).encode())}"


async def compare(store: Store, identity: CacheIdentity, layout: Layout) -> bool:
    """Return whether the store has a manifest; raise if it contradicts `layout`.

    kvgate 0.1.0 sometimes failed to find a model's files in the Hugging Face cache. A manifest that
    it wrote in that case has placeholders for the weights and the dtype. If Hugging Face's offline
    mode was on, that manifest is also stored under a different key. So is every manifest that it
    wrote with TRANSFORMERS_OFFLINE in place of HF_HUB_OFFLINE.
    """
    stored = await _read_layout(store, identity.key)
    if stored is not None:
        where = f"{store.location} (manifest {identity.key})"
        require_same(where, identity, _without_unknowns(stored, identity, layout), layout)
        return True
    if identity.key_without_files == identity.key:
        return False
    stored = await _read_layout(store, identity.key_without_files)
    if stored is None:
        return False
    had_files = stored.get("weights") != identity.weights_without_files
    if had_files and identity.environment.get("HF_HUB_OFFLINE"):
        return False  # An engine that was online wrote it, for chunks with other names.
    return not _differences(_without_unknowns(stored, identity, layout), layout)


async def _read_layout(store: Store, key: str) -> Layout | None:
    content = await store.read(key)
    if content is None:
        return None
    with suppress(ValueError, LookupError, TypeError):
        manifest = json.loads(content)
        if manifest["format"] == FORMAT:
            return dict(manifest.get("layout", {}))
    raise SetupError(
        f"The manifest in {store.location} ({key}) is damaged, or from a newer kvgate.",
        "Upgrade kvgate, or use another bucket or folder.",
    )


def _without_unknowns(stored: Layout, identity: CacheIdentity, layout: Layout) -> Layout:
    """Drop the placeholders that kvgate puts in a manifest if it can't find the model's files."""
    has_real_weights = layout.get("weights") != "dummy"
    if not (has_real_weights and stored.get("weights") == identity.weights_without_files):
        return stored
    unknown = {"weights", "dtype"} if stored.get("dtype") == "auto" else {"weights"}
    return {name: value for name, value in stored.items() if name not in unknown}


def _differences(stored: Layout, layout: Layout) -> list[str]:
    return [
        f"{name} is {stored[name] or 'unset'} there and {value or 'unset'} here"
        for name, value in layout.items()
        if stored.get(name, value) != value
    ]


def require_same(where: str, identity: CacheIdentity, stored: Layout, layout: Layout) -> None:
    if differences := _differences(stored, layout):
        raise SetupError(
            f"{where} holds {identity.model}'s KV cache from an engine whose chunks this one would "
            f"misread: {'; '.join(differences)}.",
            "Match that, use another bucket or folder, or delete that model's chunks and then its "
            "manifest.",
        )


async def has_in_process_chunks(store: Store, identity: CacheIdentity) -> bool:
    """Return whether the store has a manifest for this model from in-process LMCache.

    An engine that itself uses in-process LMCache always gets False.
    """
    if identity.mode is Mode.IN_PROCESS:
        return False
    other = await asyncio.to_thread(replace, identity, mode=Mode.IN_PROCESS)
    return await store.read(other.key) is not None


async def claim(store: Store, identity: CacheIdentity, layout: Layout) -> None:
    """Write a manifest if the store has none. Raise if the stored one contradicts `layout`."""
    manifest = {"format": FORMAT, "model": identity.model, "layout": layout}
    await store.create(identity.key, json.dumps(manifest, indent=2).encode())
    # Another engine may have written a different manifest first.
    await compare(store, identity, layout)
