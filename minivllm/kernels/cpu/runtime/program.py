"""The compiled loop that every pool thread runs, one call per step (ggml's graph compute).

Every operation is cut into items, and the items of all steps are numbered in one series. A thread
claims the next number, waits until the earlier operations are done, and does that item. There is no
barrier between threads: a late thread does fewer items, and one that loses its core, as to another
stage, has its item stolen. `work_stealing` says how.
"""

from typing import Any

from numba import njit

from minivllm.kernels.cpu.attention.query_tiles import list_query_tiles
from minivllm.kernels.cpu.matmul import work_stealing
from minivllm.kernels.cpu.matmul.linear import linear, prefetch_linear
from minivllm.kernels.cpu.runtime.items import do_item, item_count, row_count
from minivllm.kernels.cpu.simd import machine, records
from minivllm.kernels.cpu.simd.machine import Pointer, advance, atomic_read, floats, int64s, kernel
from minivllm.kernels.cpu.simd.records import Step

# Counters of items, each on cache lines of its own, and then each thread's work-stealing slot.
OFFERED, CLAIMED, DONE, SLOTS = 0, 16, 32, 48
RECALLED = OFFERED + 1  # not 0 while the helpers are wanted for another table
PERSISTENT_FLOATS = 16  # the start of a thread's scratch memory lasts from one item to the next
SPINS = 300  # some microseconds
IDLE_YIELDS = 2000  # about a millisecond: a helper stays awake from one step to the next


def counter_words(threads: int) -> int:
    return SLOTS + threads * work_stealing.WORDS


@kernel
def _offer(table: Any, starts: Any, step: Step, spans: Any, counters: Pointer) -> None:
    """Number this step's items, and let the helper threads see them."""
    listed = 0  # a bit for each cache group
    for index in range(step.first_op, step.end_op):
        if table[index].kind == records.ATTEND and not listed >> table[index].group & 1:
            list_query_tiles(table[index], step, spans)
            listed |= 1 << table[index].group
    starts[0] = atomic_read(advance(counters, OFFERED))
    for index in range(len(table)):
        wanted = step.first_op <= index < step.end_op
        starts[index + 1] = starts[index] + (item_count(table[index], step) if wanted else 0)
    machine.atomic_add(advance(counters, OFFERED), starts[len(table)] - starts[0])


@kernel
def _done_soon(counters: Pointer, count: int) -> bool:
    for _ in range(SPINS):
        if atomic_read(advance(counters, DONE)) >= count:
            return True
        machine.pause()
    return False


@kernel
def _wait_or_steal(counters: Pointer, threads: int, count: int, stolen: Pointer) -> bool:
    """Return False once `count` items are done, or True with one of them put in `stolen`."""
    while not _done_soon(counters, count):
        for thread in range(threads):
            theirs = advance(counters, SLOTS + thread * work_stealing.WORDS)
            if work_stealing.copy(theirs, stolen) and stolen[work_stealing.AFTER] < count:
                if _done_soon(counters, count):
                    return False
                ready = atomic_read(advance(counters, DONE)) >= stolen[work_stealing.AFTER]
                if ready and work_stealing.acquire(theirs, stolen[work_stealing.MARK]):
                    return True
        machine.yield_core()  # the thread that we wait for may need this core
    return False


@kernel
def _run_item(
    table: Any, step: Step, samples: Any, options: Any, slot: Pointer, mark: int, scratch: int
) -> bool:
    """Return False if the item was stolen. The step may then have ended, so it is not read."""
    op = table[slot[work_stealing.OP]]
    item = slot[work_stealing.ITEM]
    memory = scratch + 4 * PERSISTENT_FLOATS
    if op.kind == records.LINEAR:
        return linear(op, slot, mark, floats(memory), int64s(scratch))
    if not work_stealing.acquire(slot, mark):
        return False
    do_item(op, step, samples, options, item, memory)
    return True


@njit(nogil=True, error_model="numpy", _nrt=False)
def work(
    table: Any,
    starts: Any,
    steps: Any,
    spans: Any,
    samples: Any,
    options: Any,
    address: int,
    scratch: int,
    thread: int,
) -> None:
    """Run items. Thread 0 starts a step and returns at its end; a helper returns after idling."""
    step = steps[0]
    counters = int64s(address)
    own = advance(counters, SLOTS + thread * work_stealing.WORDS)
    stolen = advance(own, work_stealing.STOLEN)
    if not thread:
        _offer(table, starts, step, spans, counters)
    index = idle = 0
    while idle < IDLE_YIELDS:
        item = atomic_read(advance(counters, CLAIMED))
        mark = 0
        if item < atomic_read(advance(counters, OFFERED)):
            if not machine.compare_and_swap(advance(counters, CLAIMED), item, item + 1):
                continue
            # Until the slot is published the step cannot end, so `starts` and `step` stay fixed.
            index = 0 if item < starts[index] else index
            while item >= starts[index + 1]:
                index += 1
            after = starts[index]
            rows = row_count(table[index], step)
            idle = 0
            mark = work_stealing.publish(own, after, index, item - after, rows, step.threads)
            if table[index].kind == records.LINEAR:
                prefetch_linear(table[index], own)
        elif not thread:
            after = starts[len(table)]
        elif atomic_read(advance(counters, RECALLED)):
            return
        else:
            idle += 1
            machine.yield_core()
            continue
        while _wait_or_steal(counters, step.pool_size, after, stolen):
            _run_item(table, step, samples, options, stolen, stolen[work_stealing.MARK], scratch)
            machine.atomic_add(advance(counters, DONE), 1)
        if not mark:
            return
        if _run_item(table, step, samples, options, own, mark, scratch):
            machine.atomic_add(advance(counters, DONE), 1)
