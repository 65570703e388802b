"""Parse and check the header of one GGUF file.

`gguf.GGUFReader` takes 11 s and 500 MB for a vocabulary of 150,000 tokens, and checks no sizes.
"""

import contextlib
import hashlib
import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from minivllm.errors import ModelError

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
MAX_DIMENSIONS = 4
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by type id
LENGTH = struct.Struct("<Q")


class StoredTensor(NamedTuple):
    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # as in torch, the reverse of the file's order
    file: Path
    offset: int

    @property
    def size(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // weights * size

    def part(self, index: int) -> "StoredTensor":
        """Return one of the tensors that this one stacks."""
        offset = self.offset + index * (self.size // self.shape[0])
        return self._replace(shape=self.shape[1:], offset=offset)

    def read(self) -> NDArray[np.uint8]:
        """Return a row of bytes for each output. They are not mapped, so none stay resident."""
        return np.fromfile(self.file, np.uint8, self.size, offset=self.offset).reshape(
            self.shape[0], -1
        )


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[StoredTensor]
    digest: str


def is_gguf(path: Path) -> bool:
    """Go by the content too, since Ollama keeps its models in files with no suffix."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC


def read_header(path: Path, vocabulary: bool) -> Header:
    """Without `vocabulary`, the tokenizer's long arrays are skipped."""
    with path.open("rb") as file:
        _check_magic(path, file.read(len(MAGIC)))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                header = _Parser(path, data, vocabulary).header()
            except (struct.error, OverflowError):
                raise ModelError(f"{path} is cut short or corrupt: its header has no end") from None
            size = len(data)
    if header.tensors and (end := header.tensors[-1].offset + header.tensors[-1].size) > size:
        raise ModelError(f"{path} is cut short: it has {size:,} of {end:,} bytes")
    return header


def parse_start(path: Path, start: bytes) -> Header | None:
    """Parse a file's first bytes. Return None if they end before its header does."""
    _check_magic(path, start)
    with contextlib.suppress(struct.error, OverflowError):
        return _Parser(path, start, vocabulary=False).header()
    return None


def _check_magic(path: Path, start: bytes) -> None:
    if not start.startswith(MAGIC):
        raise ModelError(
            f"{path} is not a GGUF file: it does not begin with {MAGIC.decode()}. "
            "For a safetensors model, name its folder"
        )


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap | bytes, vocabulary: bool) -> None:
        self._path = path
        self._data = data
        self._vocabulary = vocabulary
        self._at = len(MAGIC)

    def header(self) -> Header:
        [version] = self._unpack("I")
        if version not in VERSIONS:
            found = "big-endian" if version and not version & 0xFFFF else f"version {version}"
            raise ModelError(f"{self._path} is {found} GGUF; only little-endian 2 and 3 are read")
        tensor_count, key_count = self._unpack("QQ")
        metadata = dict(self._entry() for _ in range(key_count))
        tensors = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._corrupt(f"its alignment is {alignment!r}")
        digest = hashlib.sha256(self._data[: self._at]).hexdigest()
        return Header(metadata, self._place(tensors, alignment), digest)

    def _entry(self) -> tuple[str, Any]:
        key = self._name()
        [kind] = self._unpack("I")
        if kind != GGUFValueType.ARRAY:
            return key, self._values(key, kind, 1, keep=True)[0]
        kind, count = self._unpack("IQ")
        keep = self._vocabulary or not key.startswith("tokenizer.")
        return key, self._values(key, kind, count, keep)

    def _values(self, key: str, kind: int, count: int, keep: bool) -> list[Any]:
        if count > len(self._data):
            raise struct.error
        if kind == GGUFValueType.STRING:
            return self._strings(count, keep)
        if kind not in SCALARS:
            raise self._corrupt(f"{key!r} has the value type {kind}")
        if keep:
            return list(self._unpack(f"{count}{SCALARS[kind]}"))
        self._at += count * struct.calcsize(SCALARS[kind])
        return []

    def _tensor(self) -> StoredTensor:
        name = self._name()
        [dimensions] = self._unpack("I")
        if not 0 < dimensions <= MAX_DIMENSIONS:
            raise self._corrupt(f"the tensor {name!r} has {dimensions} dimensions")
        *sizes, kind, offset = self._unpack(f"{dimensions}QIQ")
        if kind not in GGML_QUANT_SIZES:
            raise ModelError(f"{self._path}: the tensor {name} has the unknown type {kind}")
        if not all(sizes) or sizes[0] % GGML_QUANT_SIZES[kind][0]:
            raise self._corrupt(f"the tensor {name} cannot have the shape {sizes[::-1]}")
        return StoredTensor(name, GGMLQuantizationType(kind), (*sizes[::-1],), self._path, offset)

    def _place(self, tensors: list[StoredTensor], alignment: int) -> list[StoredTensor]:
        """Count offsets from the file's start. As in llama.cpp, tensors must have no gaps."""
        start = end = self._at + -self._at % alignment
        for tensor in tensors:
            if start + tensor.offset != end + -end % alignment:
                raise self._corrupt(f"the tensor {tensor.name} does not follow the one before it")
            end = start + tensor.offset + tensor.size
        return [tensor._replace(offset=start + tensor.offset) for tensor in tensors]

    def _name(self) -> str:
        [name] = self._strings(1, keep=True)
        if not name or not name.isprintable():
            raise self._corrupt(f"its header has no name before byte {self._at:,}")
        return name

    def _strings(self, count: int, keep: bool) -> list[str]:
        data = self._data
        size = len(data)
        at = self._at
        strings = []
        for _ in range(count):
            start = at + LENGTH.size
            at = start + LENGTH.unpack_from(data, at)[0]
            if at > size:
                raise struct.error
            if keep:
                strings.append(data[start:at].decode(errors="replace"))
        self._at = at
        return strings

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _corrupt(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is corrupt: {cause}")
