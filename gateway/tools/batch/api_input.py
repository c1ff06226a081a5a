"""Checks the input of a batch of the Batches API, and finds all that is wrong with it."""

import sqlite3
from contextlib import suppress
from itertools import islice
from pathlib import Path

from engines.errors import SetupError, causes_of
from gateway.batches.records import Batch, BatchError
from gateway.config.files import LineError
from gateway.errors import BadRequest, UnknownModel
from gateway.fleet.names import ModelNames, Target
from gateway.tools.batch import input_file
from gateway.tools.batch.input_line import BadLine
from gateway.tools.batch.spool import Defaults, Spool
from gateway.tools.client import GatewayClient, Refusal

MAX_ERRORS = 100
MAX_MESSAGE_LENGTH = 1000
MAX_MODELS = 100
MAX_MODEL_LENGTH = 1000


class _TooManyErrors(Exception):
    pass


class ApiInput:
    """A batch's requests, or its errors. The input file must be in the working folder.

    A SetupError from here is no fault of the input, and the batch can try again later.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        # Messages name the input by its path, which must not show the data folder to the client.
        self._path = Path(batch.input_file_id)
        self._errors: list[BatchError] = []
        self.spool = self._read()

    @property
    def errors(self) -> list[BatchError]:
        return sorted(self._errors, key=lambda error: error.line or 0)

    def close(self) -> None:
        if self.spool:
            self.spool.close()

    def served_models(self, client: GatewayClient) -> dict[str, str]:
        """Map each model's name in the input to the name to send. A missing name is ""."""
        served = {}
        models = self.spool.models() if self.spool else ()
        with suppress(_TooManyErrors):
            for count, (line, asked) in enumerate(islice(models, MAX_MODELS + 1)):
                name = asked or ""
                try:
                    if count == MAX_MODELS:
                        raise _bad_model(f"a batch may name {MAX_MODELS} models")
                    if not isinstance(name, str) or len(name) > MAX_MODEL_LENGTH:
                        raise _bad_model("its model is not a model's name")
                    served[name] = self._served_as(name, client)
                except BadLine as fault:
                    self._note(line, fault)
        return served

    def known_as(self, name: str) -> str:
        """Return the name or the pattern that stood for a model when the batch was made."""
        return ModelNames({each: Target(each) for each in self._batch.models}).target(name).model

    def _served_as(self, name: str, client: GatewayClient) -> str:
        try:
            return str(client.model(name)["id"])
        except Refusal as refusal:
            if refusal.status not in (400, 404):
                raise
            if self.known_as(name) in self._batch.models:
                # The model is only away, and the batch will wait for it.
                return name
            raise _bad_model(refusal.cause.rstrip(".")) from None

    def _read(self) -> Spool | None:
        entries = input_file.read_api_input(self._path, self._batch.endpoint, self._note)
        try:
            return Spool(self._path, entries, Defaults(), self._note)
        except _TooManyErrors:
            pass
        except LineError as error:
            self._errors.append(BatchError("invalid_json_line", str(error), error.line))
        except SetupError as error:
            if any(isinstance(each, OSError | sqlite3.Error) for each in causes_of(error)):
                raise
            self._errors = self._errors or [BatchError(BadRequest.code, str(error))]
        return None

    def _note(self, line: int, fault: BadLine) -> None:
        if len(self._errors) == MAX_ERRORS:
            raise _TooManyErrors
        message = str(fault.at(self._path, line))[:MAX_MESSAGE_LENGTH]
        self._errors.append(BatchError(fault.code, message, line, fault.param))


def _bad_model(problem: str) -> BadLine:
    return BadLine(problem, UnknownModel.code, "body.model", hint="")
