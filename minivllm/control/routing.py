"""Choose which of a model's workers gets a sequence."""

from collections.abc import Callable, Iterator

from minivllm.scheduler.scheduler import Scheduler
from minivllm.scheduler.sequence import Sequence
from minivllm.wire.messages import HIGH

TOKENS_PER_NEIGHBOUR = 64  # cached tokens that are worth sharing a worker with one more sequence


def _num_sequences(worker: Scheduler) -> int:
    return len(worker.running) + len(worker.waiting)


def _load(worker: Scheduler, _: Sequence) -> tuple[int, ...]:
    tokens = worker.waiting.tokens + sum(len(each.tokens) for each in worker.running.values())
    return -(-_num_sequences(worker) // worker.limits.max_num_seqs), tokens


def _shortfall(worker: Scheduler, sequence: Sequence) -> tuple[int, ...]:
    """Count the cache slots lacking if this sequence and all the worker's ran to their limits."""
    pool = worker.cache.pool
    running = worker.running.values()
    growth = sum(each.max_length - len(each.blocks) * pool.block_size for each in running)
    need = sequence.max_length - worker.cache.reusable_tokens(sequence)
    return (need + growth + worker.waiting.max_tokens - pool.available * pool.block_size,)


def _cache_cost(worker: Scheduler, sequence: Sequence) -> tuple[int, ...]:
    return (TOKENS_PER_NEIGHBOUR * _num_sequences(worker) - worker.cache.reusable_tokens(sequence),)


COSTS: dict[str, Callable[[Scheduler, Sequence], tuple[int, ...]]] = {
    "round-robin": lambda *_: (),
    "least-loaded": _load,
    "memory-aware": _shortfall,
    "cache-aware": _cache_cost,
}


def choose_worker(
    workers: list[Scheduler], sequence: Sequence, routing: str, turns: Iterator[int]
) -> Scheduler:
    """Pick the worker with the lowest cost. Workers take `turns` at winning ties."""
    if sequence.priority == HIGH:
        workers = _soonest_to_admit(workers)
    if len(workers) == 1:
        return workers[0]
    turn = next(turns) % len(workers)
    return min(workers[turn:] + workers[:turn], key=lambda each: COSTS[routing](each, sequence))


def _soonest_to_admit(workers: list[Scheduler]) -> list[Scheduler]:
    """Prefer workers with a slot for a high-priority sequence, then those that can preempt."""

    def can_preempt(worker: Scheduler) -> bool:
        preemptible = sum(each.priority != HIGH for each in worker.running.values())
        return worker.free_slots + preemptible > len(worker.waiting.high)

    free = [each for each in workers if each.free_slots > len(each.waiting.high)]
    return free or list(filter(can_preempt, workers)) or workers


def rebalance(workers: list[Scheduler], now: float) -> bool:
    """Fill free slots from the queues of full workers, and return whether any sequence moved.

    So a new worker helps at once, and priorities hold across workers too.
    """

    def head_rank(worker: Scheduler) -> tuple[int, int]:
        [head] = worker.waiting.peek(1, now)
        return worker.waiting.aged_priority(head, now), head.serial

    def can_give(worker: Scheduler) -> bool:
        full = bool(worker.waiting) and not worker.free_slots
        return full and not worker.waiting.peek(1, now)[0].internal

    moved = False
    for target in workers:
        for _ in range(free_slots := target.free_slots):
            if not (full := list(filter(can_give, workers))):
                return moved
            source = min(full, key=head_rank)
            own = target.waiting.peek(free_slots, now)
            filled = len(own) == free_slots
            if filled and target.waiting.aged_priority(own[-1], now) <= head_rank(source)[0]:
                break
            [sequence] = source.waiting.peek(1, now)
            source.remove(sequence)
            target.waiting.add(sequence)
            moved = True
    return moved
