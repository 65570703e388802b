"""Find out whether a checkpoint's LM head really is its embedding, as its config says."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from minivllm.loader.formats.matrices import FLOATS
from minivllm.loader.formats.safetensors_header import Entry, read_entries

PREFIX = r"((transformer|model|language_model)\.)*"
HEAD = re.compile(rf"{PREFIX}lm_head\.weight")
EMBEDDING = re.compile(rf"{PREFIX}(embed_tokens|wte)\.weight")
CHUNK = 1 << 22  # bytes


class Table(NamedTuple):
    file: Path
    entry: Entry

    def chunks(self) -> Iterator[bytes]:
        start, end = self.entry.data_offsets
        with self.file.open("rb") as file:
            file.seek(8 + int.from_bytes(file.read(8), "little") + start)
            for position in range(start, end, CHUNK):
                yield file.read(min(CHUNK, end - position))


def has_own_head(files: list[Path], digests: list[str], state_dir: Path) -> bool:
    """As in transformers, a stored head that differs from the embedding outranks the config."""
    tables = {name: Table(file, e) for file in files for name, e in read_entries(file).items()}
    head, embedding = (
        next((tables[name] for name in tables if pattern.fullmatch(name)), None)
        for pattern in (HEAD, EMBEDDING)
    )
    if head is None or embedding is None or head.entry.dtype not in FLOATS:
        return False
    # Proving the two equal means reading both, so that is done only once.
    proof = state_dir / "digests" / f"tied-{hashlib.sha256(repr(digests).encode()).hexdigest()}"
    if proof.exists():
        return False
    if any(a != b for a, b in zip(head.chunks(), embedding.chunks(), strict=False)):
        return True
    proof.touch()
    return False
