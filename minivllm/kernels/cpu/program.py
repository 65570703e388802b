"""Run a table of operations on several threads, in one compiled call per step.

Every operation is cut into items, and the items of all steps are numbered in one series. A thread
claims the next number, waits until the earlier operations are done, and does that item. Nothing
waits for a thread as such, so one that is late or has lost its core only does fewer items.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from minivllm.kernels.cpu import ops
from minivllm.kernels.cpu.attention import attend, list_query_tiles, store_kv
from minivllm.kernels.cpu.fixed_point import round_row
from minivllm.kernels.cpu.linear import linear, linear_items, warm_linear
from minivllm.kernels.cpu.logits import score, steer
from minivllm.kernels.cpu.machine import (
    advance,
    atomic_add,
    atomic_read,
    compare_and_swap,
    floats,
    int32s,
    int64s,
    kernel,
    pause,
    yield_core,
)
from minivllm.kernels.cpu.narrow import narrow_row
from minivllm.kernels.cpu.ops import Op, Step
from minivllm.kernels.cpu.rowwise import copy_row, embed, normalize
from minivllm.kernels.cpu.sampling import padded, sample

# Counters of items, each on cache lines of its own.
OFFERED, CLAIMED, DONE, COUNTERS = 0, 16, 32, 48
RECALLED = OFFERED + 1  # not 0 while the helpers are wanted for another table
ROWS_PER_ITEM = 16
SPINS_BEFORE_YIELD = 200
IDLE_YIELDS = 2000  # about a millisecond: a helper stays awake from one step to the next


def new_counters() -> NDArray[np.int64]:
    """Apart from any arena, since a helper may read them after its table is gone."""
    return np.zeros(COUNTERS, np.int64)


@kernel
def _rows(op: Op, step: Step) -> int:
    if op.extent == ops.TOKENS:
        return step.rows
    return step.kept_count if op.extent == ops.KEPT else step.draws


@kernel
def _items(op: Op, step: Step) -> int:
    rows = _rows(op, step)
    if op.kind == ops.GIVEN:  # the host writes these rows
        return 0
    if op.kind == ops.LINEAR:
        return linear_items(op, rows, step.threads)
    if op.kind == ops.ATTEND:
        return op.kv_heads * step.query_tile_count
    if op.kind == ops.SAMPLE:
        return rows
    return -(-rows // ROWS_PER_ITEM) * (op.kv_heads if op.kind == ops.STORE_KV else 1)


@kernel
def _do(op: Op, step: Step, draws: Any, extras: Any, item: int, scratch: int) -> None:
    rows = _rows(op, step)
    if op.kind == ops.LINEAR:
        linear(op, rows, step.threads, item, floats(scratch))
    elif op.kind == ops.ATTEND:
        attend(op, step, item, floats(scratch))
    elif op.kind == ops.SAMPLE:
        int32s(step.sampled)[item] = _draw(op, item, draws[item], extras[item], scratch)
    else:
        bands = -(-rows // ROWS_PER_ITEM)
        first = item % bands * ROWS_PER_ITEM
        for row in range(first, min(first + ROWS_PER_ITEM, rows)):
            if op.kind == ops.NORMALIZE:
                normalize(op, row)
            elif op.kind == ops.ROUND and op.format == ops.INT16:
                round_row(op, row)
            elif op.kind == ops.ROUND:
                narrow_row(op, row, floats(scratch))
            elif op.kind == ops.STORE_KV:
                store_kv(op, step, row, item // bands, floats(scratch))
            elif op.kind == ops.EMBED:
                embed(op, step, row)
            else:
                source = int32s(step.kept)[row] if op.extent == ops.KEPT else draws[row].kept
                copy_row(op, source, row)


@kernel
def _draw(op: Op, row: int, draw: Any, extra: ops.Extra, scratch: int) -> int:
    raw = logits = advance(floats(op.x), row * op.x_stride)
    if extra.steered:
        logits = floats(scratch)
        steer(raw, logits, op.x_width, extra)
    token = sample(op, logits, draw, scratch + 4 * padded(op.x_width))
    if extra.scored:
        score(raw, op.x_width, token if extra.token < 0 else extra.token, extra)
    return token


@kernel
def _wait_until_done(counters: int, count: int) -> None:
    spins = 0
    while atomic_read(advance(int64s(counters), DONE)) < count:
        spins += 1
        if spins < SPINS_BEFORE_YIELD:
            pause()
        else:
            yield_core()  # the thread that we wait for may need this core


@kernel
def _offer(table: Any, starts: Any, step: Step, spans: Any, counters: int) -> None:
    """Number this step's items, and let the helpers see them."""
    for index in range(len(table)):
        if table[index].kind == ops.ATTEND:
            list_query_tiles(table[index], step, spans)
            break
    offered = advance(int64s(counters), OFFERED)
    starts[0] = atomic_read(offered)
    for index in range(len(table)):
        wanted = step.first_op <= index < step.end_op
        starts[index + 1] = starts[index] + (_items(table[index], step) if wanted else 0)
    atomic_add(offered, starts[len(table)] - starts[0])


@njit(nogil=True, error_model="numpy", _nrt=False)
def work(
    table: Any,
    starts: Any,
    steps: Any,
    spans: Any,
    draws: Any,
    extras: Any,
    counters: int,
    scratch: int,
    lead: bool,
) -> None:
    """The leader starts a step and returns when it is done. A helper returns when it has idled."""
    step = steps[0]
    if lead:
        _offer(table, starts, step, spans, counters)
    index, idle = 0, 0
    while idle < (1 if lead else IDLE_YIELDS):
        item = atomic_read(advance(int64s(counters), CLAIMED))
        if item >= atomic_read(advance(int64s(counters), OFFERED)):
            idle += 1
            if not lead:
                if atomic_read(advance(int64s(counters), RECALLED)):
                    return
                yield_core()
        elif compare_and_swap(advance(int64s(counters), CLAIMED), item, item + 1):
            # The step cannot end while we hold an item of it, so `starts` and `step` hold still.
            if item < starts[index]:
                index = 0
            while item >= starts[index + 1]:
                index += 1
            op, idle = table[index], 0
            if op.kind == ops.LINEAR:
                warm_linear(op, _rows(op, step), step.threads, item - starts[index])
            _wait_until_done(counters, starts[index])
            _do(op, step, draws, extras, item - starts[index], scratch)
            atomic_add(advance(int64s(counters), DONE), 1)
    if lead:
        _wait_until_done(counters, starts[len(table)])
