import asyncio
import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from engines.cache import checks
from engines.cache.tier import UNCHECKED, Condition, Health
from engines.errors import SetupError
from engines.lifecycle.activity import Activity
from engines.tasks import background, now
from engines.vllm.client import EngineFault
from engines.vllm.metrics import EngineMetrics
from loadtests import virtual_time


@pytest.mark.parametrize("error", [EngineFault("it hangs"), SetupError("The disk fails.", "Wait.")])
async def test_a_background_check_that_cannot_run_is_logged_and_ends_nothing(
    monkeypatch, caplog, error
):
    monkeypatch.setattr(checks, "verify", AsyncMock(side_effect=error))
    identity = SimpleNamespace(model="m", chunk_tokens=256)
    tier = SimpleNamespace(identity=identity, checking=nullcontext(), shared="disk")
    tier.verdict = Health(Condition.WORKING)
    await checks._recheck(tier, [], lambda _: nullcontext())
    assert f"could not be checked: {error}" in caplog.text


@pytest.mark.parametrize("reply", [{}, {"usage": None}, {"usage": {"prompt_tokens_details": 1}}])
async def test_a_reply_without_usage_is_the_engines_fault(reply):
    worker = Mock(models={"m": {}}, stats=EngineMetrics(), ranks=1)
    worker.client.call = AsyncMock(return_value=(200, json.dumps({"tokens": [1], **reply})))
    with pytest.raises(EngineFault, match="lack tokens, usage or logprobs"):
        await checks.verify([worker], None, 256)


@pytest.mark.parametrize(
    ("verdict", "condition", "seconds", "times"),
    [
        (Health(Condition.WORKING), Condition.WORKING, 9000, [3600, 7200]),
        (Health(Condition.MISSING, "it missed"), Condition.MISSING, 200, [1, 16, 46, 106]),
        (UNCHECKED, Condition.UNPROVEN, 10, [1]),
        (UNCHECKED, Condition.UNUSABLE, 100, []),
    ],
)
def test_a_working_tier_is_checked_every_hour_and_a_failed_one_ever_less_often(
    monkeypatch, verdict, condition, seconds, times
):
    checked_at = []
    monkeypatch.setattr(
        checks, "_recheck", AsyncMock(side_effect=lambda *_: checked_at.append(now()))
    )
    tier = SimpleNamespace(
        workers=[SimpleNamespace(accepts_requests=True, activity=Activity())],
        config=SimpleNamespace(options=SimpleNamespace(verify=True)),
        connector=SimpleNamespace(has_plugin=True),
        checking=asyncio.Lock(),
        verdict=verdict,
        health=Health(condition),
    )

    async def idle():
        began = now()
        async with background(checks.keep_checking(tier, nullcontext)):
            await asyncio.sleep(seconds)
        assert [round(time - began) for time in checked_at] == times

    virtual_time.run(idle())
