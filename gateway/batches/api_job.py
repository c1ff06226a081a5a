"""The process that runs one batch of the Batches API, from its input file to its result files.

Reading an input takes seconds of CPU, which would stall the gateway's streams. The process can be
killed at any point, and the next one resumes from the batch's record and its results so far. If the
batch has to wait, as for a missing model, the process prints the reason as JSON and exits.
"""

import asyncio
import logging
import os
import re
import shutil
import sys
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from engines.errors import SetupError
from engines.tasks import first_of
from gateway.batches.api_input import MAX_MESSAGE_LENGTH, ApiInput
from gateway.batches.output_file import OutputFile, id_prefix
from gateway.batches.output_format import Result
from gateway.batches.records import Batch, BatchError, BatchStatus, Obstacle, StoredFile, unix_time
from gateway.batches.results import MixedWeights, Results
from gateway.batches.runner import KeyRefused, Runner, Stalled
from gateway.batches.store import BatchStore
from gateway.database import StorageError, storage_errors
from gateway.errors import BudgetSpent, OverQuota, OverStorageLimit, Unauthorized
from gateway.http.gateway_client import GatewayClient
from gateway.usage.record import find_usage

PROGRESS_SECONDS = 0.5
# If all its requests are refused for this long, the process exits to let another batch run. The
# time for OverQuota outlasts a per-minute limit, since a new process must read the input again.
PATIENCE_SECONDS = {BudgetSpent.code: 0.0, OverQuota.code: 90.0}
USUAL_PATIENCE_SECONDS = 2.0

_EXPIRED = Result(0, problem="The batch expired before this request ran.", code="batch_expired")
_NO_ROOM_TO_LIST = "There was no room on the disk to list all the lines that did not run."
_REASONING_TOKENS = re.compile(rb'"reasoning_tokens": ?(\d{1,12})')


class JobPlan(msgspec.Struct):
    """The arguments that the gateway passes to the process, as JSON on its command line."""

    batch_id: str
    data_folder: str
    socket: str
    concurrency: int
    max_key_storage: int


