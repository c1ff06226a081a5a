"""Tracks which of a job's requests have a result, and refuses results from changed weights."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import xxhash

from engines.errors import SetupError
from gateway.batches.output_file import ForeignContent, OutputFile, Record, id_prefix
from gateway.batches.output_format import Layout, Result, Verdict
from gateway.batches.spool import SpooledRequest


class MixedWeights(SetupError):
    def __init__(self, model: str) -> None:
        self.model = model[:200]
        cause = f"The weights of {self.model or 'the model'} are not those that this job began with"
        hint = "Put the first ones back, or name another output."
        super().__init__(f"{cause}, and its results never mix two sets of weights.", hint)


class Results:
    """A job's results. Successes go to the first of `paths`, and failures to the last."""

    def __init__(
        self,
        paths: Sequence[Path],
        job_id: str,
        count: int,
        format_1_ids: Collection[str] = (),
        layout: Layout | None = None,
        *,
        may_repair: bool = False,
    ) -> None:
        """With `may_repair`, a damaged result is deleted, and its request counts as not done."""
        # The id and the cause of the first request that failed in this run, for the summary.
        self.first_failure: str | None = None
        self._prefix = id_prefix(job_id)
        self._weights_hashes: dict[str, str] = {}
        prefixes = [self._prefix, *(id_prefix(each, version=1) for each in format_1_ids)]
        with ExitStack() as stack:
            files = (closing(OutputFile(path, prefixes, count, layout)) for path in paths)
            self._files = list(map(stack.enter_context, files))
            try:
                self._read(count)
            except ForeignContent:
                if not may_repair:
                    raise
                for file in self._files:
                    file.remove_foreign_lines()
                self._read(count)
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
        """Raise MixedWeights if `weights` is known, and the job has seen others for the model."""
        known = self._weights_hashes
        if weights and known.setdefault(_hash(model), _hash(weights)) != _hash(weights):
            raise MixedWeights(model)

    def add(self, request: SpooledRequest, result: Result) -> None:
        self.require_weights(request.model, result.weights)
        name, model_hash = f"{self._prefix}{request.number}", _hash(request.model)
        if result.problem is None:
            if model_hash in self._weights_hashes:
                name += f"_{model_hash}_{self._weights_hashes[model_hash]}"
            self._files[0].add(name, request, result)
        else:
            self._files[-1].add(name, request, result)
            self.failed += 1
            # The engine's error message is left out, because it may quote the prompt.
            cause = result.code or (f"HTTP {result.status}" if result.status else "no reply")
            self.first_failure = self.first_failure or f"{request.custom_id}: {cause}"
        self.done[request.number] = 1

    def discard(self, is_discarded: Callable[[Record], bool], backup: Path | None = None) -> int:
        """Remove results, so that their requests are sent again, and return how many they were."""
        [file] = self._files
        if count := sum(map(is_discarded, file.records())):
            file.remove(is_discarded, backup)
            self._read(len(self.done))
        return count

    def sort(self) -> None:
        for file in self._files:
            file.sort()

    def verdicts(self) -> Counter[Verdict]:
        return Counter(record.verdict for file in self._files for record in file.records())

    def _read(self, count: int) -> None:
        # `done[n]` is 1 once request number n has a result.
        self.done, self.failed = bytearray(count), 0
        for file in self._files:
            for record in file.records():
                self.done[record.number] = 1
                self.failed += not record.succeeded
                if record.weights_hash:
                    self._weights_hashes[record.model_hash] = record.weights_hash


def _hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(text).encode())[:12]
