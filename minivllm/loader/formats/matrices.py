"""The sizes of the matrices that a model loads, from the headers of either format."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from minivllm.loader.formats.gguf.checkpoint import FLOAT_PRECISIONS, held_bytes
from minivllm.loader.formats.gguf.header import StoredTensor
from minivllm.loader.formats.safetensors_header import Entry
from minivllm.wire.messages import Quantization

FLOATS = ("F32", "F16", "BF16")
PACKED = (".qweight", "_packed")  # tensors of int32, each with several codes
FACTORS = re.compile(r"(scales?(_inv)?|zeros|zero_point)$")  # what lies beside codes
EXPERTS = re.compile(r"_exps\.|\.experts\.|block_sparse_moe\.(input|output)_linear")
TEXT_MODEL = re.compile(r"(language|text)_model\.|lm_head\.")


class MatrixSize(NamedTuple):
    weights: int
    held: int  # bytes, at the checkpoint's own precision
    quantized: bool = False
    table: bool = False  # whether it has a row for each token
    expert: bool = False


def gguf_matrices(tensors: Iterable[StoredTensor]) -> list[MatrixSize]:
    return [
        MatrixSize(
            math.prod(tensor.shape),
            held_bytes(tensor),
            quantized=tensor.kind not in FLOAT_PRECISIONS,
            table=tensor.name == "output.weight" or "token_embd" in tensor.name,
            expert=bool(EXPERTS.search(tensor.name)),
        )
        for tensor in tensors
        if len(tensor.shape) > 1
    ]


def safetensors_matrices(
    entries: dict[str, Entry], decoder: dict[str, Any], scheme: Quantization | None
) -> list[MatrixSize]:
    """`decoder` and `scheme` are the manifest's."""
    return [
        MatrixSize(
            _weight_count(name, entry, scheme),
            entry.data_offsets[1] - entry.data_offsets[0],
            quantized=scheme is not None and entry.dtype not in FLOATS,
            table=entry.shape[0] == decoder["vocab_size"],
            expert=bool(EXPERTS.search(name)),
        )
        for name, entry in _loaded(entries, decoder["tie_word_embeddings"]).items()
        if len(entry.shape) in (2, 3) or name.endswith("_blocks")
    ]


def _loaded(entries: dict[str, Entry], tied: bool) -> dict[str, Entry]:
    """Leave out image and sound encoders, multi-token prediction, and a tied head."""
    multimodal = any(re.search(r"(language|text)_model\.", name) for name in entries)
    return {
        name: entry
        for name, entry in entries.items()
        if (not multimodal or TEXT_MODEL.search(name))
        and not re.search(r"(^|\.)mtp\.", name)
        and not (tied and name.endswith("lm_head.weight"))
    }


def _weight_count(name: str, entry: Entry, scheme: Quantization | None) -> int:
    size = math.prod(entry.shape)
    if scheme is None:
        return size
    if name.endswith(PACKED):
        return size * 32 // scheme.bits
    if name.endswith("_blocks"):  # MXFP4, with two codes in a byte
        return size * 2
    return 0 if FACTORS.search(name) else size
