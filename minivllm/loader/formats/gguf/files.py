"""Fetch a GGUF model's files, and refuse one that cannot run as early as possible."""

from pathlib import Path

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.architectures import check_architecture, check_supported
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.header import find_architecture
from minivllm.loader.formats.gguf.naming import PART
from minivllm.loader.sources import Source


def fetch_checkpoint(source: Source, name: str) -> Checkpoint:
    """Fetch the file, or all the parts of a split one, whichever of them `name` is."""
    part = PART.search(name)
    count = max(1, int(part[2])) if part else 1
    first, *others = (PART.sub(f"-{n + 1:05}-of-{count:05}", name) for n in range(count))
    if architecture := find_architecture(source.peek(first)):
        check_architecture(source.address(first), architecture)
    checkpoint = Checkpoint([_fetch(source, first)])
    check_supported(checkpoint)
    if (stated := checkpoint.get("split.count", int, 1) or 1) != count:
        ending = f"-00001-of-{stated:05}.gguf"
        raise ModelError(f"{checkpoint.path} is 1 of {stated} parts, so it must end in {ending}")
    if others:
        checkpoint = Checkpoint([checkpoint.path, *(_fetch(source, each) for each in others)])
        check_supported(checkpoint)
    return checkpoint


def _fetch(source: Source, name: str) -> Path:
    if (path := source.fetch(name)) is None:
        raise ModelError(f"{source.origin} has no file {name}")
    return path
