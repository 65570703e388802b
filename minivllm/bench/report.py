"""The figures as a table, with what a reader must know about them."""

from collections.abc import Iterator

from minivllm.bench.figures import Figures, Percentiles
from minivllm.utils.tables import print_table

HEADINGS = ("workload", "server", "tokens/s", "range", "first token", "token gap", "total")


def print_figures(results: list[Figures]) -> None:
    several = len({each.server for each in results}) > 1
    rows = [
        (
            each.workload.title,
            each.server,
            f"{each.tokens_per_s:.1f}{' in' * each.workload.counts_prompts}",
            f"{min(each.rounds):.0f}-{max(each.rounds):.0f}",
            *map(_spread, (each.first_token_ms, each.token_gap_ms, each.total_ms)),
            *[f"{each.first_over_this:.2f}" if each.first_over_this else "-"] * several,
        )
        for each in results
    ]
    print_table([*HEADINGS, *["first/this"] * several], rows, names=2)
    print("Times are p50/p90/p99 in ms.")


def caveats(each: Figures) -> Iterator[str]:
    where = f"{each.workload.title} on {each.server}"
    for error, count in sorted(each.errors.items(), key=lambda entry: -entry[1])[:5]:
        yield f"{where}: {count} failed with {error}"
    if each.short_replies:
        yield f"{where}: {each.short_replies} replies ended early; does it know ignore_eos?"
    if each.replies_without_usage:
        yield f"{where}: it reports no usage, so events were counted as tokens, and prompts not"


def _spread(ms: Percentiles) -> str:
    shown = [value for name, value in ms.items() if name != "mean"]
    return "/".join(f"{value:.{int(value < 100)}f}" for value in shown) or "-"
