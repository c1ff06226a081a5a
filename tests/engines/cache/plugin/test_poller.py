import time

from engines.cache.plugin.kvgate_lmcache.poller import TURN_SECONDS, LookupPoller
from tests.support.processes import wait_for


def test_lookups_take_turns_until_each_has_ended():
    answers = {"slow": [None, None, None, 512], "miss": [None, 0]}
    asked = []

    def poll(request_id):
        asked.append(request_id)
        return answers[request_id][asked.count(request_id) - 1]

    poller = LookupPoller(poll)
    poller.watch("slow")
    poller.watch("miss")
    wait_for(lambda: len(asked) >= 6)
    time.sleep(20 * TURN_SECONDS)
    assert sorted(asked) == ["miss"] * 2 + ["slow"] * 4
