"""A program that was written against an earlier release keeps working."""

import pytest

from tests.compatibility.probes import PROBES
from tests.compatibility.support import RELEASES

# No manual has shown these, and the changelog names them.
REMOVED = {"kvgate-sim --sim-old-lmcache"}


@pytest.mark.parametrize("part", PROBES)
def test_nothing_that_a_release_offered_is_gone(kvgate, part):
    records = sorted(RELEASES.glob(f"*/interface/{part}.txt"))
    assert records
    today = set(PROBES[part](kvgate))
    gone = [
        f"{record.parents[1].name}: {fact}"
        for record in records
        for fact in record.read_text().splitlines()
        if fact not in today | REMOVED
    ]
    assert not gone, "These no longer hold:\n" + "\n".join(gone)
