"""Parse the header of a safetensors file from its first bytes, which the library cannot do."""

from collections.abc import Callable
from pathlib import Path

import msgspec

FIRST_READ = 4096  # bytes
MAX_HEADER = 100_000_000  # the format's limit


class Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def parse_entries(first_bytes: Callable[[int], bytes]) -> dict[str, Entry]:
    """Return each tensor's entry by its name, or none if the header is absent or damaged."""
    data = first_bytes(FIRST_READ)
    end = 8 + int.from_bytes(data[:8], "little")
    if len(data) == FIRST_READ < end <= MAX_HEADER:
        data = first_bytes(end)
    try:
        raw = msgspec.json.decode(data[8:end], type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        return {name: msgspec.json.decode(each, type=Entry) for name, each in raw.items()}
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {}


def read_entries(path: Path) -> dict[str, Entry]:
    def first_bytes(count: int) -> bytes:
        with path.open("rb") as file:
            return file.read(count)

    return parse_entries(first_bytes)