class ApiJob:
    def __init__(self, plan: JobPlan) -> None:
        self._plan = plan
        self._store = BatchStore(Path(plan.data_folder))
        # No API key is sent: the gateway opens this private socket for the batch's owner alone.
        self._gateway = GatewayClient("http://gateway", None, socket=plan.socket)
        self._update = partial(self._store.update, plan.batch_id)
        self._id = plan.batch_id.removeprefix("batch_")
        # Results are written directly to the output and error files that the client will download.
        folder = self._store.files_folder
        self._paths = [folder / f"file-{self._id}-{kind}" for kind in ("output", "errors")]

    def run(self) -> Obstacle | None:
        """Take the batch to its end, or return why it has to wait."""
        try:
            with storage_errors(self._store.files_folder):
                batch = self._store.batch(self._plan.batch_id)
                if not batch.ending:
                    batch = self._work_on(batch)
                if not batch.has_ended:
                    self._end(batch)
            self._store.remove_expired()
        except Stalled as error:
            message = error.obstacle.message[:MAX_MESSAGE_LENGTH]
            return msgspec.structs.replace(error.obstacle, message=message)
        except MixedWeights as error:
            return Obstacle.of_weights(error.model or "The model")
        except (StorageError, SetupError) as error:
            return Obstacle.of_storage(getattr(error, "cause", str(error)))
        return None

    def _work_on(self, batch: Batch) -> Batch:
        """Send requests until the batch is complete, has failed, has expired or is cancelled."""
        if batch.may_send:
            # On a full disk, the replies would use up the key's budget and then be lost.
            self._store.require_room()
        try:
            with closing(ApiInput(batch, self._store.files_folder, self._gateway)) as source:
                if errors := source.read():
                    return self._stop(BatchStatus.FAILED, *errors)
                batch = self._update(source.start)
                with closing(self._open_results(batch)) as results:
                    return self._send(batch, source, results)
        except KeyRefused as error:
            return self._stop(BatchStatus.FAILED, BatchError(Unauthorized.code, error.cause))
        except SetupError:
            if batch.may_send:
                raise
            # The batch has expired, and the disk has no room for its errors. End it anyway, because
            # only then can its input file be deleted to make room.
            return self._stop(BatchStatus.EXPIRED, BatchError("batch_expired", _NO_ROOM_TO_LIST))

    def _send(self, batch: Batch, source: ApiInput, results: Results) -> Batch:
        if batch.may_send and results.left:
            # Go on only if each model's weights are the same as when the batch began.
            for name, card in source.cards.items():
                results.require_weights(name, batch.weights.get(card["id"]))
                results.require_weights(name, card.get("weights"))
            self._update(source.note_weights)
            runner = Runner(
                source.spool,
                results,
                self._gateway,
                default_model=batch.default_model,
                patience_seconds=PATIENCE_SECONDS,
                usual_patience_seconds=USUAL_PATIENCE_SECONDS,
            )
            try:
                sending = runner.run(self._plan.concurrency)
                uvloop.run(first_of(sending, self._watch(batch, results)))
            finally:
                batch = self._report(batch, results.succeeded, results.failed, results.size_bytes)
        if batch.ending or not results.left:
            return self._stop(BatchStatus.COMPLETED)
        for request in source.spool.in_order():
            if not results.done[request.number]:
                results.add(request, _EXPIRED)
        return self._stop(BatchStatus.EXPIRED)

    async def _watch(self, batch: Batch, results: Results) -> None:
        """Save the progress until the batch is cancelled, expires or exceeds `max_key_storage`."""
        while batch.may_send:
            await asyncio.sleep(PROGRESS_SECONDS)
            progress = results.succeeded, results.failed, results.size_bytes
            batch = await asyncio.to_thread(self._report, batch, *progress)

    def _report(self, batch: Batch, succeeded: int, failed: int, result_bytes: int) -> Batch:
        if (succeeded, failed) == (batch.completed, batch.failed):
            return self._store.batch(batch.id)
        limit = self._plan.max_key_storage
        is_out_of_room = self._store.stored_bytes(batch.owner) + result_bytes > limit

        def note(batch: Batch) -> None:
            batch.completed, batch.failed = succeeded, failed
            if is_out_of_room and succeeded + failed < batch.total:
                cause = f"The key's files and results are over {limit} bytes (max_key_storage)."
                batch.stop(BatchStatus.FAILED, [BatchError(OverStorageLimit.code, cause)])

        return self._update(note)

    def _stop(self, ending: BatchStatus, *errors: BatchError) -> Batch:
        return self._update(partial(Batch.stop, ending=ending, errors=errors))

    def _end(self, batch: Batch) -> None:
        with closing(self._open_results(batch)) as results:
            usage = _total_usage(self._paths[0])
            output, errors = (_as_stored_file(path, batch) for path in self._paths)

        def end(batch: Batch) -> None:
            batch.completed, batch.failed, batch.usage = results.succeeded, results.failed, usage
            batch.output_file_id = output.id if output else None
            batch.error_file_id = errors.id if errors else None
            batch.end()

        self._update(end, [file for file in (output, errors) if file])

    def _open_results(self, batch: Batch) -> Results:
        # Older releases kept successes and failures in one file. Split it into today's two, and
        # delete it only afterwards, so that a kill in between loses nothing.
        if (old := self._store.jobs_folder / batch.id / "results.jsonl").exists():
            with closing(OutputFile(old, [id_prefix(self._id, version=1)], batch.total)) as both:
                both.remove_foreign_lines()
                for path, succeeded in zip(self._paths, (True, False), strict=True):
                    own = (each.content for each in both.records() if each.succeeded == succeeded)
                    with path.open("wb") as file:
                        file.writelines(own)
                    _sync(path)
            shutil.rmtree(old.parent)
        return Results(self._paths, self._id, batch.total, format_1_ids=[self._id], may_repair=True)


def _total_usage(output: Path) -> dict[str, Any]:
    prompt = cached = generated = reasoning = 0
    with output.open("rb") as records:
        for record in records:
            if usage := find_usage(record):
                thought = _REASONING_TOKENS.search(record, record.rfind(b'"usage":'))
                prompt += usage.prompt_tokens
                cached += usage.cached_tokens or 0
                generated += usage.output_tokens or 0
                reasoning += int(thought[1]) if thought else 0
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": generated,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + generated,
    }


def _as_stored_file(path: Path, batch: Batch) -> StoredFile | None:
    """Return the Files API's record of a result file. If it is empty, delete it and return None."""
    if not (size_bytes := path.stat().st_size):
        path.unlink()
        return None
    _sync(path)
    return StoredFile(
        id=path.name,
        owner=batch.owner,
        key_name=batch.key_name,
        filename=f"{batch.id}_{path.name.rpartition('-')[2]}.jsonl",
        purpose="batch_output",
        bytes=size_bytes,
        expires_at=unix_time() + batch.output_seconds,
    )


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _exit_with_the_gateway() -> None:
    with suppress(OSError):
        os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_the_gateway, daemon=True).start()
    # The gateway already logs each refusal, so the runner's own warnings are switched off.
    logging.disable(logging.WARNING)
    job = ApiJob(msgspec.json.decode(sys.argv[1], type=JobPlan))
    sys.stdout.buffer.write(msgspec.json.encode(job.run()))
