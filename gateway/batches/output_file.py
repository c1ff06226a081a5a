"""Appends results to a file, and reads them back to resume an interrupted job.

A result's id is batch_req_v2_JOB_NUMBER, where JOB is a hash of the job and NUMBER counts its
requests. A success adds _MODEL_WEIGHTS, the hashes of the model's name and of its weights. So the
file alone is enough to resume a job, and no separate state file can disagree with it.
"""

import fcntl
import os
import re
import shutil
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

from engines.atomic import replacing
from engines.errors import SetupError
from engines.paths import expand
from gateway.batches.output_format import JsonLayout, Layout, Result, Verdict
from gateway.batches.spool import SpooledRequest
from gateway.config.files import writing

_RESUME_HINT = "Fix that, then run the same command to resume."
_AFTER_PREFIX = r"(\d{1,12})(?:_([0-9a-f]+)_([0-9a-f]+))?"


class ForeignContent(SetupError):
    """An output file has a line that is no result of this job."""


class Record(NamedTuple):
    content: bytes
    offset: int
    # The start of the result's id, such as batch_req_v2_JOB_.
    prefix: str
    number: int
    model_hash: str
    weights_hash: str
    verdict: Verdict

    @property
    def succeeded(self) -> bool:
        return self.verdict is not Verdict.FAILED


def id_prefix(job_id: str, version: int = 2) -> str:
    return f"batch_req_v{version}_{job_id}_"


class OutputFile:
    """A file of results, locked for appending. Read its `records` before adding one."""

    def __init__(
        self, path: Path, prefixes: Collection[str], count: int, layout: Layout | None = None
    ) -> None:
        self._path, self._count, self._layout = path, count, layout or JsonLayout()
        self._header = self._layout.header
        self._starts = list(map(self._layout.start_of, prefixes))
        self._id_pattern = re.compile(f"({'|'.join(prefixes)}){_AFTER_PREFIX}")
        self._explaining_errors = partial(writing, path, _RESUME_HINT)
        with self._explaining_errors():
            self._file = _open_locked(expand(path))

    @property
    def size_bytes(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        # Closing fails only after a failed write, which has already been reported.
        with suppress(OSError):
            self._file.close()

    def add(self, name: str, request: SpooledRequest, result: Result) -> None:
        with self._explaining_errors():
            self._file.write(self._layout.encode(name, request, result))
            self._file.flush()

    def records(self) -> Iterator[Record]:
        """Yield each whole record, and then cut off one that a killed run left half written."""
        with self._explaining_errors():
            self._file.seek(0)
            header = self._file.read(len(self._header))
            if not self._header.startswith(header):
                raise self._foreign_content(1)
            content, quotes, number = bytearray(), 0, 0
            for number, line in enumerate(self._file, self._header.count(b"\n") + 1):
                content += line
                # After an odd number of quotes, a line break is inside a CSV cell and ends no row.
                quotes += line.count(b'"') if self._layout.has_quotes else 0
                if line.endswith(b"\n") and quotes % 2 == 0:
                    if content.strip():
                        yield self._parse(bytes(content), number)
                    content.clear()
            # What is left must be the start of a record, or the NUL bytes that a power cut leaves.
            cut = content.rstrip(b"\0").strip()
            if not any(start.startswith(cut[: len(start)]) for start in self._starts):
                raise self._foreign_content(number)
            self._file.seek(self._file.truncate(self._file.tell() - len(content)))
            self._file.write(self._header[len(header) :])
            self._file.flush()

    def remove(self, is_removed: Callable[[Record], bool], backup: Path | None) -> None:
        if backup:
            with self._explaining_errors():
                shutil.copy(expand(self._path), expand(backup))
        self._rewrite(record.content for record in self.records() if not is_removed(record))

    def remove_foreign_lines(self) -> None:
        """Keep only the lines that are whole results of this job. The file must be JSON lines."""

        def sound_lines() -> Iterator[bytes]:
            self._file.seek(0)
            for number, line in enumerate(self._file, 1):
                with suppress(ForeignContent):
                    if line.endswith(b"\n"):
                        yield self._parse(line, number).content

        self._rewrite(sound_lines())

    def sort(self) -> None:
        """Put the records in the input's order."""
        offsets, sizes = array("Q", [0]) * self._count, array("Q", [0]) * self._count
        for record in self.records():
            offsets[record.number], sizes[record.number] = record.offset, len(record.content)
        if any(first > second for first, second in pairwise(filter(None, offsets))):
            self._rewrite(map(partial(os.pread, self._file.fileno()), sizes, offsets))

    def _rewrite(self, contents: Iterable[bytes]) -> None:
        """Replace the file's records atomically, so that a kill meanwhile loses nothing."""
        target = expand(self._path).resolve()
        with self._explaining_errors(), replacing(target) as draft:
            shutil.copymode(target, draft)
            copy = _open_locked(draft)
            copy.write(self._header)
            copy.writelines(contents)
            copy.flush()
            os.fsync(copy.fileno())
        self.close()
        self._file = copy

    def _parse(self, content: bytes, line: int) -> Record:
        try:
            name, verdict = self._layout.decode(content)
        except ValueError:
            raise self._foreign_content(line) from None
        match = self._id_pattern.fullmatch(name)
        if not match or int(match[2]) >= self._count:
            raise self._foreign_content(line)
        prefix, number, model, weights = match.groups("")
        offset = self._file.tell() - len(content)
        return Record(content, offset, prefix, int(number), model, weights, verdict)

    def _foreign_content(self, line: int) -> ForeignContent:
        return ForeignContent(
            f"{self._path}, line {line}, is something other than this job's results. Changing "
            "the requests, the sampling flags or the weights makes a different job.",
            "Give the first run's input, model and flags; or name another output.",
        )


def _open_locked(path: Path) -> BinaryIO:
    # Results are as sensitive as the prompts, so only the owner can read a new file.
    file = open(path, "a+b", opener=partial(os.open, mode=0o600))  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise SetupError(f"Another kvgate is writing {path}.", "Let it finish.") from None
    return file
