"""Make transformers' model compute with what our quantized one does."""

import functools
import re

import torch

from minivllm.kernels.rounding import quantize

HADAMARD = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 5)


def round_like_ours(model, bits, activations=False):
    stacks = {}
    for name, module in model.named_modules():
        if getattr(module, "weight", torch.zeros(1)).ndim == 2:
            together = re.sub(r"[qkv]_proj", "qkv", re.sub("gate_proj|up_proj", "mlp_in", name))
            stacks.setdefault(together, []).append(module)
    originals = {m: m.weight.data.clone() for modules in stacks.values() for m in modules}
    for name, modules in stacks.items():
        turn = torch.t if ".c_" in name else torch.clone
        parts = [turn(originals[module]) for module in modules]
        values = len(parts[-1]) // (3 if "c_attn" in name else 1)
        stack = quantize(torch.cat(parts), bits if re.search(r"\.\d\.", name) else 8, values)
        sizes = list(map(len, parts))
        steps = (stack.codes - 2.0 ** (stack.bits - 1)) * stack.scales.repeat_interleave(32, 1)
        pieces = zip(modules, stack.floats().split(sizes), steps.split(sizes), strict=True)
        for module, weight, own in pieces:
            module.weight.data.copy_(turn(weight))
            if activations and not isinstance(module, torch.nn.Embedding):
                module.forward = functools.partial(_product, own, stack.gains, module.bias)


def _product(weight, gains, bias, x):
    groups = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    if gains is not None:
        groups = groups * gains.view(-1, 32) @ HADAMARD
    step = groups.abs().amax(-1, keepdim=True) / 127
    return torch.nn.functional.linear(((groups / step).round() * step).flatten(-2), weight, bias)
