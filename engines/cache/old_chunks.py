"""Detects a model's chunks that only the older pinned versions of vLLM and LMCache can read."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from engines.cache.disk import manifests_under
from engines.cache.manifest import CacheIdentity
from engines.cache.options import CacheOptions
from engines.cache.s3 import S3Store
from engines.versions import GPU_SET, OLD_GPU_SET, Mode, Versions
from engines.vllm.flags import Flag


def store_of_old_set(
    model: str, flags: Sequence[Flag], environment: Mapping[str, str], options: CacheOptions
) -> str | None:
    """Return the folder or bucket, if any, where only the older pinned vLLM has stored this model.

    This blocks.
    """
    if options.folder and _only_old_set_wrote(model, manifests_under(options.folder)):
        return str(options.folder)
    if not options.s3:
        return None
    keys = set()
    for mode in (Mode.IN_PROCESS, Mode.MULTIPROCESS):
        identity = CacheIdentity(
            model, flags, environment, Versions(None, None), "gpu", mode, 0, ""
        )
        keys |= {identity.key, identity.key_without_files}
    manifests = asyncio.run(_read_all(S3Store(options.s3), keys))
    return options.s3.url if _only_old_set_wrote(model, manifests) else None


async def _read_all(store: S3Store, keys: set[str]) -> list[bytes]:
    contents = [await store.read(key) for key in keys]
    return [content for content in contents if content]


def _only_old_set_wrote(model: str, manifests: Sequence[bytes]) -> bool:
    writers = set()
    for content in manifests:
        # A damaged manifest is reported later, by the engine that would use it.
        with suppress(ValueError, LookupError, TypeError):
            manifest = json.loads(content)
            if manifest["model"] == model:
                writers.add(manifest["layout"]["vllm"])
    return OLD_GPU_SET.vllm in writers and GPU_SET.vllm not in writers
