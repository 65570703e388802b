"""Latency against throughput: a line for each server and workload, a point for each load."""

from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from minivllm.bench.figures import Figures

PANELS = {"first_token_ms": "time to first token", "token_gap_ms": "time between tokens"}


def plot(results: list[Figures], path: Path) -> None:
    lines = defaultdict(list)
    several = len({each.workload.name for each in results}) > 1
    for each in results:
        lines[each.server + f" {each.workload.name}" * several].append(each)
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (field, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for number, (name, points) in enumerate(lines.items()):
            _line(axes, name, f"C{number}", [p for p in points if getattr(p, field)], field)
        axes.set(title=title, xlabel="tokens/s", ylabel="ms: median, shaded to p99", yscale="log")
        axes.set_xlim(0, 1.1 * max(1, *(each.tokens_per_s for each in results)))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def _line(axes: Axes, name: str, colour: str, points: list[Figures], field: str) -> None:
    rates = [each.tokens_per_s for each in points]
    medians, tails = ([getattr(each, field)[rank] for each in points] for rank in ("p50", "p99"))
    axes.plot(rates, medians, "o-", color=colour, label=name.replace("$", r"\$"))
    axes.fill_between(rates, medians, tails, color=colour, alpha=0.12, linewidth=0)
    for each, place in zip(points, zip(rates, medians, strict=True), strict=True):
        load = each.workload.title.partition(" ")[2]
        axes.annotate(load, place, (4, -10), textcoords="offset points", color=colour, size=8)
