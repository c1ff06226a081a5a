"""Finds a downloaded model in the Hugging Face cache.

`kvgate serve` looks here while it starts, so this module does not use huggingface_hub, which is
slow to import and reads only the gateway's environment, not a model's. The tests compare these
functions with the library.
"""

from collections.abc import Mapping
from pathlib import Path
from string import Template

from engines.paths import expand


def hub_cache(environment: Mapping[str, str]) -> Path:
    """Return the folder into which a vLLM with these variables downloads models."""
    user_cache = environment.get("XDG_CACHE_HOME", "~/.cache")
    hub_home = environment.get("HF_HOME", Path(user_cache, "huggingface"))
    folder = environment.get("HUGGINGFACE_HUB_CACHE", str(Path(hub_home, "hub")))
    folder = environment.get("HF_HUB_CACHE", folder)
    if folder.startswith("~/") and "HOME" in environment:
        folder = environment["HOME"] + folder.removeprefix("~")
    return expand(Template(folder).safe_substitute(environment))


def find_snapshot(cache: Path, model: str, revision: str | None) -> Path | None:
    """Return the folder of a model's revision, which is named after its commit, or None."""
    repository = cache / ("models--" + model.replace("/", "--"))
    reference = repository / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    if commit and (repository / "snapshots" / commit).is_dir():
        return repository / "snapshots" / commit
    return None
