"""A forward pass as recorded calls, and their translation into a table with real buffers."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.batch import Batch
from minivllm.kernels.cpu.matmul.tile import PANEL
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.memory import Arena, address

Buffer = NDArray[np.float32]


@dataclass(eq=False)
class Hidden:
    """Stands for activations while a pass is recorded. All rows of one pass share `calls`."""

    width: int
    calls: list["Call"]
    extent: int = records.TOKENS

    def record(self, kind: int, out: "Hidden | None" = None, **fields: Any) -> "Hidden":
        """Note an operation that reads these rows, and return the rows that it writes.

        An array stands for its address.
        """
        out = out or self
        self.calls.append(Call(self, out, {"kind": kind, **fields}))
        return out

    def like(self, width: int) -> "Hidden":
        return Hidden(width, self.calls, self.extent)


@dataclass(frozen=True)
class Call:
    x: Hidden
    out: Hidden
    fields: dict[str, Any] = field(default_factory=dict)


def assign_buffers(calls: list[Call], batch: Batch, arena: Arena) -> dict[Hidden, Buffer]:
    """Rows take over the buffer of rows that are no longer read, so the layers share a few."""
    last_use = {rows: index for index, call in enumerate(calls) for rows in (call.x, call.out)}
    spare: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
    buffers: dict[Hidden, Buffer] = {}
    for index, call in enumerate(calls):
        if call.out not in buffers:
            fitting = spare[call.out.width, call.out.extent]
            buffers[call.out] = fitting.pop() if fitting else _new_buffer(call.out, batch, arena)
        for rows in {call.x, call.out}:
            if last_use[rows] == index:
                spare[rows.width, rows.extent].append(buffers[rows])
    return buffers


def _new_buffer(rows: Hidden, batch: Batch, arena: Arena) -> Buffer:
    # An odd number of cache lines a row, so that a tile's rows fall into different cache sets.
    stride = -(-rows.width // max(PANEL, 32)) * max(PANEL, 32) + 16
    return arena.zeros(
        (len(batch.samples if rows.extent == records.SAMPLES else batch.tokens), stride)
    )


def build_table(calls: list[Call], buffers: dict[Hidden, Buffer]) -> NDArray[np.void]:
    table = np.zeros(len(calls), records.OP)
    for op, call in zip(table, calls, strict=True):
        op["extent"] = call.out.extent
        for name, rows in (("x", call.x), ("out", call.out)):
            op[name] = address(buffers[rows])
            op[f"{name}_stride"], op[f"{name}_width"] = buffers[rows].shape[1], rows.width
        for name, value in call.fields.items():
            op[name] = address(value) if isinstance(value, np.ndarray) else value
    return table
