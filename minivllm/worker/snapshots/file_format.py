"""The file of a KV snapshot.

    "minivllm-kv 1\\n"
    the header's length (4 bytes), the header (JSON), and its CRC-32
    for each block: "B", its hash input, its keys and values, and the CRC-32 of those two
    "E", and the number of blocks (4 bytes)

Numbers are little-endian. A hash input is the previous block's hash (16 bytes), then the block's
tokens as int32, so the file also holds all that is needed to compute its contents again.
"""

import json
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import BinaryIO

from minivllm.errors import RequestError

VERSION = 1
MAX_HEADER = 1 << 16
MAX_BLOCK_BYTES = 1 << 31
_uint32 = struct.Struct("<I").pack


@dataclass(frozen=True)
class Header:
    model: str
    fingerprint: str
    precision: str
    numerics: str  # whatever else decides the bits of the keys and values
    block_size: int
    block_bytes: int

    @property
    def hash_input_bytes(self) -> int:
        return 16 + 4 * self.block_size


def encode_header(header: Header) -> bytes:
    text = json.dumps(asdict(header)).encode()
    return b"minivllm-kv %d\n" % VERSION + _uint32(len(text)) + text + _uint32(zlib.crc32(text))


def encode_block(hash_input: bytes, content: memoryview) -> bytes:
    checksum = zlib.crc32(content, zlib.crc32(hash_input))
    return b"".join([b"B", hash_input, content, _uint32(checksum)])


def encode_footer(header: Header, size: int) -> bytes:
    """Return the end of a file that has `size` bytes so far."""
    record_bytes = 1 + header.hash_input_bytes + header.block_bytes + 4
    return b"E" + _uint32((size - len(encode_header(header))) // record_bytes)


def read_header(file: BinaryIO) -> Header:
    if not (start := re.fullmatch(rb"minivllm-kv (\d+)\n", file.readline(32))):
        raise _damaged("it does not begin as a snapshot does")
    if int(start[1]) != VERSION:
        message = f"the snapshot has version {int(start[1])}; this minivllm reads version {VERSION}"
        raise RequestError(message, "snapshot_mismatch", "name", 409)
    text = _read(file, min(MAX_HEADER, int.from_bytes(_read(file, 4), "little")))
    if _read(file, 4) != _uint32(zlib.crc32(text)):
        raise _damaged("its header fails its checksum")
    try:
        header = Header(**json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise _damaged("its header cannot be read") from None
    if not (isinstance(header.block_bytes, int) and 0 < header.block_bytes <= MAX_BLOCK_BYTES):
        raise _damaged("its header has no valid block size")
    return header


def read_blocks(file: BinaryIO, header: Header) -> Iterator[tuple[bytes, bytearray]]:
    count = 0
    while (mark := _read(file, 1)) == b"B":
        hash_input = _read(file, header.hash_input_bytes)
        content = _read(file, header.block_bytes)
        if _read(file, 4) != _uint32(zlib.crc32(content, zlib.crc32(hash_input))):
            raise _damaged(f"block {count} fails its checksum")
        yield bytes(hash_input), content
        count += 1
    if mark != b"E" or file.read(5) != _uint32(count):
        raise _damaged(f"what follows its first {count} blocks is not right")


def check_tokens(hash_input: bytes, vocabulary: int) -> None:
    if max(token for (token,) in struct.iter_unpack("<I", hash_input[16:])) >= vocabulary:
        raise _damaged("it has a token that the model lacks")


def _read(file: BinaryIO, size: int) -> bytearray:
    if len(data := file.read(size)) < size:
        raise _damaged("it is cut short")
    return bytearray(data)


def _damaged(cause: str) -> RequestError:
    return RequestError(f"the snapshot is damaged: {cause}", "snapshot_damaged", "name", 409)
