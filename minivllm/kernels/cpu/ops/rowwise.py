"""Embedding lookup, RMS and layer norm, and row gather: kernels that take one row at a time."""

import numpy as np

from minivllm.kernels.cpu.matmul.fixed_point import round_row
from minivllm.kernels.cpu.matmul.tile import PANEL, widen
from minivllm.kernels.cpu.quantized.activations import quantize_row
from minivllm.kernels.cpu.simd import machine, records, vector
from minivllm.kernels.cpu.simd.machine import Pointer, advance, floats, int32s, kernel
from minivllm.kernels.cpu.simd.records import Op, Step
from minivllm.kernels.cpu.simd.vector import LANES, load, splat, store


@kernel
def embed(op: Op, step: Step, row: int, scratch: Pointer) -> None:
    """Read a column of a packed matrix, so that a tied embedding is stored only once."""
    index = int32s((step.tokens, step.positions, step.token_types)[op.index])[row]
    out = advance(floats(op.out), row * op.out_stride)
    quantized = op.format == records.QUANTIZED
    if quantized:
        panel = op.weight + index // PANEL * op.depth * op.block_bytes
        machine.call_address(
            op.function, (panel, index % PANEL, op.depth, machine.address_of(scratch))
        )
    for depth in range(op.out_width):
        value = (scratch[depth] if quantized else _weight(op, index, depth)) * np.float32(op.scale)
        out[depth] = out[depth] + value if op.accumulate else value


@kernel
def merge_embedding(op: Op, step: Step, row: int) -> None:
    given = machine.int64s(step.embeddings)[row]
    if given:
        for column in range(op.out_width):
            floats(op.out)[row * op.out_stride + column] = floats(given)[column]


@kernel
def _weight(op: Op, output: int, depth: int) -> np.float32:
    start, column = output // PANEL * op.depth * PANEL, output % PANEL
    if op.format == records.INT16:
        pair = int32s(op.weight)[start + depth // 2 * PANEL + column]
        return np.float32(np.int16(pair >> depth % 2 * 16)) * floats(op.scales)[output]
    if op.format == records.BF16:
        low, high = widen(advance(machine.bfloat16s(op.weight), start + depth * PANEL))
    elif op.format == records.F16:
        low, high = widen(advance(machine.float16s(op.weight), start + depth * PANEL))
    else:
        low, high = widen(advance(floats(op.weight), start + depth * PANEL))
    return vector.lane(low if column < LANES else high, column % LANES)


@kernel
def normalize(op: Op, row: int) -> None:
    """Normalize the whole row, or each of its first `op.heads` heads by itself (QK norm)."""
    x = advance(floats(op.x), row * op.x_stride)
    out = advance(floats(op.out), row * op.out_stride)
    width = op.head_size if op.heads else op.x_width
    for start in range(0, max(1, op.heads) * width, width):
        _normalize(op, advance(x, start), advance(out, start), start, width)


@kernel
def _normalize(op: Op, x: Pointer, out: Pointer, start: int, width: int) -> None:
    mean = splat(0)
    if op.centred:
        for at in range(0, width, LANES):
            mean = mean + vector.first_lanes(load(x, at), width - at, 0)
        mean = splat(vector.lane_sum(mean) / width)
    squares = splat(0)
    for at in range(0, width, LANES):
        deviation = vector.first_lanes(load(x, at) - mean, width - at, 0)
        squares = vector.fma(deviation, deviation, squares)
    scale = splat(1 / np.sqrt(vector.lane_sum(squares) / width + op.epsilon))
    for at in range(0, width, LANES):
        value = (load(x, at) - mean) * scale * load(floats(op.weight), start + at)
        if op.bias:
            value = value + load(floats(op.bias), start + at)
        if op.accumulate:
            value = value + load(out, at)
        if width - at >= LANES:
            store(out, at, value)
        else:  # the next head follows at once
            for index in range(width - at):
                out[at + index] = vector.lane(value, index)


@kernel
def prepare_row(op: Op, row: int, scratch: Pointer) -> None:
    """Put a row into the form that a product reads. For experts, give each of them a copy."""
    slots = advance(int32s(op.slots), row * op.top_k)
    to = slots[0] if op.top_k else row
    out = advance(floats(op.out), to * op.out_stride)
    if op.format == records.INT16:
        round_row(advance(floats(op.x), row * op.x_stride), op.x_width, out)
    elif op.format == records.QUANTIZED:
        quantize_row(op, row, to, scratch)
    else:
        copy_row(op, row, to)
    for rank in range(1, op.top_k):
        for at in range(0, op.out_width, LANES):
            store(floats(op.out), slots[rank] * op.out_stride + at, load(out, at))


@kernel
def copy_row(op: Op, source: int, row: int) -> None:
    for at in range(0, op.x_width, LANES):
        value = load(floats(op.x), source * op.x_stride + at)
        store(floats(op.out), row * op.out_stride + op.column + at, value)
