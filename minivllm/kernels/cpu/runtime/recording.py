"""Record a forward pass as calls, then give them buffers, as ggml builds and allocates a graph."""

from collections import defaultdict
from dataclasses import dataclass, replace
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
    fanout: int = 1  # rows for each of the extent's: among experts, a token has several
    base: "Hidden | None" = None  # of which this is a view, from `column` on
    column: int = 0

    @property
    def owner(self) -> "Hidden":
        return self.base or self

    def record(
        self, kind: int, out: "Hidden | None" = None, y: "Hidden | None" = None, **fields: Any
    ) -> "Hidden":
        """Record an operation that reads these hidden states, and return those that it writes.

        `y` is a second input. `fields` are those of `records.OP`: an array stands for its address,
        and hidden states are one more input.
        """
        out = out or self
        operands = {"x": self, "out": out} | ({"y": y} if y else {})
        operands |= {k: fields.pop(k) for k, v in list(fields.items()) if isinstance(v, Hidden)}
        self.calls.append(Call(operands, {"kind": kind, **fields}))
        return out

    def like(self, width: int) -> "Hidden":
        return Hidden(width, self.calls, self.extent, self.fanout)

    def view(self, start: int, width: int) -> "Hidden":
        return replace(self, width=width, base=self.owner, column=self.column + start)


@dataclass(frozen=True)
class Call:
    operands: dict[str, Hidden]
    fields: dict[str, Any]

    @property
    def out(self) -> Hidden:
        return self.operands["out"]


def assign_buffers(calls: list[Call], batch: Batch, arena: Arena) -> dict[Hidden, Buffer]:
    """Give each tensor the buffer of one that is no longer read, so the layers share a few."""
    uses = [{each.owner for each in call.operands.values()} for call in calls]
    last_use = {each: index for index, used in enumerate(uses) for each in used}
    free: dict[tuple[int, ...], list[Buffer]] = defaultdict(list)
    buffers: dict[Hidden, Buffer] = {}
    for index, call in enumerate(calls):
        if (out := call.out).owner not in buffers:
            fitting = free[out.width, out.extent, out.fanout]
            buffers[out] = fitting.pop() if fitting else _new_buffer(out, batch, arena)
        for hidden in uses[index]:
            if last_use[hidden] == index:
                free[hidden.width, hidden.extent, hidden.fanout].append(buffers[hidden])
    return buffers


def _new_buffer(hidden: Hidden, batch: Batch, arena: Arena) -> Buffer:
    # An odd number of cache lines a row, so that a tile's rows fall into different cache sets.
    stride = -(-hidden.width // max(PANEL, 32)) * max(PANEL, 32) + 16
    max_rows = len(batch.samples if hidden.extent == records.SAMPLES else batch.tokens)
    return arena.zeros((max_rows * hidden.fanout + 1, stride))  # a view's last load may overrun


def build_table(calls: list[Call], buffers: dict[Hidden, Buffer]) -> NDArray[np.void]:
    table = np.zeros(len(calls), records.OP)
    for op, call in zip(table, calls, strict=True):
        op["extent"] = call.out.extent
        op["fanout"] = min(call.operands["x"].fanout, call.out.fanout)
        op["splits"] = 1
        for name, hidden in call.operands.items():
            op[name] = address(buffers[hidden.owner]) + 4 * hidden.column
            op[f"{name}_stride"] = buffers[hidden.owner].shape[1]
            op[f"{name}_width"] = hidden.width
        for name, value in call.fields.items():
            op[name] = address(value) if isinstance(value, np.ndarray) else value
    return table
