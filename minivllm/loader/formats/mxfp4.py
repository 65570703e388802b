"""gpt-oss's MXFP4 experts: 4-bit floats, two to a byte, and a power of two for each 32."""

import torch

from minivllm.kernels.quantized import GROUP, Quantized
from minivllm.loader.formats.stored_module import StoredModule, unpack

DOUBLED = (
    0,
    1,
    2,
    3,
    4,
    6,
    8,
    12,
    0,
    -1,
    -2,
    -3,
    -4,
    -6,
    -8,
    -12,
)  # each code's value, as integers


def read_mxfp4(module: StoredModule) -> Quantized:
    shape = module.outputs, -(-module.inputs // GROUP)
    blocks = module.tensor("blocks", [torch.uint8], *shape, GROUP // 2)
    exponents = module.tensor("scales", [torch.uint8], *shape)
    scales = (exponents.view(torch.float8_e8m0fnu).float() / 2).bfloat16()
    codes = unpack(blocks, 4, shape[1] * GROUP)
    return Quantized(4, module.inputs, torch.bfloat16, codes, scales, table=DOUBLED)
