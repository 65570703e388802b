"""Save the prefix cache and restore it. Workers move the bytes; the blocks are pinned meanwhile."""

from typing import Any

from minivllm.control.deployment import Cluster
from minivllm.control.recompute import choose_chains, recompute
from minivllm.control.replica import Replica, Waiting
from minivllm.errors import RequestError
from minivllm.wire import messages as m


def save(cluster: Cluster, name: str) -> Waiting[dict[str, Any]]:
    """Have each worker in turn add the blocks that the workers before it lacked."""
    replicas = _ready_replicas(cluster)
    partial = f"port-{cluster.settings.port}"
    saved: set[bytes] = set()
    for replica in replicas:
        new = {key: at for key, at in replica.pool.cached_blocks().items() if key not in saved}
        saved.update(new)
        first, last = replica is replicas[0], replica is replicas[-1]
        replica.pool.add_ref(blocks := list(new.values()))
        try:
            command = m.SaveBlocks(name, list(new.items()), partial, first, last)
            yield from _call(cluster, replica, command)
        finally:
            replica.pool.release(blocks)
    return {"name": name, "tokens": len(saved) * replicas[0].ready.block_size}


def load(cluster: Cluster, name: str) -> Waiting[dict[str, Any]]:
    """Check the whole file before any cache is touched, then give every worker what fits."""
    replicas = _ready_replicas(cluster)
    checked = yield from _call(cluster, replicas[0], m.CheckSnapshot(name))
    hash_inputs = checked.hash_inputs
    if checked.must_recompute:
        blocks, recomputed = yield from _recompute_all(cluster, replicas, hash_inputs)
    else:
        blocks, recomputed = len(hash_inputs), 0
        for replica in replicas:
            wanted = hash_inputs[: _room(replica)]
            yield from _restore(cluster, replica, name, wanted)
            blocks = min(blocks, len(wanted))
    size = replicas[0].ready.block_size
    return {
        "name": name,
        "tokens": blocks * size,
        "saved_tokens": len(hash_inputs) * size,
        "recomputed_tokens": recomputed,
    }


def _room(replica: Replica) -> int:
    spare = replica.pool.available - len(replica.scheduler.running)
    return max(0, min(replica.pool.max_idle, spare))


def _recompute_all(
    cluster: Cluster, replicas: list[Replica], hash_inputs: list[bytes]
) -> Waiting[tuple[int, int]]:
    """Have the workers compute side by side. Return the fewest blocks held, and the most tokens."""
    tasks = {}
    for replica in replicas:
        max_blocks = replica.ready.max_model_len // replica.ready.block_size
        chains = choose_chains(hash_inputs, _room(replica), max_blocks)
        tasks[replica] = recompute(cluster, replica, chains)
    recomputed = 0
    try:
        while tasks:
            for replica, task in list(tasks.items()):
                _check_alive(cluster, replica)
                try:
                    next(task)
                except StopIteration as end:
                    recomputed = max(recomputed, end.value)
                    del tasks[replica]
            if tasks:
                yield
    finally:
        for task in tasks.values():
            task.close()
    held = (sum(each.pool.find(key) is not None for key in hash_inputs) for each in replicas)
    return min(held), recomputed


def _restore(cluster: Cluster, replica: Replica, name: str, wanted: list[bytes]) -> Waiting[None]:
    """Put the blocks with the `wanted` hash inputs into a worker's prefix cache."""
    pool = replica.pool
    present = {key: block for key in wanted if (block := pool.find(key)) is not None}
    pool.add_ref(list(present.values()))
    fresh = {key: pool.allocate() for key in wanted if key not in present}
    try:
        yield from _call(cluster, replica, m.LoadBlocks(name, list(fresh.items())))
        for hash_input, block in fresh.items():
            pool.cache_block(block, hash_input)
    finally:
        pinned = present | fresh
        pool.release([pinned[key] for key in wanted])


def _ready_replicas(cluster: Cluster) -> list[Replica]:
    if not (replicas := cluster.replicas()):
        raise RequestError("no worker is ready; try again", "no_worker", status=503)
    return replicas


def _check_alive(cluster: Cluster, replica: Replica) -> None:
    if not cluster.find(worker := replica.ready.worker):
        raise RequestError(f"{worker} was lost; try again", "worker_lost", status=503)


def _call(cluster: Cluster, replica: Replica, command: m.Command) -> Waiting[m.CallResult]:
    _check_alive(cluster, replica)
    result = yield from replica.call(command, cluster.now).wait()
    if result.failure:
        raise result.failure.error()
    return result
