"""How much memory a model's weights take, from its files' headers alone."""

import math
from pathlib import Path

from msgspec.structs import replace

from minivllm.loader.formats import safetensors_files
from minivllm.loader.formats.gguf.checkpoint import Checkpoint, held_bytes
from minivllm.loader.formats.gguf.header import is_gguf
from minivllm.loader.formats.safetensors_files import BYTES_PER_WEIGHT
from minivllm.wire.messages import Manifest


def weight_bytes(manifest: Manifest, precision: str) -> int:
    """About how much memory a model takes once loaded, with its draft model."""
    draft = weight_bytes(manifest.draft, precision) if manifest.draft else 0
    if not is_gguf(Path(manifest.weight_files[0])):
        return draft + safetensors_files.weight_bytes(replace(manifest, draft=None), precision)
    matrices = Checkpoint(manifest.weight_files).matrices
    if precision == "auto":
        return draft + sum(map(held_bytes, matrices))
    each = BYTES_PER_WEIGHT[precision]
    per_table_weight = max(each, BYTES_PER_WEIGHT["int8"])
    return draft + sum(
        int(math.prod(shape) * (per_table_weight if shape[0] == manifest.vocab_size else each))
        for shape in (tensor.shape for tensor in matrices)
    )
