"""Summarizes a benchmark run for a table, a JSON file or a plot."""

import importlib.util
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from rich.markup import escape
from rich.table import Table
from rich.text import Text

from engines.errors import SetupError
from gateway.tools.terminal import progress_bar
from loadtests.replay import Result, Run
from loadtests.workloads import Conversation


@dataclass(frozen=True)
class Spread:
    """The mean and percentiles of a set of measurements."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        ordered = sorted(values) or [math.nan]
        ranks = (math.ceil(share * len(ordered)) - 1 for share in (0.5, 0.9, 0.99, 1))
        return cls(fmean(ordered), *(ordered[rank] for rank in ranks))


@dataclass(frozen=True)
class Summary:
    """The figures of one run. Latencies are in seconds, and leave out failures and batch rows."""

    requests: int
    failures: dict[str, int]
    ttft: Spread
    end_to_end: Spread
    requests_per_second: float
    output_tokens_per_second: float
    cached_share: float
    seconds: float
    batch_seconds: float | None

    @classmethod
    def of(cls, run: Run) -> "Summary":
        done = [result for result in run.results if not result.failure]
        timed = _timed(run)
        return cls(
            len(run.results),
            dict(Counter(result.failure for result in run.results if result.failure)),
            Spread.of([result.first_token for result in timed]),
            Spread.of([result.end for result in timed]),
            len(done) / run.seconds,
            sum(result.output_tokens for result in done) / run.seconds,
            sum(r.cached_tokens for r in done) / (sum(r.prompt_tokens for r in done) or 1),
            run.seconds,
            run.batch_seconds,
        )


def _timed(run: Run) -> list[Result]:
    return [result for result in run.results if not (result.failure or result.is_batch)]


def summarize(runs: Mapping[str, Run]) -> dict[str, Summary]:
    return {name: Summary.of(run) for name, run in runs.items()}


def progress(
    label: str, conversations: Sequence[Conversation]
) -> AbstractContextManager[Callable[[], None]]:
    return progress_bar(label, sum(map(len, conversations)))


def table(summaries: Mapping[str, Summary], title: str | None = None) -> Table:
    rows = Table("", *map(escape, summaries), title=Text(title) if title else None, box=None)
    every = summaries.values()
    for label, name in (("TTFT", "ttft"), ("end to end", "end_to_end")):
        for figure in ("mean", "p50", "p90", "p99", "max"):
            values = (getattr(getattr(summary, name), figure) for summary in every)
            rows.add_row(f"{label} {figure}, s", *(f"{value:.3f}" for value in values))
    rows.add_row("whole run, s", *(f"{s.seconds:.1f}" for s in every))
    if all(s.batch_seconds for s in every):
        rows.add_row("batch job, s", *(f"{s.batch_seconds:.1f}" for s in every))
    rows.add_row("requests/s", *(f"{s.requests_per_second:.2f}" for s in every))
    rows.add_row("output tokens/s", *(f"{s.output_tokens_per_second:.0f}" for s in every))
    rows.add_row("prompt tokens cached", *(f"{s.cached_share:.1%}" for s in every))
    rows.add_row("failed", *(f"{sum(s.failures.values())} of {s.requests}" for s in every))
    for failure in dict.fromkeys(failure for summary in every for failure in summary.failures):
        rows.add_row(Text(f"  {failure}"), *(str(s.failures.get(failure, 0)) for s in every))
    return rows


def require_plotting() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise SetupError("A plot needs matplotlib.", 'Install kvgate with the extra: ".[plot]".')


def plot(runs: Mapping[str, Mapping[str, Run]], caption: str, path: Path) -> None:
    """Plot the distribution of TTFT, with a panel for each workload and a curve for each router."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, PercentFormatter

    figure = Figure((3.6 * len(runs) + 1, 3.6), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for panel, (workload, by_router) in zip(panels, runs.items(), strict=True):
        for name, run in by_router.items():
            if waits := [result.first_token for result in _timed(run)]:
                panel.ecdf(waits, label=f"{name}: mean {fmean(waits):.2f} s".replace("$", ""))
        panel.set(title=workload, xscale="log", xlabel="time to first token, s")
        panel.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.25)
        panel.legend(loc="lower right", fontsize="small")
    panels[0].set_ylabel("requests")
    figure.suptitle(caption, fontsize="medium")
    figure.savefig(path)
