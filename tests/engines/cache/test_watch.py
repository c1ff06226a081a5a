"""What a tier logs while its cache server starts."""

from types import SimpleNamespace

from engines.cache import manifest, tier
from engines.errors import SetupError
from engines.tasks import background
from tests.support.cluster import until


async def test_a_starting_server_is_no_warning_but_a_broken_store_meanwhile_is(monkeypatch, caplog):
    checks = 0

    async def claim(*_):
        nonlocal checks
        checks += 1
        if checks > 2:
            raise SetupError("The disk is full.", "Free some room.")

    monkeypatch.setattr(tier, "WATCH_SECONDS", 0)
    monkeypatch.setattr(manifest, "claim", claim)
    connector = SimpleNamespace(
        workers=[SimpleNamespace(starts_on_demand=False)],
        config=SimpleNamespace(disk="folder", options=SimpleNamespace(s3=None)),
        problem="the cache server is starting",
        is_starting=True,
        writes_failed_since=lambda _: False,
    )
    watched = tier.Tier(SimpleNamespace(model="m", device="gpu"), connector)
    watched._layout = {"dtype": "bfloat16"}
    async with background(watched._watch()):
        await until(lambda: checks > 4)
    assert caplog.messages == ["The KV tier of m is degraded: The disk is full."]
