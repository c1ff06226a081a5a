import pytest

from engines.cache.request_params import bypass, fault_in, for_every_connector

NO_STORE = {"lmcache.max_offload_tokens": 0, "max_offload_tokens": 0}
NO_LOAD = {"lmcache.skip_load": True, "max_load_tokens": 0}


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({"lmcache.skip_save": True, "max_offload_tokens": 900}, NO_STORE),
        ({"max_offload_tokens": 0}, NO_STORE),
        ({"lmcache.max_offload_tokens": 9, "max_offload_tokens": 99}, dict.fromkeys(NO_STORE, 9)),
        ({"lmcache.skip_load": True}, NO_LOAD),
        ({"max_load_tokens": 0}, NO_LOAD),
        ({"lmcache.skip_save": False, "lmcache.skip_load": False, "max_load_tokens": 5}, {}),
        (bypass(), NO_STORE | NO_LOAD),
    ],
)
def test_a_clients_limit_holds_whichever_connector_reads_it(given, added):
    assert for_every_connector(given) == added
    assert fault_in(added) is None
