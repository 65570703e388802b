"""A GGUF model's metadata and tensors, over all parts of a split file. No torch is imported."""

import collections
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from gguf import GGMLQuantizationType as Kind

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf import blocks
from minivllm.loader.formats.gguf.header import StoredTensor, read_header

FLOAT_PRECISIONS = {Kind.F32: "fp32", Kind.F16: "fp16", Kind.BF16: "bf16"}
ROPE_FACTORS = "rope_freqs.weight"
LONG_FACTORS, SHORT_FACTORS = "rope_factors_long.weight", "rope_factors_short.weight"
MAX_LAYERS = 4096
REQUIRED: Any = object()
Count = Annotated[int, msgspec.Meta(gt=0, le=1 << 26)]  # more than any model has of anything
Positive = Annotated[float, msgspec.Meta(gt=0)]


class Checkpoint:
    def __init__(self, files: Sequence[str | Path], vocabulary: bool = False) -> None:
        self.files = list(map(Path, files))
        self.path = self.files[0]
        headers = [read_header(file, vocabulary) for file in self.files]
        self._digests = [header.digest for header in headers]
        self.tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
        self._metadata = headers[0].metadata
        for number, (file, header) in enumerate(zip(files, headers, strict=True)):
            if header.metadata.get("split.no", 0) != number:
                raise ModelError(f"{file} is not part {number + 1} of its model")
        self.architecture: str = self.get("general.architecture", str)
        if (layers := self.get(".block_count", int, 0)) > MAX_LAYERS:
            raise ModelError(f"{self.path} is corrupt: it claims {layers} layers")

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """Return a value of the type `kind`. A key that begins with a dot is the architecture's."""
        key = self.architecture + key if key.startswith(".") else key
        if key not in self._metadata:
            if default is REQUIRED:
                raise ModelError(f"{self.path} lacks the key {key}")
            return default
        try:
            return msgspec.convert(self._metadata[key], kind)
        except msgspec.ValidationError as error:
            raise ModelError(f"{self.path} has an unusable {key}: {error}") from None

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise ModelError(f"{self.path} lacks the tensor {name}")
        return self.tensors[name]

    def unsupported(self, feature: str) -> ModelError:
        return ModelError(f"{self.path} has {feature}, which we do not run from GGUF")

    def config_digest(self) -> str:
        """Hash all that the config and the tokenizer are made from."""
        found = map(self.tensors.get, (ROPE_FACTORS, LONG_FACTORS, SHORT_FACTORS))
        factors = b"".join(tensor.read().tobytes() for tensor in found if tensor)
        data = " ".join(self._digests).encode() + factors
        return hashlib.sha256(data).hexdigest()

    @property
    def matrices(self) -> list[StoredTensor]:
        return [tensor for tensor in self.tensors.values() if len(tensor.shape) > 1]

    @property
    def quantized(self) -> bool:
        return any(tensor.kind not in FLOAT_PRECISIONS for tensor in self.matrices)

    @property
    def precision(self) -> str:
        """Name the type that most weights have, or most of the quantized ones."""
        counts = collections.Counter[Kind]()
        for tensor in self.matrices:
            counts[tensor.kind] += math.prod(tensor.shape)
        kind = max(counts, key=lambda kind: (kind not in FLOAT_PRECISIONS, counts[kind]))
        return FLOAT_PRECISIONS.get(kind, kind.name)


def held_bytes(tensor: StoredTensor) -> int:
    """About how much memory a tensor takes once it is repacked."""
    if tensor.kind in FLOAT_PRECISIONS:
        return tensor.size
    codec = blocks.CODECS.get(tensor.kind, blocks.CODECS[Kind.Q8_0])
    return max(tensor.size, int(math.prod(tensor.shape) * (codec.bits + 0.25) / 8))
