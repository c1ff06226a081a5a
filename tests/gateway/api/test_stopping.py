"""Control requests that are still waiting when the gateway stops."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import LAUNCH, wait_for


@pytest.mark.unforked_sim
def test_a_control_request_that_outlasts_the_drain_gets_a_503(kvgate):
    gateway = kvgate(*LAUNCH, "--workers", "1", "--drain-timeout", "0.1").ready()
    [server] = gateway.workers
    server.suspend()
    with ThreadPoolExecutor() as pool:
        sleeping = pool.submit(gateway.call, "/sleep?model=sim", {})
        wait_for(lambda: gateway.engines[0]["state"] == "draining")
        gateway.process.terminate()
        answer = sleeping.result()
    server.kill()
    assert (answer.status, "shutting down" in answer.message) == (503, True)
    assert (gateway.process.wait(20), "Traceback" in gateway.output) == (0, False)
