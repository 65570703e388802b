"""Save the prefix cache and restore it. Workers move the bytes; the blocks are held meanwhile."""

from typing import Any

from minivllm.errors import RequestError
from minivllm.scheduler.cluster import Cluster
from minivllm.scheduler.replica import Replica
from minivllm.scheduler.waiting import Waiting, outcome
from minivllm.wire import messages as m


def save(cluster: Cluster, name: str) -> Waiting[dict[str, Any]]:
    """Each worker in turn adds the blocks that the ones before it lacked."""
    replicas, saved = _ready(cluster), set[bytes]()
    for replica in replicas:
        cache = replica.scheduler.cache
        own = {recipe: block for recipe, block in cache.contents().items() if recipe not in saved}
        saved.update(own)
        ends = (f"port-{cluster.settings.port}", replica is replicas[0], replica is replicas[-1])
        cache.hold(blocks := list(own.values()))
        try:
            yield from _have_done(cluster, replica, m.SaveBlocks(name, [*own.items()], *ends))
        finally:
            cache.let_go(blocks)
    return {"name": name, "tokens": len(saved) * replicas[0].ready.block_size}


def load(cluster: Cluster, name: str) -> Waiting[dict[str, Any]]:
    """The whole file is checked before any cache is touched. Every worker gets what fits."""
    replicas, restored = _ready(cluster), []
    recipes = (yield from _have_done(cluster, replicas[0], m.CheckSnapshot(name))).recipes
    for replica in replicas:
        restored.append((yield from _restore(cluster, replica, name, recipes)))
    size = replicas[0].ready.block_size
    return {"name": name, "tokens": min(restored) * size, "saved_tokens": len(recipes) * size}


def _restore(cluster: Cluster, replica: Replica, name: str, recipes: list[bytes]) -> Waiting[int]:
    cache = replica.scheduler.cache
    room = min(cache.max_idle, cache.available - len(replica.scheduler.running))
    wanted = recipes[: max(0, room)]
    present = {recipe: block for recipe in wanted if (block := cache.find(recipe)) is not None}
    cache.hold(list(present.values()))
    fresh = {recipe: cache.take() for recipe in wanted if recipe not in present}
    try:
        yield from _have_done(cluster, replica, m.LoadBlocks(name, [*fresh.items()]))
        for recipe, block in fresh.items():
            cache.label(block, recipe)
    finally:
        held = present | fresh
        cache.let_go([held[recipe] for recipe in wanted])
    return len(wanted)


def _ready(cluster: Cluster) -> list[Replica]:
    if not (replicas := cluster.replicas()):
        raise RequestError("no worker is ready; try again", "no_worker", status=503)
    return replicas


def _have_done(cluster: Cluster, replica: Replica, order: m.Order) -> Waiting[m.Done]:
    if not cluster.find(worker := replica.ready.worker):
        raise RequestError(f"{worker} was lost; try again", "worker_lost", status=503)
    done = yield from outcome(replica.ask(order, cluster.now))
    if done.refused:
        raise done.refused.error()
    return done
