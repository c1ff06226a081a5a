"""Appends results to a file, and reads them back to resume an interrupted job.

Each result's id is batch_req_v2_JOB_NUMBER, and a success's ends in _MODEL_WEIGHTS, two hashes. So
the file alone says which job wrote it, which requests remain and which weights have answered, and
there is no separate state file that could disagree with it. Format 1 had no hashes.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from engines.errors import SetupError
from engines.paths import expand
from gateway.tools.batch import output_format
from gateway.tools.batch.output_format import Outcome
from gateway.tools.batch.spool import Request

_UNSUPPORTED_SUFFIXES = (".tsv", ".xls", ".xlsx", ".parquet", ".gz", ".zst", ".zip")


class Record(NamedTuple):
    content: bytes
    # The start of the id, which names the format and the job.
    prefix: str
    number: int
    model_hash: str
    weights_hash: str
    succeeded: bool


_FIELDS = rb'(\d{1,12})(?:_([0-9a-f]+)_([0-9a-f]+))?",(?: "error": (null)|"(200)")?'


def id_prefix(job: str, version: int = 2) -> str:
    return f"batch_req_v{version}_{job}_"


class OutputFile:
    """A file of results, locked for appending. Read its `records` before adding one."""

    def __init__(self, path: Path, prefixes: Collection[str], count: int) -> None:
        if str(path) == "-" or path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            raise SetupError(f"Results can't go to {path}.", "Name a .jsonl or .csv file.")
        self._path = path
        self._count = count
        self._is_csv = path.suffix.lower() == ".csv"
        self._header = output_format.csv_header() if self._is_csv else b""
        before_id = '"' if self._is_csv else '{"id": "'
        self._record_starts = [f"{before_id}{prefix}".encode() for prefix in prefixes]
        self._pattern = re.compile(
            f"{re.escape(before_id)}({'|'.join(prefixes)})".encode() + _FIELDS
        )
        self._files = ExitStack()
        try:
            with self._explain_os_errors():
                self._file = self._lock(expand(path))
        except SetupError:
            self.close()
            raise

    @property
    def size_bytes(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        # Closing fails only after a failed write, which has already been reported.
        with suppress(OSError):
            self._files.close()

    def add(self, name: str, request: Request, outcome: Outcome) -> None:
        encode = output_format.as_csv if self._is_csv else output_format.as_json
        with self._explain_os_errors():
            self._file.write(encode(name, request, outcome))
            self._file.flush()

    def records(self) -> Iterator[Record]:
        """Yield each complete record, and then cut off one that a run has left half written."""
        with self._explain_os_errors():
            self._file.seek(0)
            found = self._file.read(len(self._header))
            if not self._header.startswith(found):
                raise self._foreign_content_error(1)
            end_offset = len(found) if found == self._header else 0
            for line, content, is_complete in self._pieces():
                if not is_complete and self._is_cut_record(content):
                    break
                if content.strip():
                    yield self._parse(content, line)
                end_offset = self._file.tell()
            self._file.truncate(end_offset)
            self._file.seek(end_offset)
            if end_offset == 0:
                self._file.write(self._header)
            self._file.flush()

    def keep_only(self, is_kept: Callable[[Record], bool], backup: Path | None = None) -> None:
        """Remove records. A finished copy replaces the file, so a kill meanwhile loses nothing."""
        target = expand(self._path).resolve()
        draft = target.with_name(f".{target.name}.draft")
        with self._explain_os_errors():
            if backup:
                shutil.copy(target, expand(backup))
            copy = self._lock(draft)
            copy.truncate(0)
            shutil.copymode(target, draft)
            copy.write(self._header)
            copy.writelines(record.content for record in self.records() if is_kept(record))
            copy.flush()
            os.fsync(copy.fileno())
            draft.replace(target)
        self._file = copy

    def _lock(self, path: Path) -> BinaryIO:
        # Results hold what the prompts do, so a new file is private.
        opener = partial(os.open, mode=0o600)
        file = self._files.enter_context(open(path, "a+b", opener=opener))  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    def _is_cut_record(self, content: bytes) -> bool:
        # A crash can leave the last record cut short, or padded with NUL bytes.
        written = content.rstrip(b"\0")
        return any(start.startswith(written[: len(start)]) for start in self._record_starts)

    def _parse(self, content: bytes, line: int) -> Record:
        match = self._pattern.match(content)
        if not match or int(match[2]) >= self._count:
            raise self._foreign_content_error(line)
        prefix, number, model, weights, *success = map(bytes.decode, match.groups(b""))
        return Record(content, prefix, int(number), model, weights, any(success))

    def _pieces(self) -> Iterator[tuple[int, bytes, bool]]:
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
