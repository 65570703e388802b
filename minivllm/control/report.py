"""The cluster as the figures of /server/stats and /metrics."""

from typing import Any

from minivllm.control.cluster import Cluster
from minivllm.control.deployment import Deployment
from minivllm.control.fleet import Slot
from minivllm.control.meter import Meter
from minivllm.settings import LIVE_SETTINGS
from minivllm.wire.messages import Stats


def live_config(cluster: Cluster) -> dict[str, Any]:
    """The values in force, where a setting leaves them to a default."""
    settings = cluster.settings
    config = {name: getattr(settings, name) for name in LIVE_SETTINGS}
    config["queue_low"] = settings.reopening_depth
    for replica in cluster.replicas()[-1:]:
        config["max_batch_size"] = replica.capacity.sequences
        config["max_batch_tokens"] = replica.capacity.tokens
        config["min_free_memory_mb"] = replica.min_free_mb
    return config


def stats(cluster: Cluster, current: Deployment, meter: Meter, now: float) -> Stats:
    rates = {"throughput": meter.throughput(now), "totals": dict(meter.totals)}
    histograms = {
        "request_queue_time_seconds": current.tracker.waits.counted(),
        "batch_size": meter.batch_size.counted(),
        "iteration_tokens": meter.step_tokens.counted(),
    }
    serving, restarts = bool(current.fleet.replicas), list(cluster.restarts.items())
    return Stats(serving, _figures(cluster, current) | rates, histograms, restarts)


def _figures(cluster: Cluster, current: Deployment) -> dict[str, Any]:
    deployments = cluster.deployments.values()
    schedulers = [scheduler for each in deployments for scheduler in each.schedulers]
    lost = cluster.past_preemptions + sum(each.lost_preemptions for each in deployments)
    unplaced = sum(len(each.unplaced) for each in deployments)
    return {
        "queue_depth": unplaced + sum(len(each.waiting) for each in schedulers),
        "active_requests": sum(len(each.running) for each in schedulers),
        "active_batches": sum(len(each.in_flight) for each in schedulers),
        "preemptions": lost + sum(each.preemptions for each in schedulers),
        "workers": [
            _worker(slot, each.manifest.name)
            for each in deployments
            for slot in (*each.fleet.slots, *each.fleet.leaving)
        ],
        "cache": _cache(current),
        "speculation": current.tracker.spec_stats.figures(),
        "config": live_config(cluster),
    }


def _worker(slot: Slot, model: str) -> dict[str, Any]:
    replica = slot.replica
    return {
        "id": slot.id,
        "pid": slot.pid,
        "node": slot.node,
        "status": slot.status,
        "model": model,
        "restarts": slot.restarts,
        "last_error": slot.error,
        "active_requests": len(replica.scheduler.running) if replica else 0,
        "steps": replica.steps if replica else 0,
        "memory_pressure": replica.pressure.level if replica else 0,
        "gpu_memory": replica.beat.gpu_memory if replica else None,
    }


def _cache(deployment: Deployment) -> dict[str, Any]:
    pools = [(r.scheduler.cache, r.ready.block_bytes) for r in deployment.fleet.replicas.values()]
    running = [sequence for each in deployment.schedulers for sequence in each.running.values()]
    active = sum(cache.used for cache, _ in pools)
    return {
        "hit_rate": deployment.tracker.hit_rate,
        "queried_tokens": deployment.tracker.prompt_tokens,
        "hit_tokens": deployment.tracker.cached_tokens,
        "used_bytes": sum((cache.used + cache.idle) * size for cache, size in pools),
        "total_bytes": sum(cache.blocks * size for cache, size in pools),
        "evictions": deployment.lost_evictions + sum(cache.evictions for cache, _ in pools),
        "active_tokens": sum(sequence.computed for sequence in running),
        "active_blocks": active,
        "usage": active / max(1, sum(cache.blocks for cache, _ in pools)),
    }
