"""Cut each operation into work items, the units that threads claim, and dispatch to its kernel."""

from typing import Any

from minivllm.kernels.cpu.attention.encoder import piece_count
from minivllm.kernels.cpu.attention.paged import attend
from minivllm.kernels.cpu.attention.pages import store_kv
from minivllm.kernels.cpu.attention.query_tiles import query_tile_count
from minivllm.kernels.cpu.matmul.linear import linear_items
from minivllm.kernels.cpu.ops.logits import adjust, gather_logprobs
from minivllm.kernels.cpu.ops.rowwise import (
    copy_row,
    embed,
    merge_embedding,
    normalize,
    prepare_row,
)
from minivllm.kernels.cpu.ops.sampling import is_finite, padded, sample_token
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.machine import (
    address_of,
    advance,
    call_address,
    floats,
    int32s,
    kernel,
)
from minivllm.kernels.cpu.simd.records import Op, Step

ROWS_PER_ITEM = 16


@kernel
def row_count(op: Op, step: Step) -> int:
    if op.extent == records.TOKENS:
        return step.rows * op.fanout
    return (step.selected_count if op.extent == records.SELECTED else step.samples) * op.fanout


@kernel
def item_count(op: Op, step: Step) -> int:
    rows = row_count(op, step)
    if op.kind == records.GIVEN:  # the host writes these rows
        return 0
    if op.kind == records.ROUND and op.format == records.INT16 and rows == 1 and not op.experts:
        return 0  # each thread of the product rounds the row, rather than wait for one to do it
    if op.kind == records.LINEAR:
        return linear_items(op, rows, step.threads)
    if op.kind == records.ATTEND:
        return op.kv_heads * query_tile_count(op)
    if op.kind == records.ATTEND_BOTH_WAYS:
        return op.heads * piece_count(step)
    if op.kind == records.LORA:
        return int32s(op.adapter_tiles)[0]
    if op.kind == records.MERGE and not step.embeddings:
        return 0
    if op.kind == records.ROUTE:
        return min(rows, 1)
    if op.kind == records.RECUR:
        return op.heads * step.spans
    if op.kind == records.SAMPLE:
        return rows
    return -(-rows // ROWS_PER_ITEM) * op.splits


@kernel
def do_item(op: Op, step: Step, samples: Any, options: Any, item: int, scratch: int) -> None:
    """Run one item of any operation but LINEAR, which runs in parts that can be stolen."""
    rows = row_count(op, step)
    if op.kind == records.ATTEND:
        attend(op, step, item, scratch)
    elif op.kind == records.SAMPLE:
        int32s(step.sampled)[item] = _sample(op, item, samples[item], options[item], scratch)
    elif op.kind in (records.ROUTE, records.RECUR, records.ATTEND_BOTH_WAYS, records.LORA):
        call_address(op.function, (address_of(op), address_of(step), rows, item, scratch))
    else:
        bands = -(-rows // ROWS_PER_ITEM)
        first = item % bands * ROWS_PER_ITEM
        for row in range(first, min(first + ROWS_PER_ITEM, rows)):
            if op.kind == records.NORMALIZE:
                normalize(op, row)
            elif op.kind >= records.POINTWISE:
                call_address(op.function, (address_of(op), address_of(step), row, item // bands))
            elif op.kind == records.ROUND:
                prepare_row(op, row, floats(scratch))
            elif op.kind == records.STORE_KV:
                store_kv(op, step, row, item // bands, floats(scratch))
            elif op.kind == records.EMBED:
                embed(op, step, row, floats(scratch))
            elif op.kind == records.MERGE:
                merge_embedding(op, step, row)
            elif op.kind == records.CONCAT:
                copy_row(op, row, row)
            elif op.extent == records.SELECTED:  # only GATHER is left
                copy_row(op, int32s(step.selected)[row], row)
            else:
                copy_row(op, samples[row].selected, row)


@kernel
def _sample(op: Op, row: int, sample: Any, options: records.SampleOptions, scratch: int) -> int:
    raw = logits = advance(floats(op.x), row * op.x_stride)
    options.not_finite = not is_finite(op, raw)
    if options.adjusted:
        logits = floats(scratch)
        adjust(raw, logits, op.x_width, options)
    token = sample_token(op, logits, sample, scratch + 4 * padded(op.x_width))
    if options.wants_logprobs:
        gather_logprobs(raw, op.x_width, token if options.token < 0 else options.token, options)
    return token
