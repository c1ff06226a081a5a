from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from engines.cache import checks
from engines.errors import SetupError
from engines.vllm.client import EngineFault


@pytest.mark.parametrize("error", [EngineFault("it hangs"), SetupError("The disk fails.", "Wait.")])
async def test_a_background_check_that_cannot_run_is_logged_and_ends_nothing(
    monkeypatch, caplog, error
):
    monkeypatch.setattr(checks, "verify", AsyncMock(side_effect=error))
    identity = SimpleNamespace(model="m", chunk_tokens=256)
    tier = SimpleNamespace(identity=identity, checking=nullcontext(), shared="disk")
    await checks._recheck(tier, [], lambda _: nullcontext())
    assert f"could not be checked: {error}" in caplog.text
