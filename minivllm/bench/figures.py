"""Rates and percentiles, from the rounds of one workload on one server."""

import itertools
import statistics
from collections import Counter
from dataclasses import dataclass

from minivllm.bench.load import Round, Timed
from minivllm.bench.workloads import Workload

Percentiles = dict[str, float]  # empty if there was nothing to time


@dataclass(frozen=True)
class Figures:
    server: str
    workload: Workload
    tokens_per_s: float  # of the output, or of the prompts if that is all the work
    rounds: list[float]  # the same, for each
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


def figures(server: str, workload: Workload, rounds: list[Round], first: list[Round]) -> Figures:
    """Rates are medians over the rounds. Percentiles are over all their successful requests."""
    good = [timed for each in rounds for timed in _good(each)]
    counts = 1 if workload.counts_prompts else 0
    rates, theirs = ([_rates(each)[counts] for each in side] for side in (rounds, first))
    ratios = [a / b for a, b in zip(theirs, rates, strict=True) if b]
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
        short_replies=sum(timed.output_tokens < timed.asked for timed in good),
        replies_without_usage=sum(timed.usage is None for timed in good),
    )


def _good(each: Round) -> list[Timed]:
    return [timed for timed in each.requests if not timed.error]


def _rates(each: Round) -> list[float]:
    good = _good(each)
    prompts = sum(timed.usage["prompt_tokens"] for timed in good if timed.usage)
    return [n / each.seconds for n in (sum(t.output_tokens for t in good), prompts, len(good))]


def _percentiles(seconds: list[float]) -> Percentiles:
    if not seconds:
        return {}
    cuts = statistics.quantiles(seconds * (1 + (len(seconds) == 1)), n=100, method="inclusive")
    found = {f"p{rank}": cuts[rank - 1] for rank in (50, 90, 99)}
    return {k: 1000 * v for k, v in (found | {"mean": statistics.fmean(seconds)}).items()}
