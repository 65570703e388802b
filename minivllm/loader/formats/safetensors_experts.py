"""Find a mixture's experts in each of the layouts that checkpoints have, and stack them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minivllm.errors import ModelError
from minivllm.kernels.quantized import Matrix, Quantized, stack_alike
from minivllm.kernels.rounding import quantize
from minivllm.layers.weights import Projection
from minivllm.utils.logs import log

SEPARATE = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}
# What follows the name of a tensor that holds all experts, such as "experts.down_proj".
FUSED = {"": "weight", "_bias": "bias", "_blocks": "blocks", "_scales": "scales"} | {
    f"_{part}": f"weight_{part}" for part in ("scale", "scale_inv", "packed", "zero_point", "g_idx")
}


class Module(NamedTuple):
    """A projection of one expert, or half of one."""

    name: str
    tensors: Mapping[str, Tensor]  # by the last part of their names, such as "weight"
    outputs: int


def find_experts(
    load: Callable[[Iterable[str]], dict[str, dict[str, Tensor]]],
    name: str,
    projection: Projection,
    count: int,
    outputs: int,
) -> list[Module]:
    """Return the modules in the order of their rows. `load` gives each named module's tensors."""
    own, fused = load([name])[name], f"{projection}_proj"
    stacks = {part: own[fused + end] for end, part in FUSED.items() if fused + end in own}
    if stacks:
        return _sliced(f"{name}.{fused}", stacks, count, outputs, projection == "gate_up")
    kinds = SEPARATE[projection]
    modules = load(f"{name}.{expert}.{kind}" for expert in range(count) for kind in kinds)
    return [Module(each, tensors, outputs // len(kinds)) for each, tensors in modules.items()]


def _sliced(
    name: str, stacks: dict[str, Tensor], count: int, outputs: int, gated: bool
) -> list[Module]:
    """Only gpt-oss has biases. Its floats are transposed, and its gates and values alternate."""
    gpt_oss = "bias" in stacks
    for stack in stacks.values():
        if stack.shape[:1] != (count,) or (gpt_oss and stack.ndim < 2):
            raise ModelError(f"{name} is {list(stack.shape)}, but config.json has {count} experts")
    if gpt_oss and "weight" in stacks:
        stacks["weight"] = stacks["weight"].mT
    experts = [{part: stack[index] for part, stack in stacks.items()} for index in range(count)]
    if not (gpt_oss and gated):
        return [Module(name, tensors, outputs) for tensors in experts]
    return [
        Module(name, {part: tensor[first::2] for part, tensor in tensors.items()}, outputs // 2)
        for tensors in experts
        for first in (0, 1)
    ]


def stack_experts(name: str, parts: Sequence[Matrix]) -> Matrix:
    """One product serves all experts, so they must be stored alike. With act-order they are not."""
    first, *others = stack_alike(parts)
    if not others:
        return first
    if all(isinstance(part, Tensor) for part in parts):
        return torch.cat([_floats(part) for part in parts])
    log.warning("experts differ in type or act-order, so all are held at 8 bits", tensors=name)
    return stack_alike([quantize(_floats(part), 8) for part in parts])[0]


def stack_biases(modules: Sequence[Module]) -> Tensor | None:
    if not any("bias" in module.tensors for module in modules):
        return None
    for name, tensors, outputs in modules:
        if "bias" not in tensors or tensors["bias"].shape != (outputs,):
            raise ModelError(f"{name} lacks a bias for each of its outputs")
    return torch.cat([module.tensors["bias"] for module in modules])


def _floats(matrix: Matrix) -> Tensor:
    return matrix.floats() if isinstance(matrix, Quantized) else matrix.float()
