"""How much memory a model's weights take, from its files' headers alone."""

import math
from pathlib import Path

from minivllm.loader.formats.gguf.checkpoint import Checkpoint, held_bytes
from minivllm.loader.formats.gguf.header import is_gguf
from minivllm.loader.formats.safetensors_files import list_tensors, weight_count
from minivllm.wire.messages import Manifest

BYTES_PER_WEIGHT = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 8.5 / 8, "int4": 4.5 / 8}


def weight_bytes(manifest: Manifest, precision: str) -> int:
    """About how much memory a model takes once loaded, with its draft model."""
    draft = weight_bytes(manifest.draft, precision) if manifest.draft else 0
    if precision == "auto" and "config" not in manifest.decoder:  # transformers' layers widen them
        return draft + _stored_bytes(manifest.weight_files)
    each = BYTES_PER_WEIGHT.get(precision, 4)
    per_table_weight = max(each, BYTES_PER_WEIGHT["int8"])
    return draft + sum(
        int(weights * (per_table_weight if rows == manifest.vocab_size else each))
        for rows, weights in _matrices(manifest)
    )


def _stored_bytes(files: list[str]) -> int:
    if is_gguf(Path(files[0])):
        return sum(map(held_bytes, Checkpoint(files).matrices))
    return sum(Path(path).stat().st_size for path in files)


def _matrices(manifest: Manifest) -> list[tuple[int, int]]:
    """Return each matrix's number of rows, and of weights."""
    files = manifest.weight_files
    if is_gguf(Path(files[0])):
        return [(each.shape[0], math.prod(each.shape)) for each in Checkpoint(files).matrices]
    return [
        (each.shape[0], weight_count(each, manifest.quantization))
        for each in list_tensors(files)
        if len(each.shape) in (2, 3)  # matrices, and stacks of experts
    ]
