"""The output file, which is also the record of what has been done.

Each result's id is batch_req_v1_JOB_NUMBER. So the file alone says whose it is and what is left,
and there is no second file to fall out of step with it.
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

_OTHER_FORMATS = (".tsv", ".xls", ".xlsx", ".parquet", ".gz", ".zst", ".zip")


class Results:
    def __init__(self, path: Path, identity: str, count: int) -> None:
        if str(path) == "-" or path.suffix.lower() in _OTHER_FORMATS:
            raise SetupError(f"Results can't go to {path}.", "Name a .jsonl or .csv file.")
        self.done = bytearray(count)
        self.failed = 0
        self.first_failure: str | None = None  # of this run
        self._path = path
        self._prefix = f"batch_req_v1_{identity}_"
        self._is_csv = path.suffix.lower() == ".csv"
        self._header = output_format.csv_header() if self._is_csv else b""
        self._opening = (
            f'"{self._prefix}' if self._is_csv else f'{{"id": "{self._prefix}'
        ).encode()
        self._files = ExitStack()
        self._end = 0  # of the last whole record that was found
        try:
            with self._explained():
                self._file = self._lock(expand(path))
                self._take_stock()
        except SetupError:
            self.close()
            raise

    @property
    def left(self) -> int:
        return self.done.count(0)

    def close(self) -> None:
        with suppress(OSError):  # already reported, by the write that failed
            self._files.close()

    def add(self, request: Request, outcome: Outcome) -> None:
        name = f"{self._prefix}{request.number}"
        record = (output_format.as_csv if self._is_csv else output_format.as_json)(
            name, request, outcome
        )
        with self._explained():
            self._file.write(record)
            self._file.flush()
        self.done[request.number] = 1
        if outcome.problem is not None:
            self.failed += 1
            # Not its message, in which an engine may quote the prompt.
            cause = f"HTTP {outcome.status}" if outcome.status else "no reply"
            self.first_failure = self.first_failure or f"{request.custom_id}: {cause}"

    def forget_failures(self) -> None:
        """A copy without them takes the file's place, so that a kill meanwhile costs nothing."""
        target = expand(self._path).resolve()
        draft = target.with_name(f".{target.name}.draft")
        with self._explained():
            copy = self._lock(draft)
            copy.truncate(0)
            shutil.copymode(target, draft)
            copy.write(self._header)
            for record, number, is_served in self._earlier():
                self.done[number] = is_served
                copy.write(record if is_served else b"")
            copy.flush()
            os.fsync(copy.fileno())
            draft.replace(target)
        self._file, self.failed = copy, 0

    def _lock(self, path: Path) -> BinaryIO:
        file = self._files.enter_context(path.open("a+b"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    def _take_stock(self) -> None:
        """Note what an earlier run has done, and cut off a record that it left half written."""
        self._file.seek(0)
        if not self._header.startswith(found := self._file.read(len(self._header))):
            raise self._not_ours(1)
        self._end = len(found) if found == self._header else 0
        for _, number, is_served in self._earlier():
            self.done[number] = 1
            self.failed += not is_served
        self._file.truncate(self._end)
        self._file.write(b"" if self._end else self._header)
        self._file.flush()

    def _earlier(self) -> Iterator[tuple[bytes, int, bool]]:
        """Each whole record, its request's number, and whether that was served."""
        opening = self._opening
        ours = re.compile(re.escape(opening) + rb'(\d{1,12})",(?: "error": (null)|"(200)")?')
        self._file.seek(len(self._header))
        for line, record, is_whole in self._records():
            if not is_whole and opening.startswith(record.rstrip(b"\0")[: len(opening)]):
                return
            if (match := ours.match(record)) and int(match[1]) < len(self.done):
                yield record, int(match[1]), bool(match[2] or match[3])
            elif record.strip():
                raise self._not_ours(line)
            self._end = self._file.tell()

    def _records(self) -> Iterator[tuple[int, bytes, bool]]:
        """With the line on which each ends, and whether it does end."""
        pieces: list[bytes] = []
        quotes = number = 0
        for number, line in enumerate(self._file, 1 + self._is_csv):
            pieces.append(line)
            quotes += line.count(b'"') if self._is_csv else 0
            if line.endswith(b"\n") and not quotes % 2:
                yield number, b"".join(pieces), True
                pieces = []
        if pieces:
            yield number, b"".join(pieces), False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise SetupError(f"Another kvgate is writing {self._path}.", "Let it finish.") from None
        except OSError as error:
            cause = f"Can't write {self._path}: {error.strerror or error}."
            raise SetupError(cause, "Mend that; the same command then goes on from here.") from None

    def _not_ours(self, line: int) -> SetupError:
        return SetupError(
            f"{self._path}, line {line}, is something other than this job's results. Other "
            "requests, sampling flags or weights make another job.",
            "Give the first run's input, model and flags; or name another output.",
        )
