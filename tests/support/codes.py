"""Random quantized weights of every kind that the formats produce."""

import torch

from minivllm.kernels.quantized import Quantized

NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
K = {"block": 256, "sub_scales": (32, 0, 63), "mins": True, "sub_mins": (32, 63)}

# `sub_scales` is (inputs for each, lowest, highest), and `sub_mins` is (inputs for each, highest).
KINDS = {
    "Q4_0": {"bits": 4, "zero": 8},
    "Q4_1": {"bits": 4, "mins": True},
    "Q5_0": {"bits": 5, "zero": 16},
    "Q5_1": {"bits": 5, "mins": True},
    "Q8_0": {"bits": 8, "zero": 128},
    "Q4_K": {"bits": 4, **K},
    "Q5_K": {"bits": 5, **K},
    "Q6_K": {"bits": 6, "zero": 32, "block": 256, "sub_scales": (16, -128, 127)},
    "IQ4_NL": {"bits": 4, "table": NONLINEAR},
    "IQ4_XS": {"bits": 4, "table": NONLINEAR, "block": 256, "sub_scales": (32, -32, 31)},
    "MXFP4": {"bits": 4, "table": FP4, "scale_type": torch.bfloat16},
    "GPTQ": {"bits": 4, "block": 128, "sub_mins": (128, 16), "ordered": True},
    "int8 with zero points": {"bits": 8, "zero": 128, "block": 64, "zero_points": (-128, 127)},
    "int8 by channel": {"bits": 8, "zero": 128, "block": 0, "scale_type": torch.float32},
    "FP8": {"bits": 8, "block": 128, "scale_type": torch.float32, "fp8": True},
}


def random_codes(kind, outputs, inputs, dtype=torch.float32, seed=0):
    return _build(outputs, inputs, dtype, torch.Generator().manual_seed(seed), **KINDS[kind])


def _build(
    outputs,
    inputs,
    dtype,
    generator,
    bits,
    block=32,
    scale_type=torch.float16,
    sub_scales=None,
    mins=False,
    sub_mins=None,
    zero_points=None,
    ordered=False,
    fp8=False,
    **given,
):
    block = block or inputs + -inputs % 32
    padded = inputs + -inputs % block

    def integers(each, lowest, highest, kind):
        shape = (outputs, padded // each)
        return torch.randint(lowest, highest + 1, shape, generator=generator).to(kind)

    def factors(size):
        return (size * torch.randn(outputs, padded // block, generator=generator)).to(scale_type)

    codes = integers(1, 0, 2**bits - 1, torch.uint8)
    if fp8:
        codes = torch.where(codes % 128 == 127, 0, codes).view(torch.float8_e4m3fn)  # no NaN
    size = 1 / (max(given.get("table", [2**bits])) * (32 if sub_scales else 1) * inputs**0.5)
    if zero_points:
        given["sub_mins"] = integers(block, *zero_points, torch.int8)
    if sub_mins:
        given["sub_mins"] = integers(sub_mins[0], 0, sub_mins[1], torch.uint8)
    return Quantized(
        bits,
        inputs,
        dtype,
        codes,
        factors(size),
        sub_scales=sub_scales and integers(*sub_scales, torch.int8),
        mins=factors(size * 2**bits) if mins else None,
        order=torch.randperm(inputs, generator=generator).int() if ordered else None,
        **given,
    )
