import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from engines.cache.plugin.kvgate_lmcache.handles import offering, take


def test_each_id_fetches_its_own_descriptor_but_only_while_it_is_offered(monkeypatch):
    monkeypatch.setenv("VLLM_RPC_BASE_PATH", ".")
    memory = {name: os.memfd_create(name.decode()) for name in (b"first", b"second")}
    with offering(memory) as serve, ThreadPoolExecutor() as server:
        for name in reversed(memory):
            taking = server.submit(take, name)
            serve(10)
            assert os.path.sameopenfile(taking.result(), memory[name])
    with pytest.raises(FileNotFoundError):
        take(b"first")
