"""Finds a worker that passes its health checks, but fails requests that its peers can serve.

Such a worker answers at once and so looks idle, which would draw most of the traffic to it. An
error counts against a worker only if another worker then serves the same request. So a client's own
bad requests blame nobody.
"""

import math
from collections.abc import Iterable

from engines.backoff import Backoff

# The weight of the latest request in a worker's moving averages. A refusal is any error, and a
# failure is an error on a request that a peer then served.
STEP = 0.15
# A refused request is retried on a peer if the worker's share of refusals is this much above the
# peer's. Two refusals in a row are enough.
DOUBTED_SHARE = 0.25
# These statuses nearly always mean a bad request. So they are tried again on a peer only after
# about five in a row, and only if a peer's last request succeeded.
BAD_REQUEST_STATUSES = (400, 413, 422)
DOUBTED_BAD_REQUEST_SHARE = 0.5
# A worker is taken out of use if its share of failures is this much above a peer's. Three failures
# in a row are enough.
OUTLIER_SHARE = 0.35
# An outlier gets one trial request after this long. The pause doubles whenever a trial fails.
FIRST_PAUSE_SECONDS = 5.0
MAX_PAUSE_SECONDS = 300.0


class Outcomes:
    def __init__(self) -> None:
        self.last_was_an_error: bool | None = None
        # This is the failure for which the worker was taken out, or None while it is in use.
        self.outlier_cause: str | None = None
        self.next_trial_at = -math.inf
        self._refusal_share = 0.0
        self._failure_share = 0.0
        self._pauses = Backoff(FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
        self._pause_seconds = self._pauses.next_seconds()

    def is_doubted(self, status: int, peers: Iterable["Outcomes"]) -> bool:
        """Return whether a request that the worker has refused should be tried on a peer."""
        if self._failure_share > DOUBTED_SHARE:
            return True
        margin = DOUBTED_SHARE
        if status in BAD_REQUEST_STATUSES:
            margin = DOUBTED_BAD_REQUEST_SHARE
            peers = [peer for peer in peers if peer.last_was_an_error is False]
        return any(self._refusal_share > peer._refusal_share + margin for peer in peers)

    def note_start(self, now: float) -> None:
        """If the worker is out of use, count this request as its trial, and schedule the next."""
        if self.outlier_cause and now >= self.next_trial_at:
            self._pause_seconds = self._pauses.next_seconds()
            self.next_trial_at = now + self._pause_seconds

    def note_success(self) -> None:
        self.last_was_an_error = False
        self._refusal_share *= 1 - STEP
        self._failure_share *= 1 - STEP
        self.outlier_cause = None
        self.next_trial_at = -math.inf
        if self._failure_share < STEP / 2 and self._pause_seconds > FIRST_PAUSE_SECONDS:
            self._pauses.reset()
            self._pause_seconds = self._pauses.next_seconds()

    def note_error(self) -> None:
        """Record an error, for which either the worker or the request may be to blame."""
        self.last_was_an_error = True
        self._refusal_share += STEP * (1 - self._refusal_share)

    def excuse(self) -> None:
        """Record that a peer refused the same request, so that the request was to blame."""
        self._refusal_share = 0.0

    def blame(self, cause: str, peers: Iterable["Outcomes"], now: float) -> None:
        """Record that a peer served a request on which this worker had failed."""
        self._failure_share += STEP * (1 - self._failure_share)
        if self.outlier_cause:
            return
        in_use = (peer._failure_share for peer in peers if not peer.outlier_cause)
        if self._failure_share > OUTLIER_SHARE + min(in_use, default=math.inf):
            self.outlier_cause = cause
            self.next_trial_at = now + self._pause_seconds
