from unittest.mock import Mock

from gateway.cli import operate
from gateway.http.gateway_client import Refusal
from tests.support.processes import wait_for


def test_progress_goes_on_after_a_poll_is_refused(monkeypatch, capsys):
    """A new admin key takes effect a moment before the connection file has it."""
    refusals = [Refusal(401, "The key is wrong.", "")]

    def call(method, path):
        if path == "/reload":
            wait_for(lambda: "slow-0 starting: loading" in capsys.readouterr().err, 10)
            return {"needs_restart": []}
        if refusals:
            raise refusals.pop()
        return [{"engine_id": "slow-0", "state": "starting", "detail": "loading"}]

    monkeypatch.setattr(operate, "find_gateway", Mock(return_value=Mock(call=call)))
    monkeypatch.setattr(operate, "POLL_SECONDS", 0.01)
    operate.reload(None)
    assert capsys.readouterr().out == "Reloaded.\n"
