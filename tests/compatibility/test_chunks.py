"""The disk tier's folders as earlier releases left them."""

import shutil
from pathlib import Path

import pytest

from tests.compatibility import scenarios
from tests.compatibility.support import RELEASES, ask


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("stored", sorted(RELEASES.parent.rglob("kvgate-v1-multiprocess")))
def test_the_disk_tier_is_found_loaded_from_and_left_as_it_is(stored, kvgate):
    folder = shutil.copytree(stored, Path("kv/kvgate-v1"))
    gateway = scenarios.serve_with_cache_server(kvgate)

    chunks = len(list(folder.glob("*/*.data")))
    assert chunks
    assert ask(gateway, scenarios.CACHED_PROMPT).cached_tokens == chunks * 256
    assert gateway.tier_states == {"ok"}
    assert contents(folder).items() >= contents(stored).items()


def test_chunks_of_in_process_lmcache_are_neither_misread_nor_changed(kvgate):
    stored = RELEASES / "0.1.0/kvgate-v1"
    folder = shutil.copytree(stored, Path("kv/kvgate-v1"))
    gateway = scenarios.serve_with_disk_tier(kvgate)

    assert ask(gateway, scenarios.CACHED_PROMPT).cached_tokens == 0
    assert gateway.tier_states == {"ok"}
    assert contents(folder).items() >= contents(stored).items()
