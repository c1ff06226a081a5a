"""Finds and measures the files that vLLM would load from this host. Nothing is downloaded."""

import errno
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from engines.paths import expand

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")
# A training run leaves files of its own state, which have the same suffixes as weight files.
_TRAINER_FILES = re.compile("training_args|optimizer|scheduler|rng_state")
_SHARD_COUNT = re.compile(r"-of-(\d+)\.")
# A clone made without Git LFS has a pointer file, at most this large, in place of each shard.
_LFS_POINTER_BYTES = 1024


@dataclass(frozen=True)
class ModelFiles:
    """A model on this host: a plain folder, or a snapshot in the Hugging Face cache."""

    folder: Path
    # A Hugging Face snapshot has a commit, and a plain folder has None.
    commit: str | None

    @classmethod
    def find(
        cls,
        model: str,
        environment: Mapping[str, str],
        revision: str | None = None,
        download_dir: str | None = None,
    ) -> "ModelFiles | None":
        with _skipping_refused_paths():
            if Path(model).exists():
                return cls(Path(model), None)
        for cache in filter(None, (str(hub_cache(environment)), download_dir)):
            repository = Path(cache, "models--" + model.replace("/", "--"))
            reference = repository / "refs" / (revision or "main")
            with _skipping_refused_paths():
                commit = reference.read_text("latin-1").strip() if reference.is_file() else revision
                if commit and (snapshot := repository / "snapshots" / commit).is_dir():
                    return cls(snapshot, snapshot.name)
        return None

    @property
    def config(self) -> dict[str, Any]:
        return read_config(self.read)

    def read(self, name: str) -> bytes:
        """Return a file's content, or no bytes if it can't be read."""
        try:
            return (self.folder / name).read_bytes()
        except OSError:
            return b""

    @property
    def weights(self) -> list[Path]:
        files = [self.folder] if self.folder.is_file() else sorted(self.folder.iterdir())
        weights = [file for file in files if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]
        # Mistral's repositories hold a second copy of the weights, in files named "consolidated".
        return [file for file in weights if not file.name.startswith("consolidated")] or weights

    @property
    def loaded_weights(self) -> list[Path]:
        """Return the files that vLLM loads, or none if they are incomplete.

        A folder may hold several formats. vLLM loads one, so only the first complete one counts.
        """
        files = [file for file in self.weights if not _TRAINER_FILES.match(file.name)]
        for suffix in _WEIGHT_SUFFIXES:
            found = [file for file in files if file.suffix == suffix]
            counts = _SHARD_COUNT.findall(" ".join(file.name for file in found))
            is_whole = len(found) >= max(map(int, counts), default=1)
            if is_whole and any(file.stat().st_size > _LFS_POINTER_BYTES for file in found):
                return found
        return []

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.loaded_weights)


@contextmanager
def _skipping_refused_paths() -> Iterator[None]:
    """Treat a forbidden or overlong path as missing. Other I/O errors are raised."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.ENAMETOOLONG):
            raise


def hub_cache(environment: Mapping[str, str]) -> Path:
    """Return the folder into which a vLLM with these variables downloads models.

    huggingface_hub is slow to import, and would read the gateway's variables and not the model's.
    """
    user_cache = environment.get("XDG_CACHE_HOME", "~/.cache")
    hub_home = environment.get("HF_HOME", Path(user_cache, "huggingface"))
    folder = environment.get("HUGGINGFACE_HUB_CACHE", str(Path(hub_home, "hub")))
    folder = environment.get("HF_HUB_CACHE", folder)
    if folder.startswith("~/") and "HOME" in environment:
        folder = environment["HOME"] + folder.removeprefix("~")
    return expand(Template(folder).safe_substitute(environment))


def read_config(read: Callable[[str], bytes]) -> dict[str, Any]:
    """Parse config.json, moving a multimodal model's `text_config` to the top level.

    `read` returns a file's content, or no bytes if it is missing. A config.json that is not a JSON
    object gives an empty config.
    """
    content = read("config.json")
    try:
        # Some configs hold Infinity, which only Python's own JSON parser reads.
        outer = json.loads(content)
        config = {**outer, **(outer.get("text_config") or {})}
        config |= {key: value for key, value in outer.items() if config[key] is None}
        # Older ModelOpt checkpoints describe their quantization in a file of its own.
        if not config.get("quantization_config") and (own := read("hf_quant_config.json")):
            config["quantization_config"] = json.loads(own)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}
    return config
