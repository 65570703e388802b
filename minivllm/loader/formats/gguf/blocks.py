"""Take each GGUF type's blocks apart into the fields of a `Quantized`. No value changes.

Every function takes a row of bytes for each block, and returns a row of each field for each block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import quants
from numpy.typing import NDArray

Bytes = NDArray[Any]
Parts = dict[str, NDArray[Any]]


class Codec(NamedTuple):
    split: Callable[[Bytes], Parts]
    bits: int
    zero: int = 0
    table: tuple[int, ...] = ()


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Spread each `run` bytes out: first the lowest `bits` of them all, then the next."""
    packed = np.ascontiguousarray(packed)
    runs = np.empty((packed.size // run, 8 // bits), f"V{run}")  # numpy copies a run as one item
    for index in range(8 // bits):
        runs[:, index] = (packed >> index * bits & 2**bits - 1).ravel().view(runs.dtype)
    return runs.view(np.uint8).reshape(len(packed), -1)


def _half(blocks: Bytes, at: int) -> Bytes:
    return blocks[:, at : at + 2].view(np.float16)


def _q4_0(blocks: Bytes) -> Parts:
    return {"scales": _half(blocks, 0), "codes": _fields(blocks[:, -16:], 4, 16)}


def _q4_1(blocks: Bytes) -> Parts:
    return _q4_0(blocks) | {"mins": -_half(blocks, 2)}  # this type adds its min


def _with_fifth_bits(parts: Parts, blocks: Bytes) -> Parts:
    parts["codes"] |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") * 16
    return parts


def _q8_0(blocks: Bytes) -> Parts:
    return {"scales": _half(blocks, 0), "codes": blocks[:, 2:] ^ 128}


def _q3_k(blocks: Bytes) -> Parts:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) * 4
    sub_scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) * 16
    return {"scales": _half(blocks, 108), "codes": codes, "sub_scales": _signed(sub_scales)}


def _q4_k(blocks: Bytes) -> Parts:
    sub_scales, sub_mins = quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return {
        "scales": _half(blocks, 0),
        "mins": _half(blocks, 2),
        "sub_scales": sub_scales.view(np.int8),
        "sub_mins": sub_mins,
        "codes": _fields(blocks[:, -128:], 4, 32),
    }


def _q5_k(blocks: Bytes) -> Parts:
    parts = _q4_k(blocks)
    parts["codes"] |= _fields(blocks[:, 16:48], 1, 32) * 16
    return parts


def _q6_k(blocks: Bytes) -> Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16
    sub_scales = blocks[:, 192:208].view(np.int8)
    return {"scales": _half(blocks, 208), "codes": codes, "sub_scales": sub_scales}


def _iq4_xs(blocks: Bytes) -> Parts:
    sub_scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) * 16
    codes = _fields(blocks[:, 8:], 4, 16)
    return {"scales": _half(blocks, 0), "codes": codes, "sub_scales": _signed(sub_scales)}


def _mxfp4(blocks: Bytes) -> Parts:
    """The scales are powers of two, so they are returned as the bits of a bfloat16."""
    scales = quants.MXFP4.e8m0_to_fp32_half(blocks[:, :1]).view(np.uint32) >> 16
    return {"scales": scales.astype(np.uint16), "codes": _fields(blocks[:, 1:], 4, 16)}


def _signed(six_bits: Bytes) -> Bytes:
    return six_bits.view(np.int8) - 32


CODECS = {
    Kind.Q4_0: Codec(_q4_0, 4, zero=8),
    Kind.Q4_1: Codec(_q4_1, 4),
    Kind.Q5_0: Codec(lambda blocks: _with_fifth_bits(_q4_0(blocks), blocks), 5, zero=16),
    Kind.Q5_1: Codec(lambda blocks: _with_fifth_bits(_q4_1(blocks), blocks), 5),
    Kind.Q8_0: Codec(_q8_0, 8, zero=128),
    Kind.Q3_K: Codec(_q3_k, 4, zero=4),
    Kind.Q4_K: Codec(_q4_k, 4),
    Kind.Q5_K: Codec(_q5_k, 5),
    Kind.Q6_K: Codec(_q6_k, 6, zero=32),
    Kind.IQ4_NL: Codec(_q4_0, 4, table=quants.IQ4_NL.kvalues),
    Kind.IQ4_XS: Codec(_iq4_xs, 4, table=quants.IQ4_NL.kvalues),
    Kind.MXFP4: Codec(_mxfp4, 4, table=quants.MXFP4.kvalues),
}
# The types that no kernel reads, but that the gguf package can dequantize.
WIDENED = {
    *(Kind.Q2_K, Kind.IQ1_S, Kind.IQ1_M, Kind.IQ2_XXS, Kind.IQ2_XS, Kind.IQ2_S),
    *(Kind.IQ3_XXS, Kind.IQ3_S, Kind.TQ1_0, Kind.TQ2_0, Kind.NVFP4),
}
