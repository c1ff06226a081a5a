"""Compares kvgate with the best of the other routers, figure by figure."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from loadtests.report import Summary

OURS = "kvgate"
# For each of these, less is better.
FIGURES: dict[str, Callable[[Summary], float | None]] = {
    "mean TTFT": lambda summary: summary.ttft.mean,
    "p99 TTFT": lambda summary: summary.ttft.p99,
    "mean end to end": lambda summary: summary.end_to_end.mean,
    "whole run": lambda summary: summary.seconds,
    "batch job": lambda summary: summary.batch_seconds,
}
_PLOTTED = ("mean TTFT", "p99 TTFT", "mean end to end")

# The summaries of a benchmark, by workload and then by router.
Results = Mapping[str, Mapping[str, Summary]]


@dataclass(frozen=True)
class Comparison:
    workload: str
    figure: str
    our_seconds: float
    best_peer: str
    peer_seconds: float
    # A latency leaves out the requests that failed, so it means little without these counts.
    our_failures: int
    peer_failures: int

    @property
    def ratio(self) -> float:
        return self.our_seconds / self.peer_seconds


def compare(results: Results) -> list[Comparison]:
    """Each figure is compared with the peer that did best on that figure."""
    comparisons = []
    for workload, summaries in results.items():
        failures = {router: sum(each.failures.values()) for router, each in summaries.items()}
        for figure, read in FIGURES.items():
            seconds = {
                router: value
                for router, summary in summaries.items()
                if (value := read(summary)) and not math.isnan(value)
            }
            ours = seconds.pop(OURS, None)
            if ours and seconds:
                peer = min(seconds, key=seconds.__getitem__)
                counts = failures[OURS], failures[peer]
                comparisons.append(Comparison(workload, figure, ours, peer, seconds[peer], *counts))
    return comparisons


def show(results: Results, caption: str, plot_path: Path | None) -> None:
    comparisons = compare(results)
    if not comparisons:
        print(f"There is nothing to compare: that needs figures of {OURS} and of another router.")
        return
    Console().print(_table(comparisons, caption))
    if plot_path:
        _plot(comparisons, caption, plot_path)


def _table(comparisons: list[Comparison], title: str) -> Table:
    rows = Table("", "", f"{OURS}, s", "best peer, s", "which is", "ratio", title=title, box=None)
    for each in comparisons:
        rows.add_row(
            Text(each.workload),
            each.figure,
            _seconds(each.our_seconds, each.our_failures),
            _seconds(each.peer_seconds, each.peer_failures),
            each.best_peer,
            f"{each.ratio:.2f}",
        )
    return rows


def _plot(comparisons: list[Comparison], caption: str, path: Path) -> None:
    """Plot kvgate's time as a share of the best peer's: with a bar for each workload."""
    from matplotlib.figure import Figure

    workloads = len({each.workload for each in comparisons})
    figure = Figure((11, 1.4 + 0.6 * workloads), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(_PLOTTED), sharey=True)
    for panel, name in zip(panels, _PLOTTED, strict=True):
        shown = [each for each in comparisons if each.figure == name]
        ratios = [each.ratio for each in shown]
        colours = ["tab:blue" if ratio <= 1 else "tab:orange" for ratio in ratios]
        panel.barh([each.workload for each in shown], ratios, height=0.6, color=colours)
        widest = max([1, *ratios])
        for row, each in enumerate(shown):
            ours = _seconds(each.our_seconds, each.our_failures)
            peer = _seconds(each.peer_seconds, each.peer_failures)
            label = f"{each.ratio:.2f} = {ours} s / {peer} s\nagainst {each.best_peer}"
            panel.text(widest * 1.05, row, label, va="center", fontsize="small")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=name, xlim=(0, widest * 2.1), xticks=[0, 1])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(caption, fontsize="medium")
    figure.supxlabel(f"{OURS}'s time divided by the best peer's; less is better", fontsize="medium")
    figure.savefig(path)


def _seconds(seconds: float, failures: int) -> str:
    return f"{seconds:.2f}" + (f" ({failures} failed)" if failures else "")
