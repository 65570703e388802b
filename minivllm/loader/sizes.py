"""How much memory a model's weights take, from its files' headers alone."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minivllm.loader.formats.gguf.header import is_gguf, read_header
from minivllm.loader.formats.matrices import MatrixSize, gguf_matrices, safetensors_matrices
from minivllm.loader.formats.safetensors_header import read_entries
from minivllm.wire.messages import Manifest

BYTES_PER_WEIGHT = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 8.5 / 8, "int4": 4.5 / 8}
# The names that families give to the number of experts, and to the number that a token goes to.
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
EXPERTS_USED = ("num_experts_per_tok", "top_k_experts")


@dataclass(frozen=True)
class Footprint:
    matrices: list[MatrixSize]
    native: bool = True  # False if it runs on transformers' layers
    exact: bool = True  # False if a file's header could not be read

    @property
    def quantized(self) -> bool:
        return any(matrix.quantized for matrix in self.matrices)

    @property
    def precisions(self) -> set[str]:
        """Return those that it can have, and that may be narrower than another."""
        rounded = () if self.quantized or not self.native else ("int8", "int4")
        return {"auto", "bf16", *rounded}

    def precision_with(self, precision: str, dtype: str) -> str:
        """Return the precision that these two settings ask of it: `dtype` leaves codes alone."""
        return dtype if precision == "auto" and not self.quantized else precision

    def size(self, precision: str, on_gpu: bool = False) -> int:
        if precision == "auto" and not self.native and not on_gpu:
            precision = "fp32"
        return _total(self.matrices, precision)


def weight_bytes(manifest: Manifest, precision: str, dtype: str = "auto") -> int:
    """About how much memory a model takes once loaded, with its draft model."""
    draft = weight_bytes(manifest.draft, precision, dtype) if manifest.draft else 0
    footprint = footprint_of(manifest)
    return draft + footprint.size(footprint.precision_with(precision, dtype))


def decode_bytes(manifest: Manifest, precision: str, dtype: str = "auto") -> int:
    """About how much of a model one token reads: of a mixture, only the experts that it goes to."""
    footprint = footprint_of(manifest)
    precision = footprint.precision_with(precision, dtype)
    experts = Footprint([each for each in footprint.matrices if each.expert], footprint.native)
    unread = experts.size(precision) * (1 - _share_of_experts(manifest.decoder))
    return footprint.size(precision) - int(unread)


def footprint_of(manifest: Manifest) -> Footprint:
    files = list(map(Path, manifest.weight_files))
    if is_gguf(files[0]):
        tensors = [each for file in files for each in read_header(file, vocabulary=False).tensors]
        return Footprint(gguf_matrices(tensors))
    entries = {name: each for file in files for name, each in read_entries(file).items()}
    matrices = safetensors_matrices(entries, manifest.decoder, manifest.quantization)
    return Footprint(matrices, native="config" not in manifest.decoder)


def _total(matrices: Iterable[MatrixSize], precision: str) -> int:
    if precision == "auto":
        return sum(matrix.held for matrix in matrices)
    each = BYTES_PER_WEIGHT[precision]
    per_table_weight = max(each, BYTES_PER_WEIGHT["int8"])
    return int(sum(m.weights * (per_table_weight if m.table else each) for m in matrices))


def _share_of_experts(decoder: dict[str, Any]) -> float:
    config = json.loads(decoder["config"]) if "config" in decoder else decoder
    config = config.get("text_config") or config
    count, used = (
        next(filter(None, map(config.get, names)), 0) for names in (EXPERT_COUNTS, EXPERTS_USED)
    )
    return used / count if used and count else 1
