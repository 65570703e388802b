"""Save the prefix cache and restore it. Workers move the bytes; the blocks are held meanwhile."""

from typing import Any

from minivllm.control.cluster import Cluster
from minivllm.control.replica import Replica
from minivllm.control.waiting import Waiting, outcome
from minivllm.errors import RequestError
from minivllm.wire import messages as m


def save(cluster: Cluster, name: str) -> Waiting[dict[str, Any]]:
    """Each worker in turn adds the blocks that the ones before it lacked."""
    replicas, saved = _ready(cluster), set[bytes]()
    for replica in replicas:
        cache = replica.scheduler.cache
        own = {
            hash_input: block
            for hash_input, block in cache.contents().items()
            if hash_input not in saved
        }
        saved.update(own)
        ends = (f"port-{cluster.settings.port}", replica is replicas[0], replica is replicas[-1])
        cache.add_ref(blocks := list(own.values()))
        try:
            yield from _have_done(cluster, replica, m.SaveBlocks(name, [*own.items()], *ends))
        finally:
            cache.release(blocks)
    return {"name": name, "tokens": len(saved) * replicas[0].ready.block_size}


def load(cluster: Cluster, name: str) -> Waiting[dict[str, Any]]:
    """The whole file is checked before any cache is touched. Every worker gets what fits."""
    replicas, restored = _ready(cluster), []
    hash_inputs = (yield from _have_done(cluster, replicas[0], m.CheckSnapshot(name))).hash_inputs
    for replica in replicas:
        restored.append((yield from _restore(cluster, replica, name, hash_inputs)))
    size = replicas[0].ready.block_size
    return {"name": name, "tokens": min(restored) * size, "saved_tokens": len(hash_inputs) * size}


def _restore(
    cluster: Cluster, replica: Replica, name: str, hash_inputs: list[bytes]
) -> Waiting[int]:
    cache = replica.scheduler.cache
    room = min(cache.max_idle, cache.available - len(replica.scheduler.running))
    wanted = hash_inputs[: max(0, room)]
    present = {
        hash_input: block for hash_input in wanted if (block := cache.find(hash_input)) is not None
    }
    cache.add_ref(list(present.values()))
    fresh = {hash_input: cache.take() for hash_input in wanted if hash_input not in present}
    try:
        yield from _have_done(cluster, replica, m.LoadBlocks(name, [*fresh.items()]))
        for hash_input, block in fresh.items():
            cache.label(block, hash_input)
    finally:
        held = present | fresh
        cache.release([held[hash_input] for hash_input in wanted])
    return len(wanted)


def _ready(cluster: Cluster) -> list[Replica]:
    if not (replicas := cluster.replicas()):
        raise RequestError("no worker is ready; try again", "no_worker", status=503)
    return replicas


def _have_done(cluster: Cluster, replica: Replica, order: m.Command) -> Waiting[m.CallResult]:
    if not cluster.find(worker := replica.ready.worker):
        raise RequestError(f"{worker} was lost; try again", "worker_lost", status=503)
    done = yield from outcome(replica.ask(order, cluster.now))
    if done.failure:
        raise done.failure.error()
    return done
