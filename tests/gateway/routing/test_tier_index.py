from types import SimpleNamespace

import pytest

from engines.cache.tier import Prices
from gateway.routing.fingerprint import fingerprint
from gateway.routing.tier_index import TierIndex

PROMPT = fingerprint("m", {"prompt": list(range(1024))})


class Worker:
    incarnation = 0


def test_each_entry_lives_as_long_as_its_tier_and_is_priced_as_measured():
    writer, other = Worker(), Worker()
    config = SimpleNamespace(ram_bytes=1 << 40)
    tier = SimpleNamespace(
        connector=SimpleNamespace(ram_is_shared=False, ram_generation=0),
        config=config,
        identity=SimpleNamespace(chunk_tokens=256),
        workers=[writer, other],
        prices=Prices(ram=0.25, shared=3),
        bytes_per_token=1,
        shared="s3",
        s3=True,
        problem=None,
    )
    index = TierIndex(tier)
    index.add(writer, PROMPT)
    assert index.saved_tokens(writer, PROMPT, gpu_tokens=1024) == 0
    assert index.saved_tokens(writer, PROMPT, gpu_tokens=0) == pytest.approx(768)
    assert index.saved_tokens(other, PROMPT, gpu_tokens=0) == pytest.approx(-2048)
    writer.incarnation += 1
    tier.prices.shared = 0.5
    assert index.saved_tokens(writer, PROMPT, gpu_tokens=0) == pytest.approx(512)
    tier.problem = "S3 is down"
    assert index.saved_tokens(writer, PROMPT, gpu_tokens=0) == 0
