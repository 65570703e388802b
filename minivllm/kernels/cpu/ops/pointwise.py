"""Scaling, gating and soft-capping: each value of a row by itself."""

from minivllm.kernels.cpu.simd.activations import activate, capped
from minivllm.kernels.cpu.simd.machine import advance, floats
from minivllm.kernels.cpu.simd.specialize import op_at
from minivllm.kernels.cpu.simd.vector import LANES, load, splat, store


def apply(op_address: int, step_address: int, row: int, split: int) -> None:
    op = op_at(op_address)
    x = advance(floats(op.x), row * op.x_stride)
    gate = advance(floats(op.y), row * op.y_stride)
    out = advance(floats(op.out), row * op.out_stride)
    for at in range(0, op.x_width, LANES):
        value = load(x, at) * splat(op.scale)
        if op.y:
            gates = load(gate, at) if op.y_width > 1 else splat(gate[0])
            value = value * activate(op.activation, gates)
        if op.softcap:
            value = capped(value, op.softcap)
        store(out, at, load(out, at) + value if op.accumulate else value)
