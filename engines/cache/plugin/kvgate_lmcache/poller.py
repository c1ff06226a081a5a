"""Asks LMCache's server about unfinished lookups while the engine is busy with a step."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

# The pause before each poll. The unfinished lookups are polled one at a time, in rotation.
TURN_SECONDS = 0.002


class LookupPoller:
    """Polls LMCache's server in a thread, so that the engine learns of a finished load sooner.

    By itself, LMCache asks the server in one engine step and reads the answer in the next. A
    finished load thus waits for an extra step, which may be another request's whole prefill.
    """

    def __init__(self, poll: Callable[[str], int | None]) -> None:
        """`poll` takes a request's id, and returns None until its lookup ends or is dropped."""
        self._poll = poll
        self._unfinished: SimpleQueue[str] = SimpleQueue()
        threading.Thread(target=self._run, name="kvgate-poller", daemon=True).start()

    def watch(self, request_id: str) -> None:
        self._unfinished.put(request_id)

    def _run(self) -> None:
        while True:
            request_id = self._unfinished.get()
            time.sleep(TURN_SECONDS)
            if self._poll(request_id) is None:
                self._unfinished.put(request_id)
