"""Find a GGUF model's files: the parts of a split file, and the file that a tag names."""

import re
from pathlib import Path

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.architectures import check_supported
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.sources import Source

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def fetch_parts(source: Source, name: str) -> list[Path]:
    """Return the file, or all its parts. The first is checked before the others are fetched."""
    part = PART.search(name)
    count = int(part[2]) if part else 1
    names = [PART.sub(f"-{number + 1:05}-of-{count:05}", name) for number in range(count or 1)]
    first = _fetch(source, names[0])
    checkpoint = Checkpoint([first])
    check_supported(checkpoint)
    if (stated := checkpoint.get("split.count", int, 1) or 1) != count:
        raise ModelError(
            f"{first} is one of {stated} parts, so its name must end in -00001-of-{stated:05}.gguf"
        )
    return [first, *(_fetch(source, other) for other in names[1:])]


def _fetch(source: Source, name: str) -> Path:
    if (path := source.fetch(name)) is None:
        raise ModelError(f"{source.origin} has no file {name}")
    return path
