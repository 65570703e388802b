"""Rates and percentiles from the rounds of one workload on one server, and their table."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from minivllm.bench.load import RequestTiming, Round, Workload
from minivllm.utils.terminal import print_table

HEADINGS = ("workload", "server", "tokens/s", "range", "first token", "token gap", "total")
Percentiles = dict[str, float]  # empty if there was nothing to time


@dataclass(frozen=True)
class Figures:
    server: str
    workload: Workload
    tokens_per_s: float  # of the output, or of the prompts if that is all the work
    rounds: list[float]  # `tokens_per_s` of each round
    first_over_this: float | None  # the median of the first server's ratios, round by round
    output_tokens_per_s: float
    prompt_tokens_per_s: float
    requests_per_s: float
    first_token_ms: Percentiles
    token_gap_ms: Percentiles
    total_ms: Percentiles
    errors: dict[str, int]
    short_replies: int
    replies_without_usage: int


def summarize(server: str, workload: Workload, rounds: list[Round], first: list[Round]) -> Figures:
    """Rates are medians over the rounds. Percentiles are over all their successful requests."""
    good = [timing for each in rounds for timing in _succeeded(each)]
    column = 1 if workload.counts_prompts else 0
    rates = [_rates(each)[column] for each in rounds]
    ratios = [_rates(each)[column] / rate for each, rate in zip(first, rates, strict=True) if rate]
    output, prompt, requests = map(statistics.median, zip(*map(_rates, rounds), strict=True))
    return Figures(
        server=server,
        workload=workload,
        tokens_per_s=statistics.median(rates),
        rounds=rates,
        first_over_this=statistics.median(ratios) if ratios else None,
        output_tokens_per_s=output,
        prompt_tokens_per_s=prompt,
        requests_per_s=requests,
        first_token_ms=_percentiles([t.arrivals[0] - t.sent_at for t in good]),
        token_gap_ms=_percentiles([b - a for t in good for a, b in itertools.pairwise(t.arrivals)]),
        total_ms=_percentiles([t.arrivals[-1] - t.sent_at for t in good]),
        errors=dict(Counter(t.error for each in rounds for t in each.requests if t.error)),
        short_replies=sum(timing.output_tokens < timing.max_tokens for timing in good),
        replies_without_usage=sum(timing.usage is None for timing in good),
    )


def _succeeded(each: Round) -> list[RequestTiming]:
    return [timing for timing in each.requests if not timing.error]


def _rates(each: Round) -> list[float]:
    """Return the output tokens, the prompt tokens and the requests a second."""
    good = _succeeded(each)
    prompts = sum(timing.usage["prompt_tokens"] for timing in good if timing.usage)
    return [n / each.seconds for n in (sum(t.output_tokens for t in good), prompts, len(good))]


def _percentiles(seconds: list[float]) -> Percentiles:
    if not seconds:
        return {}
    cuts = statistics.quantiles(seconds * (1 + (len(seconds) == 1)), n=100, method="inclusive")
    found = {f"p{rank}": cuts[rank - 1] for rank in (50, 90, 99)}
    return {k: 1000 * v for k, v in (found | {"mean": statistics.fmean(seconds)}).items()}


def print_figures(results: list[Figures]) -> None:
    several = len({each.server for each in results}) > 1
    rows = [
        (
            each.workload.title,
            each.server,
            f"{each.tokens_per_s:.1f}{' in' * each.workload.counts_prompts}",
            f"{min(each.rounds):.0f}-{max(each.rounds):.0f}",
            *map(_format_percentiles, (each.first_token_ms, each.token_gap_ms, each.total_ms)),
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


def _format_percentiles(ms: Percentiles) -> str:
    shown = [value for name, value in ms.items() if name != "mean"]
    return "/".join(f"{value:.{int(value < 100)}f}" for value in shown) or "-"
