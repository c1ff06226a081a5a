"""Runs one batch job, from its requests to its output file, and summarizes the run."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from gateway.tools.batch.models import Models
from gateway.tools.batch.results import Results
from gateway.tools.batch.runner import Refused, Runner, Wait
from gateway.tools.batch.spool import Spool
from gateway.tools.client import GatewayClient

log = logging.getLogger(__name__)

# By default, a job keeps this many requests in flight for each worker.
CONCURRENCY_PER_WORKER = 256
MAX_CONCURRENCY = 4096
# The job stops when nothing has been served for this long.
MAX_STALL_SECONDS = 600
# Others share a running gateway, and it may have no room or no budget for the job until tomorrow.
MAX_SHARED_STALL_SECONDS = 48 * 3600

# A progress display is a context manager. It is given the number of requests and how many are done,
# and yields a function to call whenever another is done.
Progress = Callable[[int, int], AbstractContextManager[Callable[[], None]]]


class Job:
    """A batch job. Opening one locks its output file, and finds the results of earlier runs."""

    def __init__(self, spool: Spool, models: Models, output: Path) -> None:
        models.require_served(spool, models.default)
        identity = models.identity_for(spool)
        earlier = spool.earlier_identities(identity)
        self.results = Results(output, spool.identity(identity), spool.count, earlier_jobs=earlier)
        self._spool = spool
        self._models = models
        self._output = output
        self._run_seconds = 0.0
        try:
            if self.results.succeeded:
                self._check_weights(models)
            self._forget_other_questions(earlier)
        except BaseException:
            self.close()
            raise
        self._done_before = spool.count - self.results.left

    def close(self) -> None:
        self.results.close()

    def check_against(self, served: Models) -> None:
        """Check a running gateway's models. Only that can tell its adapters and its downloads."""
        served.require_served(self._spool, self._models.default)
        self._check_weights(served)

    def retry_failed(self) -> None:
        self._done_before -= self.results.failed
        self.results.forget_failures()

    async def run(
        self, client: GatewayClient, concurrency: int, progress: Progress, *, is_shared: bool
    ) -> None:
        def gives_up(refused: Refused, stalled_seconds: float, _is_sending: bool) -> bool:
            may_pass = is_shared and refused.wait is not Wait.UNREACHABLE
            return stalled_seconds > (MAX_SHARED_STALL_SECONDS if may_pass else MAX_STALL_SECONDS)

        started_at = time.monotonic()
        with progress(self._spool.count, self._done_before) as advance:
            runner = Runner(client, self._models.default, self._spool, self.results, gives_up)
            await runner.run(concurrency, advance)
        self._run_seconds = time.monotonic() - started_at

    def summary(self) -> list[str]:
        """Return the lines that are printed when the run ends."""
        count = self._spool.count
        results = self.results
        done = count - results.left
        lines = [
            f"{done} of {count} results are in {self._output}, {results.failed} of them failed."
        ]
        if self._done_before:
            lines.append(f"{self._done_before} were there already.")
        if results.first_failure:
            lines.append(f"The first to fail was {results.first_failure}. The output says why.")
        if results.left:
            lines.append("Run the same command again to resume.")
        elif self._done_before < count:
            lines.append(f"This run took {self._run_seconds:.1f} s.")
        if results.failed:
            lines.append("Add --retry-failed to send the failed requests again.")
        return lines

    def _check_weights(self, models: Models) -> None:
        for _, name in self._spool.models():
            weights = models.weights_of(str(name or self._models.default))
            self.results.require_weights(str(name or ""), weights)

    def _forget_other_questions(self, earlier: Mapping[str, bytes]) -> None:
        """Have requests sent again if an earlier release sent only a part of them."""
        backup = self._output.with_name(f"{self._output.name}.format-1")
        if count := self.results.forget_earlier(earlier, backup):
            log.warning(
                "An earlier kvgate left fields out of %d request(s), which are sent again in full. "
                "Its results are kept in %s",
                count,
                backup,
            )
        if self.results.has_format_1 and self.results.left:
            log.info("An earlier kvgate began this job, and did not note which weights answered")
