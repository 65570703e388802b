"""GPTQ: codes packed along the inputs, zero points along the outputs, and each input's group."""

import torch

from minivllm.kernels.quantized import Quantized
from minivllm.loader.formats.stored_module import StoredModule, unpack, words_for

ONES = {4: 0x11111111, 8: 0x01010101}  # a word with 1 in each code


def read_gptq(module: StoredModule) -> Quantized:
    outputs, inputs = module.outputs, module.inputs
    bits = module.bits("qweight", dim=0)
    words = module.tensor("qweight", [torch.int32], words_for(inputs, bits), outputs)
    scales = module.scales("scales")
    zeros = module.tensor("qzeros", [torch.int32], len(scales), words_for(outputs, bits))
    if module.scheme.method != "gptq_v2":
        # Version 1 stores each less 1. A zero point of 0 borrows from the next, so add to words.
        zeros = zeros + ONES[bits]
    groups = None
    if "g_idx" in module.tensors:
        groups = module.tensor("g_idx", [torch.int32, torch.int64], inputs)
    codes = unpack(words.t(), bits, inputs)
    return module.integers(bits, codes, scales.t(), unpack(zeros, bits, outputs).t(), groups)
