"""Save the prefix cache and restore it. Workers move the bytes; the blocks are pinned meanwhile."""

from collections.abc import Iterable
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
        blocks = replica.saved_blocks
        new = {key: block for key, block in blocks.cached().items() if key not in saved}
        first, last = replica is replicas[0], replica is replicas[-1]
        command = m.SaveBlocks(name, list(new.items()), partial, first, last, len(saved))
        saved.update(new)
        blocks.add_ref(new)
        try:
            yield from _call(cluster, replica, command)
        finally:
            blocks.release(new)
    return {"name": name, "tokens": len(_of_group_0(saved)) * replicas[0].ready.block_size}


def load(cluster: Cluster, name: str) -> Waiting[dict[str, Any]]:
    """Check the whole file before any cache is touched, then give every worker what fits."""
    replicas = _ready_replicas(cluster)
    checked = yield from _call(cluster, replicas[0], m.CheckSnapshot(name))
    keys = checked.block_keys
    blocks = saved = len(_of_group_0(keys))
    recomputed = 0
    if checked.must_recompute:
        blocks, recomputed = yield from _recompute_all(cluster, replicas, keys)
    else:
        for replica in replicas:
            wanted = replica.saved_blocks.fitting(keys)
            yield from _restore(cluster, replica, name, wanted)
            blocks = min(blocks, len(_of_group_0(wanted)))
    size = replicas[0].ready.block_size
    return {
        "name": name,
        "tokens": blocks * size,
        "saved_tokens": saved * size,
        "recomputed_tokens": recomputed,
    }


def _of_group_0(keys: Iterable[bytes]) -> list[bytes]:
    """These keys are the hash inputs of all the saved tokens."""
    return [key for key in keys if not m.split_block_key(key)[1]]


def _recompute_all(
    cluster: Cluster, replicas: list[Replica], keys: list[bytes]
) -> Waiting[tuple[int, int]]:
    """Have the workers compute side by side. Return the fewest blocks held, and the most tokens."""
    hash_inputs = _of_group_0(keys)
    tasks = {}
    for replica in replicas:
        max_blocks = replica.ready.max_model_len // replica.ready.block_size
        chains = choose_chains(hash_inputs, replica.saved_blocks.room(0), max_blocks)
        tasks[replica] = recompute(cluster, replica, chains, set(keys))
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
    held = (len(each.saved_blocks.find(hash_inputs)) for each in replicas)
    return min(held), recomputed


def _restore(cluster: Cluster, replica: Replica, name: str, wanted: list[bytes]) -> Waiting[None]:
    """Put the blocks with the `wanted` keys into a worker's prefix cache."""
    blocks = replica.saved_blocks
    present = blocks.find(wanted)
    blocks.add_ref(present)
    fresh = blocks.allocate(key for key in wanted if key not in present)
    try:
        yield from _call(cluster, replica, m.LoadBlocks(name, list(fresh.items())))
        blocks.publish(fresh)
    finally:
        pinned = present | fresh
        blocks.release({key: pinned[key] for key in wanted})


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
