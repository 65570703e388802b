"""How each operation is cut into items of work, and what one item does."""

from typing import Any

from minivllm.kernels.cpu import ops
from minivllm.kernels.cpu.attention import attend
from minivllm.kernels.cpu.fixed_point import round_row
from minivllm.kernels.cpu.linear import linear_items
from minivllm.kernels.cpu.logits import score, steer
from minivllm.kernels.cpu.machine import (
    advance,
    floats,
    int32s,
    kernel,
)
from minivllm.kernels.cpu.narrow import narrow_row
from minivllm.kernels.cpu.ops import Op, Step
from minivllm.kernels.cpu.pages import store_kv
from minivllm.kernels.cpu.rowwise import copy_row, embed, normalize
from minivllm.kernels.cpu.sampling import padded, sample

ROWS_PER_ITEM = 16


@kernel
def row_count(op: Op, step: Step) -> int:
    if op.extent == ops.TOKENS:
        return step.rows
    return step.kept_count if op.extent == ops.KEPT else step.draws


@kernel
def item_count(op: Op, step: Step) -> int:
    rows = row_count(op, step)
    if op.kind == ops.GIVEN:  # the host writes these rows
        return 0
    if op.kind == ops.LINEAR:
        return linear_items(op, rows, step.threads)
    if op.kind == ops.ATTEND:
        return op.kv_heads * step.bundle_count
    if op.kind == ops.SAMPLE:
        return rows
    return -(-rows // ROWS_PER_ITEM) * (op.kv_heads if op.kind == ops.STORE_KV else 1)


@kernel
def do_item(op: Op, step: Step, draws: Any, extras: Any, item: int, scratch: int) -> None:
    """Of any operation but a product."""
    rows = row_count(op, step)
    if op.kind == ops.ATTEND:
        attend(op, step, item, scratch)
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
