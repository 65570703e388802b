"""Record a forward pass as calls, then give them buffers, as ggml builds and allocates a graph."""

from collections import defaultdict
from dataclasses import dataclass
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
    """A placeholder for hidden states while a pass is recorded. All in one pass share `calls`."""

    width: int
    calls: list["Call"]
    extent: int = records.TOKENS

    def record(
        self, kind: int, out: "Hidden | None" = None, y: "Hidden | None" = None, **fields: Any
    ) -> "Hidden":
        """Record an operation that reads these hidden states, and return those that it writes.

        `y` is a second input. `fields` are those of `records.OP`. An array stands for its address.
        """
        out = out or self
        operands = {"x": self, "out": out} | ({"y": y} if y else {})
        self.calls.append(Call(operands, {"kind": kind, **fields}))
        return out

    def like(self, width: int) -> "Hidden":
        return Hidden(width, self.calls, self.extent)


@dataclass(frozen=True)
class Call:
    operands: dict[str, Hidden]
    fields: dict[str, Any]

    @property
    def out(self) -> Hidden:
        return self.operands["out"]


def assign_buffers(calls: list[Call], batch: Batch, arena: Arena) -> dict[Hidden, Buffer]:
    """Give each tensor the buffer of one that is no longer read, so the layers share a few."""
    last_use = {each: index for index, call in enumerate(calls) for each in call.operands.values()}
    free: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
    buffers: dict[Hidden, Buffer] = {}
    for index, call in enumerate(calls):
        if call.out not in buffers:
            fitting = free[call.out.width, call.out.extent]
            buffers[call.out] = fitting.pop() if fitting else _new_buffer(call.out, batch, arena)
        for hidden in set(call.operands.values()):
            if last_use[hidden] == index:
                free[hidden.width, hidden.extent].append(buffers[hidden])
    return buffers


def _new_buffer(hidden: Hidden, batch: Batch, arena: Arena) -> Buffer:
    # An odd number of cache lines a row, so that a tile's rows fall into different cache sets.
    stride = -(-hidden.width // max(PANEL, 32)) * max(PANEL, 32) + 16
    max_rows = len(batch.samples if hidden.extent == records.SAMPLES else batch.tokens)
    return arena.zeros((max_rows, stride))


def build_table(calls: list[Call], buffers: dict[Hidden, Buffer]) -> NDArray[np.void]:
    table = np.zeros(len(calls), records.OP)
    for op, call in zip(table, calls, strict=True):
        op["extent"] = call.out.extent
        for name, hidden in call.operands.items():
            op[name] = address(buffers[hidden])
            op[f"{name}_stride"] = buffers[hidden].shape[1]
            op[f"{name}_width"] = hidden.width
        for name, value in call.fields.items():
            op[name] = address(value) if isinstance(value, np.ndarray) else value
    return table
