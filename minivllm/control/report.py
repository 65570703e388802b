"""Describe the cluster as the figures of /server/stats and /metrics."""

from typing import Any

from minivllm.control.cluster import Cluster
from minivllm.control.deployment import Deployment
from minivllm.control.fleet import WorkerSlot
from minivllm.control.step_metrics import StepMetrics
from minivllm.settings import LIVE_SETTINGS
from minivllm.wire.messages import Stats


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
    serving = bool(current.fleet.replicas)
    restarts = list(cluster.context.restarts.items())
    return Stats(serving, _figures(cluster, current) | rates, histograms, restarts)


def _figures(cluster: Cluster, current: Deployment) -> dict[str, Any]:
    deployments = cluster.deployments.values()
    schedulers = [replica.scheduler for replica in cluster.replicas()]
    past = cluster.past_preemptions + sum(each.past_preemptions for each in deployments)
    unrouted = sum(len(each.unrouted) for each in deployments)
    return {
        "queue_depth": unrouted + sum(len(each.waiting) for each in schedulers),
        "active_requests": sum(len(each.running) for each in schedulers),
        "active_batches": sum(len(each.in_flight) for each in schedulers),
        "preemptions": past + sum(each.preemptions for each in schedulers),
        "workers": [
            _worker(slot, each.manifest.name)
            for each in deployments
            for slot in (*each.fleet.slots, *each.fleet.stopping)
        ],
        "cache": _cache(current),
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


def _cache(deployment: Deployment) -> dict[str, Any]:
    tracker = deployment.tracker
    pools = [(each.pool, each.ready.block_bytes) for each in deployment.fleet.replicas.values()]
    running = [sequence for each in deployment.schedulers for sequence in each.running.values()]
    active = sum(each.cache.used for each in deployment.schedulers)
    return {
        "hit_rate": tracker.cached_tokens / max(1, tracker.prompt_tokens),
        "queried_tokens": tracker.prompt_tokens,
        "hit_tokens": tracker.cached_tokens,
        "used_bytes": sum((pool.num_blocks - len(pool.free)) * size for pool, size in pools),
        "total_bytes": sum(pool.num_blocks * size for pool, size in pools),
        "evictions": deployment.past_evictions + sum(pool.evictions for pool, _ in pools),
        "active_tokens": sum(sequence.num_computed for sequence in running),
        "active_blocks": active,
        "usage": active / max(1, sum(pool.num_blocks for pool, _ in pools)),
    }
