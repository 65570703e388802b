"""Fetch a GGUF model's files, and refuse one that cannot run as early as possible."""

import contextlib
from pathlib import Path

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.architectures import check_kind, check_supported
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.header import Header, StoredTensor, parse_start, read_header
from minivllm.loader.formats.gguf.naming import PART
from minivllm.loader.sources import Source

# Bytes to try in turn. A header does not give its length, and a vocabulary makes it up to 16 MB.
HEADER_READS = (1 << 16, 1 << 22, 1 << 24, 1 << 26)


def part_names(name: str) -> list[str]:
    """Return the file, or all the parts of a split one, whichever of them `name` is."""
    part = PART.search(name)
    count = max(1, int(part[2])) if part else 1
    return [PART.sub(f"-{number + 1:05}-of-{count:05}", name) for number in range(count)]


def peek_tensors(source: Source, name: str) -> list[StoredTensor] | None:
    """List a file's tensors without a download. None leaves any fault for that to report."""
    header = None
    with contextlib.suppress(ModelError):
        header = _peek_header(source, name)
    if header is None:
        return None
    if isinstance(architecture := header.metadata.get("general.architecture"), str):
        check_kind(source.address(name), header.metadata.get("general.type", "model"), architecture)
    return header.tensors


def fetch_checkpoint(source: Source, name: str) -> Checkpoint:
    first, *others = part_names(name)
    checkpoint = Checkpoint([_fetch(source, first)])
    check_supported(checkpoint)
    if (stated := checkpoint.get("split.count", int, 1) or 1) != 1 + len(others):
        ending = f"-00001-of-{stated:05}.gguf"
        raise ModelError(f"{checkpoint.path} is 1 of {stated} parts, so it must end in {ending}")
    if others:
        checkpoint = Checkpoint([checkpoint.path, *(_fetch(source, each) for each in others)])
        check_supported(checkpoint)
    return checkpoint


def _peek_header(source: Source, name: str) -> Header | None:
    if path := source.cached(name):
        return read_header(path, vocabulary=False)
    for count in HEADER_READS:
        start = source.peek(name, count)
        if (header := parse_start(Path(name), start)) or len(start) < count:
            return header
    return None


def _fetch(source: Source, name: str) -> Path:
    if (path := source.fetch(name)) is None:
        raise ModelError(f"{source.origin} has no file {name}")
    return path
