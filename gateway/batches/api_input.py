"""Reads and validates the input file of a batch that was created through the Batches API."""

import sqlite3
from pathlib import Path
from typing import Any

from engines.errors import SetupError, causes_of
from gateway.batches.input_file import MAX_LINE_BYTES
from gateway.batches.input_line import BadLine, Defaults, from_api_line
from gateway.batches.records import Batch, BatchError, BatchStatus, Obstacle
from gateway.batches.runner import Stalled
from gateway.batches.spool import Spool
from gateway.config.files import LineError, all_lines, numbered
from gateway.errors import BadRequest, Unavailable, UnknownModel
from gateway.fleet.names import ModelNames, Target
from gateway.http.gateway_client import GatewayClient, Refusal

MAX_ERRORS = 100
MAX_MESSAGE_LENGTH = 1000
MAX_MODELS = 100
# These errors mean that the gateway or the disk failed, so the batch waits and does not fail.
_PASSING_FAILURES = Stalled, OSError, sqlite3.Error


class ApiInput:
    def __init__(self, batch: Batch, files_folder: Path, gateway: GatewayClient) -> None:
        self._batch, self._gateway = batch, gateway
        self.spool = Spool(files_folder / batch.input_file_id)
        self.close = self.spool.close
        # The /v1/models entry of each model that the input names. The key "" is the default model.
        self.cards: dict[str, dict[str, Any]] = {}

    def read(self) -> list[BatchError]:
        """Spool the requests, and return the file's errors. Other failures raise SetupError."""
        path, errors = self.spool.source, []

        def note(error: SetupError, code: str, param: str | None = None) -> None:
            # The client must not learn where the data folder is.
            message = str(error).replace(str(path), path.name)[:MAX_MESSAGE_LENGTH]
            errors.append(BatchError(code, message, getattr(error, "line", None), param))

        try:
            for number, text in numbered(all_lines(path, MAX_LINE_BYTES)):
                try:
                    self._add(number, text)
                except BadLine as fault:
                    located = LineError(path, number, fault.problem, fault.hint)
                    note(located, fault.code, fault.param)
                if len(errors) == MAX_ERRORS:
                    break
            if not errors:
                self.spool.sort()
        except LineError as error:
            note(error, "invalid_json_line")
        except SetupError as error:
            if any(isinstance(each, _PASSING_FAILURES) for each in causes_of(error)):
                raise
            note(error, BadRequest.code)
        return errors

    def start(self, batch: Batch) -> None:
        """Start a batch that is still validating, and record its models and number of requests."""
        if batch.status is BatchStatus.VALIDATING:
            names = sorted({card["id"] for card in self.cards.values()})
            weights = {name: batch.weights.get(self._known_as(name)) for name in names}
            batch.weights = {name: known for name, known in weights.items() if known}
            batch.models, batch.total = names, self.spool.count
            batch.default_model = self.cards.get("", {}).get("id")
            batch.start()

    def note_weights(self, batch: Batch) -> None:
        """Record each model's weights hash, which may have been unknown at the batch's creation."""
        batch.weights |= {c["id"]: c["weights"] for c in self.cards.values() if c.get("weights")}

    def _add(self, number: int, text: str) -> None:
        entry = from_api_line(number, text, self._batch.endpoint)
        self.spool.add(entry, body := entry.body_to_send(Defaults()))
        if self._batch.may_send and (name := body.get("model", "")) not in self.cards:
            if len(self.cards) == MAX_MODELS:
                raise _bad_model(f"a batch may name {MAX_MODELS} models")
            # The name is stored before the lookup can fail, so an unknown model is reported once.
            self.cards[name] = {"id": name or self._batch.default_model or ""}
            self.cards[name] |= self._fetch_card(self.cards[name]["id"])

    def _fetch_card(self, name: str) -> dict[str, Any]:
        try:
            return self._gateway.model(name)
        except SetupError as error:
            if not (isinstance(error, Refusal) and error.status in (400, 404)):
                raise Stalled(Obstacle(Unavailable.code, error.cause)) from None
            if self._batch.total or self._known_as(name) in self._batch.models:
                # The model was served when the batch was created, so wait for it to come back.
                return {}
            raise _bad_model(error.cause.rstrip(".")) from None

    def _known_as(self, name: str) -> str:
        """Return the entry of `batch.models` that matches a name. It may be a wildcard alias."""
        return ModelNames({each: Target(each) for each in self._batch.models}).target(name).model


def _bad_model(problem: str) -> BadLine:
    return BadLine(problem, UnknownModel.code, "body.model", hint="")
