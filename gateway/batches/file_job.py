"""The job of `kvgate batch`, from its input file to its output file."""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from gateway.batches import format_1, input_file
from gateway.batches.input_line import CHAT, ID_NAMES, BadLine, Defaults, InputEntry, at_line
from gateway.batches.models import JobModels
from gateway.batches.output_csv import TableLayout, layout_for
from gateway.batches.output_format import Verdict
from gateway.batches.prompt_template import PromptTemplate
from gateway.batches.reply_schema import ReplySchema
from gateway.batches.results import Results
from gateway.batches.spool import Spool

log = logging.getLogger(__name__)

# Data sets often have a reference answer and bookkeeping fields beside each question. These may be
# left out of the request. Any other unused field is an error, since it may be part of the prompt.
_ANSWER_NAMES = ("output", "answer", "answers", "response", "completion", "solution", "label")
_RECORD_NAMES = (*ID_NAMES, "category", "split", "index", "idx", "note")


class FileJob(ExitStack):
    """One run of `kvgate batch`. Call `read` first, and `open` once the models are known."""

    results: Results
    default_model: str | None

    def __init__(
        self,
        source: Path,
        output: Path,
        *,
        retry_failed: bool = False,
        template: PromptTemplate | None = None,
        schema: ReplySchema | None = None,
    ) -> None:
        super().__init__()
        self._template, self._schema = template, schema
        self._layout = layout_for(output, schema, has_template=bool(template))
        self._table = self._layout if isinstance(self._layout, TableLayout) else None
        self.spool = self.enter_context(closing(Spool(source)))
        self.is_open = False
        self._output, self._retry_failed = output, retry_failed
        self._earlier_jobs = format_1.earlier_jobs(source, output)
        for earlier in self._earlier_jobs:
            self.callback(earlier.spool.close)

    def read(self, defaults: Defaults, ignored_fields: Collection[str] = ()) -> None:
        if self._table:
            # Each answer is written into its input's row, so the rows need no unique ids.
            ignored_fields = [*ignored_fields, *ID_NAMES]
        for entry in input_file.read(self.spool.source, ignored_fields, self._template):
            with at_line(self.spool.source, entry.line):
                _require_whole_question(entry, defaults)
                if self._schema:
                    _ask_for(self._schema, entry)
                cells = self._table.keep(entry.row) if self._table else b""
                self.spool.add(entry, entry.body_to_send(defaults), cells)
                for earlier in self._earlier_jobs:
                    earlier.add(entry, defaults)
        self.spool.sort()

    def open(self, models: JobModels) -> None:
        """Lock the output file, and find the results of earlier runs in it."""
        models.require_served(self.spool, models.default)
        earlier_ids = [models.job_id(earlier.spool) for earlier in self._earlier_jobs]
        job_id = models.job_id(self.spool)
        results = Results([self._output], job_id, self.spool.count, earlier_ids, self._layout)
        self.results, self.default_model = self.enter_context(closing(results)), models.default
        if results.succeeded:
            self.check(models)
        if self._earlier_jobs:
            log.info("An earlier kvgate began this job, and did not note which weights answered")
            format_1.discard_wrong_answers(results, self._earlier_jobs, earlier_ids, self._output)
        if self._retry_failed:
            results.discard(lambda record: record.verdict in (Verdict.FAILED, Verdict.UNFIT))
        self.done_before, self.is_open = self.spool.count - results.left, True

    def check(self, models: JobModels) -> None:
        """Raise SetupError if a request's model is not served, or its weights have changed."""
        models.require_served(self.spool, self.default_model)
        for _, name in self.spool.models():
            self.results.require_weights(name, models.weights_of(name or str(self.default_model)))

    def finish(self) -> None:
        """Sort an output table into the input's order. Its rows were added as replies arrived."""
        if self._table:
            self.results.sort()

    def summary(self, run_seconds: float) -> Iterator[str]:
        results, count = self.results, self.spool.count
        done = count - results.left
        yield f"{done} of {count} results are in {self._output}, {results.failed} of them failed."
        verdicts = results.verdicts()
        cut_off, unfit = verdicts[Verdict.CUT_OFF], verdicts[Verdict.UNFIT]
        if self._schema:
            yield f"{cut_off} were cut off at the token limit, and {unfit} do not fit the schema."
        elif cut_off or self._template:
            yield f"{cut_off} were cut off at the token limit."
        if self.done_before:
            yield f"{self.done_before} were there already."
        if results.first_failure:
            yield f"The first to fail was {results.first_failure}. The output says why."
        if results.left:
            yield "Run the same command again to resume."
        elif self.done_before < count:
            yield f"This run took {run_seconds:.1f} s."
        if unfit:
            yield "Add --retry-failed to ask again for those that failed or do not fit."
        elif results.failed:
            yield "Add --retry-failed to send the failed requests again."


def _ask_for(schema: ReplySchema, entry: InputEntry) -> None:
    if entry.url not in (CHAT, "/v1/completions"):
        raise BadLine(f"--json-schema is for chats and completions, and it goes to {entry.url}")
    if own := [name for name in ("response_format", "structured_outputs") if entry.body.get(name)]:
        raise BadLine(f"it has a {own[0]} of its own", hint="Remove that, or --json-schema.")
    entry.body["response_format"] = schema.response_format


def _require_whole_question(entry: InputEntry, defaults: Defaults) -> None:
    # With a system prompt, the task may be to grade the answer, so dropping that field is an error.
    answers = () if entry.system or defaults.system else _ANSWER_NAMES
    if dropped := input_file.listed(set(entry.unused).difference(_RECORD_NAMES, answers)):
        hint = f"Put that in the prompt, or leave it out with --ignore-fields {dropped}."
        raise BadLine(f"the model would not get its {dropped}", hint=hint)
