"""Turn the bytes of a GGUF tensor's rows into floats, or into codes with scales."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from minivllm.kernels.interface import FLOATS
from minivllm.kernels.quantized import BY_OUTPUT, Matrix, Quantized
from minivllm.kernels.rounding import quantize
from minivllm.loader.formats.gguf.blocks import CODECS, Bytes, Parts
from minivllm.loader.formats.gguf.checkpoint import FLOAT_PRECISIONS

CHUNK = 1 << 18  # bytes unpacked at once; their temporaries stay in a core's cache


def to_floats(kind: Kind, rows: Bytes) -> Tensor:
    """Floats keep their width, and codes become float32."""
    if kind in FLOAT_PRECISIONS:
        return torch.from_numpy(rows).view(FLOATS[FLOAT_PRECISIONS[kind]])
    return _in_chunks(rows, lambda chunk: {"floats": quants.dequantize(chunk, kind)})["floats"]


def to_codes(kind: Kind, rows: Bytes, dtype: torch.dtype) -> Quantized:
    """Keep the codes if the kernels have their type, and else round to 8 bits."""
    if kind not in CODECS:
        return replace(quantize(to_floats(kind, rows), 8), dtype=dtype)
    codec = CODECS[kind]
    weights, size = GGML_QUANT_SIZES[kind]
    parts = _in_chunks(rows.reshape(-1, size), codec.split)
    fields = {name: part.view(len(rows), -1) for name, part in parts.items()}
    if fields["scales"].dtype == torch.uint16:
        fields["scales"] = fields["scales"].view(torch.bfloat16)
    inputs = rows.shape[1] // size * weights
    return Quantized(codec.bits, inputs, dtype, zero=codec.zero, table=codec.table, **fields)


def join(parts: Iterable[Matrix], rows: int) -> Matrix:
    """Put matrices of one kind one under another, holding only one of them at a time."""
    whole: dict[str, Tensor] = {}
    at = 0
    for part in parts:
        for name, field in _by_output(part).items():
            if not at:
                whole[name] = field.new_empty(rows, field.shape[1])
            whole[name][at : at + len(part)] = field
        at += len(part)
    return whole["floats"] if isinstance(part, Tensor) else replace(part, **whole)  # type: ignore[arg-type]


def _by_output(matrix: Matrix) -> dict[str, Tensor]:
    if isinstance(matrix, Tensor):
        return {"floats": matrix}
    return {name: field for name in BY_OUTPUT if (field := getattr(matrix, name)) is not None}


def is_finite(matrix: Matrix) -> bool:
    factors = [matrix] if isinstance(matrix, Tensor) else [matrix.scales, matrix.mins]
    ends = (end for factor in factors if factor is not None for end in factor.aminmax())
    return all(end.isfinite() for end in ends)


def _in_chunks(rows: Bytes, convert: Callable[[Bytes], Parts]) -> dict[str, Tensor]:
    step = max(1, CHUNK // rows.shape[1])
    whole: Parts = {}
    with np.errstate(all="ignore"):  # the caller refuses values that are not finite
        for first in range(0, len(rows), step):
            for name, part in convert(rows[first : first + step]).items():
                if not first:
                    whole[name] = np.empty((len(rows), part.shape[1]), part.dtype)
                whole[name][first : first + step] = part
    return {name: torch.from_numpy(part) for name, part in whole.items()}
