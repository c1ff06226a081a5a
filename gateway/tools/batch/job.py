"""Runs one batch job, from its requests to its output file, and summarizes the run."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from engines.errors import SetupError
from gateway.tools.batch.models import Models
from gateway.tools.batch.output_file import Results
from gateway.tools.batch.runner import Runner
from gateway.tools.batch.spool import Spool
from gateway.tools.client import GatewayClient

log = logging.getLogger(__name__)

# By default, a job keeps this many requests in flight for each worker.
CONCURRENCY_PER_WORKER = 256
MAX_CONCURRENCY = 4096

# A progress display is a context manager. It is given the number of requests and how many are done,
# and yields a function to call whenever another is done.
Progress = Callable[[int, int], AbstractContextManager[Callable[[], None]]]


def _open_results(spool: Spool, models: str, output: Path) -> Results:
    try:
        return Results(output, spool.identity(models), spool.count)
    except SetupError:
        if not spool.use_first_release_bodies():
            raise
    results = Results(output, spool.identity(models), spool.count)
    log.warning(
        "kvgate 0.1.0 began this job, and sent each row's input without its instruction. The rest "
        "is sent in the same way. To send the instructions, name a new output file."
    )
    return results


class Job:
    """A batch job. Opening one locks its output file, and finds the results of earlier runs."""

    def __init__(self, spool: Spool, models: Models, output: Path) -> None:
        self.results = _open_results(spool, models.identity_for(spool), output)
        self._spool = spool
        self._models = models
        self._output = output
        self._done_before = spool.count - self.results.left
        self._run_seconds = 0.0

    def close(self) -> None:
        self.results.close()

    def retry_failed(self) -> None:
        self._done_before -= self.results.failed
        self.results.forget_failures()

    async def run(self, client: GatewayClient, concurrency: int, progress: Progress) -> None:
        started_at = time.monotonic()
        with progress(self._spool.count, self._done_before) as advance:
            runner = Runner(client, self._models.default, self._spool, self.results)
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
