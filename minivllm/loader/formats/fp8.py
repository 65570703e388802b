"""FP8 (e4m3) weights, with a scale for the tensor, for each output or for each block."""

import torch

from minivllm.kernels.quantized import Quantized
from minivllm.loader.formats.stored_module import StoredModule


def read_fp8(module: StoredModule) -> Quantized:
    codes = module.tensor("weight", [torch.float8_e4m3fn], module.outputs, module.inputs)
    # Despite its name, `weight_scale_inv` also multiplies the codes.
    name = "weight_scale_inv" if "weight_scale_inv" in module.tensors else "weight_scale"
    return module.fp8(codes, module.scales(name))
