"""The process that runs one batch of the Batches API, from its input file to its result files.

It can be killed at any point. The next one goes on from the batch's record and its results so far.
It exits by itself whenever the batch has to wait, and prints the obstacle.
"""

import asyncio
import os
import sys
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from engines.errors import SetupError
from engines.tasks import first_of
from gateway.batches.job_plan import EXIT_TEMPORARY, JobPlan, Obstacle
from gateway.batches.records import Batch, BatchError, Status
from gateway.batches.store import BatchStore
from gateway.database import StorageError, storage_errors
from gateway.errors import OverStorageLimit, Unauthorized, Unavailable, UnknownModel
from gateway.telemetry import logs
from gateway.tools.batch.api_input import MAX_MESSAGE_LENGTH, ApiInput
from gateway.tools.batch.api_results import ApiResults
from gateway.tools.batch.output_format import Outcome
from gateway.tools.batch.results import Results, WeightsChanged
from gateway.tools.batch.runner import KeyRefused, Refused, Runner, Stalled, Wait
from gateway.tools.batch.spool import Spool
from gateway.tools.client import GatewayClient, Refusal

PROGRESS_SECONDS = 0.5
# A batch gives up its place when nothing has been served for this long, and nothing is in flight.
# A limit on requests per minute passes by itself, and reading the input again would cost more.
PATIENCE_SECONDS = {Wait.SPENT_BUDGET: 0, Wait.RATE_LIMIT: 90}
USUAL_PATIENCE_SECONDS = 2
# Requests in flight may only be waiting in the gateway's queue.
MAX_STALL_SECONDS = 600

_EXPIRED = Outcome(0, problem="The batch expired before this request ran.", code="batch_expired")
_UNLISTED = BatchError(
    "batch_expired", "There was no room on the disk to list all the lines that did not run."
)


