"""Writes a job's output file, and reads it back to resume an interrupted job.

Each result's id is batch_req_v1_JOB_NUMBER. So the file alone says which job wrote it and which
requests remain, and there is no separate state file that could disagree with it.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from engines.errors import SetupError
from engines.paths import expand
from gateway.tools.batch import output_format
from gateway.tools.batch.output_format import Outcome
from gateway.tools.batch.spool import Request

_UNSUPPORTED_SUFFIXES = (".tsv", ".xls", ".xlsx", ".parquet", ".gz", ".zst", ".zip")


class Results:
    """A job's output file, locked for appending, and which requests have a result in it."""

    def __init__(self, path: Path, identity: str, count: int) -> None:
        if str(path) == "-" or path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            raise SetupError(f"Results can't go to {path}.", "Name a .jsonl or .csv file.")
        # `done[n]` is 1 once request number n has a result.
        self.done = bytearray(count)
        self.failed = 0
        # Describes the first failure of this run only. The count of failures includes earlier runs.
        self.first_failure: str | None = None
        self._path = path
        self._prefix = f"batch_req_v1_{identity}_"
        self._is_csv = path.suffix.lower() == ".csv"
        self._header = output_format.csv_header() if self._is_csv else b""
        before_id = '"' if self._is_csv else '{"id": "'
        self._record_start = f"{before_id}{self._prefix}".encode()
        self._files = ExitStack()
        # This is the file offset at which the last complete record ends.
        self._end_offset = 0
        try:
            with self._explain_os_errors():
                self._file = self._lock(expand(path))
                self._resume()
        except SetupError:
            self.close()
            raise

    @property
    def left(self) -> int:
        return self.done.count(0)

    @property
    def succeeded(self) -> int:
        return self.done.count(1) - self.failed

    @property
    def size_bytes(self) -> int:
        return self._file.tell()

    def records(self, *, succeeded: bool) -> Iterator[bytes]:
        """Yield the records of either the successes or the failures."""
        return (record for record, _, is_ok in self._earlier_results() if is_ok == succeeded)

    def close(self) -> None:
        # Closing fails only after a failed write, which has already been reported.
        with suppress(OSError):
            self._files.close()

    def add(self, request: Request, outcome: Outcome) -> None:
        name = f"{self._prefix}{request.number}"
        encode = output_format.as_csv if self._is_csv else output_format.as_json
        record = encode(name, request, outcome)
        with self._explain_os_errors():
            self._file.write(record)
            self._file.flush()
        self.done[request.number] = 1
        if outcome.problem is not None:
            self.failed += 1
            # The engine's error message is left out, because it may quote the prompt.
            cause = f"HTTP {outcome.status}" if outcome.status else "no reply"
            self.first_failure = self.first_failure or f"{request.custom_id}: {cause}"

    def forget_failures(self) -> None:
        """Remove the failed results from the file, so that their requests are sent again.

        A finished copy replaces the file, so nothing is lost if the process is killed meanwhile.
        """
        target = expand(self._path).resolve()
        draft = target.with_name(f".{target.name}.draft")
        with self._explain_os_errors():
            copy = self._lock(draft)
            copy.truncate(0)
            shutil.copymode(target, draft)
            copy.write(self._header)
            for record, number, succeeded in self._earlier_results():
                if succeeded:
                    copy.write(record)
                self.done[number] = succeeded
            copy.flush()
            os.fsync(copy.fileno())
            draft.replace(target)
        self._file = copy
        self.failed = 0

    def _lock(self, path: Path) -> BinaryIO:
        file = self._files.enter_context(path.open("a+b"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    def _resume(self) -> None:
        """Note what an earlier run has done, and cut off a record that it left half written."""
        self._file.seek(0)
        found = self._file.read(len(self._header))
        if not self._header.startswith(found):
            raise self._foreign_content_error(1)
        self._end_offset = len(found) if found == self._header else 0
        for _, number, succeeded in self._earlier_results():
            self.done[number] = 1
            if not succeeded:
                self.failed += 1
        self._file.truncate(self._end_offset)
        if self._end_offset == 0:
            self._file.write(self._header)
        self._file.flush()

    def _earlier_results(self) -> Iterator[tuple[bytes, int, bool]]:
        """Yield each complete record, its request's number, and whether the request succeeded."""
        start = self._record_start
        pattern = re.compile(re.escape(start) + rb'(\d{1,12})",(?: "error": (null)|"(200)")?')
        self._file.seek(len(self._header))
        for line, record, is_complete in self._records():
            # A crash can leave the last record cut short, or padded with NUL bytes.
            if not is_complete and start.startswith(record.rstrip(b"\0")[: len(start)]):
                return
            match = pattern.match(record)
            if match and int(match[1]) < len(self.done):
                yield record, int(match[1]), bool(match[2] or match[3])
            elif record.strip():
                raise self._foreign_content_error(line)
            self._end_offset = self._file.tell()

    def _records(self) -> Iterator[tuple[int, bytes, bool]]:
        """Yield each record's last line number, its bytes, and whether it is complete."""
        pieces: list[bytes] = []
        quotes = number = 0
        first_line = 2 if self._is_csv else 1
        for number, line in enumerate(self._file, first_line):
            pieces.append(line)
            if self._is_csv:
                # After an odd number of quotes, a line break is inside a CSV cell and ends no row.
                quotes += line.count(b'"')
            if line.endswith(b"\n") and quotes % 2 == 0:
                yield number, b"".join(pieces), True
                pieces = []
        if pieces:
            yield number, b"".join(pieces), False

    @contextmanager
    def _explain_os_errors(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise SetupError(f"Another kvgate is writing {self._path}.", "Let it finish.") from None
        except OSError as error:
            cause = f"Can't write {self._path}: {error.strerror or error}."
            raise SetupError(cause, "Fix that, then run the same command to resume.") from None

    def _foreign_content_error(self, line: int) -> SetupError:
        return SetupError(
            f"{self._path}, line {line}, is something other than this job's results. Changing "
            "the requests, the sampling flags or the weights makes a different job.",
            "Give the first run's input, model and flags; or name another output.",
        )
