from types import SimpleNamespace

import pytest

from engines.cache.plugin.kvgate_lmcache.copies import Copies, take_succeeded


@pytest.mark.parametrize(
    "order", ["received ended sent", "ended received sent", "ended sent received"]
)
def test_a_request_is_freed_once_and_only_after_its_copy(order):
    copies, events, freed_after = Copies(), order.split(), []
    copies.begin("a")
    for count, event in enumerate(events, 1):
        if event == "ended":
            copies.note_request_ended("a")
        elif event == "received":
            copies.note_received({"a"})
            # vLLM frees a request that has ended when it hears of its copy.
            if "ended" in events[:count]:
                freed_after.append(events[:count])
        elif copies.without_abandoned({"a"}):
            freed_after.append(events[:count])
    [seen] = freed_after
    assert "received" in seen


def test_only_the_copies_that_have_succeeded_are_taken_from_the_worker():
    def future(is_done, succeeded):
        return SimpleNamespace(query=lambda: is_done, result=lambda: succeeded), []

    retrieves = {"ok": future(True, True), "failed": future(True, False), "on": future(False, True)}
    assert take_succeeded(retrieves) == {"ok"}
    assert list(retrieves) == ["failed", "on"]