class ApiJob:
    def __init__(self, plan: JobPlan) -> None:
        self._plan = plan
        self._store = BatchStore(Path(plan.data_folder))
        self._client = GatewayClient("http://gateway", None, socket=plan.socket)
        self._update = partial(self._store.update, plan.batch_id)

    def run(self) -> None:
        with storage_errors(self._store.files_folder):
            os.chdir(self._store.files_folder)
            batch = self._store.batch(self._plan.batch_id)
            if not batch.ending:
                batch = self._work_on(batch)
            if not batch.has_ended:
                self._end(batch)
        self._store.remove_expired()

    def _work_on(self, batch: Batch) -> Batch:
        """Send the batch's requests until it is decided how the batch ends."""
        if batch.may_send:
            # A reply that can't be stored would cost the key its tokens for nothing.
            self._store.require_room()
        try:
            with closing(ApiInput(batch)) as source:
                if batch.status is Status.VALIDATING:
                    batch = self._validate(batch, source)
                if batch.ending:
                    return batch
                if not source.spool or source.errors:
                    return self._stop(Status.FAILED, *source.errors)
                with closing(ApiResults(self._store, batch)) as results:
                    return self._send(batch, source.spool, results)
        except SetupError:
            if batch.may_send:
                raise
            # The input may be what fills the disk, and it can't be deleted until the batch ends.
            return self._stop(Status.EXPIRED, _UNLISTED)

    def _validate(self, batch: Batch, source: ApiInput) -> Batch:
        served = source.served_models(self._client) if batch.may_send else {}
        if source.errors or not source.spool:
            return self._stop(Status.FAILED, *source.errors)
        total = source.spool.count
        weights = {name: batch.weights.get(source.known_as(name)) for name in served.values()}

        def start(batch: Batch) -> None:
            batch.total = total
            batch.models = sorted(weights)
            batch.weights = {name: known for name, known in weights.items() if known}
            batch.default_model = served.get("")
            batch.start()

        return self._update(start)

    def _send(self, batch: Batch, spool: Spool, results: Results) -> Batch:
        if batch.may_send and results.left:
            self._pin_weights(batch, spool, results)
            runner = Runner(self._client, batch.default_model, spool, results, _gives_way)
            sending = runner.run(self._plan.concurrency, lambda: None)
            try:
                uvloop.run(first_of(sending, self._report_until_stopped(batch, results)))
            except KeyRefused as error:
                return self._stop(Status.FAILED, BatchError(Unauthorized.code, error.cause))
            except SetupError:
                self._report(batch, (results.succeeded, results.failed), results.size_bytes)
                raise
        batch = self._store.batch(batch.id)
        if batch.ending or not results.left:
            return self._stop(Status.COMPLETED)
        for request in spool.in_order():
            if not results.done[request.number]:
                results.add(request, _EXPIRED)
        return self._stop(Status.EXPIRED)

    def _pin_weights(self, batch: Batch, spool: Spool, results: Results) -> None:
        """Require one set of weights of the record, the results so far and the models here."""
        pinned: dict[str, str] = {}
        for _, asked in spool.models():
            name = str(asked or batch.default_model)
            for weights in (batch.weights.get(name), self._client.model(name).get("weights")):
                results.require_weights(str(asked or ""), weights)
                pinned |= {name: weights} if weights else {}
        if pinned != batch.weights:
            self._update(lambda batch: batch.weights.update(pinned))

    async def _report_until_stopped(self, batch: Batch, results: Results) -> None:
        """Record the progress, until the batch is cancelled, expires or uses up its key's room."""
        while batch.may_send:
            await asyncio.sleep(PROGRESS_SECONDS)
            counts = results.succeeded, results.failed
            batch = await asyncio.to_thread(self._report, batch, counts, results.size_bytes)

    def _report(self, batch: Batch, counts: tuple[int, int], result_bytes: int) -> Batch:
        if counts == (batch.completed, batch.failed):
            return self._store.batch(batch.id)
        limit = self._plan.max_key_storage
        is_out_of_room = self._store.stored_bytes(batch.owner) + result_bytes > limit

        def note(batch: Batch) -> None:
            batch.completed, batch.failed = counts
            if is_out_of_room:
                cause = f"The key's files and results are over {limit} bytes (max_key_storage)."
                batch.stop(Status.FAILED, [BatchError(OverStorageLimit.code, cause)])

        return self._update(note)

    def _stop(self, ending: Status, *errors: BatchError) -> Batch:
        return self._update(partial(Batch.stop, ending=ending, errors=errors))

    def _end(self, batch: Batch) -> None:
        with closing(ApiResults(self._store, batch)) as results:
            usage = results.usage()
            output, errors = results.finish()

        def end(batch: Batch) -> None:
            batch.completed, batch.failed, batch.usage = results.succeeded, results.failed, usage
            batch.output_file_id = output.id if output else None
            batch.error_file_id = errors.id if errors else None
            batch.end()

        self._update(end, [file for file in (output, errors) if file])


def _gives_way(refused: Refused, stalled_seconds: float, is_sending: bool) -> bool:
    patience = PATIENCE_SECONDS.get(refused.wait, USUAL_PATIENCE_SECONDS)
    return stalled_seconds >= (MAX_STALL_SECONDS if is_sending else patience)


def _obstacle(error: StorageError | SetupError) -> Obstacle:
    cause = (error.cause if isinstance(error, SetupError) else str(error))[:MAX_MESSAGE_LENGTH]
    match error:
        case Stalled(refused=refused):
            message = refused.message[:MAX_MESSAGE_LENGTH]
            return Obstacle(refused.wait, message, retry_seconds=refused.retry_seconds)
        case WeightsChanged(model=model):
            return Obstacle.of_weights(model or "The model")
        case Refusal(status=status):
            return Obstacle(UnknownModel.code if status == 404 else Unavailable.code, cause)
    return Obstacle.of_storage(cause)


def _exit_with_the_gateway() -> None:
    with suppress(OSError):
        os.read(sys.stdin.fileno(), 1)
    os._exit(EXIT_TEMPORARY)


def _main() -> None:
    threading.Thread(target=_exit_with_the_gateway, daemon=True).start()
    # The gateway logs the refusals that the runner would warn of.
    logs.configure("error")
    try:
        ApiJob(msgspec.json.decode(sys.argv[1], type=JobPlan)).run()
    except (StorageError, SetupError) as error:
        sys.stdout.buffer.write(msgspec.json.encode(_obstacle(error)))
        sys.exit(EXIT_TEMPORARY)


if __name__ == "__main__":
    _main()
