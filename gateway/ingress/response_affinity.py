"""Which worker stores which response. vLLM keeps them in the process that made them."""

import asyncio
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

from engines.workers.worker import Worker
from gateway.errors import Unavailable

MAX_ENTRIES = 100_000
EXPIRY_SECONDS = 24 * 3600
RESPONSE_ID = r"[A-Za-z0-9_-][A-Za-z0-9_.:-]{0,199}"  # it goes into a path, so never "." or ".."


class ResponseAffinity:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._owners: OrderedDict[str, tuple[Worker, int, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._owners)

    def record(self, response_id: str, worker: Worker) -> None:
        now = self._clock()
        self._owners[response_id] = worker, worker.incarnation, now + EXPIRY_SECONDS
        self._owners.move_to_end(response_id)
        while len(self._owners) > MAX_ENTRIES or next(iter(self._owners.values()))[2] < now:
            self._owners.popitem(last=False)

    async def find(self, response_id: str, ready: Sequence[Worker]) -> Worker | None:
        """From memory if possible. Else the workers are asked, which also finds a response that
        was made through another gateway, or before this one started."""
        worker, incarnation, expiry = self._owners.get(response_id, (None, 0, 0.0))
        if worker and expiry > self._clock():
            if incarnation == worker.incarnation:
                return worker
            if not worker.launch and worker not in ready:  # it may only have been cut off
                raise Unavailable(f"{worker.name} had that response, and is down: {worker.detail}.")
        if not re.fullmatch(RESPONSE_ID, response_id):
            return None
        asked = (worker.client.has_response(response_id) for worker in ready)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        if True in answers:
            self.record(response_id, owner := ready[answers.index(True)])
            return owner
        if any(answers):
            raise Unavailable("Not every worker could be asked for that response.")
        return None
