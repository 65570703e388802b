"""compressed-tensors: signed integers, as int8 or packed into int32 with an offset; or FP8."""

import torch
from torch import Tensor

from minivllm.kernels.quantized import Quantized
from minivllm.loader.formats.fp8 import read_fp8
from minivllm.loader.formats.stored_module import StoredModule, unpack, words_for


def read_compressed_tensors(module: StoredModule) -> Quantized:
    outputs, inputs = module.outputs, module.inputs
    if "weight_packed" in module.tensors:
        bits = module.bits("weight_packed", dim=1)
        words = module.tensor("weight_packed", [torch.int32], outputs, words_for(inputs, bits))
        codes = unpack(words, bits, inputs)
    elif module.tensor("weight", [torch.int8, torch.float8_e4m3fn]).is_floating_point():
        return read_fp8(module)
    else:
        bits = 8
        codes = _unsigned(module.tensor("weight", [torch.int8], outputs, inputs), bits)
    scales = module.scales("weight_scale")
    return module.integers(bits, codes, scales, _zeros(module, bits, scales), _groups(module))


def _zeros(module: StoredModule, bits: int, scales: Tensor) -> Tensor | None:
    name = "weight_zero_point"
    if name not in module.tensors:
        return None
    rows, columns = scales.shape
    if module.tensors[name].dtype == torch.int32:  # packed along the outputs
        words = module.tensor(name, [torch.int32], words_for(rows, bits), columns)
        return unpack(words.t(), bits, rows).t()
    zeros = module.tensor(name, [torch.int8], *module.tensors["weight_scale"].shape)
    return _unsigned(zeros.reshape(rows, columns), bits)


def _groups(module: StoredModule) -> Tensor | None:
    if "weight_g_idx" not in module.tensors:
        return None
    groups = module.tensor("weight_g_idx", [torch.int32, torch.int64], module.inputs)
    return None if (groups == -1).all() else groups  # -1 until calibration has chosen an order


def _unsigned(values: Tensor, bits: int) -> Tensor:
    return values.view(torch.uint8) + (1 << bits - 1)
