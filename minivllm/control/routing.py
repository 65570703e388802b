"""Which of a model's workers gets a sequence."""

import itertools
from collections.abc import Callable

from minivllm.scheduler.scheduler import Scheduler
from minivllm.scheduler.sequence import Sequence
from minivllm.wire.messages import HIGH

TOKENS_PER_NEIGHBOUR = 64  # cached tokens that are worth sharing a worker with one more sequence


def _count(worker: Scheduler) -> int:
    return len(worker.running) + len(worker.waiting)


def _load(worker: Scheduler, _: Sequence) -> tuple[int, ...]:
    tokens = worker.waiting.tokens + sum(len(each.tokens) for each in worker.running.values())
    return -(-_count(worker) // worker.limits.max_num_seqs), tokens


def _shortfall(worker: Scheduler, sequence: Sequence) -> tuple[int, ...]:
    """In tokens, if it and all those already there were to run to their limits."""
    cache = worker.cache
    growth = sum(s.max_length - len(s.blocks) * cache.block_size for s in worker.running.values())
    need = sequence.max_length - cache.reusable_tokens(sequence)
    return (need + growth + worker.waiting.max_tokens - cache.available * cache.block_size,)


def _cache_cost(worker: Scheduler, sequence: Sequence) -> tuple[int, ...]:
    return (TOKENS_PER_NEIGHBOUR * _count(worker) - worker.cache.reusable_tokens(sequence),)


COSTS: dict[str, Callable[[Scheduler, Sequence], tuple[int, ...]]] = {
    "round-robin": lambda *_: (),
    "least-loaded": _load,
    "memory-aware": _shortfall,
    "cache-aware": _cache_cost,
}


class Router:
    """The lowest cost wins, and workers take turns at winning ties."""

    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(self, workers: list[Scheduler], sequence: Sequence, routing: str) -> Scheduler:
        if sequence.priority == HIGH:
            workers = _soonest(workers)
        if len(workers) == 1:
            return workers[0]
        turn = next(self._turns) % len(workers)
        return min(workers[turn:] + workers[:turn], key=lambda each: COSTS[routing](each, sequence))


def _soonest(workers: list[Scheduler]) -> list[Scheduler]:
    """Those with a seat for an urgent sequence, or else those that can preempt for one."""

    def others(worker: Scheduler) -> int:
        return sum(each.priority != HIGH for each in worker.running.values())

    free = [each for each in workers if each.free_slots > len(each.waiting.urgent)]
    return (
        free or [w for w in workers if w.free_slots + others(w) > len(w.waiting.urgent)] or workers
    )


def rebalance(workers: list[Scheduler], now: float) -> bool:
    """Fill open seats from the queues of full workers. True if anything moved.

    So a new worker helps at once, and priorities hold across workers too.
    """

    def head_rank(worker: Scheduler) -> tuple[int, int]:
        [head] = worker.waiting.first(1, now)
        return worker.waiting.rank(head, now), head.serial

    moved = False
    for taker in workers:
        for _ in range(max_num_seqs := taker.free_slots):
            if not (full := [each for each in workers if each.waiting and not each.free_slots]):
                return moved
            giver, own = min(full, key=head_rank), taker.waiting.first(max_num_seqs, now)
            if len(own) == max_num_seqs and taker.waiting.rank(own[-1], now) <= head_rank(giver)[0]:
                break
            [sequence] = giver.waiting.first(1, now)
            giver.withdraw(sequence)
            taker.waiting.add(sequence)
            moved = True
    return moved
