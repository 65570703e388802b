"""Tap recordings. The format, version 2, is a series of msgpack values:

    {"format": "minivllm-tap", "version": 2, "written_by": the release}
    [time, sender, receiver, dropped, type, frame, CRC-32 of the frame]    for each message

A frame is the message as it travelled. So a field that a message gains needs a default, and one
that it loses needs a new version here, with a migration. In version 1, a `Request` had the fields
`embed` and `dimensions` in place of `pooling`.
"""

import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgpack

from minivllm import __version__
from minivllm.errors import MinivllmError
from minivllm.tap.listener import Tapped, View
from minivllm.wire.codec import TAG

FORMAT = "minivllm-tap"
VERSION = 2
MAX_RECORD_BYTES = 1 << 30
SHAPE = [float, str, str, int, str, bytes, int]


def create_private(path: Path) -> BinaryIO:
    """Create a file that only its owner can read, since messages hold users' prompts."""
    try:
        return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        raise MinivllmError(f"cannot create {path}: {error.strerror}") from None


class Recorder(View):
    def __init__(self, path: Path) -> None:
        self._file = create_private(path)
        self._pack = msgpack.Packer().pack
        header = {"format": FORMAT, "version": VERSION, "written_by": __version__}
        self._file.write(self._pack(header))

    def see(self, tapped: Tapped) -> None:
        route = (tapped.time, tapped.sender, tapped.receiver, tapped.dropped, tapped.type)
        self._file.write(self._pack((*route, tapped.frame, zlib.crc32(tapped.frame))))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def read_recording(path: Path) -> Iterator[Tapped]:
    """Check the header at once, then yield the messages, as far as a killed writer got."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise MinivllmError(f"cannot read {path}: {error.strerror}") from None
    values = msgpack.Unpacker(file, max_buffer_size=MAX_RECORD_BYTES, max_array_len=len(SHAPE))
    try:
        header = next(values, None)
    except ValueError:
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise MinivllmError(f"{path} is not a recording; `minivllm tap --record` makes one")
    if (version := header.get("version")) not in (1, VERSION):
        raise MinivllmError(f"{path} has version {version!r}; this minivllm reads 1 and {VERSION}")
    return _records(path, file, values, version)


def _records(path: Path, file: BinaryIO, values: Any, version: int) -> Iterator[Tapped]:
    with file:
        whole = values.tell()
        try:
            for record in values:
                if list(map(type, record)) != SHAPE or zlib.crc32(record[5]) != record[6]:
                    raise ValueError
                whole = values.tell()
                tapped = Tapped(*record[:6])
                if version == 1 and tapped.type == "Request":
                    tapped.frame = _with_pooling(tapped.frame)
                yield tapped
        except (ValueError, TypeError, KeyError, msgpack.BufferFull):
            raise MinivllmError(f"{path} is damaged after byte {whole}") from None
        if file.seekable() and file.tell() > whole:
            print(f"{path} ends within a message, which is left out", file=sys.stderr)


def _with_pooling(frame: bytes) -> bytes:
    """Migrate a `Request` of version 1."""
    fields = dict(msgpack.unpackb(frame))
    pooling = {TAG: "PoolingOptions", "dimensions": fields.pop("dimensions")}
    fields["pooling"] = pooling if fields.pop("embed") else None
    return bytes(msgpack.packb(fields))
