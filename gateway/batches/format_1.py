"""Resumes a job of kvgate 0.1.0 or 0.2.0, which left some of a line's fields out of its request.

Each result's id holds the job's id, which is a hash of all the requests as they were sent. So to
recognise an old output file, this module rebuilds the requests as those releases did. If a rebuilt
request differs from today's, its result answers an incomplete question, and is asked for again.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from engines.paths import expand
from gateway.batches import input_line
from gateway.batches.input_line import CONTEXT, INSTRUCTION, PROMPT_NAMES, Defaults, InputEntry
from gateway.batches.output_file import Record, id_prefix
from gateway.batches.results import Results
from gateway.batches.spool import Spool

log = logging.getLogger(__name__)

# 0.1.0 and 0.2.0 sent only these options of a JSON line, in this order. They sent none from a CSV.
_OPTIONS = (
    *("model", "max_tokens", "temperature", "top_p", "seed", "stop", "response_format", "tools"),
    *("max_completion_tokens", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "tool_choice", "reasoning_effort", "chat_template_kwargs"),
)


class EarlierJob:
    """A job's requests as one earlier release sent them."""

    def __init__(self, source: Path, *, knew_alpaca: bool) -> None:
        self.spool = Spool(source)
        self._knew_alpaca = knew_alpaca
        # `differs[n]` is 1 if that release sent request n with another body than kvgate sends now.
        self.differs = bytearray()

    def add(self, entry: InputEntry, defaults: Defaults) -> None:
        body = self._as_sent(entry).body_to_send(defaults)
        if "background" in body:
            body["background"] = entry.body["background"]
        self.spool.add(entry, body)
        self.differs.append(body != entry.body_to_send(defaults))

    def _as_sent(self, entry: InputEntry) -> InputEntry:
        if not (fields := entry.fields):
            return entry
        kept = ("messages",) if entry.is_table_row else ("messages", *_OPTIONS)
        body: dict[str, Any] = {name: entry.body[name] for name in kept if name in entry.body}
        name = next((name for name in PROMPT_NAMES if isinstance(fields.get(name), str)), "input")
        prompt = fields.get(name)
        is_alpaca = name == "input" or (name == "text" and input_line.has_worked_example(fields))
        if entry.prompt and INSTRUCTION in fields and is_alpaca and self._knew_alpaca:
            parts = fields[INSTRUCTION], fields.get("input") or fields.get(CONTEXT)
            prompt = "\n\n".join(filter(None, parts))
        return replace(entry, body=body, prompt=entry.prompt and prompt)


def earlier_jobs(source: Path, output: Path) -> list[EarlierJob]:
    """Return an `EarlierJob` for each of 0.1.0 and 0.2.0, if one of them wrote the output file.

    Both are needed, because the file does not say which release it was.
    """
    with suppress(OSError):
        if expand(output).is_file():
            with expand(output).open("rb") as file:
                if b"batch_req_v1" in file.read(4096):
                    return [EarlierJob(source, knew_alpaca=knew) for knew in (False, True)]
    return []


def discard_wrong_answers(
    results: Results, jobs: list[EarlierJob], job_ids: list[str], output: Path
) -> None:
    differs = {id_prefix(id, version=1): job.differs for id, job in zip(job_ids, jobs, strict=True)}

    def is_wrong(record: Record) -> bool:
        return record.prefix in differs and bool(differs[record.prefix][record.number])

    backup = output.with_name(f"{output.name}.format-1")
    if count := results.discard(is_wrong, backup):
        cause = f"An earlier kvgate left fields out of {count} request(s)"
        log.warning("%s, which are sent again in full. Its results are kept in %s", cause, backup)
