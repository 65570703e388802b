"""Put a LoRA adapter's matrices into a linear layer, in the order of that layer's own outputs."""

from collections.abc import Mapping

import torch

from minivllm.kernels.ops import LowRank, Ops
from minivllm.layers.weights import LinearModules


def set_adapter(
    ops: Ops, layer: LinearModules, slot: int, updates: Mapping[str, LowRank], dtype: torch.dtype
) -> None:
    """`updates` are by module. A module that has none is left as the base has it."""
    modules = _arranged(layer, updates, dtype)
    start = 0
    for part in layer.weight.data:  # a part may end inside a module
        end = start + ops.count_outputs(part)
        shares = [
            LowRank(down, up[max(0, start - first) : end - first])
            for first, (down, up) in modules.items()
            if first < end and start < first + len(up)
        ]
        ops.set_adapter(part, slot, shares)
        start = end


def _arranged(
    layer: LinearModules, updates: Mapping[str, LowRank], dtype: torch.dtype
) -> dict[int, LowRank]:
    """Return each module's update, by its first output."""
    modules = {}
    first = 0
    for name, outputs in layer.outputs:
        down, up = updates.get(name) or (torch.zeros(0, layer.inputs), torch.zeros(outputs, 0))
        if layer.order is not None:
            up = up[layer.order[first : first + outputs] - first]
        if layer.input_order is not None:
            down = down[:, layer.input_order]
        modules[first] = LowRank(down.to(dtype), up.to(dtype))
        first += outputs
    return modules
