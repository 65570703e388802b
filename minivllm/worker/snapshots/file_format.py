"""The file of a KV snapshot.

    "minivllm-kv 1\\n"
    the header's length (4 bytes), the header (JSON), and its CRC-32
    for each block: "B", its hash input, its keys and values, and the CRC-32 of those two
    "E", and the number of blocks (4 bytes)

Numbers are little-endian. A hash input is the previous block's hash (16 bytes), then the block's
tokens as int32, so the file also holds all that is needed to compute its contents again. A first
block has zeros for that hash, or with a cache salt 4 zeros and 12 bytes of the salt's digest.
A block with an image's tokens has "Imag" and 12 bytes that cover that hash and the image. It and
the blocks after it cannot be computed again.

A model with windows or recurrent layers has version 2. Its header also has `sliding`, the bytes of
a block of each cache group from 1 on. Such a block is "G", the group's number (1 byte), its hash
input, its contents, and the CRC-32 of its key (the hash input, then the number) and contents.
"""

import io
import json
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

from minivllm.errors import RequestError
from minivllm.wire.messages import make_block_key, split_block_key

VERSIONS = (1, 2)
MAX_HEADER = 1 << 16
MAX_BLOCK_BYTES = 1 << 31
_uint32 = struct.Struct("<I").pack

Bytes = bytes | memoryview


@dataclass(frozen=True)
class Header:
    model: str
    fingerprint: str
    precision: str
    numerics: str  # whatever else decides the bits of the keys and values
    block_size: int
    block_bytes: int  # of cache group 0; none if no layer has full attention
    sliding: list[int] = field(default_factory=list)

    @property
    def version(self) -> int:
        return 2 if self.sliding else 1

    @property
    def hash_input_bytes(self) -> int:
        return 16 + 4 * self.block_size


def encode_header(header: Header) -> bytes:
    fields = {name: value for name, value in asdict(header).items() if value != []}
    text = json.dumps(fields).encode()
    start = b"minivllm-kv %d\n" % header.version
    return start + _uint32(len(text)) + text + _uint32(zlib.crc32(text))


def encode_block(key: bytes, *contents: Bytes) -> bytes:
    return b"".join(block_pieces(key, contents))


def block_pieces(key: bytes, contents: Sequence[Bytes]) -> list[Bytes]:
    """Return what to write for a block, without a copy of its contents."""
    hash_input, group = split_block_key(key)
    checksum = zlib.crc32(key)
    for content in contents:
        checksum = zlib.crc32(content, checksum)
    return [b"G%c" % group if group else b"B", hash_input, *contents, _uint32(checksum)]


def encode_footer(blocks: int) -> bytes:
    return b"E" + _uint32(blocks)


def read_header(file: io.BufferedIOBase) -> Header:
    if not (start := re.fullmatch(rb"minivllm-kv (\d+)\n", file.readline(32))):
        raise _damaged("it does not begin as a snapshot does")
    if (version := int(start[1])) not in VERSIONS:
        message = f"the snapshot has version {version}; this minivllm reads up to {VERSIONS[-1]}"
        raise RequestError(message, "snapshot_mismatch", "name", 409)
    text = _read(file, min(MAX_HEADER, int.from_bytes(_read(file, 4), "little")))
    if _read(file, 4) != _uint32(zlib.crc32(text)):
        raise _damaged("its header fails its checksum")
    try:
        header = Header(**json.loads(text))
        sizes = [header.block_bytes, *header.sliding]
    except (ValueError, TypeError, RecursionError):
        raise _damaged("its header cannot be read") from None
    if header.version != version:
        raise _damaged(f"it has version {version}, and a header of version {header.version}")
    if not (all(isinstance(n, int) and 0 <= n <= MAX_BLOCK_BYTES for n in sizes) and any(sizes)):
        raise _damaged("its header has no valid block size")
    return header


def read_blocks(file: io.BufferedIOBase, header: Header) -> Iterator[tuple[bytes, bytearray]]:
    """Yield each block's key and contents."""
    sizes = [header.block_bytes, *header.sliding]
    count = 0
    while (mark := bytes(_read(file, 1))) in (b"B", b"G"):
        group = _read(file, 1)[0] if mark == b"G" else 0
        if group >= len(sizes):
            raise _damaged(f"block {count} is of no cache group")
        key = make_block_key(bytes(_read(file, header.hash_input_bytes)), group)
        content = _read(file, sizes[group])
        if _read(file, 4) != _uint32(zlib.crc32(content, zlib.crc32(key))):
            raise _damaged(f"block {count} fails its checksum")
        yield key, content
        count += 1
    if mark != b"E" or file.read(5) != _uint32(count):
        raise _damaged(f"what follows its first {count} blocks is not right")


def check_tokens(hash_input: bytes, vocabulary: int) -> None:
    if max(token for (token,) in struct.iter_unpack("<I", hash_input[16:])) >= vocabulary:
        raise _damaged("it has a token that the model lacks")


def _read(file: io.BufferedIOBase, size: int) -> bytearray:
    if file.readinto(data := bytearray(size)) < size:
        raise _damaged("it is cut short")
    return data


def _damaged(cause: str) -> RequestError:
    return RequestError(f"the snapshot is damaged: {cause}", "snapshot_damaged", "name", 409)
