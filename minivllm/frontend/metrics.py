"""/metrics: the frontend's own counts and the scheduler's latest, under names close to vLLM's."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

from minivllm.frontend.gateway import Gateway
from minivllm.frontend.keys import Caller
from minivllm.frontend.outcomes import Outcomes
from minivllm.utils.histogram import Counted
from minivllm.wire.messages import Stats

PREFIX = "minivllm:"
STATUSES = ("loading", "ready", "frozen", "restarting", "stopping")

# Each with its place in /server/stats. A name that ends in _total is a counter.
FROM_STATS = {
    "num_requests_running": ("active_requests", "Choices in a worker's batch."),
    "num_requests_waiting": ("queue_depth", "Choices in the queue."),
    "num_preemptions_total": ("preemptions", "Choices sent back to the queue for want of room."),
    "prefill_tokens_total": ("totals.prefill_tokens", "Prompt tokens computed, not found cached."),
    "padding_tokens_total": ("totals.padding_rows", "Rows computed only to fill a CUDA graph."),
    "worker_busy_seconds_total": ("totals.busy_seconds", "Time spent in steps, by all workers."),
    "prefix_cache_queries_total": ("cache.queried_tokens", "Prompt tokens looked up."),
    "prefix_cache_hits_total": ("cache.hit_tokens", "Prompt tokens found."),
    "prefix_cache_hit_ratio": ("cache.hit_rate", "Hits over queries, since the model loaded."),
    "kv_cache_usage_perc": ("cache.usage", "The running choices' share of the pools, 0 to 1."),
    "kv_cache_used_bytes": ("cache.used_bytes", "KV of running choices and of the prefix cache."),
    "kv_cache_capacity_bytes": ("cache.total_bytes", "The size of the KV pools."),
    "kv_cache_evictions_total": ("cache.evictions", "Blocks dropped from the prefix cache."),
    "disk_cache_hits_total": ("cache.disk_hit_tokens", "Prompt tokens read from the disk."),
    "disk_cache_read_bytes_total": ("cache.disk_read_bytes", "Read from the disk."),
    "disk_cache_written_bytes_total": ("cache.disk_written_bytes", "Written to the disk."),
    "disk_cache_failed_reads_total": ("cache.disk_failed_reads", "Blocks cut, corrupt or gone."),
    "disk_cache_used_bytes": ("cache.disk_used_bytes", "The size of the disk's cache."),
    "disk_cache_capacity_bytes": ("cache.disk_total_bytes", "Its limit."),
    "spec_decode_num_draft_tokens_total": ("speculation.drafted_tokens", "Tokens guessed."),
    "spec_decode_num_accepted_tokens_total": ("speculation.accepted_tokens", "Right guesses."),
    "spec_decode_acceptance_ratio": ("speculation.acceptance_rate", "Of the guesses judged."),
    "spec_decode_speedup_ratio": ("speculation.speedup", "Measured against plain steps."),
}
BY_KEY = {
    "key_requests_total": ("requests", "Requests admitted."),
    "key_refusals_total": ("refusals", "Requests that got 429."),
    "key_open_requests": ("open_requests", "Requests open now."),
    "key_prompt_tokens_total": ("prompt_tokens", "As in usage."),
    "key_generation_tokens_total": ("generation_tokens", "As in usage."),
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two tokens of a choice.",
    "e2e_request_latency_seconds": "From a successful request's arrival to its end.",
    "request_prompt_tokens": "Of each successful request.",
    "request_generation_tokens": "Of each successful request.",
    "request_queue_time_seconds": "From a choice's tokenizing to its first seat in a batch.",
    "batch_size": "Choices in a step.",
    "iteration_tokens": "Tokens computed in a step, without padding.",
}
GPU_MEMORY = {
    "used_bytes": "Of the worker's GPU, by all processes.",
    "tensor_bytes": "Of the worker's GPU, by its own tensors.",
    "total_bytes": "The size of the worker's GPU.",
}


class Metrics:
    """A Prometheus collector. It reads the figures at each scrape, so a request pays nothing.

    The holder of a named key sees that key's figures, and those of its models.
    """

    def __init__(self, gateway: Gateway, caller: Caller) -> None:
        self._gateway = gateway
        self._caller = caller

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for metric in itertools.chain(self._models(), self._keys()):
            if (family := families.setdefault(metric.name, metric)) is not metric:
                family.samples += metric.samples
        yield from families.values()

    def _models(self) -> Iterator[Metric]:
        gateway = self._gateway
        stats = gateway.stats(self._caller)
        main = ModelMetrics(gateway.models.served[""].name)
        yield main.plain("healthy", "1 while /health is 200.", stats["status"] == "ok")
        restarts = {name: each["restarts"] for name, each in stats["stages"].items()}
        yield main.by("stage_restarts_total", "After crashes and freezes.", "stage", restarts)
        if "age_s" in stats:
            yield main.plain(
                "stats_age_seconds", "The age of the scheduler's figures.", stats["age_s"]
            )
        yield from main.collect(gateway.outcomes, gateway.latest)
        for alias in stats.get("models", ()):
            other = ModelMetrics(alias)
            yield from other.collect(gateway.outcomes_of[alias], gateway.latest.others[alias])

    def _keys(self) -> Iterator[Metric]:
        callers = [self._caller] if self._caller.name else self._gateway.keys.named.values()
        for name, (attribute, about) in BY_KEY.items() if callers else ():
            values = {(each.name,): getattr(each, attribute) for each in callers}
            yield _family(name, about, ["key"], values)


class ModelMetrics:
    def __init__(self, model: str) -> None:
        self._model = model

    def collect(self, own: Outcomes, latest: Stats) -> Iterator[Metric]:
        yield self.plain("model_loaded", "1 while it has a worker.", latest.serving)
        yield self.plain("prompt_tokens_total", "As in usage.", own.prompt_tokens)
        yield self.plain("generation_tokens_total", "As in usage.", own.generated_tokens)
        yield self.by("request_success_total", "Choices ended.", "finished_reason", own.reasons)
        yield self.by("request_errors_total", "Requests refused or failed.", "code", own.errors)
        histograms = (own.first_token, own.gap, own.total, own.prompt_size, own.reply_size)
        counted = dict(zip(HISTOGRAMS, (each.counted() for each in histograms), strict=False))
        for name, each in (counted | latest.histograms).items():
            yield self._histogram(name, each)
        if "workers" in latest.figures:  # the model has loaded
            for name, (place, about) in FROM_STATS.items():
                value: Any = functools.reduce(operator.getitem, place.split("."), latest.figures)
                yield self.plain(name, about, value)
            yield from self._workers(latest.figures["workers"], dict(latest.restarts))

    def plain(self, name: str, about: str, value: float) -> Metric:
        return self._family(name, about, [], {(): value})

    def _workers(self, workers: list[dict[str, Any]], restarts: dict[int, int]) -> Iterator[Metric]:
        """Yield the workers' metrics, by id. During a swap, two workers have each id."""
        statuses = Counter(worker["status"] for worker in workers)
        yield self.by("workers", "By status.", "status", {s: statuses[s] for s in STATUSES})
        ready = {w["id"] for w in workers if w["status"] == "ready"}
        up = {worker["id"]: worker["id"] in ready for worker in workers}
        yield self.by("worker_up", "1 if it takes work.", "worker", up)
        restarts = dict.fromkeys(up, 0) | restarts
        yield self.by("worker_restarts_total", "After crashes and freezes.", "worker", restarts)
        gpus = {(w["id"], g["gpu"]): g for w in workers if (g := w["gpu_memory"])}
        for key, about in GPU_MEMORY.items() if gpus else ():
            values = {labels: memory[key] for labels, memory in gpus.items()}
            yield self._family(f"gpu_memory_{key}", about, ["worker", "gpu"], values)

    def by(self, name: str, about: str, label: str, values: Mapping[Any, float]) -> Metric:
        return self._family(name, about, [label], {(key,): v for key, v in values.items()})

    def _family(self, name: str, about: str, labels: list[str], values: dict[Any, float]) -> Metric:
        named = {(self._model, *given): value for given, value in values.items()}
        return _family(name, about, ["model_name", *labels], named)

    def _histogram(self, name: str, counted: Counted) -> Metric:
        bounds, counts, total = counted
        family = HistogramMetricFamily(PREFIX + name, HISTOGRAMS[name], labels=["model_name"])
        limits = [*map(floatToGoString, bounds), "+Inf"]
        buckets = list(zip(limits, itertools.accumulate(counts), strict=True))
        family.add_metric([self._model], buckets, total)
        return family


def _family(name: str, about: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(PREFIX + name, about, labels=labels)
    for given, value in values.items():
        family.add_metric(list(map(str, given)), float(value))
    return family
