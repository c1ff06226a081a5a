"""The process that runs one batch of the Batches API, from its input file to its result files.

It can be killed at any point. The next one goes on from the batch's record and its results so far.
"""

import asyncio
import fcntl
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from engines.errors import SetupError
from engines.tasks import first_of
from gateway.batches.job_plan import EXIT_TEMPORARY, JobPlan
from gateway.batches.records import Batch, BatchError, Status, StoredFile, unix_time
from gateway.batches.store import BatchStore
from gateway.config.files import LineError
from gateway.database import StorageError, storage_errors
from gateway.errors import OverStorageLimit, Unauthorized, UnknownModel
from gateway.telemetry import logs
from gateway.tools.batch import input_file
from gateway.tools.batch.output_file import Results
from gateway.tools.batch.output_format import Outcome
from gateway.tools.batch.runner import KeyRefused, Runner
from gateway.tools.batch.spool import Defaults, Spool
from gateway.tools.client import GatewayClient, Refusal

PROGRESS_SECONDS = 0.5
MAX_MODELS = 100
MAX_MODEL_LENGTH = 1000

_EXPIRED = Outcome(0, problem="The batch expired before this request ran.", code="batch_expired")


class ApiJob:
    def __init__(self, plan: JobPlan) -> None:
        self._plan = plan
        self._store = BatchStore(Path(plan.data_folder))
        self._folder = self._store.jobs_folder / plan.batch_id
        self._client = GatewayClient("http://gateway", None, socket=plan.socket)
        self._update = partial(self._store.update, plan.batch_id)

    def run(self) -> None:
        with storage_errors(self._folder), (self._folder / "process.lock").open("ab") as lock:
            # The process of a gateway that was killed may not have exited yet.
            fcntl.flock(lock, fcntl.LOCK_EX)
            batch = self._store.batch(self._plan.batch_id)
            if not batch.ending:
                batch = self._work_on(batch)
            if not batch.has_ended:
                self._publish_results(batch)
        self._store.remove_expired()

    def _work_on(self, batch: Batch) -> Batch:
        """Send the batch's requests until it is decided how the batch ends."""
        try:
            spool = self._read_input(batch)
        except SetupError as error:
            # An input that has passed once is not at fault now.
            if batch.status is not Status.VALIDATING:
                raise
            return self._fail("invalid_request", error)
        with closing(spool):
            if batch.status is Status.VALIDATING:
                try:
                    batch = self._start(batch, spool)
                except LineError as error:
                    return self._fail(UnknownModel.code, error)
            with closing(self._results(batch)) as results:
                return self._send(batch, spool, results)

    def _read_input(self, batch: Batch) -> Spool:
        # Messages name the input by its path, which must not show the data folder to the client.
        os.chdir(self._store.files_folder)
        path = Path(batch.input_file_id)
        return Spool(path, input_file.read_api_input(path, batch.endpoint), Defaults())

    def _start(self, batch: Batch, spool: Spool) -> Batch:
        served = dict(self._served_models(spool)) if batch.may_send else {}

        def start(batch: Batch) -> None:
            batch.total = spool.count
            batch.models = sorted(set(served.values()))
            batch.default_model = served.get("")
            batch.start()

        return self._update(start)

    def _served_models(self, spool: Spool) -> Iterator[tuple[str, str]]:
        """Yield each name in the input with the name to send, or raise LineError."""
        for count, (line, asked) in enumerate(spool.models()):
            name = asked or ""
            if count >= MAX_MODELS:
                raise LineError(spool.path, line, f"a batch may name {MAX_MODELS} models", "")
            if not isinstance(name, str) or len(name) > MAX_MODEL_LENGTH:
                raise LineError(spool.path, line, "its model is not a model's name", "")
            try:
                yield name, self._client.model(name)["id"]
            except Refusal as refusal:
                if refusal.status not in (400, 404):
                    raise
                raise LineError(spool.path, line, refusal.cause.rstrip("."), "") from None

    def _send(self, batch: Batch, spool: Spool, results: Results) -> Batch:
        # The batch's own time limit ends the wait for a gateway that takes no requests.
        runner = Runner(self._client, batch.default_model, spool, results, sys.maxsize)
        if batch.may_send:
            sending = runner.run(self._plan.concurrency, lambda: None)
            try:
                uvloop.run(first_of(sending, self._report_until_stopped(batch, results)))
            except KeyRefused as error:
                return self._fail(Unauthorized.code, SetupError(error.cause, ""))
        batch = self._store.batch(batch.id)
        if batch.ending or not results.left:
            return self._update(partial(Batch.stop, ending=Status.COMPLETED))
        for request in spool.in_order():
            if not results.done[request.number]:
                results.add(request, _EXPIRED)
        return self._update(partial(Batch.stop, ending=Status.EXPIRED))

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
                batch.stop(Status.FAILED, BatchError(OverStorageLimit.code, cause))

        return self._update(note)

    def _fail(self, code: str, cause: SetupError) -> Batch:
        error = BatchError(code, str(cause), cause.line if isinstance(cause, LineError) else None)
        return self._update(partial(Batch.stop, ending=Status.FAILED, error=error))

    def _results(self, batch: Batch) -> Results:
        return Results(self._folder / "results.jsonl", batch.id.removeprefix("batch_"), batch.total)

    def _publish_results(self, batch: Batch) -> None:
        """Copy the successes to one file and the failures to another, and end the batch."""
        with closing(self._results(batch)) as results:
            output = self._write_file(batch, "output", results.records(succeeded=True))
            errors = self._write_file(batch, "errors", results.records(succeeded=False))

        def end(batch: Batch) -> None:
            batch.completed, batch.failed = results.succeeded, results.failed
            batch.output_file_id = output.id if output else None
            batch.error_file_id = errors.id if errors else None
            batch.end()

        self._update(end, [file for file in (output, errors) if file])

    def _write_file(self, batch: Batch, kind: str, lines: Iterator[bytes]) -> StoredFile | None:
        if not (first := next(lines, None)):
            return None
        # The id is the same in each attempt, so an attempt that was killed leaves no file behind.
        file_id = f"file-{batch.id.removeprefix('batch_')}-{kind}"
        with (self._store.files_folder / file_id).open("wb") as file:
            file.write(first)
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
            return StoredFile(
                id=file_id,
                owner=batch.owner,
                filename=f"{batch.id}_{kind}.jsonl",
                purpose="batch_output",
                bytes=file.tell(),
                expires_at=unix_time() + batch.output_seconds,
            )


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
        print(error.cause if isinstance(error, SetupError) else error)
        sys.exit(EXIT_TEMPORARY)


if __name__ == "__main__":
    _main()
