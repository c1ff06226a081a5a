"""Knows which of a job's requests have a result, and keeps the results to one set of weights."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import xxhash

from engines.errors import SetupError
from gateway.tools.batch.output_file import OutputFile, Record, id_prefix
from gateway.tools.batch.output_format import Outcome
from gateway.tools.batch.spool import Request


class WeightsChanged(SetupError):
    def __init__(self, model: str) -> None:
        super().__init__(
            f"The weights of {model[:200] or 'the model'} are not those that this job began with, "
            "and its results never mix two sets of weights.",
            "Put the first ones back, or name another output.",
        )
        self.model = model


class Results:
    """A job's results. The failures go into the same file, unless they have their own."""

    def __init__(
        self,
        path: Path,
        job: str,
        count: int,
        *,
        earlier_jobs: Collection[str] = (),
        failures_path: Path | None = None,
    ) -> None:
        """`earlier_jobs` are the ids that this job has in results of format 1."""
        # `done[n]` is 1 once request number n has a result.
        self.done = bytearray(count)
        self.failed = 0
        # Describes the first failure of this run only. The count of failures includes earlier runs.
        self.first_failure: str | None = None
        self._prefix = id_prefix(job)
        self._weights_hashes: dict[str, str] = {}
        self.has_format_1 = False
        prefixes = [self._prefix, *(id_prefix(each, version=1) for each in earlier_jobs)]
        with ExitStack() as stack:
            self._files = [
                stack.enter_context(closing(OutputFile(each, prefixes, count)))
                for each in filter(None, (path, failures_path))
            ]
            self._read()
            self.close = stack.pop_all().close

    @property
    def left(self) -> int:
        return self.done.count(0)

    @property
    def succeeded(self) -> int:
        return self.done.count(1) - self.failed

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self._files)

    def require_weights(self, model: str, weights: str | None) -> None:
        """Raise WeightsChanged if the model has had other weights. None stands for unknown."""
        if weights:
            first = self._weights_hashes.setdefault(_hash(model), _hash(weights))
            if first != _hash(weights):
                raise WeightsChanged(model)

    def add(self, request: Request, outcome: Outcome) -> None:
        name = f"{self._prefix}{request.number}"
        self.require_weights(request.model, outcome.weights)
        if outcome.problem is None:
            if weights_hash := self._weights_hashes.get(model_hash := _hash(request.model)):
                name += f"_{model_hash}_{weights_hash}"
            self._files[0].add(name, request, outcome)
        else:
            self._files[-1].add(name, request, outcome)
            self.failed += 1
            # The engine's error message is left out, because it may quote the prompt.
            cause = outcome.code or (f"HTTP {outcome.status}" if outcome.status else "no reply")
            self.first_failure = self.first_failure or f"{request.custom_id}: {cause}"
        self.done[request.number] = 1

    def forget_failures(self) -> None:
        """Remove the failed results, so that their requests are sent again."""
        self._keep_only(lambda record: record.succeeded)

    def forget_earlier(self, numbers_by_job: Mapping[str, bytes], backup: Path) -> int:
        """Remove the results of format 1 whose byte is set, and return how many those were."""
        stale = {id_prefix(job, version=1): numbers for job, numbers in numbers_by_job.items()}

        def is_stale(record: Record) -> bool:
            return record.prefix in stale and bool(stale[record.prefix][record.number])

        count = sum(map(is_stale, self._files[0].records())) if self.has_format_1 else 0
        if count:
            self._keep_only(lambda record: not is_stale(record), backup)
        return count

    def _keep_only(self, is_kept: Callable[[Record], bool], backup: Path | None = None) -> None:
        [file] = self._files
        file.keep_only(is_kept, backup)
        self.done, self.failed = bytearray(len(self.done)), 0
        self._read()

    def _read(self) -> None:
        for file in self._files:
            for record in file.records():
                self.done[record.number] = 1
                self.failed += not record.succeeded
                self.has_format_1 |= record.prefix != self._prefix
                if record.weights_hash:
                    self._weights_hashes[record.model_hash] = record.weights_hash


def _hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(text).encode())[:12]
