"""Count and log the workers' steps, and describe the cluster for /server/stats and /metrics."""

import logging
from collections import deque
from dataclasses import asdict
from typing import Any

from minivllm.control.deployment import Cluster, Deployment
from minivllm.control.fleet import WorkerSlot
from minivllm.scheduler.batch import ScheduledBatch
from minivllm.settings import LIVE_SETTINGS
from minivllm.utils.histogram import COUNTS, Histogram
from minivllm.utils.logs import log
from minivllm.wire.messages import ModelRunnerOutput, Stats

RATE_WINDOW = 5.0  # seconds that throughput is averaged over
LOG_INTERVAL = 1.0  # seconds between batches logged at level info


class StepMetrics:
    def __init__(self, log_batches: bool) -> None:
        names = ("steps", "prefill_tokens", "generated_tokens", "padding_rows", "busy_seconds")
        self.totals: dict[str, float] = dict.fromkeys((*names, "batched_choices"), 0)
        self.batch_size = Histogram(COUNTS[:13])
        self.step_tokens = Histogram(COUNTS)
        self._recent: deque[tuple[float, int, int]] = deque()  # (time, prefilled, generated)
        self._log_at = 0.0 if log_batches else float("inf")
        self._debug = log.is_enabled_for(logging.DEBUG)

    def record(self, batch: ScheduledBatch, output: ModelRunnerOutput, now: float) -> None:
        prefilled = batch.prefill_tokens
        generated = sum(map(len, output.tokens.values()))
        self.totals["steps"] += 1
        self.totals["prefill_tokens"] += prefilled
        self.totals["generated_tokens"] += generated
        self.totals["padding_rows"] += output.padding
        self.totals["busy_seconds"] += output.seconds
        self.totals["batched_choices"] += len(batch.scheduled)
        self.batch_size.observe(len(batch.scheduled))
        self.step_tokens.observe(batch.num_tokens)
        self._recent.append((now, prefilled, generated))
        self._expire(now)
        if now >= self._log_at:
            self._log_at = now + LOG_INTERVAL
            log.info("batch", **_describe(batch, output))
        elif self._debug:
            ids = [sequence.id for sequence, _ in batch.scheduled]
            log.debug("batch", **_describe(batch, output), requests=ids)

    def throughput(self, now: float) -> dict[str, float]:
        self._expire(now)
        return {
            "prompt_tokens_per_s": sum(entry[1] for entry in self._recent) / RATE_WINDOW,
            "generation_tokens_per_s": sum(entry[2] for entry in self._recent) / RATE_WINDOW,
        }

    def _expire(self, now: float) -> None:
        while self._recent and self._recent[0][0] < now - RATE_WINDOW:
            self._recent.popleft()


def _describe(batch: ScheduledBatch, output: ModelRunnerOutput) -> dict[str, float | str]:
    return {
        "worker": output.worker,
        "step": batch.step.number,
        "size": len(batch.scheduled),
        "mean_length": round(batch.total_length / len(batch.scheduled), 1),
        "prefill_tokens": batch.prefill_tokens,
        "decode_tokens": len(batch.step.decodes),
        "padding": round(output.padding / (batch.num_tokens + output.padding), 3),
        "ms": round(1000 * output.seconds, 1),
    }


def live_config(cluster: Cluster) -> dict[str, Any]:
    """Return the live settings, with the value in force for each that is left to a default."""
    config = {name: getattr(cluster.settings, name) for name in LIVE_SETTINGS}
    config["queue_low"] = cluster.settings.reopening_depth
    for replica in cluster.replicas()[-1:]:
        config["max_batch_size"] = replica.capacity.sequences
        config["max_batch_tokens"] = replica.capacity.tokens
        config["min_free_memory_mb"] = replica.min_free_mb
    return config


def stats(cluster: Cluster, current: Deployment, metrics: StepMetrics, now: float) -> Stats:
    rates = {"throughput": metrics.throughput(now), "totals": dict(metrics.totals)}
    histograms = {
        "request_queue_time_seconds": current.tracker.queue_times.counted(),
        "batch_size": metrics.batch_size.counted(),
        "iteration_tokens": metrics.step_tokens.counted(),
    }
    figures = _figures(cluster, current) | rates
    restarts = list(cluster.restarts.items())
    return Stats(bool(current.fleet.replicas), figures, histograms, restarts, cluster.queue_limited)


def _figures(cluster: Cluster, current: Deployment) -> dict[str, Any]:
    deployments = cluster.deployments.values()
    schedulers = [replica.scheduler for replica in cluster.replicas()]
    unrouted = sum(len(each.unrouted) for each in deployments)
    return {
        "queue_depth": unrouted + sum(len(each.waiting) for each in schedulers),
        "active_requests": sum(len(each.running) for each in schedulers),
        "active_batches": sum(len(each.in_flight) for each in schedulers),
        "preemptions": cluster.past_preemptions + sum(each.preemptions for each in schedulers),
        "workers": [
            _worker(slot, each.manifest.name)
            for each in deployments
            for slot in (*each.fleet.slots, *each.fleet.stopping)
        ],
        "cache": _cache(current) | _disk(current, cluster.settings.disk_cache_mb),
        "speculation": current.tracker.spec_stats.figures(),
        "config": live_config(cluster),
    }


def _worker(slot: WorkerSlot, model: str) -> dict[str, Any]:
    replica = slot.replica
    return {
        "id": slot.id,
        "pid": slot.pid,
        "node": slot.node,
        "status": slot.status,
        "model": model,
        "restarts": slot.restarts,
        "last_error": slot.last_error,
        "active_requests": len(replica.scheduler.running) if replica else 0,
        "steps": replica.steps if replica else 0,
        "memory_pressure": replica.pressure.level if replica else 0,
        "gpu_memory": replica.heartbeat.gpu_memory if replica else None,
    }


def _disk(deployment: Deployment, megabytes: int) -> dict[str, int]:
    figures = asdict(deployment.tracker.disk_stats) | {"total_bytes": megabytes << 20}
    return {f"disk_{name}": value for name, value in figures.items()}


def _cache(deployment: Deployment) -> dict[str, Any]:
    tracker = deployment.tracker
    replicas = deployment.fleet.replicas.values()
    pools = [pool for each in replicas for pool in each.prefix_cache.pools if pool.block_bytes]
    running = [sequence for each in deployment.schedulers for sequence in each.running.values()]
    total = sum(pool.num_blocks * pool.block_bytes for pool in pools)
    return {
        "hit_rate": tracker.cached_tokens / max(1, tracker.prompt_tokens),
        "queried_tokens": tracker.prompt_tokens,
        "hit_tokens": tracker.cached_tokens,
        "used_bytes": total - sum(len(pool.free) * pool.block_bytes for pool in pools),
        "total_bytes": total,
        "evictions": deployment.past_evictions + sum(each.evictions for each in replicas),
        "active_tokens": sum(sequence.num_computed for sequence in running),
        "active_blocks": sum(len(pool.ref_counts) for pool in pools),
        "usage": sum(len(pool.ref_counts) * pool.block_bytes for pool in pools) / max(1, total),
    }
